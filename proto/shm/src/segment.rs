//! One piece of an arena, with the list of its free bytes.

use std::{
    ops::Range,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use muster_api::{Extent, Result};
use range_alloc::RangeAllocator;
use rustix::{mm::Advice, param::page_size};

use crate::mapping::Mapping;

/// The bytes at the end of a segment, whose first word is set once it has been released.
const TRAILER: u64 = 128;

pub(crate) struct Segment {
    pub(crate) mapping: Arc<Mapping>,
    pub(crate) fd: Arc<OwnedFd>,
    pub(crate) free: RangeAllocator<u64>,
    /// Where the pages end that have been leased at some time.
    used: u64,
}

impl Segment {
    pub(crate) fn new(number: u32, room: u64) -> Result<Segment> {
        let (mapping, fd) = Mapping::create("muster-arena", room + TRAILER)?;
        let mapping = Arc::new(mapping.numbered(number));
        Ok(Segment { mapping, fd: Arc::new(fd), free: RangeAllocator::new(0..room), used: 0 })
    }

    pub(crate) fn room(&self) -> u64 {
        self.mapping.size() - TRAILER
    }

    /// Takes `len` bytes. Also gives the pages among them that are taken for the first time.
    #[inline]
    pub(crate) fn take(&mut self, len: u64) -> Option<(Extent, Range<u64>)> {
        let (range, used) = (self.free.allocate_range(len).ok()?, self.used);
        if range.end > used {
            self.used = range.end.next_multiple_of(page_size() as u64).min(self.mapping.size());
        }
        Some((Extent { offset: range.start, len }, used..self.used))
    }

    /// Whether the bytes at these addresses lie inside.
    #[inline]
    pub(crate) fn holds(&self, Extent { offset: address, len }: Extent) -> bool {
        address.checked_sub(self.mapping.address()).is_some_and(|offset| offset.saturating_add(len) <= self.room())
    }

    /// Gives back its pages, even though neighbours may keep it mapped for a while.
    pub(crate) fn release(self) {
        self.mapping.advise(0, self.mapping.size(), Advice::LinuxRemove);
        self.mapping.at::<AtomicU64>(self.room()).store(1, Relaxed);
    }
}

impl Mapping {
    /// Whether this is a segment that its arena has given up, and that nothing will name again.
    pub fn is_released(&self) -> bool {
        // A gRPC client's arena is a first segment with no trailer.
        let trailer = self.size().checked_sub(TRAILER).filter(|offset| self.segment() != 0 && offset % 8 == 0);
        trailer.is_some_and(|offset| self.at::<AtomicU64>(offset).load(Relaxed) != 0)
    }
}
