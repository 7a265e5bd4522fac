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
use rustc_hash::FxHashMap;

use crate::{
    Action, Engine, Ticket,
    engine::calls::deadline,
    group::state::{Failure, Group, Presence},
};

/// How long the first node with members left waits before it replaces a ballot that was outbid.
const LEADER_RETRY: Duration = Duration::from_secs(1);
/// How long any other node leaves the work to it. Each waits a step longer than the one before.
const TAKE_OVER: Duration = Duration::from_secs(3);
const TAKE_OVER_STEP: Duration = Duration::from_millis(200);

struct Caller {
    /// Numbered in the job, as are all ranks in an agreement.
    rank: Rank,
    ticket: Ticket,
    output: Region,
    deadline: Option<(Instant, Duration)>,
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
    waiting: Vec<Caller>,
    called: Vec<u32>,
    promised: u64,
    /// The proposer of that ballot and the ranks that it asks about, until they have all called or gone.
    owed: Option<(Node, Vec<u32>)>,
    accepted: Option<(u64, Vec<u32>)>,
    decided: Option<Vec<u32>>,
    ballot: Option<Ballot>,
    last_ballot: Option<Instant>,
}

pub(crate) type Agreements = FxHashMap<GroupId, Agreement>;

impl Agreement {
    pub(crate) fn is_awaited(&self) -> bool {
        !self.waiting.is_empty()
    }
}

/// A majority of the group's nodes, or exactly half with the first among them.
fn is_quorum(group: &Group, nodes: &[Node]) -> bool {
    let (twice, all) = (2 * nodes.len(), group.map.nodes.len());
    twice > all || twice == all && nodes.contains(&group.map.nodes[0])
}

impl Engine {
    /// `rank` asks who is left of a group, which fails whatever else is to come on it. With the
    /// [`Action::Done`], `output` has a byte for each member: 1 if it is one of the survivors.
    /// Returns the error that the group's other calls get.
    pub fn shrink(
        &mut self,
        now: Instant,
        rank: Rank,
        id: GroupId,
        (ticket, output): (Ticket, Region),
        timeout: Option<Duration>,
    ) -> Result<Error> {
        let (group, local) = self.local(rank, id)?;
        let (member, from) = (group.map.local_ranks()[local], group.locals[local].collectives);
        let cause = group.failure.as_ref().map(|failure| failure.error.clone());
        let error = cause.unwrap_or_else(|| Error::of_ranks(ErrorKind::Aborted, [member.0], "is shrinking the group"));
        let agreement = self.agreements.entry(id).or_default();
        if agreement.called.contains(&rank.0) {
            return Err(Error::invalid("group", "this rank has called shrink on it already"));
        }
        agreement.called.push(rank.0);
        agreement.waiting.push(Caller { rank, ticket, output, deadline: deadline(now, timeout) });
        self.fail_everywhere(id, Failure { from, error: error.clone(), total: true });
        self.advance_agreement(now, id);
        Ok(error)
    }

    /// Ends the shrinks of a rank that has gone. It stays out of any promise that is still to be made.
    pub(crate) fn forget_shrinks_of(&mut self, rank: Rank) {
        for agreement in self.agreements.values_mut() {
            agreement.called.retain(|&other| other != rank.0);
            for caller in agreement.waiting.extract_if(.., |caller| caller.rank == rank) {
                let outcome = Err(Error::new(ErrorKind::Aborted, "the rank has left the job"));
                self.flow.actions.push_back(Action::Done { ticket: caller.ticket, outcome });
            }
        }
    }

    pub(crate) fn advance_agreements(&mut self, now: Instant) {
        for id in self.agreements.keys().copied().collect::<Vec<_>>() {
            self.advance_agreement(now, id);
        }
    }

    fn advance_agreement(&mut self, now: Instant, id: GroupId) {
        self.propose_if_due(now, id);
        self.promise_if_ready(id);
        self.count_answers(id);
        self.answer_callers(now, id);
    }

