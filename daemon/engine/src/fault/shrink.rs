//! Agreement on who is left of a group, by single-decree Paxos among the group's nodes.
//!
//! A node promises only once each of its members has called `shrink` or has gone, and its promise
//! names those that called. A proposer waits for every node that it can reach, so a slow rank is
//! never left out. Quorums overlap, so all who get an answer get the same one, whoever dies meanwhile.

use std::time::{Duration, Instant};

use muster_api::{
    Error, ErrorKind, GroupId, Node, Rank, Received, Result,
    link::{Shrink, notice::News, shrink::Phase},
};
use muster_shm::Region;

use super::{
    deadline::Deadline,
    members::{Members, Presence},
};
use crate::{flow::Outbox, layout::Layout, request::Ticket};

/// How long the first node with members left waits before it replaces a ballot that was outbid.
const LEADER_RETRY: Duration = Duration::from_secs(1);
/// How long any other node leaves the work to it. Each waits a step longer than the one before.
const TAKE_OVER: Duration = Duration::from_secs(3);
const TAKE_OVER_STEP: Duration = Duration::from_millis(200);

/// A local rank that waits for the agreement.
pub(crate) struct Shrinker {
    /// Numbered in the job, as are all ranks in an agreement.
    pub(crate) rank: Rank,
    pub(crate) ticket: Ticket,
    pub(crate) output: Region,
    pub(crate) deadline: Option<Deadline>,
}

/// Whom an agreement is among, and how to reach them.
pub(crate) struct Voters<'a> {
    pub(crate) id: GroupId,
    /// A node votes even on a group that it has not formed.
    pub(crate) group: Option<(&'a Layout, &'a Members)>,
    /// Of each of the job's ranks.
    pub(crate) presence: &'a [Presence],
    pub(crate) outbox: &'a mut Outbox,
}

impl Voters<'_> {
    fn reachable(&self, layout: &Layout) -> Vec<Node> {
        layout.nodes.iter().copied().filter(|&node| self.outbox.why_lost(node).is_none()).collect()
    }

    fn is_in_job(&self, rank: u32) -> bool {
        self.presence.get(rank as usize) == Some(&Presence::Here)
    }

    /// Whether a rank of this node may still call `shrink`.
    fn may_call(&self, rank: u32) -> bool {
        let is_member = |(layout, members): (&Layout, &Members)| {
            let local = layout.local_members.get(&Rank(rank));
            local.is_some_and(|&local| members.presence(layout.local_ranks()[local]) == Presence::Here)
        };
        self.is_in_job(rank) && self.group.is_none_or(is_member)
    }
}

/// A ballot of this node's.
struct Ballot {
    number: u64,
    /// The nodes that have answered the current phase.
    answered: Vec<Node>,
    /// The callers that promises have named.
    callers: Vec<u32>,
    /// The latest value that some node had accepted, and its ballot.
    earlier: Option<(u64, Vec<u32>)>,
    /// Present in the second phase.
    proposal: Option<Vec<u32>>,
}

#[derive(Default)]
pub(crate) struct Agreement {
    waiting: Vec<Shrinker>,
    called: Vec<u32>,
    promised: u64,
    /// The proposer of that ballot and the ranks that it asks about, until they have all called or gone.
    owed: Option<(Node, Vec<u32>)>,
    accepted: Option<(u64, Vec<u32>)>,
    decided: Option<Vec<u32>>,
    ballot: Option<Ballot>,
    last_ballot: Option<Instant>,
}

/// A majority of the group's nodes, or exactly half with the first among them.
fn is_quorum(layout: &Layout, nodes: &[Node]) -> bool {
    let (twice, all) = (2 * nodes.len(), layout.nodes.len());
    twice > all || twice == all && nodes.contains(&layout.nodes[0])
}

fn message(phase: Phase, ballot: u64, ranks: Vec<u32>) -> Shrink {
    Shrink { phase: phase.into(), ballot, ranks, ..Shrink::default() }
}

