//! Muster's arithmetic: SIMD kernels and their rules, which `docs/reference/arithmetic.md` states.
//!
//! A result has the same bits whatever the instruction set, and wherever the element lies in its buffer.

mod compress;
mod float_mode;
mod format;
mod isa;
mod number;
mod pass;
mod rule;
mod table;
#[cfg(test)]
mod tests;

use std::array;
use std::sync::LazyLock;

use muster_api::{Dtype, Reduction, Result};
use strum::VariantArray;

pub use crate::compress::{Codec, Term};
use crate::float_mode::DefaultMode;
use crate::isa::Isa;
use crate::pass::Pass;

/// Every kernel, by the numbers of its dtype and reduction, which count from 1. The refused pairs are never read.
static KERNELS: LazyLock<[[Kernel; Reduction::VARIANTS.len()]; Dtype::VARIANTS.len()]> = LazyLock::new(|| {
    let isa = Isa::best();
    array::from_fn(|d| array::from_fn(|r| Kernel::with_isa(isa, Dtype::VARIANTS[d], Reduction::VARIANTS[r])))
});

/// One reduction on one dtype, in the fastest instruction set of this CPU.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    partial: Pass,
    complete: Pass,
    /// A power of two.
    element_size: u8,
    is_float: bool,
}

impl Kernel {
    /// Chooses the kernel, or refuses a reduction that has no meaning on `dtype`.
    #[inline]
    pub fn new(dtype: Dtype, reduction: Reduction) -> Result<Kernel> {
        reduction.check(dtype)?;
        Ok(KERNELS[dtype as usize - 1][reduction as usize - 1])
    }

    fn with_isa(isa: Isa, dtype: Dtype, reduction: Reduction) -> Kernel {
        let complete = table::select(isa, dtype, reduction);
        Kernel {
            partial: if reduction == Reduction::Avg { table::select(isa, dtype, Reduction::Sum) } else { complete },
            complete,
            element_size: dtype.element_size(Some(reduction)) as u8,
            is_float: !dtype.is_integer() && dtype != Dtype::Bool,
        }
    }

    /// Sets each element of `out` to the left fold of that element of `inputs`, in their order.
    ///
    /// `terms` is `Some(n)` if this completes a result to which `n` ranks contributed: an average then divides by
    /// `n` (by 1 if that is 0). With `None` it only sums, which may wrap: an exact average of integers takes all its
    /// terms in one call. Bytes past the last whole element are left alone, and so is all of `out` if there are no
    /// inputs.
    ///
    /// # Safety
    /// `out` is writable and each input is readable for `bytes` bytes; none need be aligned. Each input is either
    /// equal to `out` or disjoint from it. If another process writes to them meanwhile, only the values suffer.
    #[inline]
    pub unsafe fn fold(&self, out: *mut u8, inputs: &[*const u8], bytes: usize, terms: Option<u32>) {
        // The loops take a complex number for two elements, so they cannot see that one is cut in half.
        let bytes = bytes & !(usize::from(self.element_size) - 1);
        let pass = if terms.is_some() { self.complete } else { self.partial };
        let _mode = self.is_float.then(DefaultMode::enter);
        // SAFETY: the caller vouches for the memory, and the `Isa` that chose `pass` for the CPU.
        unsafe { pass(out, inputs, bytes, terms.unwrap_or(1).max(1)) }
    }
}
