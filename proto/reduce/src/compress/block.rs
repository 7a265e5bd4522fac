//! The forms of one block, and its sum on any processor.

use std::ptr::copy_nonoverlapping;

use muster_api::Compression;

use crate::{format::round_to_bf16, number::Number};

/// The elements that share a scale. More would save little, and let an outlier drown more of them.
pub(super) const BLOCK: usize = 64;
pub(super) const BLOCK_BYTES: u64 = 4 * BLOCK as u64;
pub(super) const STEPS: f32 = 126.0;
/// The codes of infinity, whose sign counts, and of NaN.
pub(super) const INFINITE: i32 = 127;
const NOT_A_NUMBER: i32 = -128;
/// More than two compressions change an element, as a share of its own magnitude (bf16) or its block's greatest (int8).
const TOLERANCE: f64 = 1.0 / 125.0;
pub(super) const SIGN: u32 = 1 << 31;
pub(super) const INFINITY: u32 = f32::INFINITY.to_bits();
pub(super) const BF16_MAX: u32 = 0x7f7f_0000;

type Block = [f32; BLOCK];

/// Where some elements lie, and how they are compressed, if they are.
pub type Term = (*const u8, Option<Compression>);

/// What `bytes` of f32 take in a form.
#[inline]
pub(super) fn size(form: Option<Compression>, bytes: u64) -> u64 {
    match form {
        None => bytes,
        Some(Compression::Bf16) => bytes / 2,
        Some(Compression::Int8) => bytes / 4 + 4 * bytes.div_ceil(BLOCK_BYTES),
    }
}

/// Folds the `len` elements of one block.
#[inline(never)]
pub(super) unsafe fn fold_block(
    (out, form): (*mut u8, Option<Compression>),
    inputs: &[Term],
    block: usize,
    len: usize,
    divisor: Option<f32>,
) {
    // SAFETY: the caller vouches for these elements.
    unsafe {
        let mut sums = load(inputs[0], block, len);
        for &input in &inputs[1..] {
            let values = load(input, block, len);
            for i in 0..BLOCK {
                sums[i] += values[i];
            }
        }
        if greatest(&sums, u32::MAX) >= INFINITY {
            sums = settle_overflows(sums, inputs, block, len);
        }
        if let Some(divisor) = divisor {
            sums.iter_mut().for_each(|sum| *sum = if sum.is_nan() { *sum } else { *sum / divisor });
        }
        store(out.add(offset(form, block)), form, &sums, len);
    }
}

/// Sums again, in a range that cannot overflow, whatever is not finite. A sum that compression alone may have carried
/// past the greatest f32 stays there.
#[cold]
#[inline(never)]
unsafe fn settle_overflows(mut sums: Block, inputs: &[Term], block: usize, len: usize) -> Block {
    let (mut wide, mut slack) = ([0.0; BLOCK], [0.0; BLOCK]);
    for &input in inputs {
        // SAFETY: the caller vouches for these elements.
        let values = unsafe { load(input, block, len) };
        let scale = (input.1 == Some(Compression::Int8)).then(|| f32::from_bits(greatest(&values, INFINITY)));
        for i in 0..BLOCK {
            wide[i] += f64::from(values[i]);
            slack[i] += f64::from(scale.unwrap_or(values[i].abs())) * TOLERANCE;
        }
    }
    for (i, sum) in sums.iter_mut().enumerate().filter(|(_, sum)| !sum.is_finite()) {
        let may_be_finite = wide[i].abs() - slack[i] <= f32::MAX.into() && wide[i].is_finite();
        *sum = if may_be_finite { (wide[i] as f32).clamp(f32::MIN, f32::MAX) } else { (wide[i] as f32).canonical() };
    }
    sums
}

/// The bits of the greatest magnitude below `limit`. Magnitudes have the order of their bits, with NaN on top.
#[inline(always)]
fn greatest(values: &Block, limit: u32) -> u32 {
    let magnitudes = values.iter().map(|value| value.to_bits() & !SIGN);
    magnitudes.fold(0, |most, bits| most.max(if bits < limit { bits } else { 0 }))
}

