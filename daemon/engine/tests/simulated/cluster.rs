//! Runs a script on several engines with a simulated clock, and drives each as a lane does.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use muster_api::{
    Error, GroupId, Kind, Node, Rank, Received, Signature,
    link::{Notice, Unknown, notice::News},
};
use muster_engine::{Action, Engine, FrameKind, Pool, Setup, TICK, Ticket};
use rand::{prelude::*, rngs::SmallRng};

use crate::{
    flight::{Arena, Flight},
    garbage,
    link::{Carried, Link, Queued},
    script::{Blow, Posting, Script, Step},
};

/// A run that lasts this long on the simulated clock has hung.
const WATCHDOG: Duration = Duration::from_secs(30);

pub fn group_id(group: usize) -> GroupId {
    GroupId(group as u64 + 1)
}

#[derive(Debug)]
enum Event {
    Step(u32),
    Stage(usize),
    Free(u32, usize),
    Turn(usize),
    Write(usize, usize),
    Arrive(usize, usize, Carried),
    /// The first node finds that the second is dead.
    Notice(usize, usize),
    Blow(Blow),
}

struct Daemon {
    /// Absent once it has forgotten the job, or is dead.
    engine: Option<Engine>,
    dead: bool,
    turning: bool,
    early_budget: Arc<AtomicU64>,
    shelf: HashMap<(GroupId, u64, Signature), Vec<u8>>,
}

#[derive(Default)]
struct Process {
    next: usize,
    pending: Vec<usize>,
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
}

struct Cluster<'a> {
    script: &'a Script,
    random: &'a mut SmallRng,
    start: Instant,
    now: Duration,
    calendar: BTreeMap<(Duration, u64), Event>,
    serial: u64,
    daemons: Vec<Daemon>,
    links: Vec<Vec<Link>>,
    processes: Vec<Process>,
    arena: Arena,
    pool: Rc<Pool>,
    report: Report,
    traced: bool,
}

