//! One node as proposer and acceptor.

use std::time::{Duration, Instant};

use muster_api::{
    Error, ErrorKind, Node, Rank, Result, Vote,
    link::{Cast, Paxos, notice::News, paxos::Phase},
};

use super::{
    callers::{Caller, Callers, Past, is_shrink},
    survivors::{self, Cut},
    voters::Voters,
};
use crate::{
    fault::members::{Members, Presence},
    flow::Outbox,
    layout::Layout,
};

/// How long the first node with members left waits before it replaces a ballot that was outbid.
const LEADER_RETRY: Duration = Duration::from_secs(1);
/// How long any other node leaves the work to it. Each waits a step longer than the one before.
const TAKE_OVER: Duration = Duration::from_secs(3);
const TAKE_OVER_STEP: Duration = Duration::from_millis(200);

/// What a node has said in its promise.
struct Promise {
    node: Node,
    casts: Vec<Cast>,
    lost: Vec<u32>,
}

/// A ballot of this node's.
#[derive(Default)]
struct Ballot {
    number: u64,
    /// The nodes that have answered the current phase.
    answered: Vec<Node>,
    promises: Vec<Promise>,
    /// The latest value that some node had accepted, and its ballot.
    earlier: Option<(u64, Vec<Cast>)>,
    /// Present in the second phase.
    proposal: Option<Vec<Cast>>,
}

/// The agreement that is under way.
#[derive(Default)]
struct Round {
    promised: u64,
    /// The proposer of that ballot and the ranks that it asks about, until they have all voted or gone.
    owed: Option<(Node, Vec<u32>)>,
    accepted: Option<(u64, Vec<Cast>)>,
    ballot: Option<Ballot>,
    last_ballot: Option<Instant>,
    /// Those that the last ballot has found.
    cuts: Vec<Cut>,
}

#[derive(Default)]
pub(crate) struct Agreement {
    callers: Callers,
    past: Past,
    round: Round,
}

fn keep_latest(latest: &mut Option<(u64, Vec<Cast>)>, ballot: u64, value: Vec<Cast>) {
    if ballot > latest.as_ref().map_or(0, |&(known, _)| known) {
        *latest = Some((ballot, value));
    }
}

impl Agreement {
    pub(crate) fn is_awaited(&self) -> bool {
        self.callers.any_wait()
    }

    pub(crate) fn add(&mut self, caller: Caller) -> Result<()> {
        self.callers.add(caller, &self.past)
    }

    pub(crate) fn remove(&mut self, outbox: &mut Outbox, rank: Rank) {
        self.callers.remove(outbox, rank);
    }

    pub(crate) fn advance(&mut self, voters: &mut Voters, now: Instant) {
        if voters.retired[voters.outbox.here.index()] {
            return;
        }
        let Some((layout, members)) = voters.group else { return self.promise_if_ready(voters) };
        loop {
            self.callers.answer(voters.outbox, layout, &self.past);
            self.propose_if_due(voters, layout, members, now);
            self.promise_if_ready(voters);
            if !self.count_answers(voters, layout) {
                return self.give_up_if_due(voters, layout, members, now);
            }
        }
    }

    fn message(&self, phase: Phase, ballot: u64) -> Paxos {
        Paxos { phase: phase.into(), number: self.past.count, ballot, ..Paxos::default() }
    }

    /// A message that brings its receiver up to date.
    fn with_past(&self, phase: Phase, ballot: u64) -> Paxos {
        Paxos { last: self.past.last.clone(), is_replaced: self.past.is_replaced, ..self.message(phase, ballot) }
    }

    /// All that this node knows, which any other may take as its own.
    pub(crate) fn state(&self) -> Paxos {
        let (earlier_ballot, earlier) = self.round.accepted.clone().unwrap_or_default();
        Paxos { earlier_ballot, earlier, ..self.with_past(Phase::State, self.round.promised) }
    }

    fn say(&mut self, voters: &mut Voters, to: Node, message: Paxos) {
        if to == voters.outbox.here {
            self.hear(voters, to, message);
        } else {
            voters.outbox.tell([to], voters.id, News::Paxos(message));
        }
    }

