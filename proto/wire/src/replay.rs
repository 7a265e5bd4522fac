//! The replay ring: a stream's bytes, from when they are sealed until they are acknowledged.

use std::{collections::VecDeque, ops::Range};

use crate::header::MAX_RECORD;

/// A chunk that outgrows this is given its full size at once.
const SMALL: usize = 2 << 10;

/// Memory for a replay ring, from which another process can send the stream again.
pub trait SharedRing: Send {
    /// How many slots it has, each of at least [`MAX_RECORD`] bytes. A ring that needs more uses the heap.
    fn slots(&self) -> usize;

    /// The bytes of a slot.
    fn slot(&self, index: usize) -> &[u8];

    /// The same, to write to.
    fn slot_mut(&mut self, index: usize) -> &mut [u8];

    /// The slot begins with `len` sealed bytes, the first of which has this position in the stream.
    fn publish(&self, index: usize, position: u64, len: usize);

    /// The peer has opened all below `position`. This comes before the slots of those bytes are used again.
    fn acknowledge(&self, position: u64);
}

enum Memory {
    Heap(Vec<u8>),
    Slot(usize),
}

/// A record never straddles two chunks. They are taken as needed, and a trimmed one holds only its bytes.
struct Chunk {
    /// The position of its first byte.
    start: u64,
    len: usize,
    memory: Memory,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.start + self.len as u64
    }
}

#[derive(Default)]
pub(crate) struct ReplayRing {
    chunks: VecDeque<Chunk>,
    /// The last freed is the first reused, since it is likeliest to be in cache.
    spare: Vec<Memory>,
    shared: Option<Box<dyn SharedRing>>,
    /// Its slots that have never been used.
    fresh: Range<usize>,
}

impl ReplayRing {
    pub(crate) fn in_shared(memory: Box<dyn SharedRing>) -> ReplayRing {
        ReplayRing { fresh: 0..memory.slots(), shared: Some(memory), ..ReplayRing::default() }
    }

    /// The bytes that can be appended to the last chunk.
    #[inline]
    pub(crate) fn room(&self) -> usize {
        self.chunks.back().map_or(0, |chunk| MAX_RECORD - chunk.len)
    }

    /// Makes sure that the last chunk has room for `len` more bytes.
    #[inline]
    pub(crate) fn reserve(&mut self, len: usize) {
        if self.room() < len {
            let start = self.chunks.back().map_or(0, Chunk::end);
            let memory = self.spare.pop().or_else(|| self.fresh.next().map(Memory::Slot));
            self.chunks.push_back(Chunk { start, len: 0, memory: memory.unwrap_or(Memory::Heap(Vec::new())) });
        }
    }

    /// Lengthens the last chunk by `len` bytes, for which it has room, and gives all of it. The new bytes are stale.
    #[inline]
    pub(crate) fn extend(&mut self, len: usize) -> &mut [u8] {
        let last = self.chunks.back_mut().expect("room was reserved");
        last.len += len;
        match &mut last.memory {
            Memory::Heap(bytes) => {
                if bytes.len() < last.len {
                    let size = if last.len > SMALL { MAX_RECORD } else { SMALL };
                    bytes.reserve_exact(size - bytes.len());
                    bytes.resize(size, 0);
                }
                &mut bytes[..last.len]
            }
            Memory::Slot(index) => &mut self.shared.as_mut().expect("it has slots").slot_mut(*index)[..last.len],
        }
    }

    /// All of the last chunk is sealed.
    #[inline]
    pub(crate) fn publish(&self) {
        if let (Some(shared), Some(&Chunk { start, len, memory: Memory::Slot(index) })) =
            (&self.shared, self.chunks.back())
        {
            shared.publish(index, start, len);
        }
    }

    /// The bytes between two positions that have not been released.
    #[inline]
    pub(crate) fn between(&self, from: u64, to: u64) -> impl Iterator<Item = &[u8]> {
        let first = self.chunks.partition_point(|chunk| chunk.end() <= from);
        self.chunks.range(first..).take_while(move |chunk| from < to && chunk.start < to).map(move |chunk| {
            let bytes = match &chunk.memory {
                Memory::Heap(bytes) => bytes,
                Memory::Slot(index) => self.shared.as_ref().expect("it has slots").slot(*index),
            };
            &bytes[from.saturating_sub(chunk.start) as usize..(to.min(chunk.end()) - chunk.start) as usize]
        })
    }

    /// Lets go of the bytes below `position`.
    #[inline]
    pub(crate) fn release(&mut self, position: u64) {
        if let Some(shared) = &self.shared {
            shared.acknowledge(position);
        }
        while self.chunks.len() > 1
            && self.chunks[0].end() <= position
            && let Some(Chunk { memory, .. }) = self.chunks.pop_front()
        {
            match (&self.shared, &memory) {
                (Some(_), Memory::Heap(_)) => continue,
                (Some(shared), &Memory::Slot(index)) => shared.publish(index, 0, 0),
                (None, _) => {}
            }
            self.spare.push(memory);
        }
        if let Some(only) = self.chunks.front_mut().filter(|chunk| chunk.end() <= position) {
            (only.start, only.len) = (only.end(), 0);
        }
    }

    pub(crate) fn trim(&mut self) {
        self.spare.retain(|memory| matches!(memory, Memory::Slot(_)));
        self.spare.shrink_to_fit();
        if let Some(Chunk { len, memory: Memory::Heap(bytes), .. }) = self.chunks.back_mut() {
            bytes.truncate(*len);
            bytes.shrink_to_fit();
        }
    }
}
