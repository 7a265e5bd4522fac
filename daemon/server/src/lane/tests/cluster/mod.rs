//! Runs a script on several lanes, with a simulated clock, links and ranks.

mod frames;
mod ranks;
mod troubles;

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    rc::Rc,
    time::{Duration, Instant},
};

use muster_api::{Error, GroupId, Vote};
use muster_engine::{Pool, TICK};
use muster_shm::Region;
use rand::{prelude::*, rngs::SmallRng};

use super::{
    flight::Flight,
    garbage,
    link::{Carried, Link},
    network::{Act, Network},
    node::{Arena, Daemon, JOB, Sent},
    script::{Blow, Script, Step},
};
use crate::{job::Preferences, lane::jobs::Jobs};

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
    pub taken_from_cache: usize,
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

    fn poll(&mut self, node: usize) {
        let now = self.time(node);
        let (Host { daemon, polling, .. }, mut sent) = (&mut self.hosts[node], Sent::default());
        *polling = false;
        let busy = daemon.jobs.poll(now, &mut sent);
        if busy {
            self.with(node, |_, _| ());
        } else {
            daemon.jobs.each(|job| job.cache_broadcasts());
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
}
