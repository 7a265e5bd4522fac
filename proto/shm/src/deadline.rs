//! The one rule for when an operation has waited too long.

use std::{
    mem,
    time::{Duration, Instant},
};

/// Counts from the call, or from the last look that saw progress, so that a slow producer is not taken for a missing one.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    limit: Option<Duration>,
    since: Instant,
    progress: u64,
}

impl Deadline {
    /// That of a call made at `now`. Without a `limit` it never passes.
    #[inline]
    pub fn new(now: Instant, limit: Option<Duration>) -> Self {
        Deadline { limit, since: now, progress: 0 }
    }

    /// Gives the limit if it has passed. `progress` is any number that rises when the operation moves.
    pub fn expired(&mut self, now: Instant, progress: u64) -> Option<Duration> {
        if progress > mem::replace(&mut self.progress, progress) {
            self.since = now;
        }
        self.limit.filter(|&limit| now.saturating_duration_since(self.since) >= limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_counts_from_the_last_progress() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut deadline = Deadline::new(start, Some(2 * second));
        let looks =
            [(1, 0), (2, 7), (3, 7), (4, 7)].map(|(at, progress)| deadline.expired(start + at * second, progress));
        assert_eq!(looks, [None, None, None, Some(2 * second)]);
        assert_eq!(Deadline::new(start, None).expired(start + 9999 * second, 0), None);
    }
}
