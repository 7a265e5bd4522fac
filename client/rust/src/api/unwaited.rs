//! Operations whose requests were detached, and whose results later calls bring to their buffers.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use muster_api::{GroupId, Kind, Received, Result};
use muster_shm::Region;
use parking_lot::Mutex;

use crate::{
    path::{InFlight, member::Deferred},
    wait::{Idle, poll_now, wait},
};

pub(crate) struct Operation {
    pub(crate) group: GroupId,
    pub(crate) kind: Kind,
    pub(crate) in_flight: InFlight,
    pub(crate) bools: Option<Region>,
    pub(crate) deferred: Arc<Deferred>,
    /// Keeps the buffers, so it comes last.
    pub(crate) finish: Box<dyn FnOnce(Result<Received>) + Send>,
}

impl Operation {
    fn end(self, outcome: Result<Received>) {
        drop(self.in_flight);
        if let Some(bools) = &self.bools {
            bools.normalise_bools();
        }
        (self.finish)(outcome.inspect_err(|error| self.deferred.set(error.clone())));
    }
}

/// A job's detached operations, oldest first.
#[derive(Default)]
pub(crate) struct Unwaited {
    any: AtomicBool,
    operations: Mutex<Vec<Operation>>,
}

impl Unwaited {
    pub(crate) fn push(&self, operation: Operation) {
        let mut operations = self.operations.lock();
        operations.push(operation);
        self.any.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        !self.any.load(Relaxed)
    }

    /// Delivers the results of those that have finished.
    #[cold]
    pub(crate) fn deliver(&self) {
        let (mut operations, mut outcomes) = (self.operations.lock(), Vec::new());
        let has_ended = |operation: &mut Operation| {
            poll_now(&mut operation.in_flight).transpose().map(|outcome| outcomes.push(outcome)).is_some()
        };
        let ended: Vec<_> = operations.extract_if(.., has_ended).collect();
        self.any.store(!operations.is_empty(), Relaxed);
        drop(operations);
        ended.into_iter().zip(outcomes).for_each(|(operation, outcome)| operation.end(outcome));
    }

    /// Waits for the collectives of `group`, until `idle` says to stop.
    #[cold]
    pub(crate) fn await_collectives(&self, group: GroupId, idle: &mut Idle) {
        let is_due = |operation: &mut Operation| operation.group == group && operation.kind.is_collective();
        let due: Vec<_> = self.operations.lock().extract_if(.., is_due).collect();
        let mut is_stopped = false;
        for mut operation in due {
            match if is_stopped { None } else { wait(&mut operation.in_flight, idle, None).transpose() } {
                Some(outcome) => operation.end(outcome),
                None => {
                    is_stopped = true;
                    self.push(operation);
                }
            }
        }
    }

    /// Delivers what has finished, and lets go of the rest.
    pub(crate) fn clear(&self) {
        self.deliver();
        let rest = mem::take(&mut *self.operations.lock());
        drop(rest);
    }
}
