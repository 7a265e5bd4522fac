//! The paths that an operation can take, and the choice between them.

mod board;
mod grpc;
mod queue;

use std::{mem, sync::Arc, time::Duration};

use muster_api::{Call, Error, ErrorKind, GroupId, Membership, Received, Resolved, Result, Signature, v1};
use muster_shm::{
    Arena, EventCount,
    board::MemberState,
    rings::{Command, Forecast},
};

pub(crate) use self::queue::{operation::InFlight as Queued, watermarks::Watermarks};
use self::{
    grpc::Grpc,
    queue::{
        CommandQueue,
        operation::{self, CallMode},
    },
};
use crate::{
    Options,
    api::group::Member,
    session::connection::Connection,
    wait::{Idle, Poll, Work, wait},
};

pub(crate) enum Path {
    Queue(Arc<CommandQueue>),
    Grpc(Arc<Grpc>),
}

/// A rank's position in a group's order of collectives.
#[derive(Default)]
pub(crate) struct Order {
    called: u64,
    /// The rings' count of troubles when this group was last known to be well.
    troubles: u64,
    seat: Option<MemberState>,
}

/// An operation that the daemon has not answered yet.
#[allow(clippy::large_enum_variant)] // Boxing would allocate for each operation.
pub(crate) enum InFlight {
    Queue(operation::InFlight),
    Grpc(grpc::InFlight),
}

fn interrupted() -> Error {
    Error::new(ErrorKind::Aborted, "the wait was interrupted, which aborts the group")
}

impl Path {
    pub(crate) fn rings(options: &Options, joined: &v1::JoinReply, arena: &Arc<Arena>) -> Result<Path> {
        CommandQueue::attach(options, joined, arena).map(|queue| Path::Queue(Arc::new(queue)))
    }

    pub(crate) fn grpc(
        options: &Options,
        joined: &v1::JoinReply,
        arena: &Arc<Arena>,
        connection: Connection,
        alive: tonic::Streaming<v1::JoinReply>,
    ) -> Result<Path> {
        Grpc::new(options, joined, arena, connection, alive).map(|grpc| Path::Grpc(Arc::new(grpc)))
    }

    /// # Safety
    /// As for [`Group::run`](crate::Group::run).
    #[inline]
    pub(crate) unsafe fn run(
        &self,
        member: &Member,
        call: &Call,
        resolved: Resolved,
        mut idle: Idle,
    ) -> Result<Received> {
        let flight = match self {
            Path::Queue(queue) => {
                queue.reap();
                member.deferred.take()?;
                if member.local && call.kind.is_collective() {
                    let mut order = member.order.lock();
                    if board::take_seat(queue, member, &mut order)? {
                        // SAFETY: the caller's promise.
                        return unsafe { board::run(queue, member, &mut order, resolved, idle) };
                    }
                }
                // SAFETY: the caller's promise.
                unsafe { operation::start(queue, member, resolved, CallMode::Blocking) }?.map(InFlight::Queue)
            }
            // SAFETY: the caller's promise.
            Path::Grpc(grpc) => Some(InFlight::Grpc(unsafe { grpc.start(member, call, resolved) }?)),
        };
        let Some(mut flight) = flight else { return Ok(Received::default()) };
        if let Some(received) = wait(&mut flight, &mut idle, None)? {
            return Ok(received);
        }
        // The buffers are the caller's again only once the daemon has answered.
        let aborted = self.abort(member);
        wait(&mut flight, &mut None, None).and(aborted).and(Err(interrupted()))
    }

    /// Returns no flight for an operation that has finished already.
    ///
    /// # Safety
    /// As for [`Group::post`](crate::Group::post).
    pub(crate) unsafe fn post(&self, member: &Member, call: &Call, resolved: Resolved) -> Result<Option<InFlight>> {
        match self {
            Path::Queue(queue) => {
                queue.reap();
                member.deferred.take()?;
                // SAFETY: the caller's promise.
                Ok(unsafe { operation::start(queue, member, resolved, CallMode::Posted) }?.map(InFlight::Queue))
            }
            // SAFETY: the caller's promise.
            Path::Grpc(grpc) => Ok(Some(InFlight::Grpc(unsafe { grpc.start(member, call, resolved) }?))),
        }
    }

