//! What a lane counts and samples of a job.

use std::{mem, sync::Arc, time::Instant};

use muster_api::{GroupId, Kind, Rank};
use muster_engine::TICK;
use muster_shm::rings::Activity;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::job::Job;

/// A power of two above every kind's number, so that counting a call needs no bounds check.
const KINDS: usize = 32;

pub(super) struct Stats {
    job: Arc<Job>,
    /// The calls of each kind since the last tick.
    calls: [u64; KINDS],
    sampled: Instant,
}

impl Stats {
    pub(super) fn new(job: Arc<Job>, now: Instant) -> Self {
        Stats { job, calls: [0; KINDS], sampled: now }
    }

    #[inline]
    pub(super) fn count(&mut self, kind: Kind, count: u64) {
        self.calls[kind as usize % KINDS] += count;
    }

    /// Notes how each of the `present` ranks spends its time. Some keep their `own` account. The others are credited the
    /// time since the last tick if they are among the `waiters` now.
    pub(super) fn sample(
        &mut self,
        (lane, now): (usize, Instant),
        present: &FxHashSet<Rank>,
        own: FxHashMap<Rank, Activity>,
        waiters: impl FnOnce() -> FxHashMap<Rank, GroupId>,
    ) {
        // A daemon that was held up has not seen what happened meanwhile.
        let elapsed = now.saturating_duration_since(mem::replace(&mut self.sampled, now)).min(2 * TICK);
        let waiters = if own.len() < present.len() { waiters() } else { FxHashMap::default() };
        let mut histories = self.job.activity.lock();
        for rank in present {
            let history = histories.entry(*rank).or_default();
            let (seen, elapsed) = (&mut history.seen, elapsed.as_micros() as u32);
            if let Some(&group) = waiters.get(rank) {
                (seen.in_calls_us, seen.group) = (seen.in_calls_us.wrapping_add(elapsed), group);
            }
            if lane == 0 {
                seen.clock_us = seen.clock_us.wrapping_add(elapsed);
                history.note(now, own.get(rank).copied());
            }
        }
        drop(histories);
        self.publish();
    }

    fn publish(&mut self) {
        for (number, count) in (0..).zip(mem::take(&mut self.calls)).filter(|&(_, count)| count > 0) {
            if let Some(kind) = Kind::from_repr(number) {
                self.job.log.counters.count_operations(kind, count);
            }
        }
    }
}

impl Drop for Stats {
    fn drop(&mut self) {
        self.publish();
    }
}
