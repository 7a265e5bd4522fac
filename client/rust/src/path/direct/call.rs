//! One rank's part in one operation over direct links.

use std::{
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use muster_api::{Error, ErrorKind, Node, Rank, Result, Signature};
use muster_shm::{
    Region,
    stage::{Disagreement, Member, Stage},
};
use rustix::net::{SendFlags, send};

use super::{
    connection::{Delivery, Fetch},
    exchange::{Exchange, Fault, Links},
    executor::{Run, State},
    plan::{Layout, Plan},
    record::Head,
};
use crate::wait::Poll;

/// What a rank keeps for a group from one call to the next.
pub(crate) struct Endpoint {
    pub(crate) layout: Layout,
    pub(crate) stage: Stage,
    /// Its place among the node's ranks. The first is the leader.
    pub(crate) place: u32,
    /// The leader's end of its doorbell, or for any other rank the end that rings it.
    pub(crate) doorbell: OwnedFd,
    pub(super) links: Links,
    pub(super) state: State,
}

impl Endpoint {
    pub(crate) fn new(layout: Layout, stage: Stage, place: u32, doorbell: OwnedFd) -> Endpoint {
        Endpoint { layout, stage, place, doorbell, links: Links::default(), state: State::default() }
    }

    /// The number below which short calls are known to be settled, if this rank has `finished` so many.
    #[inline]
    pub(crate) fn settled(&mut self, finished: u64) -> u64 {
        self.links.settling.settled(finished, self.layout.placement.size())
    }

    /// Whether the rank is alone on its node, and the machine has over two of the group's nodes for each core.
    pub(crate) fn is_crowded_out(&self) -> bool {
        self.stage.members() == 1 && self.layout.table.model.crowding(self.layout.placement.nodes()) > 2.0
    }
}

/// A collective call, with its number in the group.
pub(crate) struct Operation<'a> {
    pub(crate) sequence: u64,
    /// See [`Record::digest`](muster_shm::Record::digest).
    pub(crate) digest: u64,
    pub(crate) signature: Signature,
    pub(crate) input: &'a Region,
    pub(crate) output: &'a Region,
    /// The rank has the results of all its short calls below this number.
    pub(crate) finished: u64,
    /// That of the daemon's copy, if there is one.
    pub(crate) weight: Option<u64>,
}

impl Operation<'_> {
    #[inline]
    pub(super) fn head(&self) -> Head {
        let head = Head::new(self.sequence, &self.signature, self.digest);
        let is_unfinished = self.finished < self.sequence && self.signature.kind.waits_for_all();
        if is_unfinished { head.with(Head::UNFINISHED) } else { head }
    }

    #[inline]
    pub(super) fn report_on(&self, exchange: &mut Exchange<'_>) {
        if let Some(weight) = self.weight {
            exchange.report(weight, self.finished);
        }
    }
}

/// How a call has ended, unless with an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Finished,
    /// The operation must be given to the daemon. If it waits for all ranks, none that blocks can have finished it.
    Redirected,
}

pub(crate) struct Call<'a> {
    layout: &'a Layout,
    stage: &'a Stage,
    doorbell: &'a OwnedFd,
    plan: &'a Plan,
    operation: Operation<'a>,
    member: Member<'a>,
    leader: Option<(Exchange<'a>, Run<'a>)>,
    /// The slabs that the leader may begin.
    ready: u32,
}

impl<'a> Call<'a> {
    /// `route` has the place of the link to each of the plan's peers. If the output overlaps the input, it does so
    /// exactly in the rank's own block.
    #[inline]
    pub(crate) fn enter(
        endpoint: &'a mut Endpoint,
        plan: &'a Plan,
        route: &'a [usize],
        operation: Operation<'a>,
        in_place: bool,
    ) -> Self {
        let Endpoint { layout, stage, place, doorbell, links, state } = endpoint;
        let member = Member::enter(stage, *place, operation.sequence, &operation.signature);
        let leader = plan.program.as_ref().map(|program| {
            state.reset(program);
            let mut longest = operation.signature.bytes();
            if let Some(ranks) = &program.uneven {
                longest = operation.input.blocks().longest().max(operation.output.blocks().longest());
                state.uneven.begin(ranks, operation.input, operation.output);
            }
            let (input, output, in_place) = match &plan.stage {
                Some(plan) => (plan.node_input(), plan.node_output(), false),
                None => (operation.input, operation.output, in_place && operation.signature.kind.reduces()),
            };
            let run = Run { program, state, input, output, in_place, max_lead: plan.lead.bytes(links.round_trip()) };
            let mut exchange = links.exchange(route, operation.head(), operation.signature.kind, longest);
            operation.report_on(&mut exchange);
            (exchange, run)
        });
        Call { layout, stage, doorbell, plan, operation, member, leader, ready: 0 }
    }