/// Panics on a hang, a wrong number, a write after an answer, or state that is left at the end.
pub fn run(script: &Script, random: &mut SmallRng) -> Report {
    let (start, pool) = (Instant::now(), Rc::<Pool>::default());
    let count = script.nodes.iter().max().unwrap().index() + 1;
    let daemon = |node| {
        let (here, early_budget) = (Node(node as u32), Arc::new(AtomicU64::new(script.early_budget)));
        let mut engine = Engine::new(Setup {
            job: group_id(0),
            here,
            nodes: script.nodes.clone(),
            early_budget: early_budget.clone(),
            early_share: script.early_budget,
            pool: pool.clone(),
            spread: None,
        });
        let first = Rank(script.nodes.iter().position(|&node| node == here).unwrap() as u32);
        engine.form(start, first, group_id(0), script.groups[0].iter().copied().map(Rank).collect()).unwrap();
        Daemon { engine: Some(engine), dead: false, turning: false, early_budget, shelf: HashMap::new() }
    };
    let mut links: Vec<Vec<Link>> = (0..count).map(|_| (0..count).map(|_| Link::default()).collect()).collect();
    links.iter_mut().flatten().for_each(|link| link.slowness = *[5, 50, 500].choose(random).unwrap());
    let mut cluster = Cluster {
        script,
        random,
        start,
        now: Duration::ZERO,
        calendar: BTreeMap::new(),
        serial: 0,
        daemons: (0..count).map(daemon).collect(),
        links,
        processes: script.nodes.iter().map(|_| Process::default()).collect(),
        arena: Arena::default(),
        pool,
        report: Report::default(),
        traced: crate::chosen_seed().is_some(),
    };
    cluster.trace(|| format!("nodes {:?}, groups {:?}, {:?}", script.nodes, script.groups, script.blow));
    (0..script.nodes.len() as u32).for_each(|rank| cluster.soon(100, Event::Step(rank)));
    script.blow.into_iter().for_each(|(at, blow)| cluster.at(at, Event::Blow(blow)));
    cluster.run_to_end();
    if !script.garbage {
        cluster.assert_tidy();
    }
    cluster.report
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

    /// Lets `tell` use a node's engine, which then gets a turn.
    fn with<T>(&mut self, node: usize, tell: impl FnOnce(&mut Engine, Instant) -> T) -> Option<T> {
        let answer = tell(self.daemons[node].engine.as_mut()?, self.start + self.now);
        if !mem::replace(&mut self.daemons[node].turning, true) {
            self.soon(10, Event::Turn(node));
        }
        Some(answer)
    }

    fn node_of(&self, rank: u32) -> usize {
        self.script.nodes[rank as usize].index()
    }

    fn is_over(&self) -> bool {
        let ended = |(process, program): (&Process, &Vec<Step>)| {
            process.gone || process.next == program.len() && process.pending.is_empty()
        };
        self.calendar.is_empty()
            && self.processes.iter().zip(&self.script.programs).all(ended)
            && self.daemons.iter().flat_map(|daemon| &daemon.engine).all(Engine::is_idle)
    }

    fn run_to_end(&mut self) {
        let mut next_tick = TICK;
        while !self.is_over() && self.now < if self.script.garbage { 10 * TICK } else { WATCHDOG } {
            if let Some(entry) = self.calendar.first_entry().filter(|entry| entry.key().0 < next_tick) {
                let ((time, _), event) = entry.remove_entry();
                self.now = time;
                self.handle(event);
            } else {
                (self.now, next_tick) = (next_tick, next_tick + TICK);
                (0..self.daemons.len()).for_each(|node| _ = self.with(node, Engine::tick));
            }
        }
    }

    fn assert_tidy(&self) {
        let pending =
            self.processes.iter().flat_map(|process| &process.pending).map(|&index| &self.report.flights[index]);
        let pending: Vec<_> = pending.map(|flight| format!("rank {} in {}", flight.rank, flight.signature)).collect();
        assert!(self.now < WATCHDOG, "it hangs: {pending:?}");
        self.report.flights.iter().for_each(Flight::assert_untouched_since_answer);
        for (node, daemon) in self.daemons.iter().enumerate().filter(|(_, daemon)| !daemon.dead) {
            assert_eq!(daemon.early_budget.load(Relaxed), self.script.early_budget, "node {node} owes early budget");
            // A node cannot tell that a group's only ranks there went before they had formed it.
            let kept = daemon.engine.as_ref().map_or(0, Engine::group_count);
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
            Event::Step(rank) => self.step(rank),
            Event::Stage(index) => self.stage(index),
            Event::Free(rank, group) => self.free(rank, group),
            Event::Turn(node) => self.turn(node),
            Event::Write(from, to) => self.write(from, to),
            Event::Arrive(from, to, carried) => {
                if self.script.garbage && self.random.random_bool(0.2) {
                    let spoiled = garbage::spoil(self.random, &self.pool, &carried);
                    self.arrive(from, to, spoiled);
                }
                self.arrive(from, to, carried);
            }
            Event::Notice(node, dead) => {
                self.trace(|| format!("node {node} loses node {dead}"));
                self.with(node, |engine, _| engine.node_lost(Node(dead as u32), "it is silent"));
            }
            Event::Blow(Blow::Go { rank, crashed }) => self.go(rank, crashed),
            Event::Blow(Blow::LoseNode(dead)) => {
                (self.daemons[dead].engine, self.daemons[dead].dead) = (None, true);
                for (process, node) in self.processes.iter_mut().zip(&self.script.nodes) {
                    process.gone |= node.index() == dead;
                }
                for node in 0..self.daemons.len() {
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
            let outcome = self.with(self.node_of(rank), |engine, _| engine.rank_gone(Rank(rank), crashed));
            // The answer does not say which group has met a mismatch.
            self.report.errors.extend(outcome.unwrap().err().map(|error| (usize::MAX, error)));
        }
    }

    fn free(&mut self, rank: u32, group: usize) {
        let process = &mut self.processes[rank as usize];
        if !process.gone && !process.freed.contains(&group) {
            process.freed.push(group);
            let outcome = self.with(self.node_of(rank), |engine, _| engine.free(Rank(rank), group_id(group)));
            self.report.errors.extend(outcome.unwrap().err().map(|error| (group, error)));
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
        let (script, node, process) = (self.script, self.node_of(rank), &self.processes[rank as usize]);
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
                let members = script.groups[group].iter().copied().map(Rank).collect();
                self.with(node, |engine, now| engine.form(now, Rank(rank), group_id(group), members).unwrap());
            }
            Step::Call(ref posting) => self.call(rank, posting),
            Step::Sleep(pause) => return self.at(self.now + pause, Event::Step(rank)),
            Step::Free(group) => self.free(rank, group),
            Step::Abort(group) => _ = self.with(node, |engine, _| engine.abort(Rank(rank), group_id(group)).unwrap()),
            Step::Wait => {}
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
        let shelved = self.daemons[node].shelf.get(&(id, *called, signature)).filter(|_| signature.root.0 != member);
        *called += u64::from(signature.kind.is_collective());
        if let Some(data) = shelved.filter(|_| self.random.random_bool(0.7)) {
            flight.take_from_shelf(data);
            flight.finish(self.now, Ok(Received::default()));
            self.report.taken_from_shelf += 1;
            if let Some(Err(error)) = self.with(node, |engine, now| engine.took(now, Rank(rank), id, &signature)) {
                self.give_up(rank, group, error);
            }
        } else {
            process.pending.push(index);
            self.with(node, |engine, now| engine.post(now, Rank(rank), id, flight.request(Ticket(index), timeout)));
            self.soon(200, Event::Stage(index));
        }
        self.report.flights.push(flight);
    }

    fn stage(&mut self, index: usize) {
        let flight = &mut self.report.flights[index];
        let most = self.random.random_range(1..=flight.signature.bytes().max(40_000) / 2);
        if flight.answer.is_none() && !self.processes[flight.rank as usize].gone && flight.stage(most) {
            let (rank, input_ready, output_taken) = (flight.rank, flight.input_ready, flight.output_taken);
            self.with(self.node_of(rank), |engine, _| engine.mark(Ticket(index), input_ready, output_taken));
            self.soon(200, Event::Stage(index));
        }
    }

    fn turn(&mut self, node: usize) {
        let Daemon { engine: Some(engine), turning, shelf, .. } = &mut self.daemons[node] else { return };
        *turning = false;
        engine.poll(self.start + self.now);
        let actions: Vec<Action> = std::iter::from_fn(|| engine.next_action()).collect();
        let (busy, idle) = (engine.has_work(), engine.is_idle() && engine.is_deserted());
        if !busy {
            engine.shelve(|group, sequence, signature, data| {
                shelf
                    .insert((group, sequence, *signature), data.map(|span| span.to_vec()).collect::<Vec<_>>().concat());
            });
        }
        actions.into_iter().for_each(|action| self.carry_out(node, action));
        let mut locals = self.processes.iter().zip(&self.script.nodes).filter(|(_, other)| other.index() == node);
        if idle && locals.all(|(process, _)| process.gone && process.pending.is_empty()) {
            self.trace(|| format!("node {node} forgets the job"));
            self.daemons[node].engine = None;
        } else if busy {
            self.with(node, |_, _| ());
        }
    }

    fn carry_out(&mut self, node: usize, action: Action) {
        match action {
            Action::Send { to, header, payload, urgent } => {
                self.send(node, to.index(), Queued::Frame(header, payload), urgent)
            }
            Action::Tell { to, notice } => self.send(node, to.index(), Queued::Notice(*notice), true),
            Action::Recall => self.links[node].iter_mut().for_each(|link| link.recall(&self.pool)),
            Action::Progress { ticket, input_taken, output_ready } => {
                self.report.flights[ticket.0].hear(input_taken, output_ready);
                self.soon(200, Event::Stage(ticket.0));
            }
            Action::Done { ticket, outcome } => {
                let Flight { rank, signature, .. } = self.report.flights[ticket.0];
                self.trace(|| format!("rank {rank}: {signature} ends with {outcome:?}"));
                let (flight, process) = (&mut self.report.flights[ticket.0], &mut self.processes[rank as usize]);
                process.pending.retain(|&index| index != ticket.0);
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
                error.into_iter().for_each(|error| self.give_up(rank, group, error));
            }
            Action::Failed { .. } | Action::Redirect { .. } | Action::Forgotten { .. } => {}
        }
    }

    fn send(&mut self, from: usize, to: usize, item: Queued, urgent: bool) {
        if self.daemons[to].dead {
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
        let Some((carried, receipt)) = link.take(&self.pool).filter(|_| !self.daemons[from].dead) else {
            link.writing = false;
            return;
        };
        let latency = Duration::from_micros(self.random.random_range(0..=link.slowness));
        link.last_arrival = link.last_arrival.max(self.now + latency);
        let (arrival, slowness) = (link.last_arrival, link.slowness);
        self.at(arrival, Event::Arrive(from, to, carried));
        self.soon(slowness, Event::Write(from, to));
        receipt.into_iter().for_each(|receipt| _ = self.with(from, |engine, _| engine.handle_sent(receipt)));
    }

    fn arrive(&mut self, from: usize, to: usize, carried: Carried) {
        match carried {
            Carried::Notice(notice) => {
                self.trace(|| format!("{from} -> {to}: {notice:?}"));
                self.with(to, |engine, _| engine.handle_notice(notice));
            }
            Carried::Frame(header, payload) => {
                self.trace(|| format!("{from} -> {to}: {:?} of {}, {header:?}", header.kind(), header.payload_len()));
                self.report.payloads.push((self.now, to, header.payload_len() as u64));
                let known = self.with(to, |engine, now| engine.handle_frame(now, &header, payload)).is_some();
                if !known && !self.daemons[to].dead && header.kind() == Some(FrameKind::Probe) {
                    let news = Some(News::Unknown(Unknown {}));
                    let notice = Notice { job: header.job, node: header.message, group: 0, news };
                    self.send(to, from, Queued::Notice(notice), true);
                }
            }
        }
    }
}
