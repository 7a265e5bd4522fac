//! Every test runs every instruction set that this CPU has.

mod reference;

use half::{bf16, f16};
use muster_api::{Compression, Count, Dtype, Dtype::*, Kind, Reduction, Reduction::*, Signature};
use rand::prelude::*;
use strum::VariantArray;

use crate::float_mode::register;
use crate::isa::Isa;
use crate::{Codec, Kernel};

/// Random elements. With `special`, about one in that many is an edge case, NaNs with any payload among them.
fn random(rng: &mut StdRng, dtype: Dtype, reduction: Reduction, count: usize, special: u32) -> Vec<u8> {
    let part = reference::part(dtype);
    let size = part.size() as usize;
    let sign = 1u64 << (8 * size - 1);
    let mut bytes = Vec::new();
    for _ in 0..count * (dtype.size() / part.size()) as usize {
        let any = rng.random::<u64>();
        let bits = match (reference::is_float(dtype), rng.random_ratio(1, special)) {
            (true, true) => {
                let (infinity, one) = (reference::float_bits(part, f64::INFINITY), reference::float_bits(part, 1.0));
                let edges = [0, 0, 1, one, infinity - 1, infinity, infinity + 1, infinity | any, any];
                edges.choose(rng).unwrap() | any & sign
            }
            (true, false) => reference::float_bits(part, rng.random_range(-2.0..2.0)),
            (false, true) => *[0, 0, 1, sign, sign - 1, u64::MAX].choose(rng).unwrap(),
            (false, false) => any,
        };
        bytes.extend(&bits.to_le_bytes()[..size]);
        if reduction.is_located() {
            bytes.extend((size..8).map(|_| rng.random::<u8>()));
            bytes.extend([i64::MIN, -1, 0, 1, 2, 1 << 40, i64::MAX].choose(rng).unwrap().to_le_bytes());
        }
    }
    bytes
}

/// Folds misaligned buffers with a ragged tail, and compares all memory, so that a stray write shows too.
fn check(rng: &mut StdRng, dtype: Dtype, reduction: Reduction, count: usize, inputs: usize) {
    let size = dtype.element_size(Some(reduction)) as usize;
    let bytes = count * size + rng.random_range(0..size);
    let special = *[1, 4, 200].choose(rng).unwrap();
    let terms = *[None, Some(inputs as u32), Some(300), Some(u32::MAX)].choose(rng).unwrap();
    let mut memory = Vec::new();
    let mut starts = Vec::new();
    for _ in 0..=inputs {
        memory.extend((0..rng.random_range(1..=64)).map(|_| 0xa5));
        starts.push(memory.len());
        memory.extend(random(rng, dtype, reduction, count + 1, special));
    }
    let out = starts.pop().unwrap();
    for _ in 0..rng.random_range(0..3) {
        *starts.choose_mut(rng).unwrap() = out;
    }
    let slices: Vec<_> = starts.iter().map(|&start| &memory[start..][..bytes]).collect();
    let mut expected = memory.clone();
    expected[out..][..count * size].copy_from_slice(&reference::fold(dtype, reduction, &slices, terms));

    let each = Isa::available().map(|isa| (Some(isa), Kernel::with_isa(isa, dtype, reduction)));
    for (isa, kernel) in each.chain([(None, Kernel::new(dtype, reduction).unwrap())]) {
        let mut actual = memory.clone();
        let base = actual.as_mut_ptr();
        let pointers: Vec<_> = starts.iter().map(|&start| base.wrapping_add(start).cast_const()).collect();
        // SAFETY: each buffer has `count + 1` elements, and they are equal or disjoint.
        unsafe { kernel.fold(base.add(out), &pointers, bytes, terms) };
        let wrong = actual.iter().zip(&expected).position(|(a, b)| a != b).map(|at| at as isize - out as isize);
        assert_eq!(wrong, None, "{isa:?}: {reduction} of {inputs} x {count} x {dtype}, terms {terms:?}");
    }
}

/// Asserts the fold of one value from each input, repeated so that it meets every length of step.
#[track_caller]
fn assert_fold<const N: usize>(
    dtype: Dtype,
    reduction: Reduction,
    values: &[[u8; N]],
    terms: Option<u32>,
    expected: [u8; N],
) {
    const COUNT: usize = 64 + 4 + 1;
    let inputs: Vec<_> = values.iter().map(|value| value.repeat(COUNT)).collect();
    let pointers: Vec<_> = inputs.iter().map(|input| input.as_ptr()).collect();
    for isa in Isa::available() {
        let mut out = vec![0xa5; N * COUNT];
        // SAFETY: all buffers have this length, and are disjoint.
        unsafe { Kernel::with_isa(isa, dtype, reduction).fold(out.as_mut_ptr(), &pointers, out.len(), terms) };
        assert_eq!(out, expected.repeat(COUNT), "{isa:?}");
    }
}

