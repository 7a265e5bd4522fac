//! Runs a script on several lanes, with a simulated clock, links and ranks.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    rc::Rc,
    time::{Duration, Instant},
};

use muster_api::{Decision, Error, ErrorKind, GroupId, Kind, Rank, Received, Result, Vote, link::control::Message};
use muster_engine::{Pool, TICK};
use muster_shm::{Region, rings::Command};
use rand::{prelude::*, rngs::SmallRng};

use super::{
    flight::Flight,
    garbage,
    link::{Carried, Link, Queued},
    network::{Act, Network, Output},
    node::{Arena, Daemon, JOB, Sent, address},
    script::{Blow, Posting, Script, Step, Trouble},
};
use crate::{job::Preferences, lane::jobs::Jobs, net::link};

/// A run that lasts this long on the simulated clock has hung.
const WATCHDOG: Duration = Duration::from_secs(60);

pub fn group_id(group: usize) -> GroupId {
    GroupId(group as u64 + 1)
}

#[derive(Debug)]
enum Event {
    Step(u32),
    Stage(usize),
    Free(u32, usize),
    Poll(usize),
    Write(usize, usize),
    Arrive(usize, usize, Carried),
    /// The first node finds that the second is dead.
    Notice(usize, usize),
    Blow(Blow),
    Link(Act, usize, usize),
}

struct Host {
    daemon: Daemon,
    dead: bool,
    /// Whether its next poll is on the calendar.
    polling: bool,
}

#[derive(Default)]
struct Process {
    next: usize,
    pending: Vec<usize>,
    /// The slots of its other commands that have no answer yet, with their groups.
    commands: Vec<(u32, usize)>,
    /// The slot of its vote, and where the decision will lie.
    vote: Option<(u32, Region)>,
    waiting: bool,
    gone: bool,
    collectives: HashMap<usize, u64>,
    /// The groups in which it has met an error, and makes no more calls.
    broken: Vec<usize>,
    freed: Vec<usize>,
}

/// What a run leaves for a test to judge. Results have been checked already.
#[derive(Default)]
pub struct Report {
    pub flights: Vec<Flight>,
    /// Each error that a living rank was given, with the group.
    pub errors: Vec<(usize, Error)>,
    /// When each payload arrived, at which node, and its length.
    pub payloads: Vec<(Duration, usize, u64)>,
    pub taken_from_shelf: usize,
    pub resumes_with_replay: u32,
    pub dropped_records: u32,
    /// The votes in each agreement, which all who heard of it have heard alike.
    pub decisions: BTreeMap<u64, Vec<Option<Vote>>>,
    pub next: Option<Box<Report>>,
}

struct Cluster<'a> {
    script: &'a Script,
    random: &'a mut SmallRng,
    start: Instant,
    now: Duration,
    calendar: BTreeMap<(Duration, u64), Event>,
    serial: u64,
    hosts: Vec<Host>,
    /// The slot of each flight that was posted.
    slots: HashMap<usize, u32>,
    links: Vec<Vec<Link>>,
    /// Takes the place of `links` in a script with troubles.
    network: Option<Network>,
    /// Until when all ranks are stopped.
    suspended: Duration,
    has_death: bool,
    processes: Vec<Process>,
    arena: Arena,
    pool: Rc<Pool>,
    report: Report,
    traced: bool,
}

/// Panics on a hang, a wrong number, a write after an answer, or state that is left at the end.
pub fn run(script: &Script, random: &mut SmallRng) -> Report {
    let (start, pool) = (Instant::now(), Rc::<Pool>::default());
    let hosts = script.next.as_deref().unwrap_or(script).nodes.iter().max().unwrap().index() + 1;
    let network = || Network::new(start, hosts, script.drops_records, random, pool.clone());
    let network = (!script.troubles.is_empty()).then(network);
    run_generation(script, random, start, pool, network)
}

