//! How operations end and fail, and how ranks leave.

use muster_api::{
    Error, ErrorKind, Rank, Result, Signature,
    link::{Left, notice::News},
};

use super::state::Group;
use crate::{
    action::{Action, Handle},
    fault::{Failure, Members, Presence, departed},
    frame::FrameKind,
    operation::{Identity, Key, Operations},
    p2p::Receive,
};

impl Group {
    /// Removes an operation, which has finished or has failed with `error`.
    pub(super) fn end(&mut self, operations: &mut Operations, handle: Handle, error: Option<&Error>) {
        let Some(operation) = operations.get(handle) else { return };
        let Identity { key, signature, origin, .. } = operation.identity;
        if let Some(error) = error {
            let callers = operation.ranks().filter(|&(_, has_called)| has_called);
            for local in callers.filter_map(|(rank, _)| self.layout.local(rank)) {
                self.locals[local].hear(error);
            }
        }
        if key.source.is_none() {
            self.history.add(key.sequence, signature, origin);
            self.counts.forget(key.sequence);
        } else if let Some(local) = self.layout.local(signature.root) {
            let was_paired = operation.executor.callers().last().is_some_and(Option::is_some);
            self.locals[local].mailbox.send_ended(handle, was_paired);
        }
        self.open.remove(&key);
        operations.end(handle, error);
    }

