//! `docs/reference/arithmetic.md`, written out for one element at a time. It shares no code with the kernels.

use std::cmp::Ordering;

use muster::{
    Dtype::{self, *},
    Reduction::{self, *},
    bf16, f16,
};

#[derive(Clone, Copy, Debug)]
enum Value {
    Integer(i128),
    Float(f64),
    Complex(f64, f64),
}

/// A value, and the index that `minloc` and `maxloc` carry with it.
#[derive(Clone, Copy, Debug)]
pub struct Element(Value, i64);

/// Cuts a number down to what `dtype` holds.
fn wrap(number: i128, dtype: Dtype) -> i128 {
    let spare = 128 - 8 * dtype.size();
    match dtype {
        I8 | I16 | I32 | I64 => number << spare >> spare,
        _ => ((number as u128) << spare >> spare) as i128,
    }
}

impl Element {
    /// An input. Float sums and products of up to nine are exact, so their order does not matter.
    pub fn random(dtype: Dtype, reduction: Reduction, bits: u64) -> Element {
        let pick = |choices: &[f64]| choices[(bits >> 8) as usize % choices.len()];
        let small = |shift: u32| ((bits >> shift) % 17) as f64 - 8.0;
        let value = match (dtype, reduction) {
            (ComplexF32 | ComplexF64, Prod) => {
                // No product of these has a part that is zero, whose sign would depend on the order.
                let ((real, imaginary), sign) =
                    ([(2., 1.), (3., 2.), (4., 1.)][(bits >> 32) as usize % 3], pick(&[1., -1.]));
                Value::Complex(sign * real, sign * imaginary)
            }
            (ComplexF32 | ComplexF64, _) => Value::Complex(small(8), small(32)),
            (F16 | Bf16 | F32 | F64, Prod) => Value::Float(pick(&[1., -1., 2., -2., 0.5, -0.5])),
            (F16 | Bf16 | F32 | F64, Sum | Avg) => Value::Float(small(8)),
            (F16 | Bf16 | F32 | F64, _) if bits.is_multiple_of(23) => Value::Float(f64::NAN),
            (F16 | Bf16 | F32 | F64, _) => Value::Float(pick(&[0., -0., 0., -0., 1.5, -3., 7., f64::INFINITY])),
            (Bool, _) => Value::Integer(pick(&[0., 0., 1., 2., 255.]) as i128),
            (_, Land | Lor | Lxor) if bits % 5 < 2 => Value::Integer(0),
            (_, MinLoc | MaxLoc) => Value::Integer(wrap(small(8) as i128 / 3, dtype)),
            (_, Prod) => Value::Integer(wrap(i128::from(bits | 1), dtype)),
            _ => Value::Integer(wrap(bits.into(), dtype)),
        };
        Element(value, (bits >> 44) as i64 - 1000)
    }

    /// Reduces `terms`, from left to right.
    pub fn reduce(dtype: Dtype, reduction: Reduction, terms: impl ExactSizeIterator<Item = Element>) -> Element {
        let reduction = match (dtype, reduction) {
            (Bool, Sum | Bor) => Lor,
            (Bool, Prod | Band) => Land,
            (Bool, Bxor) => Lxor,
            _ => reduction,
        };
        let is_logical = dtype == Bool || matches!(reduction, Land | Lor | Lxor);
        let count = terms.len();
        let terms = terms.map(|term| match term {
            Element(Value::Integer(number), index) if is_logical => {
                Element(Value::Integer((number != 0).into()), index)
            }
            _ => term,
        });
        let Element(value, index) = terms.reduce(|a, b| a.combine(b, dtype, reduction)).unwrap();
        let value = match value {
            _ if reduction != Avg => value,
            Value::Integer(sum) => Value::Integer(sum / count as i128),
            Value::Float(sum) => Value::Float(sum / count as f64),
            Value::Complex(real, imaginary) => Value::Complex(real / count as f64, imaginary / count as f64),
        };
        Element(value, index)
    }

    fn combine(self, other: Element, dtype: Dtype, reduction: Reduction) -> Element {
        use Value::*;
        let value = match (self.0, other.0, reduction) {
            (_, _, Min | Max | MinLoc | MaxLoc) => return self.better(other, matches!(reduction, Max | MaxLoc)),
            (Integer(a), Integer(b), Sum) => Integer(wrap(a + b, dtype)),
            (Integer(a), Integer(b), Avg) => Integer(a + b),
            (Integer(a), Integer(b), Prod) => Integer(wrap(a.wrapping_mul(b), dtype)),
            (Integer(a), Integer(b), Land | Band) => Integer(a & b),
            (Integer(a), Integer(b), Lor | Bor) => Integer(a | b),
            (Integer(a), Integer(b), Lxor | Bxor) => Integer(a ^ b),
            (Float(a), Float(b), Sum | Avg) => Float(a + b),
            (Float(a), Float(b), Prod) => Float(a * b),
            (Complex(a, b), Complex(c, d), Sum | Avg) => Complex(a + c, b + d),
            (Complex(a, b), Complex(c, d), Prod) => Complex(a * c - b * d, a * d + b * c),
            _ => panic!("{dtype} has no {reduction}"),
        };
        Element(value, 0)
    }

    fn better(self, other: Element, greatest: bool) -> Element {
        let directed = |order: Ordering| if greatest { order.reverse() } else { order };
        let order = match (self.0, other.0) {
            (Value::Float(a), Value::Float(b)) if a.is_nan() || b.is_nan() => b.is_nan().cmp(&a.is_nan()),
            (Value::Float(a), Value::Float(b)) => directed(a.total_cmp(&b)),
            (Value::Integer(a), Value::Integer(b)) => directed(a.cmp(&b)),
            _ => panic!("complex numbers have no order"),
        };
        if order.then(self.1.cmp(&other.1)).is_le() { self } else { other }
    }

    /// Appends its bytes, with `padding` between a value and its index.
    pub fn store(self, dtype: Dtype, reduction: Reduction, padding: u8, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        let mut float = |value: f64| match dtype {
            F16 => bytes.extend(f16::from_f32(value as f32).to_le_bytes()),
            Bf16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
            F32 | ComplexF32 => bytes.extend((value as f32).to_le_bytes()),
            _ => bytes.extend(value.to_le_bytes()),
        };
        match self.0 {
            Value::Float(value) => float(value),
            Value::Complex(real, imaginary) => [real, imaginary].into_iter().for_each(float),
            Value::Integer(number) => bytes.extend(&number.to_le_bytes()[..dtype.size() as usize]),
        }
        if reduction.is_located() {
            bytes.resize(start + 8, padding);
            bytes.extend(self.1.to_le_bytes());
        }
    }
}
