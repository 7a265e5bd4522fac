//! The records of the groups that a lane's ranks hold.
//!
//! The engine trusts only its own state. The lane writes the engine's failures to the record, and tells the engine what
//! ranks have written there: how far they have got by themselves, and the failures that they have found.

use std::{mem, rc::Rc, sync::Arc};

use muster_api::{ErrorKind, GroupId, Rank, Result};
use muster_engine::Engine;
use muster_shm::Record;

use crate::job::{Job, limits::Permit};

/// Keeps a record from going to another group, until dropped.
pub(super) struct RecordLease {
    job: Arc<Job>,
    pub(super) record: Record,
}

impl Drop for RecordLease {
    fn drop(&mut self) {
        self.job.records.lock().give_back(&self.record);
    }
}

/// A group that local ranks hold.
pub(super) struct Held {
    pub(super) lease: Rc<RecordLease>,
    /// The members on this node, numbered in the job, by their places in the record.
    locals: Vec<Rank>,
    /// The number from which the engine knows of a member's failure.
    passed_on: u64,
    settled: u64,
    _permit: Permit,
}

impl Held {
    pub(super) fn new(job: &Arc<Job>, group: GroupId, members: &[Rank]) -> Result<Held> {
        let _permit = job.groups.take(None, 1, job.max_groups)?;
        let locals: Vec<_> = members.iter().copied().filter(|rank| job.nodes[rank.index()] == job.here).collect();
        let record = job.records.lock().take(group, locals.len() as u32)?;
        let lease = Rc::new(RecordLease { job: job.clone(), record });
        job.pay_for_records(Record::table(lease.record.index()))?;
        Ok(Held { lease, locals, passed_on: u64::MAX, settled: 0, _permit })
    }

    pub(super) fn record(&self) -> &Record {
        &self.lease.record
    }

    /// The rank's place among the group's members on this node, and how many those are.
    pub(super) fn place(&self, rank: Rank) -> Option<(u32, u32)> {
        self.locals.iter().position(|&local| local == rank).map(|place| (place as u32, self.locals.len() as u32))
    }

    /// The number of the rank's next collective, as the rank has it.
    pub(super) fn next(&self, rank: Rank) -> Option<u64> {
        self.place(rank).map(|(place, _)| self.record().next(place))
    }

    /// Tells the engine what is settled, and of a failure that was marked in a member's name, so that it reaches messages
    /// and other nodes.
    #[inline]
    pub(super) fn read_record(&mut self, group: GroupId, engine: &mut Engine) {
        let settled = self.record().settled(0);
        if mem::replace(&mut self.settled, settled) < settled {
            engine.settle(group, settled);
        }
        if let Some(from) = self.record().failed_by_member().filter(|&from| from < self.passed_on)
            && let Err(error) = self.record().check(from)
        {
            self.passed_on = from;
            // A rank that has given up on this daemon counts as dead, which its socket will show.
            if error.kind() != ErrorKind::DaemonLost {
                engine.fail_group(group, from, error);
            }
        }
    }
}