    fn reachable(&self, group: &Group) -> Vec<Node> {
        group.map.nodes.iter().copied().filter(|node| self.lost[node.index()].is_none()).collect()
    }

    fn say(&mut self, to: Node, id: GroupId, phase: Phase, ballot: u64, ranks: Vec<u32>) {
        self.say_all_of(to, id, Shrink { phase: phase.into(), ballot, ranks, ..Shrink::default() });
    }

    fn say_all_of(&mut self, to: Node, id: GroupId, message: Shrink) {
        if to == self.flow.here {
            self.hear_shrink(id, to, message)
        } else {
            self.flow.tell(to, id, News::Shrink(message))
        }
    }

    fn propose_if_due(&mut self, now: Instant, id: GroupId) {
        let (Some(group), Some(agreement)) = (self.groups.get(&id), self.agreements.get(&id)) else { return };
        if !agreement.is_awaited() || agreement.decided.is_some() {
            return;
        }
        let present_on = |node| {
            let present =
                group.map.ranks_on(node).iter().filter(|member| group.presence[member.index()] == Presence::Here);
            present.map(|member| group.members[member.index()].0).collect::<Vec<_>>()
        };
        let asked: Vec<_> = self.reachable(group).into_iter().map(|node| (node, present_on(node))).collect();
        let place = asked.iter().filter(|(_, ranks)| !ranks.is_empty()).position(|&(node, _)| node == self.flow.here);
        let Some((place, agreement)) = place.zip(self.agreements.get_mut(&id)) else { return };
        let since = now.saturating_duration_since(*agreement.last_ballot.get_or_insert(now));
        let patience = match &agreement.ballot {
            None if place == 0 => Duration::ZERO,
            Some(ballot) if place == 0 && ballot.number < agreement.promised => LEADER_RETRY,
            // Even a ballot that seems to stand may have been outbid by a node that this one cannot hear.
            _ => TAKE_OVER + TAKE_OVER_STEP * place as u32,
        };
        if since < patience {
            return;
        }
        let number = ((agreement.promised >> 32).saturating_add(1) << 32) | u64::from(self.flow.here.0);
        agreement.ballot =
            Some(Ballot { number, answered: Vec::new(), callers: Vec::new(), earlier: None, proposal: None });
        agreement.last_ballot = Some(now);
        asked.into_iter().for_each(|(node, ranks)| self.say(node, id, Phase::Prepare, number, ranks));
    }

