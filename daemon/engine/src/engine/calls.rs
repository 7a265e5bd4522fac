//! What local ranks ask of the engine.

use std::time::{Duration, Instant};

use muster_api::{
    Error, ErrorKind, GroupId, Node, Rank, Result, Signature,
    link::{Gone, notice::News},
};
use muster_shm::rings::Forecast;

use super::state::Engine;
use crate::{
    fault::{Failure, Presence},
    group::Group,
    layout::Layout,
    operation::{Key, Operations, forecast},
    request::{Request, Ticket},
};

/// The most groups that one engine keeps at a time.
const MOST_GROUPS: usize = 1 << 16;

fn unknown_group() -> Error {
    Error::invalid("group", "this rank has not formed it, or has freed it")
}

impl Engine {
    /// The group, and the place among its local ranks of `rank`, which has not freed it.
    #[inline]
    pub(super) fn member(&self, rank: Rank, id: GroupId) -> Result<(&Group, usize)> {
        self.groups.get(&id).and_then(|group| Some((group, group.local(rank)?))).ok_or_else(unknown_group)
    }

    /// Lets `act` at the same.
    #[inline]
    fn as_member<T>(
        &mut self,
        rank: Rank,
        id: GroupId,
        act: impl FnOnce(&mut Group, &mut Operations, usize) -> Result<T>,
    ) -> Result<T> {
        let acted =
            self.with_group(id, |group, operations| group.local(rank).map(|local| act(group, operations, local)));
        acted.flatten().ok_or_else(unknown_group)?
    }

    /// `rank`, which is on this node, forms a group of `members`.
    pub fn form(&mut self, now: Instant, rank: Rank, id: GroupId, members: Vec<Rank>) -> Result<()> {
        if let Some(group) = self.groups.get(&id) {
            if group.layout.members != members {
                return Err(Error::invalid("ranks", "another rank formed this group from another list"));
            }
            return self.member(rank, id).map(drop);
        }
        if self.closed_groups.contains(&id) {
            return Err(Error::invalid("group", "all its ranks have left it"));
        }
        let mut sorted = members.clone();
        sorted.sort_unstable();
        let distinct = sorted.windows(2).all(|pair| pair[0] != pair[1]);
        if !distinct || !members.contains(&rank) || sorted.last().is_some_and(|last| last.index() >= self.node_of.len())
        {
            return Err(Error::invalid("ranks", "they must be distinct ranks of the job, and the caller among them"));
        }
        if self.groups.len() >= MOST_GROUPS {
            let message = format!("the job has {MOST_GROUPS} groups on this node: free some");
            return Err(Error::new(ErrorKind::Limit, message));
        }
        let layout = Layout::new(members, &self.node_of, self.operations.flow.outbox.here, self.table.clone());
        self.groups.insert(id, Group::new(id, layout));
        self.replay(now, id);
        self.apply_absences([id]);
        Ok(())
    }

    /// The number that `rank` has in a group, the group's size, and whether all its ranks are on this node.
    #[inline]
    pub fn membership(&self, rank: Rank, id: GroupId) -> Result<(Rank, u32, bool)> {
        let (Group { layout, .. }, local) = self.member(rank, id)?;
        Ok((layout.local_ranks()[local], layout.size(), layout.nodes.len() == 1))
    }

    /// Whether `rank` is a member of a group, and has yet to call its collective number `sequence`.
    pub fn awaits(&self, rank: Rank, id: GroupId, sequence: u64) -> bool {
        self.member(rank, id).is_ok_and(|(group, local)| group.next_sequence(local) <= sequence)
    }

    /// Whether a group has ranks on `node`.
    pub fn spans(&self, id: GroupId, node: Node) -> bool {
        self.groups.get(&id).is_some_and(|group| group.layout.nodes.contains(&node))
    }

    /// How an operation of `rank` would be cut up, and how long the cost model expects it to take.
    pub fn forecast(&self, rank: Rank, id: GroupId, signature: &Signature) -> Result<Forecast> {
        forecast(&self.member(rank, id)?.0.layout, signature)
    }

    /// `rank` calls the group's next collective, or a send or a receive, with a request that has
    /// passed its [checks](Request::check). The answer is an [`Action::Done`](crate::Action::Done).
    pub fn post(&mut self, now: Instant, rank: Rank, id: GroupId, request: Request) {
        let ticket = request.ticket;
        if let Err(error) =
            self.as_member(rank, id, |group, operations, local| group.post(operations, now, local, request))
        {
            self.operations.flow.outbox.answer(ticket, Err(error));
        }
    }

    /// `rank` has called the group's next collective, a broadcast, and has its data from the broadcast cache.
    pub fn took(&mut self, now: Instant, rank: Rank, id: GroupId, signature: &Signature) -> Result<()> {
        self.as_member(rank, id, |group, operations, local| group.took(operations, now, local, signature))
    }

    /// The rank of a [streaming](Request::is_streaming) request has raised its watermarks.
    pub fn mark(&mut self, ticket: Ticket, input_ready: u64, output_taken: u64) {
        self.operations.mark(ticket, input_ready, output_taken);
    }

    /// Takes back a receive that no send has matched, and returns whether there was one. It then gets no answer.
    pub fn withdraw(&mut self, id: GroupId, ticket: Ticket) -> bool {
        self.with_group(id, |group, _| group.withdraw(ticket)).unwrap_or(false)
    }