    /// Does a bounded amount of work.
    #[inline]
    pub(crate) fn poll(&mut self) -> Result<Poll<Outcome>> {
        let (mut moved, mut done, signals) = (false, true, self.stage.signals());
        if let Some(plan) = &self.plan.stage {
            let (advanced, concerns_members) = self.member.advance(plan, self.operation.input, self.operation.output);
            if concerns_members {
                signals.members().notify();
            }
            (moved, done) = (advanced, self.member.is_served(plan));
            if advanced && !done && self.leader.is_none() && signals.wakes_leader() {
                // A full socket has been rung already.
                let _ = send(self.doorbell, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
        }
        if let Some((exchange, run)) = &mut self.leader {
            let per_slab = run.program.pieces_per_slab;
            let ready = match self.plan.stage.as_ref().map(|plan| self.member.ready(plan, self.ready)) {
                None => u32::MAX,
                Some(Ok(slabs)) => {
                    self.ready = slabs;
                    slabs * per_slab
                }
                Some(Err(disagreement)) => return Err(self.explain_disagreement(&disagreement)),
            };
            match exchange.advance(run, ready) {
                Ok(advanced) => moved |= advanced,
                Err(fault) => return self.handle_fault(fault),
            }
            if run.program.uneven.is_some() && run.state.uneven.is_declined() {
                return Ok(Poll::Done(Outcome::Redirected));
            }
            let completed = run.state.completed();
            if self.plan.stage.is_some() && self.member.publish(completed / per_slab) {
                signals.members().notify();
                moved = true;
            }
            done &= completed == run.program.pieces && exchange.is_flushed();
        }
        Ok(if done {
            self.member.finish(&self.operation.signature);
            if let Some((exchange, _)) = self.leader.as_mut().filter(|_| self.operation.signature.kind.waits_for_all())
            {
                exchange.settle();
            }
            Poll::Done(Outcome::Finished)
        } else if signals.is_redirected(self.operation.sequence) {
            Poll::Done(Outcome::Redirected)
        } else if moved {
            if self.leader.is_some() {
                self.member.note_progress();
            }
            Poll::Moved
        } else if self.plan.only_sends {
            // The daemon has more room for a late rank's data than the sockets have.
            Poll::Done(Outcome::Redirected)
        } else {
            Poll::Stalled
        })
    }

    /// Whether a link is between connections, and the call must [mend](Call::mend) it.
    #[inline]
    pub(crate) fn is_interrupted(&self) -> bool {
        self.leader.as_ref().is_some_and(|(exchange, _)| exchange.is_interrupted())
    }

    /// Has `ask` fetch the next connections from the daemon. Returns whether that has got anywhere.
    #[cold]
    pub(crate) fn mend(&mut self, ask: impl Fn(&Layout, Node, Fetch<'_>) -> Result<Option<Delivery>>) -> Result<bool> {
        let Some((exchange, run)) = &mut self.leader else { return Ok(false) };
        match exchange.mend(run, |node, held| ask(self.layout, node, held)) {
            Ok(moved) => Ok(moved),
            Err((_, error)) if error.kind() == ErrorKind::DaemonLost => Err(error),
            Err((peer, error)) => self.handle_fault(Fault::Broken(peer, error.to_string())).map(|_| false),
        }
    }

    #[inline]
    pub(crate) fn has_lost_a_node(&self) -> bool {
        self.stage.signals().is_closed()
    }

    /// A number that changes whenever the node gets somewhere.
    pub(crate) fn progress(&self) -> u64 {
        self.stage.progress()
    }

    /// Announces a sleep. Poll once more, then pass the result to [`Call::sleep`].
    pub(crate) fn arm(&self) -> u32 {
        if self.leader.is_none() {
            return self.stage.signals().members().arm();
        }
        self.stage.signals().arm_leader();
        0
    }

    pub(crate) fn sleep(&self, armed: u32, limit: Duration) {
        match &self.leader {
            Some((exchange, run)) => exchange.sleep(run, self.doorbell.as_fd(), limit),
            None => self.stage.signals().members().wait(armed, limit),
        }
    }

    fn mismatch(&self, other: Rank, theirs: Option<Signature>) -> Error {
        let Operation { sequence, signature, .. } = &self.operation;
        let leader = self.layout.placement.ranks_of(self.layout.here)[0];
        match theirs {
            Some(theirs) => Signature::mismatch(*sequence, (leader, signature), (other, &theirs)),
            None => Error::of_ranks(ErrorKind::RankFailed, [other.0], "wrote garbage in place of its signature"),
        }
    }

    #[cold]
    fn explain_disagreement(&self, &Disagreement { member, signature }: &Disagreement) -> Error {
        self.mismatch(self.layout.placement.ranks_of(self.layout.here)[member as usize], signature)
    }

    #[cold]
    fn handle_fault(&self, fault: Fault) -> Result<Poll<Outcome>> {
        let peers = self.plan.program.as_ref().map_or(&[][..], |program| &program.peers);
        let ranks_of = |peer: usize| self.layout.placement.ranks_of(peers[peer].node);
        Err(match fault {
            Fault::ForDaemons => return Ok(Poll::Done(Outcome::Redirected)),
            Fault::Mismatch(peer, theirs) => self.mismatch(ranks_of(peer)[0], theirs),
            Fault::Broken(peer, why) => Error::of_ranks(
                ErrorKind::RankFailed,
                ranks_of(peer).iter().map(|rank| rank.0),
                format_args!("cannot be reached: the direct link broke off: {why}"),
            ),
        })
    }
}
