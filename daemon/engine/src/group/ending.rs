//! Ranks that leave or die, nodes that are lost, and the failures that follow.
//!
//! A rank's node tells the group how many collectives the rank had called. Those still finish, and
//! later ones fail; so a rank that has done its part and left is no failure.

use muster_api::{
    Error, ErrorKind, GroupId, Node, Rank, Result,
    link::{self, Gone, Left, notice::News},
};

use crate::{
    Action, Engine, FrameKind,
    engine::state::find,
    group::state::{Failure, Presence},
    operation::{
        plan::Work,
        state::{Handle, Operation},
    },
};

impl From<Failure> for link::Failure {
    fn from(Failure { from, error, total }: Failure) -> Self {
        link::Failure { from, error: Some(error.into()), total }
    }
}

impl From<link::Failure> for Failure {
    fn from(link::Failure { from, error, total }: link::Failure) -> Self {
        Failure { from, error: error.unwrap_or_default().into(), total }
    }
}

/// The error for whatever needs `rank`, which has left or has `crashed`.
pub fn departed(rank: Rank, crashed: bool) -> Error {
    let what = if crashed { "died before doing its part" } else { "left before doing its part" };
    Error::of_ranks(ErrorKind::RankFailed, [rank.0], what)
}

/// The error for whatever needs `rank`, unless it is still there.
pub(crate) fn departure(rank: Rank, presence: Presence) -> Option<Error> {
    (presence != Presence::Here).then(|| departed(rank, presence == Presence::Crashed))
}

impl Engine {
    pub(crate) fn operations_of(&self, id: GroupId, wanted: impl Fn(&Operation) -> bool) -> Vec<Handle> {
        let handles = self.groups.get(&id).into_iter().flat_map(|group| group.operations.values().copied());
        handles.filter(|handle| wanted(&self.operations[handle.index])).collect()
    }

