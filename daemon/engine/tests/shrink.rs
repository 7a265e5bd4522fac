//! Ranks shrink their world while ranks die, nodes die and links are lost. No data moves, so this has a
//! cluster of its own, in which any number of faults may strike and each link is lost by itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    ops::Range,
    panic,
    rc::Rc,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use muster_api::{Blocks, ErrorKind, Extent, GroupId, Membership, Node, Rank, Result, link::Notice};
use muster_engine::{Action, Engine, Header, Pool, Setup, TICK, Ticket};
use muster_shm::{Mapping, Region, WHOLE};
use rand::{prelude::*, rngs::SmallRng};

const WORLD: GroupId = GroupId(1);
/// No call has a deadline, so a run that lasts this long on the simulated clock has hung.
const WATCHDOG: Duration = Duration::from_secs(60);

/// `MUSTER_SEED=N` repeats one run alone.
fn chosen_seed() -> Option<u64> {
    env::var("MUSTER_SEED").ok().map(|seed| seed.parse().expect("MUSTER_SEED is a number"))
}

fn for_seeds(seeds: Range<u64>, run: impl Fn(&mut SmallRng) + panic::RefUnwindSafe) {
    for seed in chosen_seed().map_or(seeds, |seed| seed..seed + 1) {
        assert!(
            panic::catch_unwind(|| run(&mut SmallRng::seed_from_u64(seed))).is_ok(),
            "failed with MUSTER_SEED={seed}"
        );
    }
}

#[derive(Debug)]
enum Carried {
    Frame(Header),
    Notice(Notice),
}

#[derive(Debug)]
enum Event {
    Shrink(usize),
    Free(usize),
    Kill(usize),
    KillNode(usize),
    Cut(usize, usize),
    Arrive(usize, usize, Carried),
    /// The first node finds that it has lost the second.
    Notice(usize, usize),
}

#[derive(Clone, Copy, Default)]
struct Link {
    dialled: bool,
    cut: bool,
    last_arrival: Duration,
}

#[derive(Clone, Debug, Default)]
struct Process {
    called: bool,
    dead: bool,
    answer: Option<Result<Vec<u32>>>,
}

struct Cluster<'a> {
    random: &'a mut SmallRng,
    start: Instant,
    now: Duration,
    calendar: BTreeMap<(Duration, u64), Event>,
    serial: u64,
    /// Each rank's node. Rank 0 is on node 0.
    nodes: Vec<usize>,
    engines: Vec<Option<Engine>>,
    links: Vec<Vec<Link>>,
    processes: Vec<Process>,
    flags: Arc<Mapping>,
}

impl<'a> Cluster<'a> {
    fn new(random: &'a mut SmallRng) -> Self {
        let count = random.random_range(2..=6_usize);
        let mut nodes: Vec<usize> = (0..count).collect();
        nodes.extend((0..random.random_range(0..4)).map(|_| random.random_range(0..count)));
        let (start, pool) = (Instant::now(), Rc::<Pool>::default());
        let engine = |here: u32| {
            let mut engine = Engine::new(Setup {
                job: WORLD,
                here: Node(here),
                nodes: nodes.iter().map(|&node| Node(node as u32)).collect(),
                early_budget: Arc::new(AtomicU64::new(0)),
                early_share: 0,
                pool: pool.clone(),
                spread: None,
            });
            engine.form(start, Rank(here), WORLD, (0..nodes.len() as u32).map(Rank).collect()).unwrap();
            Some(engine)
        };
        Cluster {
            random,
            start,
            now: Duration::ZERO,
            calendar: BTreeMap::new(),
            serial: 0,
            engines: (0..count as u32).map(engine).collect(),
            links: vec![vec![Link::default(); count]; count],
            processes: vec![Process::default(); nodes.len()],
            flags: Arc::new(Mapping::create("flags", 4096).unwrap().0),
            nodes,
        }
    }

    fn at(&mut self, time: Duration, event: Event) {
        self.serial += 1;
        self.calendar.insert((time, self.serial), event);
    }