    fn queue_for_delta(&self) -> Result<&Arc<CommandQueue>> {
        match self {
            Path::Queue(queue) => Ok(queue),
            Path::Grpc(_) => Err(Error::invalid("delta", "marks need the rings, and this rank comes in by gRPC")),
        }
    }

    pub(crate) fn forecast(&self, member: &Member, signature: Signature) -> Result<Forecast> {
        self.queue_for_delta()?.forecast(member.id, signature)
    }

    /// As [`Path::post`], with none of the input given yet.
    ///
    /// # Safety
    /// As for [`Group::post`](crate::Group::post).
    pub(crate) unsafe fn post_delta(&self, member: &Member, resolved: Resolved) -> Result<Option<InFlight>> {
        let queue = self.queue_for_delta()?;
        queue.reap();
        member.deferred.take()?;
        // SAFETY: the caller's promise.
        Ok(unsafe { operation::start(queue, member, resolved, CallMode::Delta) }?.map(InFlight::Queue))
    }

    pub(crate) fn form(&self, parent: GroupId, ranks: &[u32], key: Option<u64>, formed: &Membership) -> Result<()> {
        match self {
            Path::Queue(queue) => queue.form(formed),
            Path::Grpc(grpc) => grpc.form(parent, ranks, key),
        }
    }

    pub(crate) fn shrink(&self, member: &Member, idle: Idle) -> Result<Membership> {
        let survivors = match self {
            Path::Queue(queue) => queue.survivors(member.id, member.size, idle),
            Path::Grpc(grpc) => grpc.shrink(member.id, idle),
        };
        let survivors = survivors?.ok_or_else(|| Error::new(ErrorKind::Aborted, "the wait was interrupted"))?;
        let formed = member.membership.lock().form(&survivors, Some(Membership::SHRINK_KEY))?;
        if let Path::Queue(queue) = self {
            queue.form(&formed)?;
        }
        Ok(formed)
    }

    pub(crate) fn free(&self, member: &Member, report: bool) -> Result<()> {
        match self {
            Path::Queue(queue) if report => {
                let answer = queue.ask(member.id, &Command::Free { group: member.id });
                queue.reap_all();
                member.deferred.take().and(answer)
            }
            Path::Queue(queue) => queue.tell(member.id, &Command::Free { group: member.id }, None, true),
            Path::Grpc(grpc) => grpc.free(member.id),
        }
    }

    pub(crate) fn abort(&self, member: &Member) -> Result<()> {
        match self {
            Path::Queue(queue) => queue.ask(member.id, &Command::Abort { group: member.id }),
            Path::Grpc(grpc) => grpc.abort(member.id),
        }
    }

    pub(crate) fn leave(&self) -> Result<()> {
        match self {
            Path::Queue(queue) => queue.leave(),
            Path::Grpc(grpc) => grpc.leave(),
        }
    }

    /// In a forked child: keeps the destructors of threads and locks that it lacks from ever running.
    pub(crate) fn disown(&self) {
        match self {
            Path::Queue(queue) => mem::forget(queue.clone()),
            Path::Grpc(grpc) => mem::forget(grpc.clone()),
        }
    }
}

impl InFlight {
    pub(crate) fn abandon(self, member: &Member, keep: Option<Box<dyn Send>>) {
        match self {
            _ if member.session.is_forked() => mem::forget(self),
            InFlight::Queue(flight) => flight.abandon(member, keep),
            InFlight::Grpc(flight) => flight.abandon(keep),
        }
    }
}

impl Work for InFlight {
    type Output = Received;

    #[inline]
    fn poll(&mut self) -> Result<Poll<Received>> {
        match self {
            InFlight::Queue(flight) => flight.poll(),
            InFlight::Grpc(flight) => flight.poll(),
        }
    }

    fn event(&self) -> &EventCount {
        match self {
            InFlight::Queue(flight) => flight.event(),
            InFlight::Grpc(flight) => flight.event(),
        }
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        match self {
            InFlight::Queue(flight) => flight.watch(waited),
            InFlight::Grpc(flight) => flight.watch(waited),
        }
    }
}
