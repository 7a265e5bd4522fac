//! What the rules need of a number: arithmetic and an order.

use crate::format::Plain;

/// Arithmetic that gives the same bits on every CPU, once it is made canonical.
pub(crate) trait Number: Copy {
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// Replaces any NaN by one NaN: a payload depends on the CPU and on the compiler's order of operands.
    fn canonical(self) -> Self;
}

/// A number that has an average.
pub(crate) trait Mean: Copy {
    /// Holds a sum of such numbers. For an integer it is wide enough for 2^32 terms.
    type Sum: Number;

    fn widen(self) -> Self::Sum;
    /// Divides by `terms`, which is at least 1.
    fn mean(sum: Self::Sum, terms: u32) -> Self;
}

/// A total order on a type, as a map to integer keys. Integer min and max are exact and vectorise well.
pub(crate) trait Order {
    /// The type's bits, and also its key.
    type Bits: Plain + Ord;

    /// The key of `bits`. All NaNs share the key that wins: the greatest if `MAX`, else the least.
    #[inline(always)]
    fn key<const MAX: bool>(bits: Self::Bits) -> Self::Bits {
        bits
    }

    /// The value that has `key`.
    #[inline(always)]
    fn value<const MAX: bool>(key: Self::Bits) -> Self::Bits {
        key
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn mul(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                self
            }
        }
    )*};
}
integers!(u8, u16, u32, u64, u128, i64, i128);

macro_rules! elements {
    ($($type:ty: $wide:ty),*) => {$(
        impl Mean for $type {
            type Sum = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                self.into()
            }

            #[inline(always)]
            fn mean(sum: $wide, terms: u32) -> Self {
                (sum / <$wide>::from(terms)) as Self
            }
        }

        impl Order for $type {
            type Bits = Self;
        }
    )*};
}
elements!(i8: i64, i16: i64, i32: i64, i64: i128, u8: u64, u16: u64, u32: u64, u64: u128);

macro_rules! floats {
    ($($type:ty: $nan:expr),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self + other
            }

            #[inline(always)]
            fn mul(self, other: Self) -> Self {
                self * other
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                // On bits, because a compiler may take one NaN for another and drop a choice between floats.
                Self::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }
        }

        impl Mean for $type {
            type Sum = Self;

            #[inline(always)]
            fn widen(self) -> Self {
                self
            }

            #[inline(always)]
            fn mean(sum: Self, terms: u32) -> Self {
                (sum / terms as Self).canonical()
            }
        }
    )*};
}
floats!(f32: 0x7fc0_0000, f64: 0x7ff8_0000_0000_0000);

macro_rules! float_orders {
    ($($type:ty: $bits:ty),*) => {$(
        impl Order for $type {
            type Bits = $bits;

            #[inline(always)]
            fn key<const MAX: bool>(bits: $bits) -> $bits {
                let is_nan = bits & <$bits>::MAX > <$type>::INFINITY.to_bits() as $bits;
                let winner = if MAX { <$bits>::MAX } else { <$bits>::MIN };
                // Flipping a negative number's magnitude makes it count down from -0, whose key is -1.
                let key = bits ^ ((bits >> (<$bits>::BITS - 1)) & <$bits>::MAX);
                if is_nan { winner } else { key }
            }

            #[inline(always)]
            fn value<const MAX: bool>(key: $bits) -> $bits {
                let nan = <$type>::INFINITY.to_bits() as $bits | 1 << (<$type>::MANTISSA_DIGITS - 2);
                let winner = if MAX { <$bits>::MAX } else { <$bits>::MIN };
                let bits = key ^ ((key >> (<$bits>::BITS - 1)) & <$bits>::MAX);
                if key == winner { nan } else { bits }
            }
        }
    )*};
}
float_orders!(half::f16: i16, half::bf16: i16, f32: i32, f64: i64);

impl Order for bool {
    type Bits = u8;

    #[inline(always)]
    fn key<const MAX: bool>(bits: u8) -> u8 {
        u8::from(bits != 0)
    }
}
