//! Raw operations that have been posted and may not have finished.

use std::{fmt, mem, sync::Arc, time::Duration};

use muster_api::{Error, Kind, Received, Result};
use muster_shm::{Region, trace};

use super::{handle::Handle, unwaited::Operation};
use crate::{
    delta::marking::Marking,
    path::InFlight,
    wait::{Idle, test, wait},
};

/// A posted raw call. Its output is written by the time that a method reports it finished, and
/// asking again gives the same answer.
///
/// Dropping it does not cancel the operation. Ordinary memory is then left alone, unless it is
/// [detached](Pending::detach) instead. Arena buffers stay in use until the operation ends, and
/// freeing one is put off until then. A [delta call](crate::Group::post_delta) whose input is not
/// all marked can never end, so dropping that aborts the group.
#[must_use = "the output is not complete until the operation is waited for"]
pub struct Pending {
    pub(super) kind: Kind,
    /// An output of bools.
    pub(super) bools: Option<Region>,
    /// Present in a delta call.
    pub(super) marking: Option<Box<Marking>>,
    /// Present until it ends, if the job is traced.
    pub(super) traced: Option<Box<trace::Call>>,
    pub(super) state: State,
    pub(super) handle: Arc<Handle>,
}

#[allow(clippy::large_enum_variant)] // Boxing would allocate for each operation.
pub(super) enum State {
    InFlight(InFlight),
    Finished(Result<Received>),
}

impl Pending {
    pub(super) fn normalise_bools(&self) {
        if let Some(bools) = &self.bools {
            bools.normalise_bools();
        }
    }

    /// Whether its outcome is known. An error from a request that is not finished had no effect.
    pub fn is_finished(&self) -> bool {
        matches!(self.state, State::Finished(_))
    }

    #[cold]
    pub(super) fn explain(&self, error: Error) -> Error {
        self.handle.member.explain(self.kind, error)
    }

    /// Gives it an outcome, and returns the operation if that was in flight.
    pub(super) fn end(&mut self, outcome: Result<Received>) -> Option<InFlight> {
        if let Some(marking) = &mut self.marking {
            marking.end();
        }
        let Handle { member, job, .. } = &*self.handle;
        if let Some((recorder, traced)) = job.trace.as_ref().zip(self.traced.take())
            && !member.session.is_forked()
        {
            recorder.end(member, *traced, &outcome);
        }
        let State::InFlight(in_flight) = mem::replace(&mut self.state, State::Finished(outcome)) else { return None };
        if self.handle.member.session.is_forked() {
            mem::forget(in_flight);
            return None;
        }
        Some(in_flight)
    }

    pub(super) fn drive(
        &mut self,
        how: impl FnOnce(&mut InFlight) -> Result<Option<Received>>,
    ) -> Result<Option<Received>> {
        let session = &self.handle.member.session;
        let outcome = match &mut self.state {
            State::Finished(outcome) => return outcome.clone().map(Some),
            State::InFlight(in_flight) => session.check_process().and_then(|()| {
                let _timed = session.timer.time(self.handle.member.id, false);
                how(in_flight)
            }),
        };
        let is_forked = session.is_forked();
        let outcome = outcome.map_err(|error| self.explain(error));
        if let Some(outcome) = outcome.clone().transpose() {
            // The slot goes back last: until then a bracket may use it, and the buffer cannot be freed.
            let in_flight = self.end(outcome);
            if !is_forked {
                self.normalise_bools();
                drop(in_flight);
                if !self.handle.job.unwaited.is_empty() {
                    self.handle.job.unwaited.deliver();
                }
            }
        }
        outcome
    }

    /// Returns at once: `Some` if the operation has finished.
    pub fn test(&mut self) -> Result<Option<Received>> {
        self.drive(test)
    }

    /// Waits until the operation has finished. It is refused while a delta call's input is not all marked.
    pub fn wait(&mut self) -> Result<Received> {
        self.wait_with(None, None).map(Option::unwrap_or_default)
    }

    /// Waits, but returns `None` once `idle` says to stop or `limit` has passed. The operation goes on.
    pub fn wait_with(&mut self, mut idle: Idle, limit: Option<Duration>) -> Result<Option<Received>> {
        if limit.is_none() && self.owes_input() {
            // A failure says more than a refusal would.
            return self.test().and_then(|_| Err(self.explain(self.unmarked("request", "it cannot finish"))));
        }
        // Inside MPI_Wait, say, the trace shows that call instead.
        let is_shown = self.traced.is_some() && !self.handle.member.session.timer.is_in_call();
        let handle = is_shown.then(|| self.handle.clone());
        self.drive(|in_flight| {
            let recorder = handle.as_ref().and_then(|handle| handle.job.trace.as_ref());
            let traced = recorder.map(|recorder| (recorder, recorder.begin_named(b"wait for request")));
            let outcome = wait(in_flight, &mut idle, limit);
            if let Some((recorder, serial)) = traced {
                recorder.end_named(serial);
            }
            outcome
        })
    }

    /// As dropping it, but `keep` is dropped only once the operation's arena buffers are no longer used.
    pub fn abandon(mut self, keep: impl Send + 'static) {
        if let Some(mut in_flight) = self.let_go() {
            in_flight.keep(Box::new(keep));
        }
    }

    /// Lets the operation go on unwatched. The rank's later calls bring the result to its buffer, and then call `finish`.
    /// For a collective that happens at the latest in the group's next blocking call that waits for all ranks, such as
    /// a barrier, or when the group is closed. A failure also comes from the group's next call. If the rank leaves first, `finish` is only dropped.
    ///
    /// # Safety
    /// The call's buffers stay valid until `finish` is called or dropped.
    pub unsafe fn detach(mut self, finish: impl FnOnce(Result<Received>) + Send + 'static) {
        if let State::Finished(outcome) = &self.state {
            return finish(outcome.clone());
        }
        let Some(in_flight) = self.let_go() else { return };
        let (Handle { member, job, .. }, bools) = (&*self.handle, self.bools.take());
        let (group, deferred, finish) = (member.id, member.deferred.clone(), Box::new(finish));
        job.unwaited.push(Operation { group, kind: self.kind, in_flight, bools, deferred, finish });
    }

    fn let_go(&mut self) -> Option<InFlight> {
        if self.owes_input() && !self.handle.member.session.is_forked() {
            self.cancel();
        }
        self.end(Ok(Received::default()))
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.let_go();
    }
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("kind", &self.kind).field("finished", &self.is_finished()).finish()
    }
}
