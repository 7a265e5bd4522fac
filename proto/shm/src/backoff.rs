//! Poll, then sleep: how both sides wait.

use std::{
    hint, thread,
    time::{Duration, Instant},
};

/// Waking costs tens of microseconds, so polling for less than this can only lose.
const LEAST_POLL: Duration = Duration::from_micros(20);
/// Beyond this a wake-up adds under a tenth to the wait.
const MOST_POLL: Duration = Duration::from_micros(600);
/// A yield that takes longer than this has run somebody else.
const CROWDED_YIELD: Duration = Duration::from_micros(2);
/// The least time for which a waiter takes its core to be shared before it tries again.
const SHARED_FOR: Duration = Duration::from_millis(5);
/// About two microseconds of pausing, in which a neighbour on another core usually answers.
const SPINS: u32 = 64;

/// Even on a busy core, so many yields in a row may come back at once.
const QUICK_YIELDS: u32 = 16;

/// Decides how long a waiter polls, from how long its recent waits took.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    budget: Duration,
    /// The yields since one ran somebody else. While others want this core, spinning delays the one we wait for.
    quick_yields: u32,
    spins: u32,
    since: Option<Instant>,
    crowded_since: Option<Instant>,
    shared_until: Option<Instant>,
}

impl Default for Backoff {
    fn default() -> Self {
        Backoff::new()
    }
}

impl Backoff {
    /// Expects short waits.
    pub const fn new() -> Self {
        let (since, crowded_since, shared_until) = (None, None, None);
        Backoff { budget: MOST_POLL, quick_yields: QUICK_YIELDS, spins: 0, since, crowded_since, shared_until }
    }

    /// Pauses for a moment without a system call, or returns false when that is no longer likely to pay.
    #[inline]
    pub fn spin(&mut self) -> bool {
        let worthwhile = self.quick_yields >= QUICK_YIELDS && self.spins < SPINS;
        if worthwhile {
            self.spins += 1;
            hint::spin_loop();
        }
        worthwhile
    }

    /// Offers the core to others, or returns false when it is time to sleep.
    pub fn give_way(&mut self, now: Instant) -> bool {
        if now.saturating_duration_since(*self.since.get_or_insert(now)) >= self.budget {
            return false;
        }
        thread::yield_now();
        self.quick_yields = if now.elapsed() > CROWDED_YIELD { 0 } else { self.quick_yields.saturating_add(1) };
        true
    }

    /// As [`Backoff::give_way`], for a daemon and for a rank that waits for one: these sleep at once
    /// while they share their core. A yield is only sure to help the tasks of the same cgroup or
    /// session, which ranks and their daemon seldom share, so polling would take half of the core
    /// from the very thread that it waits for. The core counts as shared once every yield for the time
    /// of `grace` has run somebody else.
    pub fn poll_if_alone(&mut self, now: Instant, grace: Duration) -> bool {
        if self.shared_until.is_some_and(|until| now < until) {
            return false;
        }
        if !self.give_way(now) {
            return false;
        }
        if self.quick_yields > 0 {
            self.crowded_since = None;
        } else if now >= *self.crowded_since.get_or_insert(now) + grace {
            (self.shared_until, self.crowded_since) = (Some(now + SHARED_FOR + 16 * grace), None);
        }
        true
    }

    /// Ends the wait, since something has happened.
    #[inline]
    pub fn reset(&mut self) {
        self.spins = 0;
        if let Some(since) = self.since.take() {
            let budget = if since.elapsed() < MOST_POLL { self.budget * 4 } else { self.budget / 2 };
            self.budget = budget.clamp(LEAST_POLL, MOST_POLL);
        }
    }
}
