//! What a lane counts and samples of a job, and what it reports when asked.

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{
    Error, ErrorKind, GroupId, Kind, Rank,
    link::{GroupReport, Lead, Report},
    v1::OperationStatus,
};
use muster_engine::TICK;
use rustc_hash::{FxHashMap, FxHashSet};

use super::job::LaneJob;
use crate::job::{Job, PAST};

/// The most groups of a job that are looked at, and the most pending operations shown for each.
pub(crate) const MOST_GROUPS: usize = 64;
pub(crate) const MOST_PENDING: usize = 16;

/// A power of two above every kind's number, so that counting a call needs no bounds check.
const KINDS: usize = 32;

pub(super) struct Stats {
    job: Arc<Job>,
    /// The calls of each kind since the last tick.
    calls: [u64; KINDS],
    /// How long each local rank has been seen waiting in each group's collectives.
    waited: FxHashMap<GroupId, FxHashMap<Rank, Duration>>,
    sampled: Instant,
}

impl Stats {
    pub(super) fn new(job: Arc<Job>) -> Self {
        Stats { job, calls: [0; KINDS], waited: FxHashMap::default(), sampled: Instant::now() }
    }

    #[inline]
    pub(super) fn count(&mut self, kind: Kind) {
        self.calls[kind as usize % KINDS] += 1;
    }

    pub(super) fn forget(&mut self, group: GroupId) {
        self.waited.remove(&group);
    }

    fn publish(&mut self) {
        for (number, count) in (0..).zip(mem::take(&mut self.calls)).filter(|&(_, count)| count > 0) {
            Kind::from_repr(number).into_iter().for_each(|kind| self.job.log.counters.count_operations(kind, count));
        }
    }
}

impl Drop for Stats {
    fn drop(&mut self) {
        self.publish();
    }
}

impl LaneJob {
    /// Credits the time since the last tick to each rank that is waiting now.
    pub(super) fn sample(&mut self, now: Instant) {
        // A daemon that was held up has not seen what happened meanwhile.
        let elapsed = now.saturating_duration_since(mem::replace(&mut self.stats.sampled, now)).min(2 * TICK);
        let waiters: FxHashSet<_> = self.engine.waiters().chain(self.boards.waiters()).collect();
        for (group, rank) in waiters.into_iter().filter(|(group, _)| self.held.contains_key(group)) {
            *self.stats.waited.entry(group).or_default().entry(rank).or_default() += elapsed;
        }
        self.stats.publish();
    }

    /// A call has failed. If that is the job's first failure, it is recorded with what led up to it.
    #[cold]
    pub(super) fn note_failure(&self, error: &Error) {
        if error.kind() != ErrorKind::InvalidArgument && !self.job.has_failed() {
            let (group, past) = self.engine.trace(error, PAST as u64).unwrap_or((self.job.id, Vec::new()));
            // Of a one-node group the engine sees only sends and receives.
            self.job.fail(error, group, &self.boards.past(group).unwrap_or(past));
        }
    }

    pub(super) fn pending(&self) -> Vec<OperationStatus> {
        let now = Instant::now();
        [self.engine.pending(now), self.boards.pending(now)].concat()
    }

    /// Reports on `groups` or, if there are none, says which are worth asking about.
    pub(crate) fn report(&self, groups: &[u64]) -> Report {
        let mut pending = self.pending();
        if groups.is_empty() {
            return Report { leads: self.leads(&pending), ..Report::default() };
        }
        pending.sort_unstable_by_key(|operation| (operation.rank, operation.sequence));
        let report = |&id: &u64| {
            let waited = self.stats.waited.get(&GroupId(id)).into_iter().flatten();
            Some(GroupReport {
                on_board: self.boards.has(GroupId(id)),
                waited_ms: waited.map(|(rank, waited)| (rank.0, waited.as_millis() as u64)).collect(),
                pending: pending.iter().filter(|operation| operation.group == id).take(MOST_PENDING).cloned().collect(),
                ..self.engine.report(GroupId(id))?
            })
        };
        Report { groups: groups.iter().take(MOST_GROUPS).filter_map(report).collect(), ..Report::default() }
    }

    fn leads(&self, pending: &[OperationStatus]) -> Vec<Lead> {
        let stuck = pending.iter().map(|operation| Lead {
            group: operation.group,
            pending: true,
            waited_ms: operation.waited_ms,
        });
        let slow = self.stats.waited.iter().map(|(group, ranks)| Lead {
            group: group.0,
            pending: false,
            waited_ms: ranks.values().max().map_or(0, |waited| waited.as_millis() as u64),
        });
        stuck.chain(slow).collect()
    }
}
