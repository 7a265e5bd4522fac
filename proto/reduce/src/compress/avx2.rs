//! The common case in vector registers: a whole block whose terms and sums are all finite. It gives the bits of the
//! portable code, which the compiler does not vectorise well.

use std::{arch::x86_64::*, array};

use muster_api::Compression;

use super::block::{BF16_MAX, BLOCK, INFINITE, INFINITY, SIGN, STEPS, Term, fold_block, offset};

type Vectors = [__m256; BLOCK / 8];

/// # Safety
/// As for [`Codec::fold`](super::Codec::fold), with at least one input, on a processor with AVX2.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn fold(out: (*mut u8, Option<Compression>), inputs: &[Term], count: usize, divisor: Option<f32>) {
    for block in 0..count.div_ceil(BLOCK) {
        let len = BLOCK.min(count - block * BLOCK);
        // SAFETY: these `len` elements are among the `count` for which the caller vouches.
        unsafe {
            if len < BLOCK || fold_finite(out, inputs, block, divisor).is_none() {
                fold_block(out, inputs, block, len, divisor);
            }
        }
    }
}

/// Writes nothing unless all is finite.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn fold_finite(
    (out, form): (*mut u8, Option<Compression>),
    inputs: &[Term],
    block: usize,
    divisor: Option<f32>,
) -> Option<()> {
    let mut sums = [_mm256_set1_ps(-0.0); _];
    for &(start, form) in inputs {
        // SAFETY: the caller vouches for a whole block.
        unsafe { add(&mut sums, start.add(offset(form, block)), form)? };
    }
    if let Some(divisor) = divisor {
        sums = array::from_fn(|i| _mm256_div_ps(sums[i], _mm256_set1_ps(divisor)));
    }
    let most = sums.iter().fold(_mm256_setzero_si256(), |most, &sums| _mm256_max_epi32(most, magnitudes(sums)));
    let most = _mm256_max_epi32(most, _mm256_permute2x128_si256::<1>(most, most));
    let most = _mm256_max_epi32(most, _mm256_shuffle_epi32::<0b0100_1110>(most));
    let most = _mm256_cvtsi256_si32(_mm256_max_epi32(most, _mm256_shuffle_epi32::<0b1011_0001>(most))) as u32;
    // SAFETY: the caller vouches for a whole block.
    (most < INFINITY).then(|| unsafe { store(out.add(offset(form, block)), form, sums, f32::from_bits(most)) })
}

#[inline]
#[target_feature(enable = "avx2")]
fn magnitudes(values: __m256) -> __m256i {
    _mm256_and_si256(_mm256_castps_si256(values), _mm256_set1_epi32(!SIGN as i32))
}

/// Gives nothing if a code is no finite number.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn add(sums: &mut Vectors, at: *const u8, form: Option<Compression>) -> Option<()> {
    // SAFETY: every load lies within the whole block for which the caller vouches.
    let values: Vectors = unsafe {
        match form {
            None => array::from_fn(|i| _mm256_loadu_ps(at.add(32 * i).cast())),
            Some(Compression::Bf16) => array::from_fn(|i| {
                let halves = _mm256_cvtepu16_epi32(_mm_loadu_si128(at.add(16 * i).cast()));
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(halves))
            }),
            Some(Compression::Int8) => {
                let (scale, codes) = (_mm256_set1_ps(at.cast::<f32>().read_unaligned()), at.add(4));
                let sizes = |from: usize| _mm256_abs_epi8(_mm256_loadu_si256(codes.add(from).cast()));
                // A special code's size then has the top bit.
                let raised =
                    _mm256_add_epi8(_mm256_max_epu8(sizes(0), sizes(32)), _mm256_set1_epi8((128 - INFINITE) as i8));
                if _mm256_movemask_epi8(raised) != 0 {
                    return None;
                }
                array::from_fn(|i| {
                    let codes = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(codes.add(8 * i).cast())));
                    _mm256_mul_ps(_mm256_mul_ps(codes, _mm256_set1_ps(1.0 / STEPS)), scale)
                })
            }
        }
    };
    *sums = array::from_fn(|i| _mm256_add_ps(sums[i], values[i]));
    Some(())
}

/// `most` is the greatest magnitude of the values.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn store(at: *mut u8, form: Option<Compression>, values: Vectors, most: f32) {
    // SAFETY: every store lies within the whole block for which the caller vouches.
    unsafe {
        match form {
            None => at.cast::<Vectors>().write_unaligned(values),
            Some(Compression::Bf16) => {
                let halves = |i: usize| {
                    let (limit, low) = (f32::from_bits(BF16_MAX), _mm256_set1_epi32(0x7fff));
                    let value = _mm256_max_ps(_mm256_min_ps(values[i], _mm256_set1_ps(limit)), _mm256_set1_ps(-limit));
                    let bits = _mm256_castps_si256(value);
                    let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
                    _mm256_srli_epi32::<16>(_mm256_add_epi32(_mm256_add_epi32(bits, low), is_odd))
                };
                // Packing works within each half of a register, so the quarters are put back in order.
                let packed = |i: usize| _mm256_packus_epi32(halves(2 * i), halves(2 * i + 1));
                let ordered: [_; 4] = array::from_fn(|i| _mm256_permute4x64_epi64::<0b1101_1000>(packed(i)));
                at.cast::<[__m256i; 4]>().write_unaligned(ordered);
            }
            Some(Compression::Int8) => {
                let (divisor, steps) = (_mm256_set1_ps(if most > 0.0 { most } else { 1.0 }), _mm256_set1_ps(STEPS));
                let codes = |i: usize| _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_div_ps(values[i], divisor), steps));
                let words = |i: usize| _mm256_packs_epi32(codes(2 * i), codes(2 * i + 1));
                let bytes = |i: usize| _mm256_packs_epi16(words(2 * i), words(2 * i + 1));
                let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
                let ordered: [_; 2] = array::from_fn(|i| _mm256_permutevar8x32_epi32(bytes(i), order));
                at.cast::<f32>().write_unaligned(most);
                at.add(4).cast::<[__m256i; 2]>().write_unaligned(ordered);
            }
        }
    }
}
