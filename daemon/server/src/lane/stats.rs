//! What a lane counts and samples of a job.

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{GroupId, Kind, Rank};
use muster_engine::TICK;
use rustc_hash::FxHashMap;

use crate::job::Job;

/// A power of two above every kind's number, so that counting a call needs no bounds check.
const KINDS: usize = 32;

pub(super) struct Stats {
    job: Arc<Job>,
    /// The calls of each kind since the last tick.
    calls: [u64; KINDS],
    /// How long each local rank has been seen waiting in each group's collectives.
    pub(super) waited: FxHashMap<GroupId, FxHashMap<Rank, Duration>>,
    sampled: Instant,
}

impl Stats {
    pub(super) fn new(job: Arc<Job>, now: Instant) -> Self {
        Stats { job, calls: [0; KINDS], waited: FxHashMap::default(), sampled: now }
    }

    #[inline]
    pub(super) fn count(&mut self, kind: Kind) {
        self.calls[kind as usize % KINDS] += 1;
    }

    pub(super) fn count_many(&mut self, kind: Kind, count: u64) {
        self.calls[kind as usize % KINDS] += count;
    }

    pub(super) fn forget(&mut self, group: GroupId) {
        self.waited.remove(&group);
    }

    /// Credits the time since the last tick to each rank that is waiting now.
    pub(super) fn sample(&mut self, now: Instant, waiters: impl IntoIterator<Item = (GroupId, Rank)>) {
        // A daemon that was held up has not seen what happened meanwhile.
        let elapsed = now.saturating_duration_since(mem::replace(&mut self.sampled, now)).min(2 * TICK);
        for (group, rank) in waiters {
            *self.waited.entry(group).or_default().entry(rank).or_default() += elapsed;
        }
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
