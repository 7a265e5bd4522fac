//! A direct link's replay ring, which its leader fills and its daemon can read.
//!
//! A reset may lose records after their leader has gone back to computing, or has exited. The daemon then sends them
//! again from here. It sees only sealed bytes, and a leader that writes garbage spoils only its own link.

use std::{
    mem,
    os::fd::{AsFd, OwnedFd},
    slice,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Release},
    },
};

use muster_api::{Error, Extent, Result};

use crate::{Mapping, mapping::Shared};

/// Far more than the socket buffers at a connection's two ends hold. A slot takes memory only once it is used.
pub const SLOTS: usize = 2040;
/// Room for the longest record.
pub const SLOT_LEN: usize = 65 << 10;
/// The bytes of a whole ring.
pub const SIZE: u64 = (mem::size_of::<Head>() + SLOTS * SLOT_LEN) as u64;

const LEN_BITS: u32 = 17;

/// Stands in for bytes that have been acknowledged meanwhile. The peer skips them.
static FILLER: [u8; 16 << 10] = [0; _];

#[repr(C, align(64))]
struct Head {
    acknowledged: AtomicU64,
    /// For each slot, the low bits of its position in the stream and then its length, in one word so that they match.
    slots: [AtomicU64; SLOTS],
}

// SAFETY: atomics alone.
unsafe impl Shared for Head {}

/// The leader's view.
#[derive(Debug)]
pub struct Writer(Mapping);

/// The daemon's view.
#[derive(Debug)]
pub struct Reader(Mapping);

/// Makes an empty ring.
pub fn create() -> Result<OwnedFd> {
    Mapping::create("muster-replay", SIZE).map(|(_, fd)| fd)
}

fn open(fd: &impl AsFd, writable: bool) -> Result<Mapping> {
    let mapping = Mapping::open(fd, writable)?;
    if mapping.size() == SIZE {
        Ok(mapping)
    } else {
        Err(Error::invalid("replay ring", "it has another version's size"))
    }
}

#[inline]
fn offset(slot: usize) -> u64 {
    assert!(slot < SLOTS);
    (mem::size_of::<Head>() + slot * SLOT_LEN) as u64
}

impl Writer {
    /// Maps a ring that the daemon has made, and gives to one leader only.
    pub fn open(fd: &impl AsFd) -> Result<Writer> {
        open(fd, true).map(Writer)
    }

    #[inline]
    fn start(&self, slot: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut((self.0.address() + offset(slot)) as usize)
    }

    /// The bytes of a slot.
    #[inline]
    pub fn slot(&self, slot: usize) -> &[u8] {
        // SAFETY: `offset` and `open` keep the slot within the mapping, and nothing else writes to it.
        unsafe { slice::from_raw_parts(self.start(slot), SLOT_LEN) }
    }

    /// The same, to write to.
    #[inline]
    pub fn slot_mut(&mut self, slot: usize) -> &mut [u8] {
        // SAFETY: as in `slot`, and the borrow is exclusive. The daemon only has the kernel copy these bytes.
        unsafe { slice::from_raw_parts_mut(self.start(slot), SLOT_LEN) }
    }

    /// The slot begins with `len` sealed bytes, the first of which has this position in the stream.
    #[inline]
    pub fn publish(&self, slot: usize, position: u64, len: usize) {
        self.0.at::<Head>(0).slots[slot].store(position << LEN_BITS | len as u64, Release);
    }

    /// The peer has opened all below `position`.
    #[inline]
    pub fn acknowledge(&self, position: u64) {
        self.0.at::<Head>(0).acknowledged.store(position, Release);
    }
}

impl Reader {
    /// Maps a ring for reading.
    pub fn open(fd: &impl AsFd) -> Result<Reader> {
        open(fd, false).map(Reader)
    }

    /// The peer needs nothing below this position.
    pub fn acknowledged(&self) -> u64 {
        self.0.at::<Head>(0).acknowledged.load(Acquire)
    }

    /// Some of the stream from `position` on, for a system call to send; nothing if no more is sealed. The leader may
    /// change these bytes only once the peer has opened them, and the peer then skips them.
    pub fn at(&self, position: u64) -> &[u8] {
        let holds = |(slot, word): (usize, &AtomicU64)| {
            let word = word.load(Acquire);
            let len = (word % (1 << LEN_BITS)).min(SLOT_LEN as u64);
            let skipped = (position << LEN_BITS).wrapping_sub(word >> LEN_BITS << LEN_BITS) >> LEN_BITS;
            (skipped < len).then(|| self.0.span(Extent { offset: offset(slot) + skipped, len: len - skipped }))?
        };
        // In this order, since a slot is given up only after its acknowledgement.
        match self.0.at::<Head>(0).slots.iter().enumerate().find_map(holds) {
            Some(span) => span.as_payload(),
            None => &FILLER[..self.acknowledged().saturating_sub(position).min(FILLER.len() as u64) as usize],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reader_finds_what_is_published_at_any_position_and_fills_in_what_is_acknowledged() {
        let fd = create().unwrap();
        let (mut writer, reader) = (Writer::open(&fd).unwrap(), Reader::open(&fd).unwrap());
        for start in [5, (1 << 47) - 2, 1 << 60] {
            writer.acknowledge(start);
            writer.slot_mut(SLOTS - 1)[..6].copy_from_slice(b"sealed");
            writer.publish(SLOTS - 1, start, 4);
            let found = [start - 2, start, start + 3, start + 4].map(|position| reader.at(position));
            assert_eq!(found, [&[0, 0][..], b"seal", b"l", b""]);
        }
        writer.publish(SLOTS - 1, 0, (1 << LEN_BITS) - 1);
        assert_eq!(reader.at(0).len(), SLOT_LEN);
    }
}