    fn propose_if_due(&mut self, voters: &mut Voters, layout: &Layout, members: &Members, now: Instant) {
        if !self.is_awaited() {
            return;
        }
        let present_on = |node| {
            let present = layout.ranks_on(node).iter().filter(|&&member| members.presence(member) == Presence::Here);
            present.map(|member| layout.members[member.index()].0).collect::<Vec<_>>()
        };
        let (here, round) = (voters.outbox.here, &mut self.round);
        let asked: Vec<_> = voters.reachable(layout).into_iter().map(|node| (node, present_on(node))).collect();
        let place = asked.iter().filter(|(_, ranks)| !ranks.is_empty()).position(|&(node, _)| node == here);
        let Some(place) = place else { return };
        let since = now.saturating_duration_since(*round.last_ballot.get_or_insert(now));
        let delay = match &round.ballot {
            None if place == 0 || !round.cuts.is_empty() => Duration::ZERO,
            Some(ballot) if place == 0 && ballot.number < round.promised => LEADER_RETRY,
            // Even a ballot that seems to stand may have been outbid by a node that this one cannot hear.
            _ => TAKE_OVER + TAKE_OVER_STEP * place as u32,
        };
        if since < delay {
            return;
        }
        let number = ((round.promised >> 32).saturating_add(1) << 32) | u64::from(here.0);
        (round.ballot, round.last_ballot) = (Some(Ballot { number, ..Ballot::default() }), Some(now));
        for (node, ranks) in asked {
            self.say(voters, node, Paxos { ranks, ..self.with_past(Phase::Prepare, number) });
        }
    }

    pub(crate) fn hear(&mut self, voters: &mut Voters, from: Node, heard: Paxos) {
        let (phase, Paxos { number, mut last, is_replaced, ballot, ranks, casts, earlier_ballot, earlier, lost, .. }) =
            (heard.phase(), heard);
        if number > self.past.count && matches!(phase, Phase::Prepare | Phase::State) {
            last.sort_unstable_by_key(|cast| cast.rank);
            (self.past, self.round) = (Past { count: number, last, is_replaced }, Round::default());
            // A caller must have this answer before the next takes its place.
            if let Some((layout, _)) = voters.group {
                self.callers.answer(voters.outbox, layout, &self.past);
                // The nodes that the proposer has lost would otherwise hear only when they ask.
                let unheard = layout.nodes.iter().copied().filter(|node| lost.contains(&node.0));
                voters.outbox.tell(unheard, voters.id, News::Paxos(self.state()));
            }
        }
        let round = &mut self.round;
        let ours = round.ballot.as_mut().filter(|ours| ours.number == ballot && !ours.answered.contains(&from));
        match (phase, ours) {
            (Phase::Prepare | Phase::Accept, _) if (number, ballot) < (self.past.count, round.promised) => {
                self.say(voters, from, self.state());
            }
            _ if number != self.past.count => {}
            (Phase::State, _) => {
                keep_latest(&mut round.accepted, earlier_ballot, earlier);
                if ballot > round.promised {
                    (round.promised, round.owed) = (ballot, None);
                }
            }
            (Phase::Prepare, _) => (round.promised, round.owed) = (ballot, Some((from, ranks))),
            (Phase::Accept, _) => {
                (round.promised, round.owed, round.accepted) = (ballot, None, Some((ballot, casts)));
                self.say(voters, from, self.message(Phase::Accepted, ballot));
            }
            (Phase::Promise, Some(ours)) if ours.proposal.is_none() => {
                ours.answered.push(from);
                ours.promises.push(Promise { node: from, casts, lost });
                keep_latest(&mut ours.earlier, earlier_ballot, earlier);
            }
            (Phase::Accepted, Some(ours)) if ours.proposal.is_some() => ours.answered.push(from),
            _ => {}
        }
    }

    fn promise_if_ready(&mut self, voters: &mut Voters) {
        let (number, round) = (self.past.count, &mut self.round);
        let is_settled = |&rank: &u32| self.callers.has_voted(rank, number) || !voters.may_vote(rank);
        let Some((proposer, _)) = round.owed.take_if(|(_, ranks)| ranks.iter().all(is_settled)) else { return };
        let ((earlier_ballot, earlier), ballot) = (round.accepted.clone().unwrap_or_default(), round.promised);
        let mut casts = self.callers.casts(number);
        casts.retain(|cast| voters.may_vote(cast.rank));
        let promise = self.message(Phase::Promise, ballot);
        self.say(voters, proposer, Paxos { casts, earlier_ballot, earlier, lost: voters.lost(), ..promise });
    }