    /// Mostly within the few round trips that an agreement takes, but now and then after another node has taken over.
    fn soon(&mut self, event: Event) {
        let most = if self.random.random_bool(0.03) { 5_000_000 } else { *[1000, 4000].choose(self.random).unwrap() };
        let delay = Duration::from_micros(self.random.random_range(0..most));
        self.at(self.now + delay, event);
    }

    /// Makes up to `most` events, each about one of `count` ranks or nodes.
    fn strike(&mut self, most: usize, count: usize, event: impl Fn(usize, usize) -> Event) {
        for _ in 0..self.random.random_range(0..=most) {
            let first = self.random.random_range(0..count);
            let other = (first + self.random.random_range(1..count)) % count;
            self.soon(event(first, other));
        }
    }

    fn flags_of(&self, rank: usize) -> Extent {
        Extent { offset: (rank * self.nodes.len()) as u64, len: self.nodes.len() as u64 }
    }

    /// Lets `tell` use a node's engine, and carries out what follows.
    fn with<T>(&mut self, node: usize, tell: impl FnOnce(&mut Engine, Instant) -> T) {
        let (Some(engine), now) = (&mut self.engines[node], self.start + self.now) else { return };
        tell(engine, now);
        let mut actions = Vec::new();
        while engine.has_work() {
            engine.poll(now);
            actions.extend(std::iter::from_fn(|| engine.next_action()));
        }
        for action in actions {
            match action {
                Action::Send { to, header, .. } => self.send(node, to.index(), Carried::Frame(header)),
                Action::Tell { to, notice } => self.send(node, to.index(), Carried::Notice(*notice)),
                Action::Done { ticket: Ticket(rank), outcome } if !self.processes[rank].dead => {
                    let flags = self.flags.span(self.flags_of(rank)).unwrap().to_vec();
                    let earlier = self.processes[rank].answer.replace(outcome.map(|_| Membership::survivors(&flags)));
                    assert!(earlier.is_none(), "a second answer");
                    if self.random.random() {
                        self.soon(Event::Free(rank));
                    }
                }
                _ => {}
            }
        }
    }

    fn send(&mut self, from: usize, to: usize, carried: Carried) {
        let link = &mut self.links[from][to];
        if link.cut {
            return self.soon(Event::Notice(from, to));
        }
        link.dialled = true;
        link.last_arrival = link.last_arrival.max(self.now + Duration::from_micros(self.random.random_range(0..500)));
        let arrival = link.last_arrival;
        self.at(arrival, Event::Arrive(from, to, carried));
    }

    fn cut(&mut self, a: usize, b: usize) {
        let dialled = self.links[a][b].dialled || self.links[b][a].dialled;
        for (from, to) in [(a, b), (b, a)] {
            self.links[from][to].cut = true;
            if dialled {
                self.soon(Event::Notice(from, to));
            }
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Shrink(rank) | Event::Free(rank) | Event::Kill(rank) if self.processes[rank].dead => {}
            Event::Shrink(rank) => {
                self.processes[rank].called = true;
                let flags = Region::new("flags", &self.flags, Blocks::single(self.flags_of(rank)), WHOLE).unwrap();
                self.with(self.nodes[rank], |engine, now| {
                    engine.shrink(now, Rank(rank as u32), WORLD, (Ticket(rank), flags), None).unwrap()
                });
            }
            Event::Free(rank) => {
                self.with(self.nodes[rank], |engine, _| engine.free(Rank(rank as u32), WORLD).unwrap())
            }
            Event::Kill(rank) => {
                self.processes[rank].dead = true;
                self.with(self.nodes[rank], |engine, _| engine.rank_gone(Rank(rank as u32), true).unwrap());
            }
            Event::KillNode(dead) => {
                self.engines[dead] = None;
                self.processes.iter_mut().zip(&self.nodes).for_each(|(process, &node)| process.dead |= node == dead);
                (0..self.engines.len()).for_each(|node| self.cut(node, dead));
            }
            Event::Cut(a, b) => self.cut(a, b),
            Event::Arrive(from, to, _) if self.links[from][to].cut => {}
            Event::Arrive(_, to, Carried::Notice(notice)) => self.with(to, |engine, _| engine.handle_notice(notice)),
            Event::Arrive(_, to, Carried::Frame(header)) => {
                self.with(to, |engine, now| engine.handle_frame(now, &header, None))
            }
            Event::Notice(node, lost) => {
                self.with(node, |engine, _| engine.node_lost(Node(lost as u32), "it is silent"))
            }
        }
    }