    /// Applies a failure on this node. Of two that begin at the same operation, the first stands.
    pub(crate) fn fail(&mut self, id: GroupId, failure: Failure) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let is_earlier = group.failure.as_ref().is_none_or(|known| failure.from < known.from);
        if !is_earlier && (!failure.total || group.total.is_some()) {
            return;
        }
        if is_earlier {
            group.failure = Some(failure.clone());
        }
        if failure.total {
            group.total.get_or_insert_with(|| failure.error.clone());
        }
        self.flow.actions.push_back(Action::Trouble);
        let doomed = |operation: &Operation| {
            if operation.key.source.is_some() { failure.total } else { operation.key.sequence >= failure.from }
        };
        for handle in self.operations_of(id, doomed) {
            self.end(handle, Some(&failure.error));
        }
        if failure.total {
            self.fail_receives(id, |_, _, _| Err(failure.error.clone()));
        }
    }

    pub(crate) fn fail_everywhere(&mut self, id: GroupId, failure: Failure) {
        self.tell_group(id, News::Failed(failure.clone().into()));
        self.fail(id, failure);
    }

    pub(crate) fn tell_group(&mut self, id: GroupId, news: News) {
        let others = self.groups.get(&id).into_iter().flat_map(|group| group.map.others());
        others.filter(|node| self.lost[node.index()].is_none()).for_each(|node| self.flow.tell(node, id, news.clone()));
    }

    /// Fails an operation, and with a collective all later ones. Only the end of a rank spares the rest of a group.
    pub(crate) fn fail_operation(&mut self, handle: Handle, error: Error) {
        let Some(operation) = find(&mut self.operations, handle) else { return };
        let (id, key, total) = (operation.group, operation.key, error.kind() != ErrorKind::RankFailed);
        match key.source {
            Some(_) if !total => {}
            Some(_) => self.fail_everywhere(id, Failure { from: 0, error: error.clone(), total }),
            None => self.fail_everywhere(id, Failure { from: key.sequence, error: error.clone(), total }),
        }
        self.end(handle, Some(&error));
    }

    /// Fails an operation that still has something to exchange with a lost node.
    pub(crate) fn check_partners(&mut self, handle: Handle) -> Result<()> {
        let Some(operation) = self.any_lost.then(|| find(&mut self.operations, handle)).flatten() else {
            return Ok(());
        };
        let lost = operation.partners().find_map(|node| Some((node, self.lost[node.index()].as_ref()?)));
        let Some(((node, why), group)) = lost.zip(self.groups.get(&operation.group)) else { return Ok(()) };
        let ranks = group.map.ranks_on(node).iter().map(|rank| rank.0);
        let error = Error::of_ranks(ErrorKind::RankFailed, ranks, format_args!("cannot be reached: {why}"));
        self.fail_operation(handle, error.clone());
        Err(error)
    }

    /// Nothing more will pass between this node and `node`. Data that has arrived from it still counts.
    pub fn node_lost(&mut self, node: Node, why: &str) {
        let Some(lost @ None) = self.lost.get_mut(node.index()).filter(|_| node != self.flow.here) else { return };
        (*lost, self.any_lost) = (Some(why.to_owned()), true);
        self.agreements_due = !self.agreements.is_empty();
        self.flow.actions.push_back(Action::Trouble);
        for handle in self.operations.iter().map(|(_, operation)| operation.handle).collect::<Vec<_>>() {
            let _failed_already = self.check_partners(handle);
        }
        for id in self.groups.keys().copied().collect::<Vec<_>>() {
            self.apply_absences(id);
        }
    }

    /// Brings a group up to date with the job's ranks that have gone and nodes that were lost.
    pub(crate) fn apply_absences(&mut self, id: GroupId) {
        let Some(group) = self.groups.get(&id) else { return };
        let absence = |(rank, member): (u32, &Rank)| match self.presence[member.index()] {
            _ if group.presence[rank as usize].is_gone() => None,
            // It has said how far it got.
            gone @ (Presence::Left | Presence::Crashed) if group.presence[rank as usize] == Presence::Closed => {
                Some((Rank(rank), gone, None))
            }
            // It had gone without forming the group, or it would have said how far it got.
            gone @ (Presence::Left | Presence::Crashed) => Some((
                Rank(rank),
                gone,
                departure(Rank(rank), gone).map(|error| Failure { from: 0, error, total: false }),
            )),
            // How far it got is unknown, so only operations that need its node fail.
            Presence::Here | Presence::Closed => {
                self.lost[self.node_of[member.index()].index()].as_ref().map(|_| (Rank(rank), Presence::Crashed, None))
            }
        };
        for (rank, presence, failure) in (0..).zip(&group.members).filter_map(absence).collect::<Vec<_>>() {
            self.note_left(id, rank, presence, failure);
        }
    }

    pub(crate) fn note_gone(&mut self, rank: Rank, presence: Presence) {
        self.presence[rank.index()] = presence;
        self.forget_shrinks_of(rank);
        self.agreements_due = !self.agreements.is_empty();
        for id in self.groups.keys().copied().collect::<Vec<_>>() {
            self.apply_absences(id);
        }
    }

    /// A member, numbered in the group, makes no more calls on it.
    pub(crate) fn note_left(&mut self, id: GroupId, rank: Rank, presence: Presence, failure: Option<Failure>) {
        let is_news = |was: Presence| !was.is_gone() && was != presence;
        let Some(group) = self.groups.get_mut(&id).filter(|group| is_news(group.presence[rank.index()])) else {
            return;
        };
        if std::mem::replace(&mut group.presence[rank.index()], presence) == Presence::Here {
            group.calling -= 1;
        }
        self.agreements_due = !self.agreements.is_empty();
        let exit_cause = failure.as_ref().map(|failure| &failure.error);
        if let Some(exit_cause) = exit_cause.filter(|&error| Some(error) != departure(rank, presence).as_ref()) {
            group.exit_causes.insert(rank, exit_cause.clone());
        }
        let error = group.check_member(rank).err();
        if let Some(local) = group.map.local(rank) {
            group.locals[local].freed = true;
        }
        if let Some(failure) = failure {
            self.fail(id, failure);
        }
        if presence == Presence::Closed {
            return self.fail_hopeless_receives(id);
        }
        for handle in
            self.operations_of(id, |operation| operation.key.source.is_some() && operation.signature.root == rank)
        {
            // A send whose last payload the link has taken may not have been tidied away yet.
            let is_over = find(&mut self.operations, handle).is_some_and(|send| send.is_over());
            self.end(handle, error.as_ref().filter(|_| !is_over));
        }
        // Counting it out last keeps the group from being forgotten halfway.
        self.groups.get_mut(&id).into_iter().for_each(|group| group.present -= 1);
        self.fail_hopeless_receives(id);
        self.forget_if_unused(id);
    }

    /// A local rank leaves a group, having done its part of the collectives below `from`.
    pub(crate) fn leave_group(&mut self, id: GroupId, local: usize, from: u64, presence: Presence) {
        let Some(group) = self.groups.get(&id) else { return };
        let rank = group.map.local_ranks()[local];
        let Some(error) = departure(rank, presence).filter(|_| !group.presence[rank.index()].is_gone()) else {
            return;
        };
        // A rank that leaves because of a failure passes that on, so that it is not blamed for it.
        let known = group.failure.clone().filter(|known| known.from < from || known.total && known.from == from);
        let error = group.locals[local].heard.clone().unwrap_or(error);
        let failure = known.unwrap_or(Failure { from, error, total: false });
        let (crashed, receiving) = (presence == Presence::Crashed, presence == Presence::Closed);
        let left = Left { rank: rank.0, failure: Some(failure.clone().into()), crashed, receiving };
        self.tell_group(id, News::Left(left));
        self.note_left(id, rank, presence, Some(failure));
    }

    /// A local rank has left the job, or has `crashed`. What it had posted whole still runs. The
    /// error is any mismatch that one of its groups has met.
    pub fn rank_gone(&mut self, rank: Rank, crashed: bool) -> Result<()> {
        if self.presence[rank.index()] != Presence::Here {
            return Ok(());
        }
        let (presence, mut mismatch) = (if crashed { Presence::Crashed } else { Presence::Left }, Ok(()));
        for id in self.groups.keys().copied().collect::<Vec<_>>() {
            let Some((group, &local)) =
                self.groups.get(&id).and_then(|group| Some((group, group.local_members.get(&rank)?)))
            else {
                continue;
            };
            if !group.locals[local].freed {
                mismatch = mismatch.and(group.mismatch());
            }
            let (member, called) = (group.map.local_ranks()[local], group.locals[local].collectives);
            let (has_left, broken) =
                (group.presence[member.index()] != Presence::Here, self.orphan_requests(id, member));
            // On freeing the group it had promised a collective that it has now not finished.
            if let Some((from, error)) = broken.zip(departure(member, presence)).filter(|_| has_left) {
                self.fail_everywhere(id, Failure { from, error, total: false });
            }
            self.leave_group(id, local, broken.map_or(called, |broken| broken.min(called)), presence);
            self.fail_receives(id, |_, dest, _| {
                departure(member, presence).filter(|_| dest == member).map_or(Ok(()), Err)
            });
        }
        for node in (0..self.lost.len() as u32).map(Node).filter(|&node| node != self.flow.here).collect::<Vec<_>>() {
            if self.lost[node.index()].is_none() {
                self.flow.tell(node, GroupId(0), News::Gone(Gone { rank: rank.0, crashed }));
            }
        }
        self.note_gone(rank, presence);
        mismatch
    }

    /// Lets the requests of a member that has gone run without it. Cancels its sends whose input is
    /// not whole, and returns the first collective of which that is true.
    fn orphan_requests(&mut self, id: GroupId, member: Rank) -> Option<u64> {
        let mut broken = None::<u64>;
        for handle in self.operations_of(id, |_| true) {
            let Some(operation) = find(&mut self.operations, handle) else { continue };
            let Some(index) = operation.plan.shares.iter().position(|share| share.rank == member) else { continue };
            let Some(caller) = &operation.callers[index] else { continue };
            if caller.input_ready >= caller.input.blocks().longest() {
                operation.mark(index, u64::MAX, u64::MAX);
                self.schedule(handle);
            } else if operation.key.source.is_none() {
                broken = broken.into_iter().chain([operation.key.sequence]).min();
            } else {
                if let Some(&Work::Send { to, .. }) = operation.plan.steps.last().map(|step| &step.work) {
                    let header = operation.header(&self.flow, 0);
                    self.flow.signal(to, FrameKind::Cancel, header);
                }
                self.end(handle, departure(member, Presence::Crashed).as_ref());
            }
        }
        broken
    }
}
