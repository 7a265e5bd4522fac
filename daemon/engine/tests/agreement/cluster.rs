//! Real engines on simulated hosts, links and time.

use std::{
    collections::{BTreeMap, HashMap},
    rc::Rc,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use muster_api::{Blocks, Extent, GroupId, Node, Rank, Received, Result, link::Notice};
use muster_engine::{Action, Engine, Header, Setup, TICK, Ticket};
use muster_shm::{Mapping, Region, WHOLE};
use rand::{prelude::*, rngs::SmallRng};

/// The job that all runs begin with.
pub const FIRST: GroupId = GroupId(1);

#[derive(Debug)]
pub enum Carried {
    Frame(Header),
    Notice(Notice),
}

/// The numbers are of processes, and from `KillHost` on of hosts.
#[derive(Debug)]
pub enum Event {
    Wake,
    Kill(usize),
    /// It leaves in good order.
    Exit(usize),
    KillHost(usize),
    /// Its daemon stops in good order, and is gone after this long.
    Stop(usize, Duration),
    Cut(usize, usize),
    Arrive(usize, usize, Carried),
    /// The first finds that it has lost the second.
    Lose(usize, usize),
}

#[derive(Clone, Copy, Default)]
struct Link {
    dialled: bool,
    cut: bool,
    last_arrival: Duration,
}

pub struct Job {
    /// The process of each rank.
    pub processes: Vec<usize>,
    /// The host of each node.
    hosts: Vec<usize>,
    engines: BTreeMap<usize, Engine>,
}

pub struct Cluster {
    pub random: SmallRng,
    pub now: Duration,
    /// Each process's host. Process 0 is on host 0.
    pub hosts: Vec<usize>,
    pub dead: Vec<bool>,
    pub jobs: BTreeMap<u64, Job>,
    /// By ticket, which is the number of the process.
    pub answers: HashMap<usize, Result<Received>>,
    /// Faults strike within about this many microseconds.
    pub span: u64,
    is_traced: bool,
    start: Instant,
    next_tick: Duration,
    calendar: BTreeMap<(Duration, u64), Event>,
    serial: u64,
    down: Vec<bool>,
    links: Vec<Vec<Link>>,
    memory: Arc<Mapping>,
}

impl Cluster {
    /// Has so many hosts, with a process on each and a few more. They are the ranks of the first job.
    pub fn new(mut random: SmallRng, counts: std::ops::RangeInclusive<usize>) -> Self {
        let count = random.random_range(counts);
        let mut hosts: Vec<usize> = (0..count).collect();
        hosts.extend((0..random.random_range(0..4)).map(|_| random.random_range(0..count)));
        let mut cluster = Cluster {
            random,
            now: Duration::ZERO,
            dead: vec![false; hosts.len()],
            hosts,
            jobs: BTreeMap::new(),
            answers: HashMap::new(),
            span: 4000,
            is_traced: crate::chosen_seed().is_some(),
            start: Instant::now(),
            next_tick: TICK,
            calendar: BTreeMap::new(),
            serial: 0,
            down: vec![false; count],
            links: vec![vec![Link::default(); 16]; 16],
            memory: Arc::new(Mapping::create("votes", 4096).unwrap().0),
        };
        cluster.start_job(FIRST, (0..cluster.hosts.len()).collect());
        cluster
    }

    pub fn host_count(&self) -> usize {
        self.down.len()
    }

    /// Adds a process that is in no job, on a new host or on any other.
    pub fn add_process(&mut self) {
        let host = self.random.random_range(0..=self.host_count() + 1).min(self.host_count());
        self.down.resize(self.host_count().max(host + 1), false);
        self.hosts.push(host);
        self.dead.push(false);
    }

    pub fn start_job(&mut self, id: GroupId, processes: Vec<usize>) {
        let mut hosts = Vec::new();
        let mut node_of = |host| {
            let known = hosts.iter().position(|&other| other == host);
            hosts.extend(known.is_none().then_some(host));
            Node(known.unwrap_or(hosts.len() - 1) as u32)
        };
        let nodes: Vec<Node> = processes.iter().map(|&process| node_of(self.hosts[process])).collect();
        let engine = |(here, &host): (u32, &usize)| {
            let (early_budget, pool, here) = (Arc::new(AtomicU64::new(0)), Rc::default(), Node(here));
            let setup = Setup { job: id, here, nodes: nodes.clone(), early_budget, early_share: 0, pool, spread: None };
            let (mut engine, first) = (Engine::new(setup), nodes.iter().position(|&node| node == here).unwrap());
            engine.form(self.start, Rank(first as u32), id, (0..nodes.len() as u32).map(Rank).collect()).unwrap();
            (host, engine)
        };
        let engines = (0..).zip(&hosts).filter(|&(_, &host)| !self.down[host]).map(engine).collect();
        self.jobs.insert(id.0, Job { processes: processes.clone(), hosts, engines });
        for process in processes {
            if self.dead[process] {
                self.leave(process, id, true);
            }
        }
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        self.serial += 1;
        self.calendar.insert((self.now + delay, self.serial), event);
    }

    /// Mostly within the few round trips that an agreement takes, but now and then after another node has taken over.
    pub fn delay(&mut self, usual: u64) -> Duration {
        let most =
            if self.random.random_bool(0.03) { 5_000_000 } else { *[1000, usual].choose(&mut self.random).unwrap() };
        Duration::from_micros(self.random.random_range(0..most))
    }

    fn soon(&mut self, event: Event) {
        let delay = self.delay(self.span);
        self.after(delay, event);
    }

    /// Makes up to `most` events, each about one or two of `count` processes or hosts.
    pub fn strike(&mut self, most: usize, count: usize, event: impl Fn(usize, usize) -> Event) {
        for _ in 0..self.random.random_range(0..=most) {
            let first = self.random.random_range(0..count);
            let other = (first + self.random.random_range(1..count)) % count;
            self.soon(event(first, other));
        }
    }

    /// Faults of every kind.
    pub fn strike_anything(&mut self) {
        let (processes, hosts) = (self.hosts.len(), self.host_count());
        self.strike(1, processes, |process, _| Event::Kill(process));
        self.strike(2, processes, |process, _| Event::Exit(process));
        self.strike(1, hosts, |host, _| Event::KillHost(host));
        self.strike(2, hosts, |host, other| Event::Stop(host, Duration::from_micros(200 * other as u64)));
        self.strike(hosts, hosts, Event::Cut);
    }

    /// Where a process is given its answers.
    pub fn output(&self, process: usize, len: usize) -> Region {
        let extent = Extent { offset: 256 * process as u64, len: len as u64 };
        Region::new("votes", &self.memory, Blocks::single(extent), WHOLE).unwrap()
    }

    /// Lets `tell` use the engine of a process that is in the job.
    pub fn call<T>(
        &mut self,
        process: usize,
        id: GroupId,
        tell: impl FnOnce(&mut Engine, Instant, Rank) -> T,
    ) -> Option<T> {
        let rank = self.jobs[&id.0].processes.iter().position(|&other| other == process)?;
        self.with(id.0, self.hosts[process], |engine, now| tell(engine, now, Rank(rank as u32)))
    }

    pub fn leave(&mut self, process: usize, id: GroupId, crashed: bool) {
        self.call(process, id, |engine, _, rank| engine.rank_gone(rank, crashed).unwrap());
    }

    /// Lets `tell` use an engine, and carries out what follows.
    fn with<T>(&mut self, id: u64, host: usize, tell: impl FnOnce(&mut Engine, Instant) -> T) -> Option<T> {
        let (job, now) = (self.jobs.get_mut(&id)?, self.start + self.now);
        let (engine, mut actions) = (job.engines.get_mut(&host)?, Vec::new());
        let told = tell(engine, now);
        while engine.has_work() {
            engine.poll(now);
            actions.extend(std::iter::from_fn(|| engine.next_action()));
        }
        for action in actions {
            let host_of = |node: Node| self.jobs[&id].hosts[node.index()];
            match action {
                Action::Send { to, header, .. } => self.send(host, host_of(to), Carried::Frame(header)),
                Action::Tell { to, notice } => self.send(host, host_of(to), Carried::Notice(*notice)),
                Action::Done { ticket: Ticket(process), outcome } => {
                    assert!(self.answers.insert(process, outcome).is_none(), "a second answer");
                }
                _ => {}
            }
        }
        Some(told)
    }

    fn ids(&self) -> Vec<u64> {
        self.jobs.keys().copied().collect()
    }

    fn send(&mut self, from: usize, to: usize, carried: Carried) {
        let link = &mut self.links[from][to];
        if link.cut {
            return self.soon(Event::Lose(from, to));
        }
        link.dialled = true;
        link.last_arrival = link.last_arrival.max(self.now + Duration::from_micros(self.random.random_range(0..500)));
        let delay = link.last_arrival - self.now;
        self.after(delay, Event::Arrive(from, to, carried));
    }

    fn end_host(&mut self, host: usize) {
        self.down[host] = true;
        self.jobs.values_mut().for_each(|job| drop(job.engines.remove(&host)));
        self.dead.iter_mut().zip(&self.hosts).for_each(|(dead, &its)| *dead |= its == host);
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Wake => {}
            Event::Kill(process) | Event::Exit(process) => {
                self.dead[process] = true;
                self.ids().into_iter().for_each(|id| self.leave(process, GroupId(id), matches!(event, Event::Kill(_))));
            }
            Event::KillHost(host) => {
                self.end_host(host);
                (0..self.host_count()).for_each(|other| self.handle(Event::Cut(other, host)));
            }
            Event::Stop(host, patience) => {
                self.ids().into_iter().for_each(|id| drop(self.with(id, host, |engine, _| engine.stop())));
                self.end_host(host);
                self.after(patience, Event::KillHost(host));
            }
            Event::Cut(a, b) => {
                let dialled = self.links[a][b].dialled || self.links[b][a].dialled;
                for (from, to) in [(a, b), (b, a)] {
                    self.links[from][to].cut = true;
                    if dialled {
                        self.soon(Event::Lose(from, to));
                    }
                }
            }
            Event::Arrive(from, to, _) if self.links[from][to].cut => {}
            Event::Arrive(_, to, Carried::Notice(notice)) => {
                self.with(notice.job, to, |engine, _| engine.handle_notice(notice));
            }
            Event::Arrive(_, to, Carried::Frame(header)) => {
                self.with(header.job, to, |engine, now| engine.handle_frame(now, &header, None));
            }
            Event::Lose(host, lost) => {
                for id in self.ids() {
                    if let Some(node) = self.jobs[&id].hosts.iter().position(|&other| other == lost) {
                        self.with(id, host, |engine, _| engine.node_lost(Node(node as u32), "it is silent"));
                    }
                }
            }
        }
    }

    /// Goes on to the next event or tick.
    pub fn step(&mut self) {
        if let Some(entry) = self.calendar.first_entry().filter(|entry| entry.key().0 < self.next_tick) {
            let ((time, _), event) = entry.remove_entry();
            if self.is_traced {
                println!("{time:>12?} {event:?}");
            }
            self.now = time;
            return self.handle(event);
        }
        (self.now, self.next_tick) = (self.next_tick, self.next_tick + TICK);
        for id in self.ids() {
            (0..self.host_count()).for_each(|host| _ = self.with(id, host, Engine::tick));
        }
    }
}
