//! The untyped calls on which all others are built.

use muster_api::{Call, Received, Result};
use muster_shm::trace;

use super::{
    group::Group,
    handle::Handle,
    pending::{Pending, State},
};
use crate::{
    delta::marking::Marking,
    staging::{Buffers, CallMode},
    trace::Recorder,
    wait::Idle,
};

impl Group {
    /// Checks a raw call. This is where its caller's promise becomes a type.
    ///
    /// # Safety
    /// As for [`Buffers::new`].
    #[inline]
    unsafe fn enter(&self, call: &Call) -> Result<Buffers> {
        let Handle { member, job, .. } = &*self.handle;
        let resolved = member.resolve(call).map_err(|error| member.refuse(call.kind, error))?;
        if !job.unwaited.is_empty() {
            job.unwaited.deliver();
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { Buffers::new(resolved) })
    }

    /// Runs a raw call to its end. If `idle` stops the wait or panics, the group is aborted.
    ///
    /// # Safety
    /// The call's input is readable and its output writable until this returns.
    #[inline]
    pub unsafe fn run(&self, call: &Call, mut idle: Idle) -> Result<Received> {
        let Handle { member, job, .. } = &*self.handle;
        let explain = |error| member.explain(call.kind, error);
        // SAFETY: the caller's promise. The buffers are not used after this returns.
        let buffers = unsafe { self.enter(call) }.map_err(explain)?;
        // However the call ends, its bools are 0 or 1.
        let bools = buffers.bools().map(|bools| scopeguard::guard(bools, |bools| bools.normalise_bools()));
        let _timed = member.session.timer.time(member.id, call.kind.is_collective());
        let received = match &job.trace {
            None => job.path.run(member, call, buffers, self.timeout, &mut idle),
            Some(recorder) => self.run_traced(recorder, call, buffers, &mut idle),
        };
        let received = received.map_err(explain)?;
        drop(bools);
        if !job.unwaited.is_empty() {
            if call.kind.waits_for_all() {
                job.unwaited.await_collectives(member.id, &mut idle);
            }
            job.unwaited.deliver();
        }
        Ok(received)
    }

    #[inline(never)]
    fn run_traced(&self, recorder: &Recorder, call: &Call, buffers: Buffers, idle: &mut Idle) -> Result<Received> {
        let member = self.member();
        let direct_calls = || (call.kind.is_collective() && !member.position.one_node).then(|| member.direct_calls());
        let (before, mut traced) = (direct_calls(), recorder.begin(member, &buffers.signature, 0));
        let outcome = self.handle.job.path.run(member, call, buffers, self.timeout, idle);
        traced.flags |= if direct_calls() == before { 0 } else { trace::Call::DIRECT };
        recorder.end(member, traced, &outcome);
        outcome
    }

    /// Starts a raw call. When this returns, the operation needs nothing more from this rank.
    ///
    /// # Safety
    /// The call's input is readable and its output writable until the operation is reported
    /// finished, or the [`Pending`] is dropped. The counts are needed only until this returns.
    pub unsafe fn post(&self, call: &Call) -> Result<Pending> {
        // SAFETY: the caller's promise. The `Pending` uses the buffers no longer than that.
        let posted = unsafe { self.enter(call) }.and_then(|buffers| self.start(call, buffers, CallMode::Posted));
        posted.map_err(|error| self.member().explain(call.kind, error))
    }

    /// Starts a raw send, receive, broadcast, reduce or allreduce before its input exists. The rank
    /// then gives the input with [`Pending::ready`], and may use the output as [`Pending::wait_for`] allows.
    ///
    /// # Safety
    /// As for [`Group::post`]. Until the operation is reported finished, the caller neither writes
    /// input that it has marked, nor touches output that it has not waited for.
    pub unsafe fn post_delta(&self, call: &Call) -> Result<Pending> {
        let Handle { member, deltas, job } = &*self.handle;
        let post = |buffers| {
            let marking = Marking::new(deltas, &buffers, |signature| job.path.forecast(member, signature));
            let marking = marking.map_err(|error| member.refuse(call.kind, error))?;
            let mut pending = self.start(call, buffers, CallMode::Delta)?;
            pending.marking = Some(Box::new(marking));
            Ok(pending)
        };
        // SAFETY: as in `post`.
        unsafe { self.enter(call) }.and_then(post).map_err(|error| member.explain(call.kind, error))
    }

    fn start(&self, call: &Call, buffers: Buffers, mode: CallMode) -> Result<Pending> {
        let Handle { member, job, .. } = &*self.handle;
        let _timed = member.session.timer.time(member.id, false);
        let mut pending = Pending {
            kind: call.kind,
            bools: buffers.bools(),
            marking: None,
            traced: job.trace.as_ref().map(|it| Box::new(it.begin(member, &buffers.signature, trace::Call::POSTED))),
            state: State::Finished(Ok(Received::default())),
            handle: self.handle.clone(),
        };
        let started = job.path.start(member, call, buffers, mode, self.timeout);
        if let Some(in_flight) = started.inspect_err(|error| drop(pending.end(Err(error.clone()))))? {
            pending.state = State::InFlight(in_flight);
        } else {
            pending.end(Ok(Received::default()));
            pending.normalise_bools();
        }
        Ok(pending)
    }
}
