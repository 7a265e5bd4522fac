//! The one rule for when an operation has waited too long.

use std::{
    mem,
    time::{Duration, Instant},
};

use muster_api::Error;

/// Counts from the call, or from the last look that saw progress, so that a slow producer is not taken for a missing one.
/// The earlier of two is the lesser. Its times come from a [`Clock`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline {
    at: Instant,
    limit: Duration,
    progress: u64,
}

impl Deadline {
    /// That of a call made at `now`. There is none without a `limit`, or with one that could never pass.
    #[inline]
    pub fn new(now: Instant, limit: Option<Duration>) -> Option<Self> {
        limit.and_then(|limit| Some(Deadline { at: now.checked_add(limit)?, limit, progress: 0 }))
    }

    /// `progress` is any number that rises when the operation moves.
    pub fn note_progress(&mut self, now: Instant, progress: u64) {
        if progress > mem::replace(&mut self.progress, progress) {
            self.at = now.checked_add(self.limit).unwrap_or(self.at);
        }
    }

    /// Whether it has, as of the last progress that was noted.
    pub fn has_passed(self, now: Instant) -> bool {
        now >= self.at
    }

    /// Notes `progress`, and gives the limit if it has passed all the same.
    pub fn expired(&mut self, now: Instant, progress: u64) -> Option<Duration> {
        self.note_progress(now, progress);
        self.has_passed(now).then_some(self.limit)
    }

    /// The error of a call for which these ranks have not come.
    pub fn error(self, missing: impl IntoIterator<Item = u32>) -> Error {
        Error::timeout(missing.into_iter().collect(), self.limit)
    }
}

/// A process's own time, which stands still while the process is stopped, as by a debugger or a suspended job.
///
/// Nothing tells a process that it was stopped. It can only see that it has looked much later than it meant to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock {
    stopped: Duration,
}

impl Clock {
    /// A look may be this late on a busy machine.
    const SLACK: Duration = Duration::from_millis(200);

    /// Its time when the system's is `real`. A process that had run all along would have looked by `due`.
    #[inline]
    pub fn read(&mut self, real: Instant, due: Instant) -> Instant {
        let now = real - self.stopped;
        if now <= due { now } else { self.catch_up(now, due + Clock::SLACK) }
    }

    fn catch_up(&mut self, now: Instant, latest: Instant) -> Instant {
        self.stopped += now.saturating_duration_since(latest);
        now.min(latest)
    }

    /// The system's time at which this clock will show `own`, unless it stops again.
    #[inline]
    pub fn to_real(self, own: Instant) -> Instant {
        own + self.stopped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_leaves_out_the_time_by_which_it_is_read_far_too_late() {
        let (start, mut clock) = (Instant::now(), Clock::default());
        let at = |ms| start + Duration::from_millis(ms);
        let looks = [(50, 100), (290, 100), (60_000, 400), (60_100, 700)];
        assert_eq!(looks.map(|(real, due)| clock.read(at(real), at(due))), [50, 290, 600, 700].map(at));
        assert_eq!(clock.to_real(at(800)), at(60_200));
    }

    #[test]
    fn it_counts_from_the_last_progress() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut deadline = Deadline::new(start, Some(2 * second)).unwrap();
        let looks =
            [(1, 0), (2, 7), (3, 7), (4, 7)].map(|(at, progress)| deadline.expired(start + at * second, progress));
        assert_eq!(looks, [None, None, None, Some(2 * second)]);
        assert_eq!([None, Some(Duration::MAX)].map(|limit| Deadline::new(start, limit)), [None; 2]);
    }
}
