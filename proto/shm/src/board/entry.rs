//! What a member posts for one operation, and how another member finds its block in it.

use std::{
    ops::Range,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use muster_api::{Blocks, Extent, Rank, Signature};

use super::{Board, ENTRY_HEAD, ROOMS};
use crate::{
    Memory, Region, WHOLE,
    mapping::Shared,
    region::{TABLE_ENTRY, read_entry, write_table},
    span::within,
};

/// Shares a cache line with the first bytes of data, so that a small operation moves one line.
#[repr(C)]
struct Head {
    /// Pair "stamp": the sequence number plus one, written last.
    stamp: AtomicU64,
    signature: [AtomicU64; 3],
    form: AtomicU64,
    /// The length of each block, unless they are listed.
    len: AtomicU64,
}

// SAFETY: atomics alone.
unsafe impl Shared for Head {}

/// The data is the input itself.
const HELD: u64 = 0;
/// The data is a table of one entry: the first block's offset, and the stride in place of a length.
const EVEN: u64 = 1;
/// The data is a table of the blocks.
const LISTED: u64 = 2;

pub(super) struct Entry<'a> {
    board: &'a Board,
    head: &'a Head,
    data: u64,
    sequence: u64,
}

/// A block of a member's input, as its entry described it. Nothing here has been checked yet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    /// Absent for a block on the board.
    pub(super) memory: Option<Memory>,
    pub(super) segment: u32,
    pub(super) block: Extent,
    pub(super) window: u64,
    /// The room in which the member puts its results.
    pub(super) room: usize,
}

impl Place {
    #[inline]
    pub(super) fn extent(&self, range: Range<u64>) -> Extent {
        let part = within(range, self.block.len, self.window);
        if part.len == 0 {
            Extent::default()
        } else {
            Extent { offset: self.block.offset.saturating_add(part.offset), ..part }
        }
    }
}

impl Board {
    #[inline]
    pub(super) fn entry(&self, member: Rank, sequence: u64) -> Entry<'_> {
        let offset = self.layout.entry(member, sequence);
        Entry { board: self, head: self.mapping.at(offset), data: offset + ENTRY_HEAD, sequence }
    }
}

impl Entry<'_> {
    /// Posts a copy of `input`, which [fits](Board::fits_entry).
    #[inline]
    pub(super) fn post_copy(&self, signature: &Signature, room: usize, input: &Region) {
        let len = input.blocks().longest();
        for block in 0..input.blocks().count() {
            let extent = Extent { offset: self.data + u64::from(block) * len, len };
            if let Some(target) = self.board.mapping.span_mut(extent) {
                target.copy_from(input.span(block, 0..len));
            }
        }
        self.post(signature, (room as u64) << 24 | HELD, len);
    }

    /// Posts where `input` lies.
    pub(super) fn post_place(&self, signature: &Signature, room: usize, memory: Memory, input: &Region) {
        let form = (memory as u64) << 8 | u64::from(input.window().trailing_zeros()) << 16 | (room as u64) << 24;
        let form = form | u64::from(input.segment()) << 32;
        match *input.blocks() {
            Blocks::Even { first, stride, .. } => {
                let only = Blocks::Even { first: Extent { offset: first.offset, len: stride }, count: 1, stride: 0 };
                write_table(&self.board.mapping, self.data, &only);
                self.post(signature, form | EVEN, first.len);
            }
            Blocks::Listed(_) => {
                write_table(&self.board.mapping, self.data, input.blocks());
                self.post(signature, form | LISTED, 0);
            }
        }
    }

    #[inline]
    fn post(&self, signature: &Signature, form: u64, len: u64) {
        self.head.signature.iter().zip(signature.to_words()).for_each(|(word, value)| word.store(value, Relaxed));
        self.head.form.store(form, Relaxed);
        self.head.len.store(len, Relaxed);
        self.head.stamp.store(self.sequence + 1, Release); // stamp
    }

    #[inline]
    pub(super) fn is_posted(&self) -> bool {
        self.head.stamp.load(Acquire) == self.sequence.wrapping_add(1) // stamp
    }

    #[inline]
    pub(super) fn signature(&self) -> [u64; 3] {
        self.head.signature.each_ref().map(|word| word.load(Relaxed))
    }

    /// Where the poster's block number `block` lies.
    #[inline]
    pub(super) fn place(&self, block: u32) -> Option<Place> {
        let (form, len, block) = (self.head.form.load(Relaxed), self.head.len.load(Relaxed), u64::from(block));
        let memory = Some(if form >> 8 & 1 == 0 { Memory::Arena } else { Memory::Inline });
        let window = 1 << (form >> 16 & 63);
        let (memory, block, window) = match form & 0xff {
            HELD => (None, Extent { offset: self.data.checked_add(block.checked_mul(len)?)?, len }, WHOLE),
            EVEN => {
                let Extent { offset, len: stride } = read_entry(&self.board.mapping, self.data)?;
                (memory, Extent { offset: offset.checked_add(block.checked_mul(stride)?)?, len }, window)
            }
            _ => (memory, read_entry(&self.board.mapping, self.data + block * TABLE_ENTRY)?, window),
        };
        Some(Place { memory, segment: (form >> 32) as u32, block, window, room: (form >> 24) as usize % ROOMS })
    }
}
