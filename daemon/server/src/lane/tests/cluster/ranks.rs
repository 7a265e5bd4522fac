//! The simulated ranks, which follow their programs and read their answers.

use std::mem;

use muster_api::{Decision, Error, Kind, Rank, Received, Result};
use muster_shm::{Region, rings::Command};
use rand::prelude::*;

use super::{Cluster, Event, group_id};
use crate::lane::tests::{
    flight::Flight,
    node::JOB,
    script::{Posting, Step},
};

impl Cluster<'_> {
    /// Puts a command on a rank's ring, and returns its slot.
    fn submit(&mut self, rank: u32, command: Command, input_ready: u64) -> u32 {
        let node = self.node_of(rank);
        self.with(node, |_, _| ());
        self.hosts[node].daemon.client(rank).submit(&command, input_ready)
    }

    /// Gives a command whose answer is only looked at if it is an error.
    fn tell(&mut self, rank: u32, group: usize, command: Command) {
        let slot = self.submit(rank, command, 0);
        self.processes[rank as usize].commands.push((slot, group));
    }

    pub(super) fn go(&mut self, rank: u32, crashed: bool) {
        if !mem::replace(&mut self.processes[rank as usize].gone, true) {
            self.trace(|| format!("rank {rank} goes, crashed: {crashed}"));
            let outcome =
                self.with(self.node_of(rank), |jobs, now| jobs.get(now, JOB).unwrap().rank_gone(Rank(rank), crashed));
            // The answer does not say which group has met a mismatch.
            self.report.errors.extend(outcome.err().map(|error| (usize::MAX, error)));
        }
    }

    pub(super) fn free(&mut self, rank: u32, group: usize) {
        let process = &mut self.processes[rank as usize];
        if !process.gone && !process.freed.contains(&group) {
            process.freed.push(group);
            self.tell(rank, group, Command::Free { group: group_id(group) });
        }
    }

    /// A rank that kept a group on which it no longer calls would itself be the cause of a deadlock.
    fn give_up(&mut self, rank: u32, group: usize, error: Error) {
        self.report.errors.push((group, error));
        self.processes[rank as usize].broken.push(group);
        let most = *[0, 300, 5000].choose(self.random).unwrap();
        self.soon(most, Event::Free(rank, group));
    }

    pub(super) fn step(&mut self, rank: u32) {
        let (script, process) = (self.script, &self.processes[rank as usize]);
        let Some(step) = script.programs[rank as usize].get(process.next).filter(|_| !process.gone) else { return };
        let holds_up = |&index: &usize| {
            let flight = &self.report.flights[index];
            let sending = flight.signature.kind == Kind::Send && !flight.is_staged();
            let frees = matches!(*step, Step::Free(group) if group == flight.posting.operation.group);
            flight.posting.blocking || matches!(step, Step::Wait) || sending && frees
        };
        if process.pending.iter().any(holds_up) {
            self.processes[rank as usize].waiting = true;
            return;
        }
        self.processes[rank as usize].next += 1;
        self.trace(|| format!("rank {rank}: {step:?}"));
        match *step {
            Step::Form(group) => {
                let members = self.arena.describe(&self.arena.store(&script.groups[group]));
                self.tell(rank, group, Command::Form { group: group_id(group), members });
            }
            Step::Call(ref posting) => self.call(rank, posting),
            Step::Sleep(pause) => return self.at(self.now + pause, Event::Step(rank)),
            Step::Free(group) => self.free(rank, group),
            Step::Abort(group) => self.tell(rank, group, Command::Abort { group: group_id(group) }),
            Step::Vote(vote) if !self.processes[rank as usize].broken.contains(&0) => {
                let place = self.arena.store(&vec![0; 2 * script.nodes.len()]);
                let votes = self.arena.describe(&place);
                let slot = self.submit(rank, Command::Vote { group: JOB, vote, timeout: None, votes }, 0);
                return self.processes[rank as usize].vote = Some((slot, place));
            }
            Step::Wait | Step::Vote(_) => {}
            Step::Go { crashed } => self.go(rank, crashed),
        }
        let most = *[0, 20, 300].choose(self.random).unwrap();
        self.soon(most, Event::Step(rank));
    }

    fn call(&mut self, rank: u32, posting: &Posting) {
        let (group, node, index) = (posting.operation.group, self.node_of(rank), self.report.flights.len());
        let (id, timeout, process) = (group_id(group), self.script.timeout, &mut self.processes[rank as usize]);
        if process.broken.contains(&group) {
            return;
        }
        let member = self.script.groups[group].iter().position(|&member| member == rank).unwrap() as u32;
        let mut flight = Flight::new(&self.arena, &self.script.placement(group), rank, member, posting.clone());
        let (signature, called) = (flight.signature, process.collectives.entry(group).or_default());
        let (sequence, cache) = (*called, &self.hosts[node].daemon.job.caches[0].0);
        *called += u64::from(signature.kind.is_collective());
        let looks = signature.kind == Kind::Broadcast && signature.root.0 != member && self.random.random_bool(0.7);
        if looks && flight.take_from_cache(cache, id, sequence) {
            flight.finish(self.now, Ok(Received::default()));
            self.report.taken_from_cache += 1;
            self.tell(rank, group, Command::Took { group: id, sequence, signature });
        } else {
            process.pending.push(index);
            let slot = self.submit(rank, flight.command(&self.arena, id, sequence, timeout), flight.input_ready);
            self.slots.insert(index, slot);
            self.soon(200, Event::Stage(index));
        }
        self.report.flights.push(flight);
    }

    pub(super) fn stage(&mut self, index: usize) {
        let flight = &mut self.report.flights[index];
        let most = self.random.random_range(1..=flight.signature.bytes().max(40_000) / 2);
        if flight.answer.is_none() && !self.processes[flight.rank as usize].gone && flight.stage(most) {
            let (rank, input_ready, output_taken) = (flight.rank, flight.input_ready, flight.output_taken);
            let node = self.node_of(rank);
            self.hosts[node].daemon.client(rank).rings.slot(self.slots[&index]).mark(input_ready, output_taken);
            self.with(node, |_, _| ());
            self.soon(200, Event::Stage(index));
        }
    }

    /// Looks at what the lane has written to a rank's slots.
    pub(super) fn read_ring(&mut self, rank: u32) {
        let node = self.node_of(rank);
        for (slot, group) in mem::take(&mut self.processes[rank as usize].commands) {
            match self.hosts[node].daemon.client(rank).take_answer(slot) {
                None => self.processes[rank as usize].commands.push((slot, group)),
                Some(Err(error)) => self.give_up(rank, group, error),
                Some(Ok(_)) => {}
            }
        }
        if let Some((slot, place)) = self.processes[rank as usize].vote.take() {
            match self.hosts[node].daemon.client(rank).take_answer(slot) {
                None => self.processes[rank as usize].vote = Some((slot, place)),
                Some(answer) => self.hear_decision(rank, answer, &place),
            }
        }
        for index in self.processes[rank as usize].pending.clone() {
            let (client, slot) = (self.hosts[node].daemon.client(rank), self.slots[&index]);
            if let Some(outcome) = client.take_answer(slot) {
                self.finish(index, outcome);
            } else if self.report.flights[index].hear(client.rings.slot(slot).daemon_marks()) {
                self.soon(200, Event::Stage(index));
            }
        }
    }

    fn hear_decision(&mut self, rank: u32, answer: Result<Received>, place: &Region) {
        self.trace(|| format!("rank {rank}: its vote ends with {answer:?}"));
        match answer {
            Ok(Received { count, .. }) => {
                let Decision { votes, .. } = Decision::from_bytes(count, &place.span(0, 0..u64::MAX).to_vec());
                assert_eq!(*self.report.decisions.entry(count).or_insert(votes.clone()), votes);
            }
            // The rank is dead, or too few nodes are left.
            Err(error) => {
                assert!(self.has_death, "{error:?}");
                self.processes[rank as usize].broken.push(0);
            }
        }
        self.soon(20, Event::Step(rank));
    }

    fn finish(&mut self, index: usize, outcome: Result<Received>) {
        let Flight { rank, signature, .. } = self.report.flights[index];
        self.trace(|| format!("rank {rank}: {signature} ends with {outcome:?}"));
        let (flight, process) = (&mut self.report.flights[index], &mut self.processes[rank as usize]);
        process.pending.retain(|&other| other != index);
        if process.gone {
            return;
        }
        let (group, error) = (flight.posting.operation.group, outcome.clone().err());
        // Garbage that happens to fit a step cannot be told from data.
        let unjudged = || Err(Error::invalid("link", "it carries garbage"));
        flight.finish(self.now, if self.script.garbage { unjudged() } else { outcome });
        if mem::take(&mut process.waiting) {
            self.soon(20, Event::Step(rank));
        }
        if let Some(error) = error {
            self.give_up(rank, group, error);
        }
    }
}