impl Agreement {
    pub(crate) fn is_awaited(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(crate) fn add(&mut self, caller: Shrinker) -> Result<()> {
        if self.called.contains(&caller.rank.0) {
            return Err(Error::invalid("group", "this rank has called shrink on it already"));
        }
        self.called.push(caller.rank.0);
        self.waiting.push(caller);
        Ok(())
    }

    /// Ends the wait of a rank that has gone. It stays out of any promise that is still to be made.
    pub(crate) fn remove(&mut self, outbox: &mut Outbox, rank: Rank) {
        self.called.retain(|&other| other != rank.0);
        for caller in self.waiting.extract_if(.., |caller| caller.rank == rank) {
            outbox.answer(caller.ticket, Err(Error::new(ErrorKind::Aborted, "the rank has left the job")));
        }
    }

    pub(crate) fn advance(&mut self, voters: &mut Voters, now: Instant) {
        let Some((layout, members)) = voters.group else { return self.promise_if_ready(voters) };
        self.propose_if_due(voters, layout, members, now);
        self.promise_if_ready(voters);
        self.count_answers(voters, layout);
        self.answer_callers(voters, layout, members, now);
    }

    fn say(&mut self, voters: &mut Voters, to: Node, message: Shrink) {
        if to == voters.outbox.here {
            self.hear(voters, to, message);
        } else {
            voters.outbox.tell([to], voters.id, News::Shrink(message));
        }
    }

    fn propose_if_due(&mut self, voters: &mut Voters, layout: &Layout, members: &Members, now: Instant) {
        if !self.is_awaited() || self.decided.is_some() {
            return;
        }
        let present_on = |node| {
            let present = layout.ranks_on(node).iter().filter(|&&member| members.presence(member) == Presence::Here);
            present.map(|member| layout.members[member.index()].0).collect::<Vec<_>>()
        };
        let here = voters.outbox.here;
        let asked: Vec<_> = voters.reachable(layout).into_iter().map(|node| (node, present_on(node))).collect();
        let place = asked.iter().filter(|(_, ranks)| !ranks.is_empty()).position(|&(node, _)| node == here);
        let Some(place) = place else { return };
        let since = now.saturating_duration_since(*self.last_ballot.get_or_insert(now));
        let delay = match &self.ballot {
            None if place == 0 => Duration::ZERO,
            Some(ballot) if place == 0 && ballot.number < self.promised => LEADER_RETRY,
            // Even a ballot that seems to stand may have been outbid by a node that this one cannot hear.
            _ => TAKE_OVER + TAKE_OVER_STEP * place as u32,
        };
        if since < delay {
            return;
        }
        let number = ((self.promised >> 32).saturating_add(1) << 32) | u64::from(here.0);
        self.ballot = Some(Ballot { number, answered: Vec::new(), callers: Vec::new(), earlier: None, proposal: None });
        self.last_ballot = Some(now);
        for (node, ranks) in asked {
            self.say(voters, node, message(Phase::Prepare, number, ranks));
        }
    }

    pub(crate) fn hear(&mut self, voters: &mut Voters, from: Node, heard: Shrink) {
        let (phase, Shrink { ballot: number, ranks, earlier_ballot, earlier, .. }) = (heard.phase(), heard);
        let ours = self.ballot.as_mut().filter(|ballot| ballot.number == number && !ballot.answered.contains(&from));
        match (phase, ours) {
            (Phase::Decided, _) => _ = self.decided.get_or_insert(ranks),
            (Phase::Prepare | Phase::Accept, _) if self.decided.is_some() => {
                self.say(voters, from, message(Phase::Decided, 0, self.decided.clone().unwrap_or_default()));
            }
            (Phase::Prepare | Phase::Accept, _) if number < self.promised => {
                self.say(voters, from, message(Phase::Outbid, self.promised, Vec::new()));
            }
            (Phase::Outbid, _) if number > self.promised => (self.promised, self.owed) = (number, None),
            (Phase::Prepare, _) => (self.promised, self.owed) = (number, Some((from, ranks))),
            (Phase::Accept, _) => {
                (self.promised, self.owed, self.accepted) = (number, None, Some((number, ranks)));
                self.say(voters, from, message(Phase::Accepted, number, Vec::new()));
            }
            (Phase::Promise, Some(ballot)) if ballot.proposal.is_none() => {
                ballot.answered.push(from);
                ballot.callers.extend(ranks);
                ballot.earlier = ballot.earlier.take().max((earlier_ballot > 0).then_some((earlier_ballot, earlier)));
            }
            (Phase::Accepted, Some(ballot)) if ballot.proposal.is_some() => ballot.answered.push(from),
            _ => {}
        }
    }

    fn promise_if_ready(&mut self, voters: &mut Voters) {
        let is_settled = |rank: &u32| self.called.contains(rank) || !voters.may_call(*rank);
        let Some((proposer, _)) = self.owed.take_if(|(_, ranks)| ranks.iter().all(is_settled)) else { return };
        let (earlier_ballot, earlier) = self.accepted.clone().unwrap_or_default();
        let promise = Shrink { earlier_ballot, earlier, ..message(Phase::Promise, self.promised, self.called.clone()) };
        self.say(voters, proposer, promise);
    }

    fn count_answers(&mut self, voters: &mut Voters, layout: &Layout) {
        while self.decided.is_none()
            && let Some(ballot) = &mut self.ballot
        {
            let nodes = voters.reachable(layout);
            ballot.answered.retain(|node| layout.nodes.contains(node));
            let (phase, value) = match &ballot.proposal {
                _ if !is_quorum(layout, &ballot.answered) => return,
                Some(proposal) => (Phase::Decided, proposal.clone()),
                None if nodes.iter().all(|node| ballot.answered.contains(node)) => {
                    // A rank that called and has died since would only make the new group fail.
                    ballot.callers.retain(|&rank| voters.is_in_job(rank));
                    let value = ballot.earlier.take().map_or_else(|| ballot.callers.clone(), |(_, value)| value);
                    ballot.answered.clear();
                    (Phase::Accept, ballot.proposal.insert(value).clone())
                }
                None => return,
            };
            let number = ballot.number;
            for node in nodes {
                self.say(voters, node, message(phase, number, value.clone()));
            }
        }
    }

    fn answer_callers(&mut self, voters: &mut Voters, layout: &Layout, members: &Members, now: Instant) {
        let reachable = voters.reachable(layout);
        let on_nodes = |wanted: &dyn Fn(&Node) -> bool| -> Vec<u32> {
            let nodes = layout.nodes.iter().filter(|node| wanted(node));
            nodes.flat_map(|&node| layout.ranks_on(node)).map(|member| member.0).collect()
        };
        self.waiting.retain(|caller| {
            let outcome = match (&self.decided, caller.deadline) {
                (Some(survivors), _) if survivors.contains(&caller.rank.0) => {
                    let mut survivors = survivors.clone();
                    survivors.sort_unstable();
                    let flag = |rank: &Rank| u8::from(survivors.binary_search(&rank.0).is_ok());
                    let flags: Vec<u8> = layout.members.iter().map(flag).collect();
                    caller.output.span_mut(0, 0..u64::MAX).copy_from(flags[..].into());
                    Ok(Received::default())
                }
                (Some(_), _) => {
                    let why = "the others could not reach this rank, and have gone on without it";
                    Err(Error::new(ErrorKind::Unreachable, why))
                }
                (None, _) if !is_quorum(layout, &reachable) => {
                    let why = "cannot be reached, and too few of the group's nodes are left to rule out that they go \
                               on without us";
                    Err(Error::of_ranks(ErrorKind::Unreachable, on_nodes(&|node| !reachable.contains(node)), why))
                }
                (None, Some(deadline)) if deadline.has_passed(now) => {
                    let silent =
                        |node: &Node| self.ballot.as_ref().is_some_and(|ballot| !ballot.answered.contains(node));
                    let has_not_called = |&member: &u32| {
                        members.presence(Rank(member)) == Presence::Here
                            && !self.called.contains(&layout.members[member as usize].0)
                    };
                    Err(deadline.error(on_nodes(&silent).into_iter().filter(has_not_called)))
                }
                _ => return true,
            };
            voters.outbox.answer(caller.ticket, outcome);
            false
        });
    }
}
