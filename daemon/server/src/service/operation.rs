//! What `Run` and `Transfer` share: reading an operation, posting it on its lane, and answering.

use std::sync::{Arc, Weak, atomic::Ordering::Release};

use muster_api::{
    ANY, Blocks, Call, Compression, Dtype, Error, GroupId, Kind, Rank, Received, Reduction, Result, Side, Signature, v1,
};
use muster_shm::{LEAVE_BUDGET, LEAVE_LIMIT, Lease, Memory, Region, Staged};
use tokio::sync::watch;

use super::{
    cancel,
    reply::Reply,
    session::{Session, Sessions},
};
use crate::{
    job::limits::refusal,
    lane::{GrpcRequest, Marks, Submission, stopping},
};

/// What an operation left behind counts for at least, which bounds their number too.
const LEAST_LEFT: u64 = LEAVE_BUDGET / 1024;

/// An operation of a known rank on a group that it has formed. It counts as in flight until dropped.
pub(super) struct Operation {
    pub(super) session: Arc<Session>,
    pub(super) group: GroupId,
    pub(super) member: Rank,
    pub(super) size: u32,
    pub(super) one_node: bool,
    message: v1::Operation,
    /// What it holds of the rank's budget for leaving at once.
    left: u64,
}

fn word<T>(name: &str, number: i32, read: impl FnOnce(u8) -> Option<T>) -> Result<T> {
    u8::try_from(number)
        .ok()
        .and_then(read)
        .ok_or_else(|| Error::invalid(name, format!("{number} is unset or unknown")))
}

impl Operation {
    pub(super) fn new(sessions: &Sessions, uid: u32, message: Option<v1::Operation>) -> Result<Self> {
        let message = message.ok_or_else(|| Error::invalid("operation", "the first message must have one"))?;
        let mut operation = Operation::on_group(sessions.find(message.session, uid)?, message.group)?;
        operation.message = message;
        let deferred = operation.session.calls.lock().deferred.remove(&operation.group);
        deferred.map_or(Ok(operation), Err)
    }

    /// One that is no [`Operation::call`].
    pub(super) fn on_group(session: Arc<Session>, group: u64) -> Result<Self> {
        let mut calls = session.calls.lock();
        let place = session.membership(&mut calls, group)?;
        let (group, member, size) = (place.id, place.rank, place.members.len() as u32);
        let one_node = place.members.iter().all(|rank| session.job.nodes[rank.index()] == session.job.here);
        if calls.abandoned.remove(&group) {
            cancel::abort(&session, group);
        }
        if calls.in_flight >= session.job.max_in_flight {
            return Err(refusal("operations in flight", "max-in-flight", session.job.max_in_flight as u64));
        }
        calls.in_flight += 1;
        drop(calls);
        Ok(Operation { session, group, member, size, one_node, message: v1::Operation::default(), left: 0 })
    }