fn located(value: f32, padding: u8, index: i64) -> [u8; 16] {
    [&value.to_le_bytes()[..], &[padding; 4], &index.to_le_bytes()].concat().try_into().unwrap()
}

#[test]
fn every_dtype_and_reduction_matches_the_reference_or_is_refused() {
    let mut rng = StdRng::seed_from_u64(1);
    for &dtype in Dtype::VARIANTS {
        for &reduction in Reduction::VARIANTS {
            assert_eq!(Kernel::new(dtype, reduction).is_ok(), reduction.check(dtype).is_ok());
            if reduction.check(dtype).is_err() {
                continue;
            }
            for count in [0, 1, 2, 3, 4, 5, 8, 15, 16, 17, 31, 32, 33, 63, 64, 71, 135, 263] {
                for inputs in [1, 2, 3, rng.random_range(4..10)] {
                    check(&mut rng, dtype, reduction, count, inputs);
                }
            }
            check(&mut rng, dtype, reduction, 71, 64);
            check(&mut rng, dtype, reduction, 2053, 2);
            check(&mut rng, dtype, reduction, 2125, 11);
        }
    }
}

#[test]
fn every_half_precision_value_matches_the_reference() {
    let mut rng = StdRng::seed_from_u64(2);
    let all: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    for dtype in [F16, Bf16] {
        for reduction in [Sum, Prod, Avg, Min, Max] {
            let other = random(&mut rng, dtype, reduction, all.len() / 2, 4);
            let expected = reference::fold(dtype, reduction, &[&all, &other], Some(3));
            for isa in Isa::available() {
                let (kernel, mut out) = (Kernel::with_isa(isa, dtype, reduction), vec![0; all.len()]);
                // SAFETY: all buffers have this length, and are disjoint.
                unsafe { kernel.fold(out.as_mut_ptr(), &[all.as_ptr(), other.as_ptr()], all.len(), Some(3)) };
                assert!(out == expected, "{isa:?}: {reduction} of {dtype}");
            }
        }
    }
}

#[test]
fn half_precision_rounds_once() {
    let brain = |value| bf16::from_f32(value).to_le_bytes();
    assert_fold(Bf16, Sum, &[256., 1., 1., 1., 1., 1., 1., 1., 1.].map(brain), None, brain(264.));
    assert_fold(Bf16, Sum, &[256., 1.].map(brain), None, brain(256.));
    assert_fold(Bf16, Sum, &[258., 1.].map(brain), None, brain(260.));
    let half = |value| f16::from_f32(value).to_le_bytes();
    assert_fold(F16, Sum, &[2048., 1., 1.].map(half), None, half(2050.));
    assert_fold(F16, Avg, &[65504., 65504.].map(half), Some(2), half(65504.));
}

#[test]
fn floats_are_summed_from_the_left() {
    assert_fold(F32, Sum, &[1., 1e30, -1e30].map(f32::to_le_bytes), None, 0f32.to_le_bytes());
    assert_fold(F32, Sum, &[1e30, -1e30, 1.].map(f32::to_le_bytes), None, 1f32.to_le_bytes());
    assert_fold(F32, Sum, &[-0., -0.].map(f32::to_le_bytes), None, (-0f32).to_le_bytes());
}

#[test]
fn unsigned_integers_compare_as_unsigned() {
    assert_fold(U64, Min, &[0, u64::MAX].map(u64::to_le_bytes), None, [0; 8]);
    assert_fold(U64, Max, &[0, u64::MAX].map(u64::to_le_bytes), None, [0xff; 8]);
}

#[test]
fn an_integer_average_wraps_and_then_divides_toward_zero() {
    assert_fold(I32, Avg, &[-3, -4].map(i32::to_le_bytes), Some(2), (-3i32).to_le_bytes());
    assert_fold(U8, Avg, &[[200], [100]], Some(2), [150]);
    assert_fold(
        I64,
        Avg,
        &[i64::MIN, i64::MIN, i64::MIN + 1].map(i64::to_le_bytes),
        Some(3),
        (-i64::MAX).to_le_bytes(),
    );
    assert_fold(U64, Avg, &[u64::MAX; 3].map(u64::to_le_bytes), Some(3), u64::MAX.to_le_bytes());
    assert_fold(U8, Avg, &[[200], [100]], None, [44]);
    assert_fold(U8, Avg, &[[255]], Some(300), [0]);
    assert_fold(U8, Avg, &[[255]], Some(0), [255]);
}

