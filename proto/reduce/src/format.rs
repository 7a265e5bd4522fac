//! How elements lie in memory, and how they get to and from registers.

use half::f16;
use half::slice::HalfFloatSliceExt;

/// An element in memory, whose size is that of `Self`.
///
/// Both functions need `N` elements at `at`, aligned or not, and a CPU with F16C if `F16C` is set.
pub(crate) trait Format {
    /// The element in a register.
    type Value: Copy;

    unsafe fn load<const N: usize, const F16C: bool>(at: *const u8) -> [Self::Value; N];
    unsafe fn store<const N: usize, const F16C: bool>(at: *mut u8, values: [Self::Value; N]);
}

/// A type that is the same in memory and in a register.
///
/// # Safety
/// Every bit pattern is valid, and there is no padding.
pub(crate) unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: a primitive number.
        unsafe impl Plain for $type {}
    )*};
}
plain!(i8, i16, i32, i64, u8, u16, u32, u64, f32, f64);

// SAFETY: an array adds no padding.
unsafe impl<T: Plain> Plain for [T; 2] {}

impl<T: Plain> Format for T {
    type Value = T;

    #[inline(always)]
    unsafe fn load<const N: usize, const F16C: bool>(at: *const u8) -> [T; N] {
        // SAFETY: the caller vouches for `N` elements, and any bits are a `T`.
        unsafe { at.cast::<[T; N]>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store<const N: usize, const F16C: bool>(at: *mut u8, values: [T; N]) {
        // SAFETY: the caller vouches for `N` elements.
        unsafe { at.cast::<[T; N]>().write_unaligned(values) }
    }
}

/// A bf16 that is an f32 in a register. The only NaN that may be stored is the canonical one.
#[repr(transparent)]
pub(crate) struct WideBf16(u16);

// Two elements share a 32-bit word, so a shift and a mask widen them with no shuffle. That puts the words' low
// halves before their high halves, which no rule can notice and the store undoes.
impl Format for WideBf16 {
    type Value = f32;

    #[inline(always)]
    unsafe fn load<const N: usize, const F16C: bool>(at: *const u8) -> [f32; N] {
        let mut values = [0.0; N];
        for i in 0..N / 2 {
            // SAFETY: the word is within the `N` elements for which the caller vouches.
            let word = unsafe { at.cast::<u32>().add(i).read_unaligned() };
            values[i] = f32::from_bits(word << 16);
            values[N / 2 + i] = f32::from_bits(word & 0xffff_0000);
        }
        if N % 2 == 1 {
            // SAFETY: this is the last of those elements.
            let last = unsafe { at.cast::<u16>().add(N - 1).read_unaligned() };
            values[N - 1] = f32::from_bits(u32::from(last) << 16);
        }
        values
    }

    #[inline(always)]
    unsafe fn store<const N: usize, const F16C: bool>(at: *mut u8, values: [f32; N]) {
        for i in 0..N / 2 {
            let word = (round_to_bf16(values[i]) >> 16) | (round_to_bf16(values[N / 2 + i]) & 0xffff_0000);
            // SAFETY: the word is within the `N` elements for which the caller vouches.
            unsafe { at.cast::<u32>().add(i).write_unaligned(word) };
        }
        if N % 2 == 1 {
            // SAFETY: this is the last of those elements.
            unsafe { at.cast::<u16>().add(N - 1).write_unaligned((round_to_bf16(values[N - 1]) >> 16) as u16) };
        }
    }
}

/// A word whose high half is the nearest bf16. Unlike `half`, it need not branch on NaN.
#[inline(always)]
pub(crate) fn round_to_bf16(value: f32) -> u32 {
    // Just under half of the last place, and a full half if that place is odd: ties go to even.
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff + ((bits >> 16) & 1))
}

/// An f16 that is an f32 in a register.
#[repr(transparent)]
pub(crate) struct WideF16(u16);

impl Format for WideF16 {
    type Value = f32;

    #[inline(always)]
    unsafe fn load<const N: usize, const F16C: bool>(at: *const u8) -> [f32; N] {
        #[cfg(target_arch = "x86_64")]
        if F16C {
            // SAFETY: the caller vouches for `N` elements and for F16C.
            return unsafe { f16c::load(at) };
        }
        let mut values = [0.0; N];
        // SAFETY: the caller vouches for `N` elements, and any bits are an f16.
        unsafe { at.cast::<[f16; N]>().read_unaligned() }.convert_to_f32_slice(&mut values);
        values
    }

    #[inline(always)]
    unsafe fn store<const N: usize, const F16C: bool>(at: *mut u8, values: [f32; N]) {
        #[cfg(target_arch = "x86_64")]
        if F16C {
            // SAFETY: the caller vouches for `N` elements and for F16C.
            return unsafe { f16c::store(at, values) };
        }
        let mut halves = [f16::ZERO; N];
        halves.convert_from_f32_slice(&values);
        // SAFETY: the caller vouches for `N` elements.
        unsafe { at.cast::<[f16; N]>().write_unaligned(halves) }
    }
}

/// `half` checks the CPU at each call and is not inlined, so it would push the accumulators out of registers.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::*;
    use std::ptr::copy_nonoverlapping;

    /// Elements in one conversion.
    const LANES: usize = 8;

    #[inline(always)]
    pub(super) unsafe fn load<const N: usize>(at: *const u8) -> [f32; N] {
        let mut values = [0.0f32; N];
        for chunk in 0..N.div_ceil(LANES) {
            let (start, count) = (chunk * LANES, N.min(LANES));
            const { assert!(N < LANES || N.is_multiple_of(LANES)) };
            // SAFETY: `start + count <= N` by the assertion; the caller vouches for `N` elements and for F16C.
            unsafe {
                let mut narrow = _mm_setzero_si128();
                copy_nonoverlapping(at.add(2 * start), (&raw mut narrow).cast(), 2 * count);
                let wide = _mm256_cvtph_ps(narrow);
                copy_nonoverlapping((&raw const wide).cast(), values.as_mut_ptr().add(start), count);
            }
        }
        values
    }

    #[inline(always)]
    pub(super) unsafe fn store<const N: usize>(at: *mut u8, values: [f32; N]) {
        for chunk in 0..N.div_ceil(LANES) {
            let (start, count) = (chunk * LANES, N.min(LANES));
            const { assert!(N < LANES || N.is_multiple_of(LANES)) };
            // SAFETY: `start + count <= N` by the assertion; the caller vouches for `N` elements and for F16C.
            unsafe {
                let mut wide = _mm256_setzero_ps();
                copy_nonoverlapping(values.as_ptr().add(start), (&raw mut wide).cast(), count);
                let narrow = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
                copy_nonoverlapping((&raw const narrow).cast(), at.add(2 * start), 2 * count);
            }
        }
    }
}