    /// The call, on two buffers whose counts it fills in.
    pub(super) fn call<'a>(&'a self, input: Side<'a>, output: Side<'a>) -> Result<Call<'a>> {
        let message = &self.message;
        let kind = word("kind", message.kind, Kind::from_repr)?;
        let (root, tag) = match kind {
            Kind::Send => {
                (message.peer.ok_or_else(|| Error::invalid("peer", "a send needs one"))?, message.tag.unwrap_or(0))
            }
            Kind::Recv => (message.peer.unwrap_or(ANY), message.tag.unwrap_or(ANY)),
            _ => (message.root, 0),
        };
        Ok(Call {
            kind,
            dtype: if kind == Kind::Barrier { Dtype::U8 } else { word("dtype", message.dtype, Dtype::from_repr)? },
            reduction: (message.reduction != 0)
                .then(|| word("reduction", message.reduction, Reduction::from_repr))
                .transpose()?,
            compression: (message.compress != 0)
                .then(|| word("compress", message.compress, Compression::from_repr))
                .transpose()?,
            root,
            tag,
            count: message.count,
            input: Side { counts: &message.input_counts, ..input },
            output: Side { counts: &message.output_counts, ..output },
        })
    }

    /// Makes room for blocks in the memory that the daemon keeps for this rank.
    pub(super) fn stage(&self, blocks: &Blocks, window: u64) -> Result<Staged> {
        let mut calls = self.session.calls.lock();
        let arena = match &mut calls.inline {
            Some(arena) => arena,
            vacant => vacant.insert(self.session.job.memories.add_inline(self.session.rank)?),
        };
        arena
            .stage(blocks, window)
            .map_err(|error| error.context("the daemon cannot hold this call's data (see inline-limit)"))
    }

    /// Whether the call may end as soon as the daemon has a copy of its input.
    pub(super) fn claim_leave(&mut self, input: &Blocks, output: &Blocks) -> bool {
        let (mut calls, bytes) = (self.session.calls.lock(), input.total().max(LEAST_LEFT));
        if output.count() == 0 && bytes <= LEAVE_LIMIT && calls.left_bytes + bytes <= LEAVE_BUDGET {
            calls.left_bytes += bytes;
            self.left = bytes;
        }
        self.left > 0
    }

    /// Counts a collective that is invalid, as a native client does. The rank's next one then cannot take its place.
    pub(super) fn refuse(&self) {
        if ![Kind::Send as i32, Kind::Recv as i32].contains(&self.message.kind) {
            let mut calls = self.session.calls.lock();
            let refused = calls.refused.entry(self.group).or_default();
            *refused = refused.wrapping_add(1);
        }
    }

    /// What the lane is given, for a call whose blocks have been found.
    pub(super) fn submission(&self, signature: Signature, input: Region, output: Region, memory: Memory) -> Submission {
        let here = self.session.calls.lock().refused.get(&self.group).copied().unwrap_or(0);
        let refused = if signature.kind.is_collective() { here.wrapping_add(self.message.refused as u16) } else { 0 };
        let timeout = self.session.time_limit(self.message.timeout_ms);
        Submission { group: self.group, signature: Signature { refused, ..signature }, timeout, input, output, memory }
    }

    /// Gives the operation its place in the group's order. From here on, dropping it abandons it.
    pub(super) async fn post(
        self,
        connection: Weak<()>,
        submission: Submission,
        leases: [Option<Lease>; 2],
        input_ready: u64,
    ) -> Result<Posted> {
        let (shared, rank, group) = (GrpcRequest::new(input_ready, leases), self.session.local_rank(), self.group);
        let (marks, for_lane) = (shared.marks.subscribe(), shared.clone());
        let posted = Posted { operation: self, shared, marks, unanswered: Some(connection) };
        posted.operation.session.on_group(group, move |job| job.post_from_grpc(&rank, submission, for_lane)).await?;
        Ok(posted)
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let mut calls = self.session.calls.lock();
        calls.in_flight -= 1;
        calls.left_bytes -= self.left;
    }
}

/// An operation that its lane has.
pub(super) struct Posted {
    operation: Operation,
    shared: Arc<GrpcRequest>,
    marks: watch::Receiver<Marks>,
    /// The caller's connection, until it has had its answer.
    unanswered: Option<Weak<()>>,
}

impl Drop for Posted {
    fn drop(&mut self) {
        if let Some(connection) = &self.unanswered {
            cancel::abandon(self.operation.session.clone(), self.operation.group, self.shared.clone(), connection);
        }
    }
}

impl Posted {
    /// Raises the rank's watermarks.
    pub(super) fn mark(&self, input_ready: u64, output_taken: u64) {
        self.shared.input_ready.fetch_max(input_ready, Release);
        self.shared.output_taken.fetch_max(output_taken, Release);
        // Any task wakes the lane, and nobody needs this one's answer.
        drop(self.operation.session.on_group(self.operation.group, |_| Ok(())));
    }

    /// Waits until `read` finds what it wants in the lane's marks.
    pub(super) async fn until<T>(&mut self, read: impl Fn(&Marks) -> Option<T>) -> Result<T> {
        let marks = self.marks.wait_for(|marks| read(marks).is_some()).await.map_err(|_| stopping())?;
        read(&marks).ok_or_else(stopping)
    }

    /// Waits for the end and reports it. A call that may leave is answered first, and a failure kept for its next.
    pub(super) async fn finish(mut self, reply: Reply) -> Result<()> {
        if self.operation.left == 0 || self.marks.borrow().outcome.is_some() {
            reply.done(self.until(|marks| marks.outcome.clone()).await??).await?;
            self.unanswered = None;
            return Ok(());
        }
        reply.done(Received::default()).await?;
        self.unanswered = None;
        tokio::spawn(async move {
            if let Ok(Err(error)) = self.until(|marks| marks.outcome.clone()).await {
                let mut calls = self.operation.session.calls.lock();
                if calls.groups.contains_key(&self.operation.group) {
                    calls.deferred.entry(self.operation.group).or_insert(error);
                }
            }
        });
        Ok(())
    }
}
