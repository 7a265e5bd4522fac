//! The paths that an operation can take, and the choice between them.

mod board;
mod direct;
mod direct_call;
mod direct_entry;
mod direct_request;
mod grpc;
pub(crate) mod member;
pub(crate) mod queue;
mod unfinished;

use std::{mem, sync::Arc, time::Duration};

use muster_api::{Call, Error, GroupId, Membership, Received, Result, Signature, Vote};
use muster_shm::{
    EventCount,
    rings::{Command, Forecast},
};

use self::{
    direct_request::Started,
    grpc::Grpc,
    member::Member,
    queue::{commands::CommandQueue, groups, operation},
};
use crate::{
    errors::interrupted,
    session::{Session, join::Joined, options::Way},
    staging::{Buffers, CallMode},
    wait::{Idle, Poll, Work, finish, wait},
};

/// How this rank reaches its daemon.
pub(crate) enum Path {
    Queue(Arc<CommandQueue>),
    Grpc(Arc<Grpc>),
}

/// An operation that the daemon has. If this is dropped the operation goes on, and ordinary memory is left alone.
#[allow(clippy::large_enum_variant)] // Boxing would allocate for each operation.
pub(crate) enum InFlight {
    Queue(operation::InFlight),
    Direct(direct_request::Request),
    Grpc(grpc::InFlight),
}

impl Path {
    pub(crate) fn open(session: &Arc<Session>, joined: Joined) -> Result<Path> {
        Ok(match session.options.way {
            Way::Rings => Path::Queue(Arc::new(CommandQueue::attach(session, &joined.reply)?)),
            Way::GrpcArena | Way::GrpcInline => Path::Grpc(Arc::new(Grpc::new(session, joined)?)),
        })
    }

    /// Runs a blocking call, on the fastest path that it can take.
    #[inline]
    pub(crate) fn run(
        &self,
        member: &Member,
        call: &Call,
        buffers: Buffers,
        timeout: Option<Duration>,
        idle: &mut Idle,
    ) -> Result<Received> {
        if let Path::Queue(queue) = self
            && call.kind.is_collective()
        {
            let (mut order, refuse) = (member.order.lock(), |error| member.refuse(call.kind, error));
            self.collect_failures(member).map_err(refuse)?;
            if !member.position.one_node {
                if direct_call::run(queue, member, &mut order, &buffers, timeout, idle)? {
                    return Ok(Received::default());
                }
            } else if let Some(state) = board::claim(queue, member, &mut order.board).map_err(refuse)? {
                return board::run(queue, member, state, buffers, timeout, idle).map(|()| Received::default());
            }
        }
        let Some(mut in_flight) = self.start(member, call, buffers, CallMode::Blocking, timeout)? else {
            return Ok(Received::default());
        };
        let mut cause = None;
        // The buffers are the caller's again only once the daemon has answered.
        let cancel = |in_flight: &mut InFlight| {
            let aborted = self.abort(member);
            cause = wait(in_flight, &mut None, None).and(aborted).err();
        };
        finish(&mut in_flight, idle, cancel)?.ok_or_else(|| cause.unwrap_or_else(interrupted))
    }

    /// Starts a call, after which it needs nothing more from a rank that has posted it. Returns nothing if the rank has nothing to wait for.
    pub(crate) fn start(
        &self,
        member: &Member,
        call: &Call,
        buffers: Buffers,
        mode: CallMode,
        timeout: Option<Duration>,
    ) -> Result<Option<InFlight>> {
        let started = self.collect_failures(member).and_then(|()| match self {
            Path::Queue(queue) => {
                let is_posted = mode == CallMode::Posted;
                Ok(
                    match if is_posted { direct_request::start(queue, member, &buffers, timeout)? } else { Started::No }
                    {
                        Started::No => operation::start(queue, member, buffers, mode, timeout)?.map(InFlight::Queue),
                        Started::Finished => None,
                        Started::InFlight(request) => Some(InFlight::Direct(request)),
                    },
                )
            }
            Path::Grpc(grpc) => Ok(Some(InFlight::Grpc(grpc.start(member, call, buffers, timeout)?))),
        });
        started.map_err(|error| member.refuse(call.kind, error))
    }

    /// Gives the failure of any operation on the group whose call had returned.
    #[inline]
    fn collect_failures(&self, member: &Member) -> Result<()> {
        if let Path::Queue(queue) = self {
            queue.reap();
        }
        member.deferred.take()
    }

    /// How a delta call would run. Only the queue has marks.
    pub(crate) fn forecast(&self, member: &Member, signature: Signature) -> Result<Forecast> {
        match self {
            Path::Queue(queue) => {
                Ok(queue.ask(member.lane, &Command::Forecast { group: member.id, signature })?.into())
            }
            Path::Grpc(_) => Err(Error::invalid("delta", "marks need the rings, and this rank comes in by gRPC")),
        }
    }