    /// Says why the next collective of `rank` is bound to fail, if it is.
    pub fn check(&mut self, rank: Rank, id: GroupId) -> Result<()> {
        self.as_member(rank, id, |group, _, local| group.check_next(local))
    }

    /// Makes a round trip to the other nodes of a group, or with none of the job, behind what has been posted so far.
    /// Any mismatch that they find in it is known here by the answer, which waits at most 5 s for a silent node.
    pub fn flush(&mut self, now: Instant, group: Option<GroupId>, ticket: Ticket) {
        let nodes = match group {
            Some(id) => self.groups.get(&id).into_iter().flat_map(|group| group.layout.others()).collect(),
            None => self.operations.flow.outbox.nodes().collect(),
        };
        self.pings.add(now, ticket, nodes);
    }

    /// From now on a group's ranks may run collectives on direct links, unless they are
    /// [redirected](crate::Action::Redirect).
    pub fn open_direct(&mut self, id: GroupId) {
        self.with_group(id, Group::open_direct);
    }

    /// `rank` has finished the group's collectives below `next` without the engine.
    pub fn advance_to(&mut self, rank: Rank, id: GroupId, next: u64) -> Result<()> {
        self.as_member(rank, id, |group, operations, local| {
            group.advance_to(operations, local, next);
            Ok(())
        })
    }

    /// Every rank has the results of a group's short calls `below` a number.
    pub fn settle(&mut self, id: GroupId, below: u64) {
        self.with_group(id, |group, operations| group.settle_below(operations, below));
    }

    /// Whether a group's collective number `sequence` is one of those.
    pub fn is_settled(&self, id: GroupId, sequence: u64, signature: &Signature) -> bool {
        self.groups.get(&id).is_some_and(|group| group.is_settled(Key::collective(sequence), signature))
    }

    /// `rank` has stalled in collective number `sequence` on its direct links. Until it has moved, passed or posted
    /// that, its signature is compared, its partners are probed and its deadline runs, which may fail the group.
    pub fn watch(
        &mut self,
        now: Instant,
        rank: Rank,
        id: GroupId,
        sequence: u64,
        signature: &Signature,
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.as_member(rank, id, |group, operations, local| {
            group.watch(operations, now, (local, sequence), signature, timeout)
        })
    }

    /// `rank`, which had [stalled](Engine::watch), has moved.
    pub fn unwatch(&mut self, rank: Rank, id: GroupId) {
        self.with_group(id, |group, operations| group.local(rank).map(|local| group.unwatch(operations, local)));
    }

    /// Ranks have found that a group fails from collective number `from` on. Unless that is for a rank which has
    /// failed, its sends and receives fail too.
    pub fn fail_group(&mut self, id: GroupId, from: u64, error: Error) {
        self.with_group(id, |group, operations| group.fail_everywhere(operations, Failure::new(from, error)));
    }

    /// The daemon will not take a call that `rank` has counted as made. The group fails from there
    /// on, or the rank's next call would take the refused one's place.
    pub fn refuse(&mut self, rank: Rank, id: GroupId, error: Error) -> Result<()> {
        self.as_member(rank, id, |group, operations, local| {
            group.fail_everywhere(operations, Failure::total(group.next_sequence(local), error));
            Ok(())
        })
    }

    /// `rank` fails all that is pending in a group, and all that is to come. Returns the error that it caused.
    pub fn abort(&mut self, rank: Rank, id: GroupId) -> Result<Error> {
        let error = Error::of_ranks(ErrorKind::Aborted, [self.membership(rank, id)?.0.0], "aborted the group");
        self.fail_group(id, 0, error.clone());
        Ok(error)
    }

    /// `rank` makes no more calls on a group. The error is any mismatch that the group has met.
    pub fn free(&mut self, rank: Rank, id: GroupId) -> Result<()> {
        if let Some(agreement) = self.agreements.get_mut(&id) {
            agreement.remove(&mut self.operations.flow.outbox, rank);
        }
        self.as_member(rank, id, |group, operations, local| {
            group.free(operations, local);
            group.failures.mismatch()
        })
    }

    /// A local rank has left the job, or has `crashed`. What it had posted whole still runs. The
    /// error is any mismatch that one of its groups has met.
    pub fn rank_gone(&mut self, rank: Rank, crashed: bool) -> Result<()> {
        if self.presence[rank.index()].is_gone() {
            return Ok(());
        }
        let mut held = self.groups.values().filter(|group| group.local(rank).is_some());
        let mismatch = held.try_for_each(|group| group.failures.mismatch());
        for id in self.groups_that(|group| group.layout.local_members.contains_key(&rank)) {
            self.with_group(id, |group, operations| {
                group.rank_gone(operations, group.layout.local_members[&rank], crashed)
            });
        }
        let outbox = &mut self.operations.flow.outbox;
        outbox.tell(outbox.nodes(), GroupId(0), News::Gone(Gone { rank: rank.0, crashed }));
        self.note_gone(rank, Presence::gone(crashed));
        // Its host may be switched off next, which must not cost the others their quorum.
        let (outbox, ranks) = (&self.operations.flow.outbox, self.node_of.iter().zip(&self.presence));
        if ranks.filter(|&(&node, _)| node == outbox.here).all(|(_, &presence)| presence == Presence::Left) {
            self.retire(false);
        }
        mismatch
    }
}
