//! The rules again, one element at a time, sharing no code with the kernels.

use std::cmp::Ordering;

use half::{bf16, f16};
use muster_api::{Dtype, Dtype::*, Reduction, Reduction::*};

fn bits(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

fn integer(dtype: Dtype, bits: u64) -> i128 {
    match dtype {
        I8 => (bits as i8).into(),
        I16 => (bits as i16).into(),
        I32 => (bits as i32).into(),
        I64 => (bits as i64).into(),
        Bool => (bits != 0).into(),
        _ => i128::from(bits) % (1 << (8 * dtype.size())),
    }
}

fn float(dtype: Dtype, bits: u64) -> f64 {
    match dtype {
        F16 => f16::from_bits(bits as u16).to_f64_const(),
        Bf16 => bf16::from_bits(bits as u16).to_f64_const(),
        F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

pub fn float_bits(dtype: Dtype, value: f64) -> u64 {
    match (dtype, value.is_nan()) {
        (F16, true) => 0x7e00,
        (Bf16, true) => 0x7fc0,
        (F32, true) => 0x7fc0_0000,
        (_, true) => 0x7ff8 << 48,
        (F16, _) => f16::from_f32_const(value as f32).to_bits().into(),
        (Bf16, _) => bf16::from_f32_const(value as f32).to_bits().into(),
        (F32, _) => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// The type of each part of a complex number, or else the type itself.
pub fn part(dtype: Dtype) -> Dtype {
    match dtype {
        ComplexF32 => F32,
        ComplexF64 => F64,
        _ => dtype,
    }
}

pub fn is_float(dtype: Dtype) -> bool {
    matches!(part(dtype), F16 | Bf16 | F32 | F64)
}

fn extreme(dtype: Dtype, reduction: Reduction, elements: &[&[u8]]) -> Vec<u8> {
    let size = dtype.size() as usize;
    let index = |element: &[u8]| if reduction.is_located() { bits(&element[8..]) as i64 } else { 0 };
    let direct = |order: Ordering| if matches!(reduction, Min | MinLoc) { order } else { order.reverse() };
    let compare = |a: u64, b: u64| match (float(dtype, a), float(dtype, b)) {
        _ if !is_float(dtype) => direct(integer(dtype, a).cmp(&integer(dtype, b))),
        (a, b) if a.is_nan() || b.is_nan() => b.is_nan().cmp(&a.is_nan()),
        (a, b) => direct(a.total_cmp(&b)),
    };
    let best = elements.iter().min_by(|a, b| compare(bits(&a[..size]), bits(&b[..size])).then(index(a).cmp(&index(b))));
    let (value, index) = (bits(&best.unwrap()[..size]), index(best.unwrap()));
    let value = if is_float(dtype) { float_bits(dtype, float(dtype, value)) } else { integer(dtype, value) as u64 };
    let mut out = value.to_le_bytes()[..size].to_vec();
    if reduction.is_located() {
        out.resize(8, 0);
        out.extend(index.to_le_bytes());
    }
    out
}

fn integers(dtype: Dtype, reduction: Reduction, elements: &[&[u8]], terms: u32) -> Vec<u8> {
    let values = || elements.iter().map(|element| integer(dtype, bits(element)));
    let result = match reduction {
        Sum if dtype == Bool => values().max().unwrap(),
        Sum => values().sum(),
        Avg => values().sum::<i128>() / i128::from(terms),
        Prod => values().fold(1, i128::wrapping_mul),
        Land => values().all(|value| value != 0).into(),
        Lor => values().any(|value| value != 0).into(),
        Lxor => values().filter(|&value| value != 0).count() as i128 % 2,
        Band => values().fold(-1, |a, b| a & b),
        Bor => values().fold(0, |a, b| a | b),
        Bxor => values().fold(0, |a, b| a ^ b),
        _ => unreachable!(),
    };
    result.to_le_bytes()[..dtype.size() as usize].to_vec()
}

fn floats(dtype: Dtype, reduction: Reduction, elements: &[&[u8]], terms: u32) -> Vec<u8> {
    let (part, size) = (part(dtype), part(dtype).size() as usize);
    // f64 has over twice the digits of f32, so rounding its result again gives exactly the f32 operation.
    let round = |value: f64| if part == F64 { value } else { f64::from(value as f32) };
    let values = elements.iter().map(|element| element.chunks(size).map(|x| float(part, bits(x))).collect::<Vec<_>>());
    let result = values.reduce(|a, b| match (reduction, &a[..], &b[..]) {
        (Prod, &[a], &[b]) => vec![round(a * b)],
        (Prod, &[a, b], &[c, d]) => vec![round(round(a * c) - round(b * d)), round(round(a * d) + round(b * c))],
        _ => a.iter().zip(&b).map(|(a, b)| round(a + b)).collect(),
    });
    let divisor = if reduction == Avg { round(terms.into()) } else { 1.0 };
    result.unwrap().iter().flat_map(|x| float_bits(part, round(x / divisor)).to_le_bytes()[..size].to_vec()).collect()
}

pub fn fold(dtype: Dtype, reduction: Reduction, inputs: &[&[u8]], terms: Option<u32>) -> Vec<u8> {
    let size = dtype.element_size(Some(reduction)) as usize;
    let element = |i: usize| {
        let elements: Vec<_> = inputs.iter().map(|input| &input[i * size..][..size]).collect();
        match reduction {
            Min | Max | MinLoc | MaxLoc => extreme(dtype, reduction, &elements),
            _ if is_float(dtype) => floats(dtype, reduction, &elements, terms.unwrap_or(1)),
            _ => integers(dtype, reduction, &elements, terms.unwrap_or(1)),
        }
    };
    (0..inputs[0].len() / size).flat_map(element).collect()
}