fn run_generation(
    script: &Script,
    random: &mut SmallRng,
    start: Instant,
    pool: Rc<Pool>,
    mut network: Option<Network>,
) -> Report {
    let count = script.nodes.iter().max().unwrap().index() + 1;
    let host = |node| {
        let preferences = Preferences { reproducible: script.reproducible, ..Preferences::default() };
        let now = network.as_mut().map_or(start, |network| network.time(node));
        let daemon = Daemon::new(now, &script.nodes, node, script.early_budget, preferences, pool.clone());
        daemon.clients.values().for_each(|client| client.rings.raise_pulse(Default::default()));
        Host { daemon, dead: false, polling: false }
    };
    let hosts = (0..count).map(host).collect();
    let mut links: Vec<Vec<Link>> = (0..count).map(|_| (0..count).map(|_| Link::default()).collect()).collect();
    links.iter_mut().flatten().for_each(|link| link.slowness = *[5, 50, 500].choose(random).unwrap());
    let mut cluster = Cluster {
        script,
        random,
        start,
        now: network.as_ref().map_or(Duration::ZERO, |network| network.now),
        calendar: BTreeMap::new(),
        serial: 0,
        hosts,
        slots: HashMap::new(),
        links,
        network,
        suspended: Duration::ZERO,
        has_death: false,
        processes: script.nodes.iter().map(|_| Process::default()).collect(),
        arena: Arena::default(),
        pool,
        report: Report::default(),
        traced: super::chosen_seed().is_some(),
    };
    cluster.trace(|| format!("nodes {:?}, groups {:?}, {:?}", script.nodes, script.groups, script.blow));
    (0..script.nodes.len() as u32).for_each(|rank| cluster.soon(100, Event::Step(rank)));
    if let Some((at, blow)) = script.blow {
        cluster.at(at, Event::Blow(blow));
    }
    cluster.run_to_end();
    if !script.garbage {
        cluster.assert_tidy();
    }
    if let Some(Network { resumes_with_replay, dropped_records, .. }) = cluster.network {
        (cluster.report.resumes_with_replay, cluster.report.dropped_records) = (resumes_with_replay, dropped_records);
    }
    let Cluster { mut report, random, pool, network, has_death, .. } = cluster;
    if let (Some(next), Some(mut network), false) = (&script.next, network, has_death) {
        assert_eq!(report.decisions.get(&1), Some(&vec![Some(Vote::Commit); script.nodes.len()]));
        network.writes = 0;
        report.next = Some(Box::new(run_generation(next, random, start, pool, Some(network))));
    }
    report
}

