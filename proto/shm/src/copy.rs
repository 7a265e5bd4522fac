//! Bulk copies.
//!
//! The C library copies a slab with `rep movsb`, which takes whole lines from other cores without reading them. Between
//! distant cores that is twice as fast as vector moves. But on AMD's Zen 3 and 4 it runs several times slower when the
//! target lies a few bytes further into its page than the source, as a large `malloc` does beside a page-aligned arena.

use std::ptr;

/// Shorter copies never reach the slow instruction.
#[cfg(target_arch = "x86_64")]
const BULK: usize = 2048;

/// A target that is less than this further into its page than the source may be slow.
#[cfg(target_arch = "x86_64")]
const CLOSE_BEHIND: usize = 64;

/// What kind of memory is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Private,
    /// Other cores have read it, and will again.
    Shared,
    /// It will have left the cache before anybody reads it. The bytes go to memory without displacing others, and
    /// without the target being read first.
    PastCache,
}

/// Copies like `ptr::copy`.
///
/// # Safety
/// `source` is readable and `target` writable for `len` bytes.
#[inline]
pub(crate) unsafe fn copy(source: *const u8, target: *mut u8, len: usize, kind: Target) {
    #[cfg(target_arch = "x86_64")]
    if len >= BULK
        && (kind != Target::Shared || (1..CLOSE_BEHIND).contains(&(target.addr().wrapping_sub(source.addr()) % 4096)))
        && source.addr().abs_diff(target.addr()) >= len
        && is_x86_feature_detected!("avx2")
    {
        // SAFETY: the caller's promise; the two do not overlap, and the processor has AVX2.
        return unsafe {
            if kind == Target::PastCache {
                avx2::<true>(source, target, len)
            } else {
                avx2::<false>(source, target, len)
            }
        };
    }
    let _ = kind;
    // SAFETY: the caller's promise.
    unsafe { ptr::copy(source, target, len) }
}

/// # Safety
/// As for [`copy`], with no overlap and `len` at least [`BULK`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn avx2<const PAST_CACHE: bool>(source: *const u8, target: *mut u8, len: usize) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256};

    const STEP: usize = 4 * size_of::<__m256i>();
    let head = target.addr().wrapping_neg() % 64;
    let end = head + (len - head) / STEP * STEP;
    // SAFETY: every access lies below `len`, and the vector stores start on a cache line.
    unsafe {
        ptr::copy_nonoverlapping(source, target, head);
        for at in (head..end).step_by(STEP) {
            let (from, to) = (source.add(at).cast::<__m256i>(), target.add(at).cast::<__m256i>());
            let vectors = [0, 1, 2, 3].map(|index| _mm256_loadu_si256(from.add(index)));
            for (index, vector) in vectors.into_iter().enumerate() {
                if PAST_CACHE {
                    _mm256_stream_si256(to.add(index), vector)
                } else {
                    _mm256_store_si256(to.add(index), vector)
                }
            }
        }
        ptr::copy_nonoverlapping(source.add(end), target.add(end), len - end);
    }
    if PAST_CACHE {
        // Such stores are not ordered before a later watermark otherwise.
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_alignment_is_copied_and_nothing_beside_it() {
        let source: Vec<u8> = (0..6000_u32).map(|index| (index % 251) as u8 + 1).collect();
        let kinds = [Target::Private, Target::Shared, Target::PastCache];
        for (len, kind) in
            [0, 1, 2047, 2048, 2049, 2175, 5000].into_iter().flat_map(|len| kinds.map(|kind| (len, kind)))
        {
            for (from, to) in (0..70).map(|shift| (shift * 7 % 64, shift)) {
                let mut target = vec![0; 6000];
                // SAFETY: both have room.
                unsafe { copy(source[from..].as_ptr(), target[to..].as_mut_ptr(), len, kind) };
                assert_eq!(target[to..to + len], source[from..from + len]);
                assert!(target[..to].iter().chain(&target[to + len..]).all(|&byte| byte == 0));
            }
        }
    }
}