    /// Takes this node's ballot a step further, and returns whether it could.
    fn count_answers(&mut self, voters: &mut Voters, layout: &Layout) -> bool {
        let Round { promised, accepted, ballot: ours, cuts, .. } = &mut self.round;
        let Some(ballot) = ours.as_mut().filter(|ballot| ballot.number == *promised) else { return false };
        let (nodes, number) = (voters.reachable(layout), ballot.number);
        ballot.answered.retain(|node| layout.nodes.contains(node));
        if !voters.is_quorum(layout, &ballot.answered) {
            return false;
        }
        if let Some(last) = ballot.proposal.take() {
            let is_commit = |cast: &Cast| cast.vote == Vote::Commit.to_word();
            let has_grown = last.len() == layout.members.len() && last.iter().all(is_commit);
            let is_replaced = self.past.is_replaced || has_grown || is_shrink(&last);
            self.past = Past { count: self.past.count.saturating_add(1), last, is_replaced };
            self.round = Round::default();
            voters.outbox.tell(nodes, voters.id, News::Paxos(Paxos { lost: voters.lost(), ..self.state() }));
            return true;
        }
        if !nodes.iter().all(|node| ballot.answered.contains(node)) {
            return false;
        }
        // A node may have handed over what it had accepted since this one promised.
        if let Some((earlier_ballot, earlier)) = accepted.clone() {
            keep_latest(&mut ballot.earlier, earlier_ballot, earlier);
        }
        let earlier = ballot.earlier.take().map(|(_, value)| value);
        let Some(casts) = earlier.or_else(|| choose(voters, &nodes, &mut ballot.promises, cuts)) else {
            *ours = None;
            return true;
        };
        ballot.answered.clear();
        ballot.proposal = Some(casts.clone());
        for node in nodes {
            self.say(voters, node, Paxos { casts: casts.clone(), ..self.message(Phase::Accept, number) });
        }
        true
    }

    fn give_up_if_due(&mut self, voters: &mut Voters, layout: &Layout, members: &Members, now: Instant) {
        if !self.is_awaited() {
            return;
        }
        let on_nodes = |wanted: &dyn Fn(Node) -> bool| -> Vec<u32> {
            let nodes = voters.nodes(layout).filter(|&node| wanted(node));
            nodes.flat_map(|node| layout.ranks_on(node)).map(|member| member.0).collect()
        };
        let is_cut_off = !voters.is_quorum(layout, &voters.reachable(layout));
        let callers = self.callers.take(Some(now).filter(|_| !is_cut_off));
        let error_of = |caller: &Caller| match caller.deadline {
            Some(deadline) if !is_cut_off => {
                let silent = |node| self.round.ballot.as_ref().is_some_and(|ballot| !ballot.answered.contains(&node));
                let has_not_voted = |&member: &u32| {
                    members.presence(Rank(member)) == Presence::Here
                        && !self.callers.has_voted(layout.members[member as usize].0, self.past.count)
                };
                deadline.error(on_nodes(&silent).into_iter().filter(has_not_voted))
            }
            _ => {
                let why = "cannot be reached, and too few of the group's nodes are left to rule out that they go on \
                           without us";
                Error::of_ranks(ErrorKind::Unreachable, on_nodes(&|node| voters.is_lost(node)), why)
            }
        };
        let errors: Vec<Error> = callers.iter().map(error_of).collect();
        callers.iter().zip(errors).for_each(|(caller, error)| voters.outbox.answer(caller.ticket, Err(error)));
    }
}

/// The value to propose, from the `promises` of all `reachable` nodes. Gives none if they show new `cuts`: a node that
/// another has lost may have died since it promised, which a second ballot finds out.
fn choose(voters: &Voters, reachable: &[Node], promises: &mut Vec<Promise>, cuts: &mut Vec<Cut>) -> Option<Vec<Cast>> {
    let all = |promises: &[Promise]| {
        let mut casts: Vec<Cast> = promises.iter().flat_map(|promise| &promise.casts).copied().collect();
        casts.sort_unstable_by_key(|cast| cast.rank);
        casts
    };
    if !is_shrink(&all(promises)) {
        return Some(all(promises));
    }
    // A rank that has voted and then gone would only make the new group fail.
    promises.retain_mut(|promise| {
        promise.casts.retain(|cast| voters.is_in_job(cast.rank));
        reachable.contains(&promise.node) && is_shrink(&promise.casts)
    });
    let ranks_on = |node| promises.iter().find(|it| it.node == node).map_or(0, |promise| promise.casts.len());
    let mut found = Vec::new();
    for Promise { node, lost, .. } in &*promises {
        let lost = lost.iter().copied().map(Node).filter(|&other| other != *node && ranks_on(other) > 0);
        found.extend(lost.map(|other| (other.min(*node), other.max(*node))));
    }
    found.sort_unstable();
    found.dedup();
    if found.iter().any(|cut| cuts.binary_search(cut).is_err()) {
        *cuts = found;
        return None;
    }
    let excluded = survivors::excluded(found, ranks_on);
    promises.retain(|promise| !excluded.contains(&promise.node));
    Some(all(promises))
}
