//! Where a daemon leaves early broadcasts before it sleeps, so that a late rank need not wake it.
//!
//! The daemon may overwrite a place at any time; a rank that finds its copy spoiled asks in the ordinary way.

use std::{
    mem,
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
        fence,
    },
};

use muster_api::{Error, Extent, GroupId, Result, Signature};
use rustix::fs::SealFlags;

use crate::{Mapping, Span, SpanMut, mapping::Shared};

/// The longest broadcast in the broadcast cache. Copying a longer one takes longer than waking the daemon.
pub const CAPACITY: u64 = 512 << 10;

const PLACES: u64 = 8;
const LABELS: u64 = 4096;
const SIZE: u64 = LABELS + PLACES * CAPACITY;

#[repr(C, align(64))]
struct Label {
    /// Pair "version": odd while the daemon writes, and changed if it wrote while a rank read.
    version: AtomicU64,
    /// Group, sequence number and signature.
    words: [AtomicU64; 5],
}

// SAFETY: atomics alone.
unsafe impl Shared for Label {}

/// One lane's broadcast cache for one job.
#[derive(Debug)]
pub struct BroadcastCache(Mapping);

impl BroadcastCache {
    /// Makes a broadcast cache whose descriptor can be mapped only for reading.
    pub fn create() -> Result<(BroadcastCache, OwnedFd)> {
        let (mapping, fd) = Mapping::create_sealed("muster-broadcasts", SIZE, SealFlags::FUTURE_WRITE)?;
        Ok((BroadcastCache(mapping), fd))
    }

    /// Maps the daemon's broadcast cache.
    pub fn open(fd: &impl AsFd) -> Result<BroadcastCache> {
        let mapping = Mapping::open(fd, false)?;
        if mapping.size() == SIZE {
            Ok(BroadcastCache(mapping))
        } else {
            Err(Error::invalid("broadcast cache", "it has the wrong size"))
        }
    }

    #[inline]
    fn place(&self, group: GroupId, sequence: u64, signature: &Signature) -> (&Label, u64, [u64; 5]) {
        let place = group.0.wrapping_add(sequence) % PLACES;
        let [a, b, c] = Signature { forced: 0, ..*signature }.to_words();
        (self.0.at(place * mem::size_of::<Label>() as u64), LABELS + place * CAPACITY, [group.0, sequence, a, b, c])
    }

    /// Daemon: leaves a whole broadcast of at most [`CAPACITY`] bytes, given in order.
    pub fn put<'a>(&self, group: GroupId, sequence: u64, signature: &Signature, data: impl Iterator<Item = Span<'a>>) {
        let (label, mut offset, words) = self.place(group, sequence, signature);
        let version = label.version.load(Relaxed);
        label.version.store(version + 1, Relaxed);
        fence(Release); // version
        label.words.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        for piece in data {
            let len = piece.size() as u64;
            if let Some(target) = self.0.span_mut(Extent { offset, len }) {
                target.copy_from(piece);
            }
            offset += len;
        }
        label.version.store(version + 2, Release); // version
    }

    /// Rank: copies a broadcast to `output` if it is there. Otherwise `output` may hold anything.
    #[inline]
    pub fn take(&self, group: GroupId, sequence: u64, signature: &Signature, output: SpanMut<'_>) -> bool {
        let (label, offset, words) = self.place(group, sequence, signature);
        let version = label.version.load(Acquire); // version
        if version & 1 == 1 || label.words.each_ref().map(|word| word.load(Relaxed)) != words {
            return false;
        }
        let Some(data) = self.0.span(Extent { offset, len: signature.bytes() }) else { return false };
        output.copy_from(data);
        fence(Acquire); // version
        label.version.load(Relaxed) == version
    }
}

#[cfg(test)]
mod tests {
    use muster_api::{Count, Dtype, Kind};

    use super::*;

    #[test]
    fn a_rank_takes_only_the_broadcast_that_it_called_for_and_cannot_write() {
        let (daemon, fd) = BroadcastCache::create().unwrap();
        assert!(Mapping::open(&fd, true).is_err());
        let (rank, signature) =
            (BroadcastCache::open(&fd).unwrap(), Signature::new(Kind::Broadcast, Dtype::U8, Count(3)));
        daemon.put(GroupId(5), 9, &signature, [&[1, 2][..], &[3]].into_iter().map(Span::from));
        let mut output = [0; 3];
        let mut take = |sequence, signature| rank.take(GroupId(5), sequence, &signature, output.as_mut_slice().into());
        assert!(!take(9 + PLACES, signature) && !take(9, Signature { dtype: Dtype::I8, ..signature }));
        assert!(take(9, signature));
        assert_eq!(output, [1, 2, 3]);
    }
}