    /// Makes sure that the first call on the job's world waits for no answer.
    pub(crate) fn prepare(&self, world: &Member) -> Result<()> {
        if let Path::Queue(queue) = self {
            groups::record(queue, world)?;
        }
        Ok(())
    }

    pub(crate) fn connect(&self, member: &Member) {
        if let Path::Queue(queue) = self
            && !member.position.one_node
        {
            direct_entry::connect(queue, member);
        }
    }

    pub(crate) fn form(&self, parent: GroupId, ranks: &[u32], key: Option<u64>, formed: &Membership) -> Result<()> {
        match self {
            Path::Queue(queue) => groups::form(queue, formed),
            Path::Grpc(grpc) => grpc.form(parent, ranks, key),
        }
    }

    pub(crate) fn shrink(&self, member: &Member, idle: &mut Idle) -> Result<Membership> {
        let survivors = match self {
            Path::Queue(queue) => groups::survivors(queue, member, idle)?,
            Path::Grpc(grpc) => grpc.shrink(member, idle)?,
        };
        let formed = member.membership.lock().form(&survivors, Some(Membership::SHRINK_KEY))?;
        if let Path::Queue(queue) = self {
            groups::form(queue, &formed)?;
        }
        Ok(formed)
    }

    pub(crate) fn agree(
        &self,
        member: &Member,
        flag: bool,
        timeout: Option<Duration>,
        idle: &mut Idle,
    ) -> Result<bool> {
        match self {
            Path::Queue(queue) => Ok(groups::vote(queue, member, Vote::Flag(flag), timeout, idle)?.is_unanimous()),
            Path::Grpc(grpc) => grpc.agree(member.id, flag, timeout, idle),
        }
    }

    /// Gives up the rank's place. A failure is returned if the caller `waits`, and otherwise deferred.
    pub(crate) fn free(&self, member: &Member, waits: bool) -> Result<()> {
        match self {
            Path::Queue(queue) => groups::free(queue, member, waits),
            Path::Grpc(grpc) => member.deferred.take().and(grpc.free(member.id)),
        }
    }

    pub(crate) fn abort(&self, member: &Member) -> Result<()> {
        match self {
            Path::Queue(queue) => queue.ask(member.lane, &Command::Abort { group: member.id }).map(drop),
            Path::Grpc(grpc) => grpc.abort(member.id),
        }
    }

    /// Leaves the job. The error is any mismatch, but for those of the groups in `known`.
    pub(crate) fn leave(&self, known: &[GroupId]) -> Result<()> {
        match self {
            Path::Queue(queue) => groups::leave(queue, known, false),
            Path::Grpc(grpc) => grpc.leave(known),
        }
    }

    /// As [`Path::leave`], for a process that exits without having left. To its peers that is a death.
    pub(crate) fn abandon(&self, known: &[GroupId]) -> Result<()> {
        match self {
            Path::Queue(queue) if queue.has_detached_collectives() => groups::leave(queue, known, true),
            _ => Ok(()),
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
    /// Keeps `keep` until the daemon no longer uses the buffers.
    pub(crate) fn keep(&mut self, keep: Box<dyn Send>) {
        match self {
            InFlight::Queue(in_flight) => in_flight.keep(keep),
            InFlight::Direct(_) => drop(keep),
            InFlight::Grpc(in_flight) => in_flight.keep(keep),
        }
    }
}

impl Work for InFlight {
    type Output = Received;

    fn is_among_ranks(&self) -> bool {
        matches!(self, InFlight::Direct(request) if request.is_among_ranks())
    }

    #[inline]
    fn poll(&mut self) -> Result<Poll<Received>> {
        match self {
            InFlight::Queue(in_flight) => in_flight.poll(),
            InFlight::Direct(request) => request.poll(),
            InFlight::Grpc(in_flight) => in_flight.poll(),
        }
    }

    fn event(&self) -> &EventCount {
        match self {
            InFlight::Queue(in_flight) => in_flight.event(),
            InFlight::Direct(request) => request.event(),
            InFlight::Grpc(in_flight) => in_flight.event(),
        }
    }

    fn arm(&self) -> u32 {
        if let InFlight::Direct(request) = self { request.arm() } else { self.event().arm() }
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        match self {
            InFlight::Queue(in_flight) => in_flight.watch(waited),
            InFlight::Direct(request) => request.watch(waited),
            InFlight::Grpc(in_flight) => in_flight.watch(waited),
        }
    }
}