    pub(crate) fn hear_shrink(&mut self, id: GroupId, from: Node, message: Shrink) {
        let (phase, Shrink { ballot: number, ranks, earlier_ballot, earlier, .. }) = (message.phase(), message);
        let agreement = self.agreements.entry(id).or_default();
        let ours =
            agreement.ballot.as_mut().filter(|ballot| ballot.number == number && !ballot.answered.contains(&from));
        match (phase, ours) {
            (Phase::Decided, _) => _ = agreement.decided.get_or_insert(ranks),
            (Phase::Prepare | Phase::Accept, _) if agreement.decided.is_some() => {
                let decided = agreement.decided.clone().unwrap_or_default();
                self.say(from, id, Phase::Decided, 0, decided);
            }
            (Phase::Prepare | Phase::Accept, _) if number < agreement.promised => {
                let promised = agreement.promised;
                self.say(from, id, Phase::Outbid, promised, Vec::new());
            }
            (Phase::Outbid, _) if number > agreement.promised => (agreement.promised, agreement.owed) = (number, None),
            (Phase::Prepare, _) => (agreement.promised, agreement.owed) = (number, Some((from, ranks))),
            (Phase::Accept, _) => {
                (agreement.promised, agreement.owed, agreement.accepted) = (number, None, Some((number, ranks)));
                self.say(from, id, Phase::Accepted, number, Vec::new());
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

    fn promise_if_ready(&mut self, id: GroupId) {
        let (group, Some(agreement)) = (self.groups.get(&id), self.agreements.get_mut(&id)) else { return };
        let has_left = |rank: Rank| {
            let has_freed =
                |group: &Group| group.local_members.get(&rank).is_none_or(|&local| group.locals[local].freed);
            self.presence.get(rank.index()) != Some(&Presence::Here) || group.is_some_and(has_freed)
        };
        let is_settled = |rank: &u32| agreement.called.contains(rank) || has_left(Rank(*rank));
        let Some((proposer, _)) = agreement.owed.take_if(|(_, ranks)| ranks.iter().all(is_settled)) else { return };
        let (earlier_ballot, earlier) = agreement.accepted.clone().unwrap_or_default();
        let (ballot, ranks) = (agreement.promised, agreement.called.clone());
        self.say_all_of(proposer, id, Shrink { phase: Phase::Promise.into(), ballot, ranks, earlier_ballot, earlier });
    }

    fn count_answers(&mut self, id: GroupId) {
        while let Some(group) = self.groups.get(&id) {
            let nodes = self.reachable(group);
            let undecided = self.agreements.get_mut(&id).filter(|agreement| agreement.decided.is_none());
            let Some(ballot) = undecided.and_then(|agreement| agreement.ballot.as_mut()) else { return };
            ballot.answered.retain(|node| group.map.nodes.contains(node));
            let (phase, value) = match &ballot.proposal {
                _ if !is_quorum(group, &ballot.answered) => return,
                Some(proposal) => (Phase::Decided, proposal.clone()),
                None if nodes.iter().all(|node| ballot.answered.contains(node)) => {
                    // A rank that called and has died since would only make the new group fail.
                    ballot.callers.retain(|&rank| self.presence.get(rank as usize) == Some(&Presence::Here));
                    let value = ballot.earlier.take().map_or_else(|| ballot.callers.clone(), |(_, value)| value);
                    ballot.answered.clear();
                    (Phase::Accept, ballot.proposal.insert(value).clone())
                }
                None => return,
            };
            let number = ballot.number;
            nodes.into_iter().for_each(|node| self.say(node, id, phase, number, value.clone()));
        }
    }

    fn answer_callers(&mut self, now: Instant, id: GroupId) {
        let Some(group) = self.groups.get(&id) else { return };
        let reachable = self.reachable(group);
        let Some(agreement) = self.agreements.get_mut(&id) else { return };
        let on_nodes = |wanted: &dyn Fn(&Node) -> bool| -> Vec<u32> {
            group
                .map
                .nodes
                .iter()
                .filter(|node| wanted(node))
                .flat_map(|&node| group.map.ranks_on(node))
                .map(|member| member.0)
                .collect()
        };
        agreement.waiting.retain(|caller| {
            let outcome = match (&agreement.decided, caller.deadline) {
                (Some(survivors), _) if survivors.contains(&caller.rank.0) => {
                    let mut survivors = survivors.clone();
                    survivors.sort_unstable();
                    let flags: Vec<u8> = group.members.iter().map(|rank| survivors.binary_search(&rank.0).is_ok().into()).collect();
                    caller.output.span_mut(0, 0..u64::MAX).copy_from(flags[..].into());
                    Ok(Received::default())
                }
                (Some(_), _) => Err(Error::new(ErrorKind::Unreachable, "the others could not reach this rank, and have gone on without it")),
                (None, _) if !is_quorum(group, &reachable) => Err(Error::of_ranks(
                    ErrorKind::Unreachable,
                    on_nodes(&|node| !reachable.contains(node)),
                    "cannot be reached, and too few of the group's nodes are left to rule out that they go on without us",
                )),
                (None, Some((at, limit))) if now >= at => {
                    let silent = |node: &Node| agreement.ballot.as_ref().is_some_and(|ballot| !ballot.answered.contains(node));
                    let has_not_called = |&member: &u32| {
                        group.presence[member as usize] == Presence::Here && !agreement.called.contains(&group.members[member as usize].0)
                    };
                    Err(Error::timeout(on_nodes(&silent).into_iter().filter(has_not_called).collect(), limit))
                }
                _ => return true,
            };
            self.flow.actions.push_back(Action::Done { ticket: caller.ticket, outcome });
            false
        });
    }
}