#[test]
fn any_nan_gives_the_canonical_nan() {
    let (odd, one, nan) = (0xff80_0123u32.to_le_bytes(), 1f32.to_le_bytes(), 0x7fc0_0000u32.to_le_bytes());
    for reduction in [Sum, Prod, Avg, Min, Max] {
        for values in [&[odd][..], &[odd, one, one], &[one, odd, one], &[one, one, odd]] {
            assert_fold(F32, reduction, values, Some(3), nan);
        }
    }
    assert_fold(F32, Sum, &[f32::INFINITY, f32::NEG_INFINITY].map(f32::to_le_bytes), None, nan);
}

#[test]
fn negative_zero_is_below_positive_zero() {
    for values in [[0., -0.], [-0., 0.]] {
        assert_fold(F64, Min, &values.map(f64::to_le_bytes), None, (-0f64).to_le_bytes());
        assert_fold(F64, Max, &values.map(f64::to_le_bytes), None, 0f64.to_le_bytes());
    }
}

#[test]
fn truth_is_zero_or_one_even_from_a_single_input() {
    for reduction in [Land, Lor, Lxor] {
        assert_fold(U16, reduction, &[[0, 2]], None, [1, 0]);
    }
    assert_fold(Bool, Band, &[[2], [4]], None, [1]);
    assert_fold(Bool, Bxor, &[[2], [4]], None, [0]);
    assert_fold(Bool, Sum, &[[128], [128]], None, [1]);
}

#[test]
fn a_located_tie_goes_to_the_lowest_index_and_nan_wins() {
    let nan = f32::from_bits(0x7fc0_0000);
    for reduction in [MinLoc, MaxLoc] {
        assert_fold(F32, reduction, &[located(1., 7, 5), located(1., 9, -2)], None, located(1., 0, -2));
        let values = [located(nan, 7, 8), located(1., 7, 0), located(-nan, 7, 4)];
        assert_fold(F32, reduction, &values, None, located(nan, 0, 4));
    }
    assert_fold(F32, MinLoc, &[located(0., 7, 0), located(-0., 7, 1)], None, located(-0., 0, 1));
}

#[test]
fn a_caller_that_flushes_subnormals_gets_the_same_bits_and_keeps_its_mode() {
    let flushing = register::DEFAULT | if cfg!(target_arch = "x86_64") { 0x8040 } else { 1 << 24 };
    // SAFETY: this thread does no float arithmetic outside the fold until the mode is put back.
    unsafe { register::write(flushing) };
    assert_fold(F32, Sum, &[1, 2].map(u32::to_le_bytes), None, 3u32.to_le_bytes());
    let after = register::read();
    // SAFETY: this is the mode that Rust assumes.
    unsafe { register::write(register::DEFAULT) };
    assert_eq!(after, flushing);
}

#[test]
fn compressed_sums_have_the_same_bits_on_every_instruction_set() {
    let mut rng = StdRng::seed_from_u64(9);
    for (&compression, count) in Compression::VARIANTS.iter().flat_map(|form| [(form, 37), (form, 6001)]) {
        let signature = Signature::new(Kind::Allreduce, F32, Count(count as u64));
        let signature = Signature { reduction: Some(Avg), compression: Some(compression), ..signature };
        let ([own, other], form) = ([(); 2].map(|()| random(&mut rng, F32, Sum, count, 50)), Some(compression));
        let results = Isa::available().map(|isa| {
            let mut codec = Codec::of(&signature).unwrap();
            codec.isa = isa;
            let (mut sent, mut sums) = (vec![0; Codec::size(form, own.len() as u64) as usize], vec![0; own.len()]);
            // SAFETY: each buffer has `count` elements in its form.
            unsafe {
                codec.fold((sent.as_mut_ptr(), form), &[(other.as_ptr(), None)], count, None);
                codec.fold((sums.as_mut_ptr(), None), &[(own.as_ptr(), None), (sent.as_ptr(), form)], count, Some(3));
            }
            (sent, sums)
        });
        let results: Vec<_> = results.collect();
        assert!(results.iter().all(|result| *result == results[0]), "{compression} of {count}");
    }
}
