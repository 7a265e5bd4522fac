//! Instruction sets: which ones this CPU has, and the loop compiled for each.

use crate::pass::{Pass, pass};
use crate::rule::Rule;

/// An instruction set. Only [`Isa::available`] makes one, so holding it proves that the CPU has it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Isa(Level);

#[derive(Clone, Copy, Debug)]
enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl Isa {
    /// Every instruction set of this CPU, fastest first.
    pub(crate) fn available() -> impl Iterator<Item = Isa> {
        #[cfg(target_arch = "x86_64")]
        let levels = {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("f16c");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            [(Level::Avx512, avx512), (Level::Avx2, avx2), (Level::Portable, true)]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let levels = [(Level::Portable, true)];
        levels.into_iter().filter_map(|(level, present)| present.then_some(Isa(level)))
    }

    /// The fastest instruction set of this CPU.
    pub(crate) fn best() -> Isa {
        Isa::available().next().unwrap_or(Isa(Level::Portable))
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn has_avx2(self) -> bool {
        !matches!(self.0, Level::Portable)
    }

    /// The loop for `R` that takes `N` elements at a step.
    pub(crate) fn pass<R: Rule, const N: usize>(self) -> Pass {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => avx512::<R, N>,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => avx2::<R, N>,
            Level::Portable => portable::<R, N>,
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,f16c")]
unsafe fn avx512<R: Rule, const N: usize>(out: *mut u8, inputs: &[*const u8], bytes: usize, terms: u32) {
    // SAFETY: the caller keeps the contract of `Pass`, and F16C is enabled.
    unsafe { pass::<R, N, true>(out, inputs, bytes, terms) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn avx2<R: Rule, const N: usize>(out: *mut u8, inputs: &[*const u8], bytes: usize, terms: u32) {
    // SAFETY: the caller keeps the contract of `Pass`, and F16C is enabled.
    unsafe { pass::<R, N, true>(out, inputs, bytes, terms) }
}

/// The loop for any CPU. Rare rules have no other, which saves compile time.
pub(crate) unsafe fn portable<R: Rule, const N: usize>(out: *mut u8, inputs: &[*const u8], bytes: usize, terms: u32) {
    // SAFETY: the caller keeps the contract of `Pass`.
    unsafe { pass::<R, N, false>(out, inputs, bytes, terms) }
}