    /// Every rank shrinks. Panics on a hang or a disagreement, and returns the group if anyone got one.
    fn run(&mut self) -> Option<Vec<u32>> {
        (0..self.nodes.len()).for_each(|rank| self.soon(Event::Shrink(rank)));
        let (mut next_tick, traced) = (TICK, chosen_seed().is_some());
        if traced {
            println!("nodes {:?}", self.nodes);
        }
        while self.processes.iter().any(|process| !process.dead && process.answer.is_none()) {
            assert!(self.now < WATCHDOG, "it hangs: {:?}", self.processes);
            if let Some(entry) = self.calendar.first_entry().filter(|entry| entry.key().0 < next_tick) {
                let ((time, _), event) = entry.remove_entry();
                if traced {
                    println!("{time:>12?} {event:?}");
                }
                self.now = time;
                self.handle(event);
            } else {
                (self.now, next_tick) = (next_tick, next_tick + TICK);
                (0..self.engines.len()).for_each(|node| self.with(node, Engine::tick));
            }
        }
        let mut groups = BTreeSet::new();
        for (rank, process) in (0..).zip(&self.processes) {
            match &process.answer {
                Some(Ok(group)) => {
                    let all_called = group.iter().all(|&member| self.processes[member as usize].called);
                    assert!(group.contains(&rank) && all_called, "rank {rank} got {group:?}");
                    groups.insert(group.clone());
                }
                Some(Err(error)) => assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}"),
                None => {}
            }
        }
        assert!(groups.len() <= 1, "the survivors disagree: {:?}", self.processes);
        groups.pop_first()
    }
}

#[test]
fn while_most_nodes_live_every_living_rank_gets_the_one_group() {
    for_seeds(0..1000, |random| {
        let mut cluster = Cluster::new(random);
        let (ranks, nodes) = (cluster.nodes.len(), cluster.engines.len());
        cluster.strike(3, ranks, |rank, _| Event::Kill(rank));
        cluster.strike((nodes - 1) / 2, nodes, |node, _| Event::KillNode(node));
        cluster.run();
        let goes_on = |process: &Process| process.dead || matches!(process.answer, Some(Ok(_)));
        assert!(cluster.processes.iter().all(goes_on), "{:?}", cluster.processes);
    });
}

#[test]
fn whatever_dies_and_whichever_links_are_lost_nobody_hangs_or_gets_another_group() {
    for_seeds(0..2000, |random| {
        let mut cluster = Cluster::new(random);
        let (ranks, nodes) = (cluster.nodes.len(), cluster.engines.len());
        cluster.strike(2, ranks, |rank, _| Event::Kill(rank));
        cluster.strike(1, nodes, |node, _| Event::KillNode(node));
        cluster.strike(nodes, nodes, Event::Cut);
        cluster.run();
    });
}

#[test]
fn in_a_partition_only_the_larger_side_or_the_half_with_the_first_node_goes_on() {
    for_seeds(0..300, |random| {
        let mut cluster = Cluster::new(random);
        let count = cluster.engines.len();
        let sides: Vec<bool> = (0..count).map(|_| cluster.random.random()).collect();
        for (a, b) in (0..count).flat_map(|a| (0..a).map(move |b| (a, b))).filter(|&(a, b)| sides[a] != sides[b]) {
            cluster.cut(a, b);
        }
        let with_first = sides.iter().filter(|&&side| side == sides[0]).count();
        let winner = if 2 * with_first >= count { sides[0] } else { !sides[0] };
        let winners = (0..).zip(&cluster.nodes).filter(|&(_, &node)| sides[node] == winner).map(|(rank, _)| rank);
        let winners: Vec<u32> = winners.collect();
        assert_eq!(cluster.run().as_ref(), Some(&winners));
        assert!(winners.iter().all(|&rank| matches!(cluster.processes[rank as usize].answer, Some(Ok(_)))));
    });
}
