//! All that the event, the ring, the slot and a stage's signals use of the machine. The loom models compile those
//! four files against a module of their own in this one's place.

pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// Sleeps while `word` holds `expected`, until a wake, a signal or `limit`.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let limit = Timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ };
    // Every failure means "look again", which the caller does anyway.
    let _ = futex::wait(word, Flags::empty(), expected, Some(&limit));
}

/// Wakes all who sleep on `word`, in any process.
pub(crate) fn futex_wake(word: &AtomicU32) {
    // It cannot fail on a mapped and aligned word.
    let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
}
