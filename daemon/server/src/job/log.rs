//! Which jobs run, and the first failure of each that has met one. It writes the log's lines about them.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{Error, link::FailedJob, v1::JobStatus};
use parking_lot::Mutex;

use super::counters::Counters;
use crate::net::transport::PeerId;

/// How long a failure is kept after its job has ended: time for its owner to come and look.
const KEPT_FOR: Duration = Duration::from_secs(15 * 60);
/// The most failures kept for one uid, so that its crashing jobs do not push out the others', and in all.
const MOST_OF_UID: usize = 32;
const MOST: usize = 1024;

struct Record {
    id: u64,
    job: JobStatus,
    failed: Instant,
    ended: Option<Instant>,
}

#[derive(Default)]
struct Entries {
    running: HashSet<u64>,
    /// Oldest first.
    records: VecDeque<Record>,
}

pub(crate) struct JobLog {
    /// Tells another of a job's nodes of its failure.
    pub(super) announce: Box<dyn Fn(PeerId, FailedJob) + Send + Sync>,
    pub(crate) counters: Counters,
    entries: Mutex<Entries>,
}

impl Entries {
    fn add(&mut self, now: Instant, id: u64, job: JobStatus) {
        let of_uid = |record: &Record| record.job.uid == job.uid;
        if self.records.iter().filter(|record| of_uid(record)).count() >= MOST_OF_UID {
            self.records.iter().position(of_uid).and_then(|oldest| self.records.remove(oldest));
        } else if self.records.len() >= MOST {
            self.records.pop_front();
        }
        let ended = (!self.running.contains(&id)).then_some(now);
        self.records.push_back(Record { id, job, failed: now, ended });
    }

    fn expire(&mut self, now: Instant) {
        self.records.retain(|record| record.ended.is_none_or(|ended| now < ended + KEPT_FOR));
    }
}

// A name or an error goes into the log as a field, never into the message, so that it is escaped.
impl JobLog {
    pub(crate) fn new(announce: impl Fn(PeerId, FailedJob) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(JobLog { announce: Box::new(announce), counters: Counters::default(), entries: Mutex::default() })
    }

    pub(crate) fn started(&self, id: u64, job: &JobStatus) {
        self.entries.lock().running.insert(id);
        let (ranks, nodes, ranks_here) = (job.size, job.nodes, job.local_ranks.len());
        tracing::info!(job = job.name.as_str(), uid = job.uid, ranks, nodes, ranks_here, "job started");
    }

    pub(crate) fn ended(&self, id: u64, job: &JobStatus, lasted: Duration) {
        let mut entries = self.entries.lock();
        entries.running.remove(&id);
        let record = entries.records.iter_mut().find(|record| record.id == id);
        let failed = record.map(|record| record.ended = Some(Instant::now())).is_some();
        drop(entries);
        let seconds = lasted.as_millis() as f64 / 1e3;
        tracing::info!(job = job.name.as_str(), uid = job.uid, seconds, failed, "job ended");
    }

    /// Keeps the failure in `job`, and returns whether it is that job's first.
    pub(crate) fn failed(&self, id: u64, job: JobStatus) -> bool {
        let Some(error) = job.failure.as_ref().and_then(|failure| failure.error.clone()).map(Error::from) else {
            return false;
        };
        let mut entries = self.entries.lock();
        if entries.records.iter().any(|record| record.id == id) {
            return false;
        }
        entries.add(Instant::now(), id, job.clone());
        drop(entries);
        self.counters.count_failure(error.kind());
        let (kind, error) = (error.kind().to_string(), error.to_string());
        tracing::warn!(job = job.name.as_str(), uid = job.uid, kind, error, "job met a failure");
        true
    }

    /// Each job that has met a failure, with its id, the latest first.
    pub(crate) fn failures(&self) -> Vec<(u64, JobStatus)> {
        let mut entries = self.entries.lock();
        entries.expire(Instant::now());
        let describe = |record: &Record| {
            let mut job = record.job.clone();
            if let Some(failure) = &mut job.failure {
                failure.ago_ms = record.failed.elapsed().as_millis() as u64;
            }
            (record.id, job)
        };
        entries.records.iter().rev().map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_uid_cannot_push_out_another_and_only_ended_jobs_expire() {
        let (mut entries, now) = (Entries::default(), Instant::now());
        entries.running.insert(0);
        for id in 0..100 {
            entries.add(now, id, JobStatus { uid: id.min(1) as u32, ..JobStatus::default() });
        }
        let ids = |entries: &Entries| entries.records.iter().map(|record| record.id).collect::<Vec<_>>();
        entries.expire(now + KEPT_FOR / 2);
        assert_eq!(ids(&entries), [0].into_iter().chain(68..100).collect::<Vec<_>>());
        entries.expire(now + KEPT_FOR);
        assert_eq!(ids(&entries), [0]);
    }
}
