//! What all of a daemon's threads know of a running job.

mod activity;
mod counters;
pub(crate) mod limits;
mod log;
pub(crate) mod memories;
mod rank;

use std::{
    collections::HashMap,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use dashmap::DashMap;
use muster_api::{
    Error, ErrorKind, GroupId, MAX_RANKS, Node, Rank, Result, Signature,
    link::{FailedJob, JobKey, Start},
    v1::{self, JobFailure, JobStatus, PastOperation},
};
use muster_schedule::Table;
use muster_shm::{Records, broadcast_cache::BroadcastCache};
use parking_lot::Mutex;

use self::{
    activity::History,
    limits::{Allowance, Permit, Quota},
    memories::Memories,
};
pub(crate) use self::{
    counters::{Counters, Labelled},
    log::JobLog,
    rank::{LocalRank, Preferences},
};
use crate::{config::Config, net::transport::PeerId};

/// How many operations before a failure are kept with it.
pub(crate) const PAST: usize = 8;
/// The most characters, and the most ranks, that are kept of its error.
const LONGEST_ERROR: usize = 1024;

pub(crate) struct Job {
    /// Also the id of its world.
    pub(crate) id: GroupId,
    pub(crate) key: JobKey,
    /// The node of each rank.
    pub(crate) nodes: Vec<Node>,
    /// Each node's daemon. One with no network port has no name.
    pub(crate) addresses: Vec<Option<PeerId>>,
    pub(crate) here: Node,
    /// The same on all its nodes.
    pub(crate) table: Arc<Table>,
    /// What the table was made from, encoded for the ranks.
    pub(crate) terms: Vec<u8>,
    /// One for each lane that the job uses.
    pub(crate) caches: Vec<(BroadcastCache, OwnedFd)>,
    pub(crate) early_budget: u64,
    pub(crate) early_left: Arc<AtomicU64>,
    /// The boards of its one-node groups, each with the ranks that may have it.
    pub(crate) boards: DashMap<GroupId, (Arc<OwnedFd>, Vec<Rank>)>,
    pub(crate) records: Mutex<Records>,
    pub(crate) memories: Arc<Memories>,
    /// The groups that its local ranks hold, and the most that they may.
    pub(crate) groups: Quota,
    pub(crate) max_groups: u64,
    pub(crate) allowance: Allowance,
    _permits: Vec<Vec<Permit>>,
    /// One for each table of records.
    record_permits: Mutex<Vec<Vec<Permit>>>,
    pub(crate) max_in_flight: usize,
    pub(crate) log: Arc<JobLog>,
    pub(crate) activity: Mutex<HashMap<Rank, History>>,
    pub(crate) started: Instant,
    failed: AtomicBool,
    /// For each node, whether its link has been lost.
    lost: Vec<AtomicBool>,
    vacated_lanes: AtomicUsize,
}

impl Job {
    /// Checks what the rendezvous daemon sent.
    pub(crate) fn new(
        key: JobKey,
        start: &Start,
        table: Table,
        config: &Config,
        allowance: Allowance,
        log: Arc<JobLog>,
    ) -> Result<Job> {
        let (terms, count) = (start.terms.clone().unwrap_or_default(), start.addresses.len());
        let mut used = vec![false; count];
        let sound = start.nodes.iter().all(|&node| used.get_mut(node as usize).map(|used| *used = true).is_some())
            && used.iter().all(|&used| used)
            && (start.here as usize) < count
            && start.nodes.len() <= MAX_RANKS as usize
            && (1..=config.threads).contains(&(terms.lanes as usize))
            && start.tickets.values().all(|&rank| start.nodes.get(rank as usize) == Some(&start.here));
        if !sound {
            return Err(Error::new(ErrorKind::Refused, "the rendezvous daemon described the job wrongly"));
        }
        let caches: Vec<_> = (0..terms.lanes).map(|_| BroadcastCache::create()).collect::<Result<_>>()?;
        let job = Job {
            record_permits: Mutex::default(),
            _permits: caches.iter().map(|(_, fd)| allowance.shared_memory_of(fd)).collect::<Result<_>>()?,
            id: GroupId(start.job),
            key,
            nodes: start.nodes.iter().copied().map(Node).collect(),
            addresses: (0..count)
                .map(|node| PeerId::parse(&start.addresses[node], start.instances.get(node).copied().unwrap_or(0)))
                .collect(),
            here: Node(start.here),
            table: Arc::new(table),
            terms: prost::Message::encode_to_vec(&terms),
            caches,
            early_budget: terms.early_budget,
            early_left: Arc::new(AtomicU64::new(terms.early_budget)),
            boards: DashMap::new(),
            records: Records::new(start.nodes.iter().filter(|&&node| node == start.here).count() as u32).into(),
            memories: Memories::new(allowance.clone(), config.max_arena, config.inline_limit),
            groups: Quota::new("groups in this job", "max-groups"),
            max_groups: config.max_groups,
            allowance,
            max_in_flight: config.max_in_flight as usize,
            log,
            activity: Mutex::default(),
            started: Instant::now(),
            failed: AtomicBool::new(false),
            lost: (0..count).map(|_| AtomicBool::new(false)).collect(),
            vacated_lanes: AtomicUsize::new(0),
        };
        let (model, profiled) = (&job.table.model, !terms.profile.is_empty());
        tracing::debug!(job = job.key.name.as_str(), profiled, ?model, "decision table");
        job.log.started(job.id.0, &job.status());
        Ok(job)
    }

    /// Counts the tables of records up to `table` against the user's share.
    pub(crate) fn pay_for_records(&self, table: u32) -> Result<()> {
        let mut permits = self.record_permits.lock();
        for fd in (permits.len() as u32..=table).filter_map(|table| self.records.lock().descriptor(table)) {
            permits.push(self.allowance.shared_memory_of(&fd)?);
        }
        Ok(())
    }

    pub(crate) fn lanes(&self) -> usize {
        self.caches.len()
    }

    /// A lane has no more requests from local ranks, which have all gone. The last one frees their memory.
    pub(crate) fn vacate(&self) {
        if self.vacated_lanes.fetch_add(1, Relaxed) + 1 == self.lanes() {
            self.memories.clear();
        }
    }

    pub(crate) fn local_ranks(&self) -> impl Iterator<Item = Rank> {
        (0..).zip(&self.nodes).filter(|&(_, &node)| node == self.here).map(|(rank, _)| Rank(rank))
    }

    /// Each node's address, as ranks are told it.
    pub(crate) fn address_texts(&self) -> Vec<String> {
        self.addresses.iter().map(|address| address.map(|it| it.to_string()).unwrap_or_default()).collect()
    }

    /// What is known of it without asking a lane.
    pub(crate) fn status(&self) -> JobStatus {
        JobStatus {
            name: self.key.name.clone(),
            uid: self.key.uid,
            size: self.nodes.len() as u32,
            nodes: self.addresses.len() as u32,
            local_ranks: self.local_ranks().map(|rank| rank.0).collect(),
            ..JobStatus::default()
        }
    }

    pub(crate) fn early_bytes(&self) -> u64 {
        self.early_budget.saturating_sub(self.early_left.load(Relaxed))
    }

    /// Returns whether that is news.
    pub(crate) fn lose(&self, node: Node) -> bool {
        !self.lost[node.index()].swap(true, Relaxed)
    }

    /// The address of another node, unless it has been lost.
    pub(crate) fn reachable(&self, node: Node) -> Option<PeerId> {
        self.addresses[node.index()].filter(|_| node != self.here && !self.lost[node.index()].load(Relaxed))
    }

    /// Whether [`Job::fail`] has been called.
    pub(crate) fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    /// Records, here and on the other nodes, that a call on `group` has failed after the operations in `past`.
    pub(crate) fn fail(&self, error: &Error, group: GroupId, past: &[(u64, Signature)]) {
        self.failed.store(true, Relaxed);
        let mut error = v1::Error::from(error.clone());
        error.message = error.message.chars().take(LONGEST_ERROR).collect();
        error.ranks.truncate(LONGEST_ERROR);
        let last = past[past.len().saturating_sub(PAST)..].iter().map(|&(sequence, signature)| PastOperation {
            sequence,
            kind: signature.kind as i32,
            signature: signature.to_string(),
        });
        let failure = JobFailure { error: Some(error), ago_ms: 0, group: group.0, last: last.collect() };
        let status = JobStatus { failure: Some(failure), local_ranks: Vec::new(), ..self.status() };
        if !self.log.failed(self.id.0, status.clone()) {
            return;
        }
        for address in (0..self.addresses.len() as u32).filter_map(|node| self.reachable(Node(node))) {
            (self.log.announce)(address, FailedJob { job: self.id.0, status: Some(status.clone()) });
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.log.ended(self.id.0, &self.status(), self.started.elapsed());
    }
}
