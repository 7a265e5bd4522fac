//! How much of its time a rank spends in calls. One that keeps the others waiting spends less there than they do.
//!
//! It reads the kernel's coarse clock, which costs a few nanoseconds. A call counts for the ticks that fall in it, so
//! the sum is right on average however short the calls are.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use muster_api::GroupId;
use muster_shm::{rings::Activity, trace::read_clock};
use parking_lot::Mutex;
use rustix::time::ClockId;

/// Of calls that overlap, only the first shows here. Threads may race for that, which costs only accuracy.
#[derive(Default)]
pub(crate) struct CallTimer {
    /// Zero outside a call.
    since: AtomicU64,
    group: AtomicU64,
    is_collective: AtomicBool,
    counted: Mutex<Counted>,
}

#[derive(Default)]
struct Counted {
    total: u64,
    until: u64,
    /// That of the last call that counted.
    group: GroupId,
}

/// When a call began. The lowest bit says whether no other was under way.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub(crate) struct Entry(u64);

#[inline]
fn now() -> u64 {
    read_clock(ClockId::MonotonicCoarse) & !1
}

impl CallTimer {
    /// Enters a call, which is left when the result is dropped.
    #[inline]
    pub(crate) fn time(&self, group: GroupId, is_collective: bool) -> impl Drop {
        scopeguard::guard(self.enter(group, is_collective), |entry| self.leave(entry))
    }

    #[inline]
    pub(crate) fn enter(&self, group: GroupId, is_collective: bool) -> Entry {
        let (now, is_outermost) = (now(), self.since.load(Relaxed) == 0);
        if is_outermost {
            self.since.store(now, Relaxed);
            self.group.store(group.0, Relaxed);
            self.is_collective.store(is_collective, Relaxed);
        }
        Entry(now | u64::from(is_outermost))
    }

    #[inline]
    pub(crate) fn leave(&self, entry: Entry) {
        let (start, now) = (entry.0 & !1, now());
        if entry.0 & 1 == 1 {
            self.since.store(0, Relaxed);
        }
        if now != start && self.since.load(Relaxed) == 0 {
            self.count(start, now);
        }
    }

    pub(crate) fn is_in_call(&self) -> bool {
        self.since.load(Relaxed) != 0
    }

    #[cold]
    fn count(&self, start: u64, now: u64) {
        let mut counted = self.counted.lock();
        let total = counted.total + now.saturating_sub(start.max(counted.until));
        *counted = Counted { total, until: now.max(counted.until), group: GroupId(self.group.load(Relaxed)) };
    }

    /// The account so far, with the call that is under way.
    pub(crate) fn read(&self) -> Activity {
        let (now, since) = (now(), self.since.load(Relaxed));
        if since != 0 {
            self.count(since, now);
        }
        let Counted { total, group, .. } = *self.counted.lock();
        let is_in_collective = since != 0 && self.is_collective.load(Relaxed);
        Activity { clock_us: (now / 1000) as u32, in_calls_us: (total / 1000) as u32, group, is_in_collective }
    }
}