impl Cluster<'_> {
    fn trace(&self, line: impl FnOnce() -> String) {
        if self.traced {
            println!("{:>12?} {}", self.now, line());
        }
    }

    fn at(&mut self, time: Duration, event: Event) {
        self.serial += 1;
        self.calendar.insert((time, self.serial), event);
    }

    fn soon(&mut self, most_microseconds: u64, event: Event) {
        let delay = Duration::from_micros(self.random.random_range(0..=most_microseconds));
        self.at(self.now + delay, event);
    }

    /// The time on a node's lane.
    fn time(&mut self, node: usize) -> Instant {
        self.network.as_mut().map_or(self.start + self.now, |network| network.time(node))
    }

    /// Until when a node's daemon is stopped.
    fn stopped(&self, node: usize) -> Duration {
        self.network.as_ref().map_or(Duration::ZERO, |network| network.hosts[node].stopped)
    }

    /// Lets `tell` use a node's lane, which is then polled.
    fn with<T>(&mut self, node: usize, tell: impl FnOnce(&mut Jobs, Instant) -> T) -> T {
        let now = self.time(node);
        let answer = tell(&mut self.hosts[node].daemon.jobs, now);
        if !mem::replace(&mut self.hosts[node].polling, true) {
            self.soon(10, Event::Poll(node));
        }
        answer
    }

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

    fn node_of(&self, rank: u32) -> usize {
        self.script.nodes[rank as usize].index()
    }

    fn is_over(&self) -> bool {
        let ended = |(process, program): (&Process, &Vec<Step>)| {
            process.gone || process.next == program.len() && process.pending.is_empty()
        };
        self.calendar.is_empty()
            && self.network.as_ref().is_none_or(Network::is_settled)
            && self.processes.iter().zip(&self.script.programs).all(ended)
            && self
                .hosts
                .iter()
                .flat_map(|host| host.daemon.jobs.running.values())
                .all(|job| job.groups.engine.is_idle())
    }

    fn run_to_end(&mut self) {
        let mut next_tick = self.now + TICK;
        while !self.is_over() && self.now < if self.script.garbage { 10 * TICK } else { WATCHDOG } {
            if let Some(entry) = self.calendar.first_entry().filter(|entry| entry.key().0 < next_tick) {
                let ((time, _), event) = entry.remove_entry();
                self.set_time(time);
                self.handle(event);
            } else {
                self.set_time(next_tick);
                next_tick += TICK;
                (0..self.hosts.len()).for_each(|node| self.tick(node));
            }
        }
    }

    fn set_time(&mut self, now: Duration) {
        self.now = now;
        if let Some(network) = &mut self.network {
            network.now = now;
        }
    }

    fn tick(&mut self, node: usize) {
        if self.now >= self.suspended {
            self.hosts[node].daemon.clients.values().for_each(|client| client.rings.raise_pulse(Default::default()));
        }
        if self.now >= self.stopped(node) {
            self.on_network(|network| network.tick(node));
            self.with(node, |jobs, now| jobs.each(|job| job.tick(now)));
        }
    }

    /// Lets `act` use the network, if there is one, and carries out what comes of that.
    fn on_network(&mut self, act: impl FnOnce(&mut Network)) {
        let Some(network) = &mut self.network else { return };
        let before = network.writes;
        act(network);
        let (writes, script) = (before + 1..=network.writes, self.script);
        for output in mem::take(&mut network.output) {
            match output {
                Output::Later(delay, act, node, other) => self.at(self.now + delay, Event::Link(act, node, other)),
                Output::Deliver(node, from, event) => {
                    _ = self.with(node, |jobs, now| jobs.deliver(now, address(from), event))
                }
                Output::Lose(node, other, why) => self.lose(node, other, why),
            }
        }
        script.troubles.iter().filter(|(at, _)| writes.contains(at)).for_each(|&(_, trouble)| self.befall(trouble));
    }

    fn befall(&mut self, trouble: Trouble) {
        self.trace(|| format!("{trouble:?}"));
        let now = self.now;
        self.has_death |= matches!(trouble, Trouble::KillRank(_) | Trouble::KillDaemon { .. });
        match trouble {
            Trouble::Reset(node) => self.on_network(|network| network.reset(node)),
            Trouble::Outage(node, length) => self.on_network(|network| {
                network.hosts[node].unplugged = network.hosts[node].unplugged.max(now + length);
            }),
            Trouble::StopDaemon(node, length) => self.on_network(|network| network.hosts[node].stopped = now + length),
            Trouble::Suspend { with_daemons, length } => {
                self.suspended = now + length;
                let stopped = if with_daemons { 0..self.hosts.len() } else { 0..0 };
                stopped.for_each(|node| self.befall(Trouble::StopDaemon(node, length)));
            }
            Trouble::TakeOver(node) => self.on_network(|network| {
                network.hosts[node].handing_over = now + Duration::from_millis(50);
                network.reset(node);
            }),
            Trouble::KillRank(rank) => self.go(rank, true),
            Trouble::KillDaemon { node, with_host } => {
                self.kill(node);
                self.on_network(|network| network.kill(node, with_host));
            }
        }
    }

    fn kill(&mut self, dead: usize) {
        (self.hosts[dead].daemon.jobs, self.hosts[dead].dead) = (Jobs::default(), true);
        for (process, node) in self.processes.iter_mut().zip(&self.script.nodes) {
            process.gone |= node.index() == dead;
        }
    }

    fn lose(&mut self, node: usize, other: usize, why: &str) {
        self.trace(|| format!("node {node} loses node {other}: {why}"));
        let error = Error::new(ErrorKind::Unreachable, why);
        self.with(node, |jobs, _| jobs.each(|job| job.node_lost(address(other), &error)));
    }

    fn assert_tidy(&self) {
        let pending =
            self.processes.iter().flat_map(|process| &process.pending).map(|&index| &self.report.flights[index]);
        let pending: Vec<_> = pending.map(|flight| format!("rank {} in {}", flight.rank, flight.signature)).collect();
        assert!(self.now < WATCHDOG, "it hangs: {pending:?}");
        self.report.flights.iter().for_each(Flight::assert_untouched_since_answer);
        for (node, Host { daemon, .. }) in self.hosts.iter().enumerate().filter(|(_, host)| !host.dead) {
            assert_eq!(daemon.job.early_bytes(), 0, "node {node} owes early budget");
            // A node cannot tell that a group's only ranks there went before they had formed it.
            let kept = daemon.jobs.running.get(&JOB).map_or(0, |job| job.groups.engine.group_count());
            assert!(
                !daemon.jobs.running.contains_key(&JOB) || daemon.job.boards.is_empty(),
                "node {node} keeps a board"
            );
            assert!(kept <= self.never_formed(node), "node {node} keeps {kept} groups");
        }
    }

    /// How many groups have ranks on `node` of which none has formed them.
    fn never_formed(&self, node: usize) -> usize {
        let is_unformed = |&group: &usize| {
            let mut locals = self.script.groups[group].iter().filter(|&&rank| self.node_of(rank) == node).peekable();
            let has_formed = |&rank: &u32| {
                let past = &self.script.programs[rank as usize][..self.processes[rank as usize].next];
                past.iter().any(|step| matches!(*step, Step::Form(formed) if formed == group))
            };
            locals.peek().is_some() && !locals.any(has_formed)
        };
        (1..self.script.groups.len()).filter(is_unformed).count()
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Step(_) | Event::Stage(_) | Event::Free(..) if self.now < self.suspended => {
                self.at(self.suspended, event)
            }
            Event::Poll(node) if self.now < self.stopped(node) => self.at(self.stopped(node), event),
            Event::Link(act, node, other) => self.on_network(|network| network.act(act, node, other)),
            Event::Step(rank) => self.step(rank),
            Event::Stage(index) => self.stage(index),
            Event::Free(rank, group) => self.free(rank, group),
            Event::Poll(node) => self.poll(node),
            Event::Write(from, to) => self.write(from, to),
            Event::Arrive(from, to, carried) => {
                if self.script.garbage && self.random.random_bool(0.2) {
                    let spoiled = garbage::spoil(self.random, &self.pool, &carried);
                    self.arrive(from, to, spoiled);
                }
                self.arrive(from, to, carried);
            }
            Event::Notice(node, dead) => self.lose(node, dead, "it is silent"),
            Event::Blow(Blow::Go { rank, crashed }) => self.go(rank, crashed),
            Event::Blow(Blow::LoseNode(dead)) => {
                self.kill(dead);
                for node in 0..self.hosts.len() {
                    if self.links[node][dead].dialled || self.links[dead][node].dialled {
                        self.soon(2000, Event::Notice(node, dead));
                    }
                }
            }
        }
    }

    fn go(&mut self, rank: u32, crashed: bool) {
        if !mem::replace(&mut self.processes[rank as usize].gone, true) {
            self.trace(|| format!("rank {rank} goes, crashed: {crashed}"));
            let outcome =
                self.with(self.node_of(rank), |jobs, now| jobs.get(now, JOB).unwrap().rank_gone(Rank(rank), crashed));
            // The answer does not say which group has met a mismatch.
            self.report.errors.extend(outcome.err().map(|error| (usize::MAX, error)));
        }
    }

    fn free(&mut self, rank: u32, group: usize) {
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

    fn step(&mut self, rank: u32) {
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
        let (sequence, shelf) = (*called, &self.hosts[node].daemon.job.shelves[0].0);
        *called += u64::from(signature.kind.is_collective());
        let looks = signature.kind == Kind::Broadcast && signature.root.0 != member && self.random.random_bool(0.7);
        if looks && flight.take_from_shelf(shelf, id, sequence) {
            flight.finish(self.now, Ok(Received::default()));
            self.report.taken_from_shelf += 1;
            self.tell(rank, group, Command::Took { group: id, sequence, signature });
        } else {
            process.pending.push(index);
            let slot = self.submit(rank, flight.command(&self.arena, id, sequence, timeout), flight.input_ready);
            self.slots.insert(index, slot);
            self.soon(200, Event::Stage(index));
        }
        self.report.flights.push(flight);
    }

    fn stage(&mut self, index: usize) {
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

    fn poll(&mut self, node: usize) {
        let now = self.time(node);
        let (Host { daemon, polling, .. }, mut sent) = (&mut self.hosts[node], Sent::default());
        *polling = false;
        let busy = daemon.jobs.poll(now, &mut sent);
        if busy {
            self.with(node, |_, _| ());
        } else {
            daemon.jobs.each(|job| job.shelve());
        }
        for item in sent.0 {
            match item {
                Some((to, item, urgent)) if self.network.is_some() => {
                    self.on_network(|it| it.send(node, to, item, urgent))
                }
                None if self.network.is_some() => self.on_network(|network| network.recall(node, JOB.0)),
                Some((to, item, urgent)) => self.send(node, to, item, urgent),
                None => self.links[node].iter_mut().for_each(|link| link.recall(&self.pool)),
            }
        }
        let script = self.script;
        (0..).zip(&script.nodes).filter(|(_, other)| other.index() == node).for_each(|(rank, _)| self.read_ring(rank));
        if self.hosts[node].daemon.jobs.remove_ended() {
            self.trace(|| format!("node {node} forgets the job"));
        }
    }

    /// Looks at what the lane has written to a rank's slots.
    fn read_ring(&mut self, rank: u32) {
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

    fn send(&mut self, from: usize, to: usize, item: Queued, urgent: bool) {
        if self.hosts[to].dead {
            return self.soon(2000, Event::Notice(from, to));
        }
        let link = &mut self.links[from][to];
        link.push(item, urgent);
        if let (slowness, false) = (link.slowness, mem::replace(&mut link.writing, true)) {
            self.soon(slowness, Event::Write(from, to));
        }
    }

    fn write(&mut self, from: usize, to: usize) {
        let link = &mut self.links[from][to];
        let Some((carried, receipt)) = link.take(&self.pool).filter(|_| !self.hosts[from].dead) else {
            link.writing = false;
            return;
        };
        let latency = Duration::from_micros(self.random.random_range(0..=link.slowness));
        link.last_arrival = link.last_arrival.max(self.now + latency);
        let (arrival, slowness) = (link.last_arrival, link.slowness);
        self.at(arrival, Event::Arrive(from, to, carried));
        self.soon(slowness, Event::Write(from, to));
        if let Some(receipt) = receipt {
            self.with(from, |jobs, now| jobs.deliver(now, address(to), link::Event::Sent(JOB.0, receipt)));
        }
    }

    fn arrive(&mut self, from: usize, to: usize, carried: Carried) {
        let event = match carried {
            Carried::Notice(notice) => {
                self.trace(|| format!("{from} -> {to}: {notice:?}"));
                link::Event::Control(Message::Notice(notice))
            }
            Carried::Frame(header, payload) => {
                self.trace(|| format!("{from} -> {to}: {:?} of {}, {header:?}", header.kind(), header.payload_len()));
                self.report.payloads.push((self.now, to, header.payload_len() as u64));
                link::Event::Frame(header, payload)
            }
        };
        if !self.hosts[to].dead {
            self.with(to, |jobs, now| jobs.deliver(now, address(from), event));
        }
    }
}