#[inline(always)]
pub(super) fn offset(form: Option<Compression>, block: usize) -> usize {
    block * size(form, BLOCK_BYTES) as usize
}

/// The `len` elements of a block, and zeros after them.
#[inline(always)]
unsafe fn load((start, form): Term, block: usize, len: usize) -> Block {
    let mut values = [0.0; BLOCK];
    // SAFETY: the caller vouches for the block, and any bits are a number.
    unsafe {
        let at = start.add(offset(form, block));
        match form {
            None => values = read(at, len),
            Some(Compression::Bf16) => {
                let halves: [u16; BLOCK] = read(at, len);
                for i in 0..BLOCK {
                    values[i] = f32::from_bits(u32::from(halves[i]) << 16);
                }
            }
            Some(Compression::Int8) => {
                let (scale, codes) = (at.cast::<f32>().read_unaligned(), read::<i8>(at.add(4), len));
                // So the greatest element comes back exactly, and none is greater.
                const { assert!(STEPS * (1.0 / STEPS) == 1.0) };
                for i in 0..BLOCK {
                    let code = i32::from(codes[i]);
                    let special = if code == NOT_A_NUMBER { f32::NAN } else { f32::INFINITY.copysign(code as f32) };
                    values[i] = if code.abs() < INFINITE { code as f32 * (1.0 / STEPS) * scale } else { special };
                }
            }
        }
    }
    values
}

/// The only NaN that may be stored is the canonical one.
#[inline(always)]
unsafe fn store(at: *mut u8, form: Option<Compression>, values: &Block, len: usize) {
    // SAFETY: the caller vouches for a block of `len` elements.
    unsafe {
        match form {
            None => write(at, values, len),
            Some(Compression::Bf16) => {
                let mut halves = [0; BLOCK];
                for i in 0..BLOCK {
                    let (sign, magnitude) = (values[i].to_bits() & SIGN, values[i].to_bits() & !SIGN);
                    let magnitude = if magnitude < INFINITY { magnitude.min(BF16_MAX) } else { magnitude };
                    halves[i] = (round_to_bf16(f32::from_bits(sign | magnitude)) >> 16) as u16;
                }
                write(at, &halves, len);
            }
            Some(Compression::Int8) => {
                // A sum with this has its nearest integer in its low bits.
                const ROUNDER: f32 = (3 << 22) as f32;
                let (scale, mut codes) = (f32::from_bits(greatest(values, INFINITY)), [0; BLOCK]);
                // The reciprocal of a scale need not be in range.
                let divisor = if scale > 0.0 { scale } else { 1.0 };
                for i in 0..BLOCK {
                    let value = values[i];
                    let nearest = (value / divisor * STEPS + ROUNDER).to_bits() as i32;
                    let infinite = if value < 0.0 { -INFINITE } else { INFINITE };
                    let special = if value.is_nan() { NOT_A_NUMBER } else { infinite };
                    codes[i] = (if value.is_finite() { nearest } else { special }) as i8;
                }
                at.cast::<f32>().write_unaligned(scale);
                write(at.add(4), &codes, len);
            }
        }
    }
}

#[inline(always)]
unsafe fn read<T: Copy + Default>(at: *const u8, len: usize) -> [T; BLOCK] {
    // SAFETY: the caller vouches for `len` numbers, which are at most a block.
    unsafe {
        if len == BLOCK {
            return at.cast::<[T; BLOCK]>().read_unaligned();
        }
        let mut items = [T::default(); BLOCK];
        copy_nonoverlapping(at, items.as_mut_ptr().cast(), len * size_of::<T>());
        items
    }
}

#[inline(always)]
unsafe fn write<T: Copy>(at: *mut u8, items: &[T; BLOCK], len: usize) {
    // SAFETY: the caller vouches for `len` numbers, which are at most a block.
    unsafe {
        if len == BLOCK {
            return at.cast::<[T; BLOCK]>().write_unaligned(*items);
        }
        copy_nonoverlapping(items.as_ptr().cast(), at, len * size_of::<T>());
    }
}
