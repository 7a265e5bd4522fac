//! What each reduction does to one element. Long steps and tails share these, so they cannot disagree.

use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitXor, Sub};

use crate::format::{Format, Plain};
use crate::number::{Mean, Number, Order};

type Value<R> = <<R as Rule>::Format as Format>::Value;

/// A reduction on one type: `leave(combine(combine(enter(a), enter(b)), enter(c)))`.
pub(crate) trait Rule {
    type Format: Format;
    /// The result so far.
    type Partial: Copy;

    fn enter(value: Value<Self>) -> Self::Partial;
    fn combine(left: Self::Partial, right: Self::Partial) -> Self::Partial;
    fn leave(partial: Self::Partial, terms: u32) -> Value<Self>;
}

/// Declares a rule as a type with no values, so that each gets a loop of its own.
macro_rules! rule {
    (
        $(#[$doc:meta])*
        $name:ident<$t:ident $(, const $flag:ident)?> where [$($bounds:tt)*], $format:ty => $partial:ty;
        enter |$value:ident| $enter:expr;
        combine |$left:ident, $right:ident| $combine:expr;
        leave |$result:pat_param, $terms:pat_param| $leave:expr;
    ) => {
        $(#[$doc])*
        pub(crate) struct $name<$t $(, const $flag: bool)?>(PhantomData<$t>);

        impl<$t $(, const $flag: bool)?> Rule for $name<$t $(, $flag)?> where $($bounds)* {
            type Format = $format;
            type Partial = $partial;

            #[inline(always)]
            fn enter($value: Value<Self>) -> $partial {
                $enter
            }

            #[inline(always)]
            fn combine($left: $partial, $right: $partial) -> $partial {
                $combine
            }

            #[inline(always)]
            fn leave($result: $partial, $terms: u32) -> Value<Self> {
                $leave
            }
        }
    };
}

rule! {
    Sum<F> where [F: Format<Value: Number>], F => F::Value;
    enter |value| value;
    combine |left, right| left.add(right);
    leave |sum, _| sum.canonical();
}

rule! {
    Avg<F> where [F: Format<Value: Mean>], F => <F::Value as Mean>::Sum;
    enter |value| value.widen();
    combine |left, right| left.add(right);
    leave |sum, terms| Mean::mean(sum, terms);
}

rule! {
    Prod<F> where [F: Format<Value: Number>], F => F::Value;
    enter |value| value;
    combine |left, right| left.mul(right);
    leave |product, _| product.canonical();
}

rule! {
    /// Rust never fuses a multiply with an add, so each of the six operations rounds, on every CPU.
    ComplexProd<T> where [T: Plain + Number + Sub<Output = T>], [T; 2] => [T; 2];
    enter |value| value;
    combine |x, y| [x[0].mul(y[0]) - x[1].mul(y[1]), x[0].mul(y[1]).add(x[1].mul(y[0]))];
    leave |[real, imaginary], _| [real.canonical(), imaginary.canonical()];
}

rule! {
    /// Max if `MAX`, else min.
    Extreme<T, const MAX> where [T: Order], T::Bits => T::Bits;
    enter |bits| T::key::<MAX>(bits);
    combine |left, right| if MAX { left.max(right) } else { left.min(right) };
    leave |key, _| T::value::<MAX>(key);
}

rule! {
    /// Maxloc if `MAX`, else minloc. An element is two words: the value with its padding, and the index.
    Located<T, const MAX> where [T: Order], [i64; 2] => (T::Bits, i64);
    enter |words| (T::key::<MAX>(unpad(words[0])), words[1]);
    combine |left, right| {
        let better = if MAX { right.0 > left.0 } else { right.0 < left.0 };
        if better || (right.0 == left.0 && right.1 < left.1) { right } else { left }
    };
    leave |(key, index), _| [pad(T::value::<MAX>(key)), index];
}

rule! {
    /// Logical if `LOGICAL`, else bitwise; so are the next two.
    And<T, const LOGICAL> where [T: Plain + Eq + From<bool> + BitAnd<Output = T>], T => T;
    enter |value| truth::<T, LOGICAL>(value);
    combine |left, right| left & right;
    leave |result, _| result;
}

rule! {
    Or<T, const LOGICAL> where [T: Plain + Eq + From<bool> + BitOr<Output = T>], T => T;
    enter |value| value;
    combine |left, right| left | right;
    leave |result, _| truth::<T, LOGICAL>(result);
}

rule! {
    Xor<T, const LOGICAL> where [T: Plain + Eq + From<bool> + BitXor<Output = T>], T => T;
    enter |value| truth::<T, LOGICAL>(value);
    combine |left, right| left ^ right;
    leave |result, _| result;
}

#[inline(always)]
fn truth<T: Eq + From<bool>, const LOGICAL: bool>(value: T) -> T {
    if LOGICAL { T::from(value != T::from(false)) } else { value }
}

/// The value in the first bytes of `word`.
#[inline(always)]
fn unpad<T: Plain>(word: i64) -> T {
    const { assert!(size_of::<T>() <= size_of::<i64>()) };
    // SAFETY: a `T` fits in the word, and any bits are a `T`.
    unsafe { (&raw const word).cast::<T>().read_unaligned() }
}

/// A word that is `value` followed by zeros.
#[inline(always)]
fn pad<T: Plain>(value: T) -> i64 {
    const { assert!(size_of::<T>() <= size_of::<i64>()) };
    let mut word = 0i64;
    // SAFETY: a `T` fits in the word, and has no padding to leave it uninitialised.
    unsafe { (&raw mut word).cast::<T>().write_unaligned(value) };
    word
}
