//! The replay ring: a stream's bytes, from when they are sealed until they are acknowledged.

use std::collections::VecDeque;

use crate::header::MAX_RECORD;

/// A chunk that outgrows this is given its full size at once.
const SMALL: usize = 2 << 10;

/// A record never straddles two chunks. They are taken as needed, and a trimmed one holds only its bytes.
struct Chunk {
    /// The position of its first byte.
    start: u64,
    bytes: Vec<u8>,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

#[derive(Default)]
pub(crate) struct ReplayRing {
    chunks: VecDeque<Chunk>,
    /// The last freed is the first reused, since it is likeliest to be in cache.
    spare: Vec<Vec<u8>>,
}

impl ReplayRing {
    /// The bytes that can be appended to the last chunk.
    #[inline]
    pub(crate) fn room(&self) -> usize {
        self.chunks.back().map_or(0, |chunk| MAX_RECORD - chunk.bytes.len())
    }

    /// The chunk to append to, with room for `len` more bytes.
    #[inline]
    pub(crate) fn tail(&mut self, len: usize) -> &mut Vec<u8> {
        if self.chunks.is_empty() || self.room() < len {
            let start = self.chunks.back().map_or(0, Chunk::end);
            self.chunks.push_back(Chunk { start, bytes: self.spare.pop().unwrap_or_default() });
        }
        let last = self.chunks.len() - 1;
        let bytes = &mut self.chunks[last].bytes;
        if bytes.len() + len > SMALL {
            bytes.reserve_exact(MAX_RECORD - bytes.len());
        }
        bytes
    }

    /// The bytes between two positions that have not been released.
    #[inline]
    pub(crate) fn between(&self, from: u64, to: u64) -> impl Iterator<Item = &[u8]> {
        let first = self.chunks.partition_point(|chunk| chunk.end() <= from);
        self.chunks.range(first..).take_while(move |chunk| from < to && chunk.start < to).map(move |chunk| {
            &chunk.bytes[from.saturating_sub(chunk.start) as usize..(to.min(chunk.end()) - chunk.start) as usize]
        })
    }

    /// Lets go of the bytes below `position`.
    #[inline]
    pub(crate) fn release(&mut self, position: u64) {
        while self.chunks.len() > 1
            && self.chunks[0].end() <= position
            && let Some(Chunk { mut bytes, .. }) = self.chunks.pop_front()
        {
            bytes.clear();
            self.spare.push(bytes);
        }
        if let Some(only) = self.chunks.front_mut().filter(|chunk| chunk.end() <= position) {
            only.start = only.end();
            only.bytes.clear();
        }
    }

    pub(crate) fn trim(&mut self) {
        self.spare = Vec::new();
        if let Some(last) = self.chunks.back_mut() {
            last.bytes.shrink_to_fit();
        }
    }
}
