//! Where a rank sleeps.

use std::{
    sync::atomic::Ordering::{Relaxed, SeqCst},
    time::Duration,
};

use crate::sync::{AtomicU32, fence, futex_wait, futex_wake};

/// A futex that costs its notifier a system call only when somebody sleeps on it.
///
/// The word is odd while armed. Pair "event": a sleeper arms, fences, then checks its condition; a
/// notifier changes the condition, fences, then checks the word. So one of them sees the other.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct EventCount(AtomicU32);

impl EventCount {
    /// Announces a sleep. Check the condition once more, then pass the result to [`EventCount::wait`].
    pub fn arm(&self) -> u32 {
        let armed = self.0.fetch_or(1, SeqCst) | 1;
        fence(SeqCst); // event
        armed
    }

    /// Returns when it has been notified since it was armed, after `limit`, or on a signal.
    pub fn wait(&self, armed: u32, limit: Duration) {
        futex_wait(&self.0, armed, limit);
    }

    /// Wakes all sleepers.
    #[inline]
    pub fn notify(&self) {
        self.notify_if(|| true);
    }

    /// Wakes all sleepers if `wanted`, which sees whatever they wrote before they armed.
    #[inline]
    pub(crate) fn notify_if(&self, wanted: impl FnOnce() -> bool) {
        fence(SeqCst); // event
        let seen = self.0.load(SeqCst);
        if seen & 1 == 1 && wanted() && self.0.compare_exchange(seen, seen.wrapping_add(1), SeqCst, Relaxed).is_ok() {
            futex_wake(&self.0);
        }
    }
}
