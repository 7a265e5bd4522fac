//! One lane's ring of slot numbers, and the flag that says whether its doorbell must be rung.

use std::{
    array,
    sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
};

use crate::sync::{AtomicU32, AtomicU64, fence};

/// Keeps words that different sides write out of each other's cache lines.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Line<T>(pub(crate) T);

/// Beside a slot's number: the lane may leave this entry, and those behind it, until it has a reason to look.
pub const QUIET: u32 = 1 << 31;

#[repr(C)]
pub(crate) struct Ring<const ENTRIES: usize> {
    /// Pair "doorbell": the daemon sets it, fences, then polls; the rank submits, fences, then reads it.
    asleep: Line<AtomicU32>,
    /// A slot's number, under the count of entries so far, by which the daemon knows that it is new.
    entries: [AtomicU64; ENTRIES],
}

/// All zeros, as in a new mapping.
impl<const ENTRIES: usize> Default for Ring<ENTRIES> {
    fn default() -> Self {
        Ring { asleep: Line::default(), entries: array::from_fn(|_| AtomicU64::new(0)) }
    }
}

impl<const ENTRIES: usize> Ring<ENTRIES> {
    #[inline]
    pub(crate) fn submit(&self, position: u32, slot: u32) {
        let entry = u64::from(position.wrapping_add(1)) << 32 | u64::from(slot);
        self.entries[position as usize % ENTRIES].store(entry, Release); // entry
    }

    #[inline]
    pub(crate) fn reveal(&self, position: u32) {
        self.entries[position as usize % ENTRIES].fetch_and(!u64::from(QUIET), Release); // entry
    }

    #[inline]
    pub(crate) fn claim_wake(&self) -> bool {
        fence(SeqCst); // doorbell
        // A swap would do, but loom does not order its needless write of 0 before the daemon's next 1.
        self.asleep.0.load(Relaxed) == 1 && self.asleep.0.compare_exchange(1, 0, Relaxed, Relaxed).is_ok()
    }

    #[inline]
    pub(crate) fn submitted(&self, position: u32) -> Option<u32> {
        let entry = self.entries[position as usize % ENTRIES].load(Acquire); // entry
        ((entry >> 32) as u32 == position.wrapping_add(1)).then_some(entry as u32)
    }

    #[inline]
    pub(crate) fn set_asleep(&self, asleep: bool) {
        self.asleep.0.store(asleep.into(), Relaxed);
        if asleep {
            fence(SeqCst); // doorbell
        }
    }
}
