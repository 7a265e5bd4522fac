//! Sums of f32 whose terms, or whose result, are compressed for the network.
//!
//! | Form | A block of up to 64 elements |
//! |---|---|
//! | bf16 | each element's nearest bf16, which is finite if the element is |
//! | int8 | the greatest finite magnitude as an f32, then a byte for each element: so many 126ths of that |
//!
//! The three bytes beyond ±126 are the infinities and NaN, so those spoil none of their neighbours.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod block;

use muster_api::{Compression, Reduction, Signature};

pub use self::block::Term;
use self::block::{BLOCK, fold_block};
use crate::{float_mode::DefaultMode, isa::Isa};

/// The arithmetic of one compressed operation.
#[derive(Clone, Copy, Debug)]
pub struct Codec {
    compression: Compression,
    averages: bool,
    pub(crate) isa: Isa,
}

impl Codec {
    /// The bytes in a block before compression. A buffer that is cut only between blocks gives the same result
    /// however it is cut.
    pub const BLOCK_BYTES: u64 = block::BLOCK_BYTES;

    /// Present if the signature asks for compression.
    pub fn of(signature: &Signature) -> Option<Codec> {
        let averages = signature.reduction == Some(Reduction::Avg);
        signature.compression.map(|compression| Codec { compression, averages, isa: Isa::best() })
    }

    /// The form of a value that is compressed or is not.
    #[inline]
    pub fn form(&self, is_compressed: bool) -> Option<Compression> {
        is_compressed.then_some(self.compression)
    }

    /// What `bytes` of f32 take in a form.
    #[inline]
    pub fn size(form: Option<Compression>, bytes: u64) -> u64 {
        block::size(form, bytes)
    }

    /// As [`Kernel::fold`](crate::Kernel::fold) for `count` elements, each buffer in its own form. One input is
    /// just converted.
    ///
    /// # Safety
    /// `out` is writable and each input is readable for the [size](Codec::size) of `count` elements in its form. If
    /// they overlap, or another process writes to them meanwhile, only the values suffer.
    pub unsafe fn fold(&self, out: (*mut u8, Option<Compression>), inputs: &[Term], count: usize, terms: Option<u32>) {
        if inputs.is_empty() {
            return;
        }
        let divisor = terms.filter(|_| self.averages).map(|terms| terms.max(1) as f32);
        let _mode = DefaultMode::enter();
        // SAFETY: the caller vouches for the memory, and the `Isa` for the CPU.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if self.isa.has_avx2() {
                return avx2::fold(out, inputs, count, divisor);
            }
            for block in 0..count.div_ceil(BLOCK) {
                fold_block(out, inputs, block, BLOCK.min(count - block * BLOCK), divisor);
            }
        }
    }
}
