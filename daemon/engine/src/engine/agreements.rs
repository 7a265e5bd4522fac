//! What starts and moves a group's agreements, and how a node gives up its vote.

use std::time::{Duration, Instant};

use muster_api::{
    Error, ErrorKind, GroupId, Node, Rank, Result, Vote,
    link::{Paxos, Retired, Unknown, notice::News},
};
use muster_shm::Region;

use super::state::Engine;
use crate::{
    fault::{Caller, Deadline},
    request::Ticket,
};

impl Engine {
    /// `rank` asks who is left of a group, which fails whatever else is to come on it. With the
    /// [`Action::Done`](crate::Action::Done), `output` has a byte for each member: 1 if it is one of the survivors.
    /// Returns the error that the group's other calls get.
    pub fn shrink(
        &mut self,
        now: Instant,
        rank: Rank,
        id: GroupId,
        (ticket, output): (Ticket, Region),
        timeout: Option<Duration>,
    ) -> Result<Error> {
        let (group, local) = self.member(rank, id)?;
        let (member, cause) = (group.layout.local_ranks()[local], group.failures.earliest.clone());
        let shrinking = || Error::of_ranks(ErrorKind::Aborted, [member.0], "is shrinking the group");
        let error = cause.map_or_else(shrinking, |failure| failure.error);
        let deadline = Deadline::new(now, timeout);
        self.agreement(id).0.add(Caller { rank, vote: Vote::Shrink, ticket, output, deadline })?;
        self.agreements_due = true;
        self.refuse(rank, id, error.clone()).map(|()| error)
    }

    /// `rank` votes in a group's next agreement, whether or not the group has failed. The
    /// [`Action::Done`](crate::Action::Done) counts the agreements before, and `output` then has a word for each member.
    pub fn vote(
        &mut self,
        now: Instant,
        rank: Rank,
        id: GroupId,
        vote: Vote,
        (ticket, output): (Ticket, Region),
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.member(rank, id)?;
        if matches!(vote, Vote::Shrink | Vote::Abstain) {
            return Err(Error::invalid("vote", "only the daemon casts it"));
        }
        self.agreements_due = true;
        self.agreement(id).0.add(Caller { rank, vote, ticket, output, deadline: Deadline::new(now, timeout) })
    }

    /// The daemon is about to stop, and hands its votes back so that the other nodes can go on without it. Returns those
    /// that need to know. Each answers with [`News::Unknown`].
    pub fn stop(&mut self) -> Vec<Node> {
        self.retire(true)
    }

    /// This node takes no more part in agreements, and tells the nodes that it returns what it has promised and accepted.
    pub(super) fn retire(&mut self, is_stopping: bool) -> Vec<Node> {
        let here = self.operations.flow.outbox.here;
        let mut others: Vec<Node> = self.inhabited_nodes().filter(|&node| node != here).collect();
        others.sort_unstable();
        others.dedup();
        let outbox = &mut self.operations.flow.outbox;
        self.retired[outbox.here.index()] = true;
        for (&id, agreement) in &self.agreements {
            outbox.tell(others.iter().copied(), id, News::Paxos(agreement.state()));
        }
        outbox.tell(others.iter().copied(), GroupId(0), News::Retired(Retired { is_stopping }));
        others
    }

    pub(super) fn hear_retired(&mut self, from: Node, Retired { is_stopping }: Retired) {
        (self.retired[from.index()], self.agreements_due) = (true, !self.agreements.is_empty());
        if is_stopping {
            self.operations.flow.outbox.tell([from], GroupId(0), News::Unknown(Unknown { is_lost: true }));
            self.node_lost(from, "its daemon has been stopped");
        }
    }

    pub(super) fn hear_paxos(&mut self, from: Node, id: GroupId, message: Paxos) {
        // All members have left a group that is closed, so nobody waits for an answer.
        if !self.retired[self.operations.flow.outbox.here.index()] && !self.closed_groups.contains(&id) {
            let (agreement, mut voters) = self.agreement(id);
            agreement.hear(&mut voters, from, message);
            self.agreements_due = true;
        }
    }
}