    /// Ends an operation that has been run to its end or to an error.
    #[inline]
    pub(crate) fn conclude(&mut self, operations: &mut Operations, handle: Handle, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.end(operations, handle, None),
            Err(error) => self.fail_operation(operations, handle, error),
        }
    }

    /// Applies a failure on this node.
    pub(super) fn fail(&mut self, operations: &mut Operations, failure: Failure) {
        if !self.failures.add(&failure) {
            return;
        }
        let Failure { from, error, total } = failure;
        operations.flow.outbox.actions.push_back(Action::Failed { group: self.id, from, total, error: error.clone() });
        let is_hit = |key: Key| if key.source.is_some() { total } else { key.sequence >= from };
        for handle in self.select(operations, |operation| is_hit(operation.identity.key)) {
            self.end(operations, handle, Some(&error));
        }
        if total {
            self.fail_receives(operations, |_, _, _| Err(error.clone()));
        }
    }

    pub(crate) fn fail_everywhere(&mut self, operations: &mut Operations, failure: Failure) {
        self.tell_others(operations, News::Failed(failure.clone().into()));
        self.fail(operations, failure);
    }

    /// Fails an operation, and with a collective all later ones.
    pub(super) fn fail_operation(&mut self, operations: &mut Operations, handle: Handle, error: Error) {
        let Some(key) = operations.get(handle).map(|operation| operation.identity.key) else { return };
        let failure = Failure::new(if key.source.is_some() { 0 } else { key.sequence }, error.clone());
        if failure.total || key.source.is_none() {
            self.fail_everywhere(operations, failure);
        }
        self.end(operations, handle, Some(&error));
    }

    /// Ends each waiting receive for which `verdict` has an error. It is told the receiver.
    pub(super) fn fail_receives(
        &mut self,
        operations: &mut Operations,
        verdict: impl Fn(&Members, Rank, &Receive) -> Result<()>,
    ) {
        for local in &mut self.locals {
            let verdict = |receive: &Receive| verdict(&self.members, local.rank, receive);
            if let Some(error) = local.mailbox.fail(&mut operations.flow.outbox, verdict) {
                local.hear(&error);
            }
        }
    }

    /// Fails the group unless the operation has the signature with which another rank called it.
    #[inline]
    pub(super) fn compare(&mut self, operations: &mut Operations, handle: Handle, other: &Identity) -> Result<()> {
        let ours = operations.get(handle).map(|operation| &operation.identity);
        let Some(ours) = ours.filter(|ours| ours.signature != other.signature) else { return Ok(()) };
        let error =
            Signature::mismatch(ours.key.sequence, (other.origin, &other.signature), (ours.origin, &ours.signature));
        self.fail_operation(operations, handle, error.clone());
        Err(error)
    }

    /// Fails an operation that still has something to exchange with a lost node.
    #[inline]
    pub(super) fn check_partners(&mut self, operations: &mut Operations, handle: Handle) -> Result<()> {
        let outbox = &operations.flow.outbox;
        let Some(operation) = operations.get(handle).filter(|_| outbox.has_lost_any()) else { return Ok(()) };
        let lost = operation.partners().find_map(|(node, _)| Some((node, outbox.why_lost(node)?)));
        let Some((node, why)) = lost else { return Ok(()) };
        let ranks = self.layout.ranks_on(node).iter().map(|rank| rank.0);
        let error = Error::of_ranks(ErrorKind::RankFailed, ranks, format_args!("cannot be reached: {why}"));
        self.fail_operation(operations, handle, error.clone());
        Err(error)
    }

    /// Brings it up to date with the nodes that were lost, and with the `presence` of each of the job's ranks.
    pub(crate) fn apply_absences(&mut self, operations: &mut Operations, presence: &[Presence]) {
        if operations.flow.outbox.has_lost_any() {
            for handle in self.select(operations, |_| true) {
                let _failed_already = self.check_partners(operations, handle);
            }
        }
        for rank in (0..self.layout.size()).map(Rank) {
            let in_job = presence[self.layout.members[rank.index()].index()];
            if in_job.is_gone() {
                // One that has not said how far it got went without forming the group.
                let never_formed = self.members.presence(rank) == Presence::Here;
                let failure = never_formed.then(|| Failure::new(0, departed(rank, in_job == Presence::Crashed)));
                self.note_left(operations, rank, in_job, failure);
            } else if operations.flow.outbox.why_lost(self.layout.node_of(rank)).is_some() {
                // How far it got is unknown, so only operations that need its node fail.
                self.note_left(operations, rank, Presence::Crashed, None);
            }
        }
    }

    /// A member makes no more calls.
    pub(super) fn note_left(
        &mut self,
        operations: &mut Operations,
        rank: Rank,
        presence: Presence,
        failure: Option<Failure>,
    ) {
        if !self.members.leave(rank, presence, failure.as_ref().map(|failure| &failure.error)) {
            return;
        }
        if let Some(failure) = failure {
            self.fail(operations, failure);
        }
        if presence.is_gone() {
            let error = self.members.check(rank).err();
            let is_for_it = |identity: &Identity| identity.key.source.is_some() && identity.signature.root == rank;
            // A send whose last payload the link has taken may not have been tidied away yet.
            for send in self.select(operations, |operation| is_for_it(&operation.identity)) {
                let is_over = operations.get(send).is_some_and(|send| send.executor.is_over());
                self.end(operations, send, error.as_ref().filter(|_| !is_over));
            }
        }
        self.fail_receives(operations, |members, dest, receive| {
            members.check_source(receive.request.signature.root, dest)
        });
    }

    /// A local rank leaves, having done its part of the collectives below `from`.
    fn leave(&mut self, operations: &mut Operations, local: usize, from: u64, presence: Presence) {
        let (rank, crashed, receiving) =
            (self.locals[local].rank, presence == Presence::Crashed, presence == Presence::Closed);
        if self.members.presence(rank).is_gone() {
            return;
        }
        // A rank that leaves because of a failure passes that on, so that it is not blamed for it.
        let known =
            self.failures.earliest.clone().filter(|known| known.from < from || known.total && known.from == from);
        let error = self.locals[local].heard.clone().unwrap_or_else(|| departed(rank, crashed));
        let failure = known.unwrap_or(Failure { from, error, total: false });
        let left =
            Left { rank: rank.0, failure: Some(failure.clone().into()), crashed, receiving, settled: self.settled };
        self.tell_others(operations, News::Left(left));
        self.note_left(operations, rank, presence, Some(failure));
    }

    /// A local rank makes no more calls. It stays for the receives that it has posted.
    pub(crate) fn free(&mut self, operations: &mut Operations, local: usize) {
        let (from, mailbox) = (self.locals[local].collectives, &mut self.locals[local].mailbox);
        if !mailbox.is_receiving() {
            return self.leave(operations, local, from, Presence::Left);
        }
        mailbox.close(operations);
        self.leave(operations, local, from, Presence::Closed);
    }

    /// Lets the ranks go that stayed only for receives which have now ended. Returns whether the group is over.
    #[inline]
    pub(crate) fn settle(&mut self, operations: &mut Operations) -> bool {
        loop {
            let (calling, present) = self.members.counts();
            let mut closed = (0..self.locals.len()).filter(|&local| {
                self.members.presence(self.locals[local].rank) == Presence::Closed
                    && !self.locals[local].mailbox.is_receiving()
            });
            let Some(local) = (calling < present).then(|| closed.next()).flatten() else {
                return present == 0 && self.open.is_empty();
            };
            self.leave(operations, local, self.locals[local].collectives, Presence::Left);
        }
    }

    /// A local rank has gone from the job. What it had posted whole still runs.
    pub(crate) fn rank_gone(&mut self, operations: &mut Operations, local: usize, crashed: bool) {
        let (rank, called) = (self.locals[local].rank, self.locals[local].collectives);
        let (error, broken) = (departed(rank, crashed), self.orphan_requests(operations, rank));
        // On freeing the group it had promised a collective that it has now not finished.
        if let Some(from) = broken.filter(|_| self.members.presence(rank) != Presence::Here) {
            self.fail_everywhere(operations, Failure::new(from, error.clone()));
        }
        self.leave(operations, local, broken.map_or(called, |broken| broken.min(called)), Presence::gone(crashed));
        self.locals[local].mailbox.fail(&mut operations.flow.outbox, |_| Err(error.clone()));
    }

    /// Lets the requests of a rank that has gone run without it. Cancels its sends whose input is
    /// not whole, and returns the first collective of which that is true.
    fn orphan_requests(&mut self, operations: &mut Operations, rank: Rank) -> Option<u64> {
        let mut broken = None;
        for handle in self.select(operations, |_| true) {
            let Some((operation, flow)) = operations.get_mut(handle) else { continue };
            let Some(index) = operation.ranks().position(|(other, _)| other == rank) else { continue };
            let Some(caller) = &operation.executor.callers()[index] else { continue };
            if caller.input_ready >= caller.input.blocks().longest() {
                operations.update(handle, |operation, _| {
                    operation.executor.mark(&operation.plan.program, index, u64::MAX, u64::MAX);
                });
            } else if operation.identity.key.source.is_none() {
                broken.get_or_insert(operation.identity.key.sequence);
            } else {
                let to = self.layout.node_of(operation.identity.signature.root);
                if flow.outbox.is_peer(to) {
                    flow.outbox.signal(to, FrameKind::Cancel, operation.header(&flow.outbox, 0));
                }
                self.end(operations, handle, Some(&departed(rank, true)));
            }
        }
        broken
    }
}
