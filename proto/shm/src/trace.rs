//! A rank's record of its calls, for the job's trace. The daemon maps it too, so it outlives the rank.
//!
//! It holds the rank's first calls, and as many of its latest.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
        fence,
    },
};

use muster_api::{Error, Result};
use rustix::{
    mm::Advice,
    time::{ClockId, clock_gettime},
};

use crate::Mapping;

/// The most calls that may be kept from each end of a run.
pub const MOST_CALLS: u64 = 1 << 20;

/// The words of a [`Call`].
const WORDS: usize = size_of::<Call>() / 8;
const SLOT: u64 = size_of::<Call>() as u64;
/// The count of calls has a cache line to itself.
const HEADER: u64 = 64;

/// Nanoseconds on one of the system's clocks.
#[inline]
pub fn read_clock(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64)
}

/// The time in which calls are recorded.
#[inline]
pub fn now() -> u64 {
    read_clock(ClockId::Monotonic)
}

/// The time of day at which [`now`] was zero. It relates two processes of one host, whatever their time namespaces.
pub fn epoch() -> u64 {
    let attempt = |_| {
        let (before, day, after) = (now(), read_clock(ClockId::Realtime), now());
        (after - before, day.wrapping_sub(before.midpoint(after)))
    };
    (0..3).map(attempt).min().unwrap_or_default().1
}

/// One call. Any of its fields may be garbage.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Call {
    /// Counts the rank's calls, from 1.
    pub serial: u64,
    /// When it was made.
    pub start: u64,
    /// Zero until it has ended.
    pub end: u64,
    /// Its group's id.
    pub group: u64,
    /// The same for all the group's calls that make one operation, and never 0 for those.
    pub operation: u64,
    /// Its signature, or else its name.
    pub what: [u64; 3],
    /// Some of the constants below.
    pub flags: u32,
    /// How many calls make its operation.
    pub callers: u32,
}

impl Call {
    /// It is no operation of Muster's, and has only a name.
    pub const NAMED: u32 = 1;
    /// It is non-blocking, and lasts until the rank sees that it has finished.
    pub const POSTED: u32 = 2;
    /// The rank is its root.
    pub const ROOT: u32 = 4;
    /// It ran on a board.
    pub const BOARD: u32 = 8;
    /// It ran over direct links.
    pub const DIRECT: u32 = 16;
    /// It returned an error.
    pub const FAILED: u32 = 32;
    /// The rank ended first.
    pub const UNFINISHED: u32 = 64;
}

/// Either side's view of one rank's calls.
#[derive(Debug)]
pub struct CallLog {
    mapping: Mapping,
    kept: u64,
}

impl CallLog {
    /// Makes one that keeps at least `calls` from each end.
    pub fn create(calls: u64) -> Result<(CallLog, OwnedFd)> {
        let kept = calls.min(MOST_CALLS).next_power_of_two();
        let (mapping, fd) = Mapping::create("muster-trace", HEADER + 2 * kept * SLOT)?;
        // Page faults would show in the calls that they record.
        mapping.advise(0, mapping.size(), Advice::LinuxPopulateWrite);
        Ok((CallLog { mapping, kept }, fd))
    }

    /// Maps one that a rank made.
    pub fn open(fd: &impl AsFd) -> Result<CallLog> {
        let mapping = Mapping::open(fd, false)?;
        let kept = mapping.size().saturating_sub(HEADER) / (2 * SLOT);
        if !kept.is_power_of_two() || kept > MOST_CALLS {
            return Err(Error::invalid("trace", "its size is not this release's: use one for client and daemon"));
        }
        Ok(CallLog { mapping, kept })
    }

    /// How many calls it keeps from each end.
    pub fn kept(&self) -> u64 {
        self.kept
    }

    /// How many calls have begun.
    pub fn count(&self) -> u64 {
        self.mapping.at::<AtomicU64>(0).load(Relaxed)
    }

    #[inline]
    fn slot(&self, serial: u64) -> &[AtomicU64; WORDS] {
        let place = if serial < self.kept { serial } else { self.kept | serial & (self.kept - 1) };
        self.mapping.at(HEADER + place * SLOT)
    }

    /// Rank: adds a call, and gives it its serial and its start.
    #[inline]
    pub fn begin(&self, call: &mut Call) {
        (call.serial, call.start) = (self.mapping.at::<AtomicU64>(0).fetch_add(1, Relaxed) + 1, now());
        let (slot, words) = (self.slot(call.serial), bytemuck::cast_ref::<Call, [u64; WORDS]>(call));
        slot[0].store(0, Relaxed);
        fence(Release);
        slot.iter().zip(words).skip(1).for_each(|(word, &value)| word.store(value, Relaxed));
        slot[0].store(call.serial, Release);
    }

    /// Rank: ends a call, unless a later one has its place. What it `became` replaces what it began as.
    #[inline]
    pub fn end(&self, serial: u64, became: Option<&Call>) {
        let (end, slot) = (now(), self.slot(serial));
        if slot[0].load(Relaxed) == serial {
            let words = became.map_or(&[][..], |call| bytemuck::cast_ref::<Call, [u64; WORDS]>(call));
            slot.iter().zip(words).skip(3).for_each(|(word, &value)| word.store(value, Relaxed));
            slot[2].store(end, Release);
        }
    }

    /// Daemon: a copy of a call, unless it is still being written, or a later one has its place.
    pub fn read(&self, serial: u64) -> Option<Call> {
        let slot = self.slot(serial);
        // Only relaxed loads are sure to work on memory that is mapped for reading alone.
        let load = |word: &AtomicU64| (word.load(Relaxed), fence(Acquire)).0;
        let call: Call = bytemuck::cast(slot.each_ref().map(load));
        (call.serial == serial && load(&slot[0]) == serial).then_some(call)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_calls_and_the_latest_are_kept() {
        let (log, fd) = CallLog::create(4).unwrap();
        (0..20).for_each(|_| log.begin(&mut Call::default()));
        [2, 15, 20].into_iter().for_each(|serial| log.end(serial, None));
        let reader = CallLog::open(&fd).unwrap();
        let kept = (1..30).filter_map(|serial| reader.read(serial)).map(|call| (call.serial, call.end != 0));
        let expected = [1, 2, 3, 17, 18, 19, 20].map(|serial| (serial, matches!(serial, 2 | 20)));
        assert_eq!(kept.collect::<Vec<_>>(), expected);
    }
}
