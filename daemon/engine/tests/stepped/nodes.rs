//! The engines of one job, and what they have done.

use std::{
    collections::HashMap,
    rc::Rc,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use muster_api::{
    Blocks, Count, Dtype, Error, Extent, GroupId, Kind, Node, Rank, Received, Reduction, Result, Signature,
};
use muster_engine::{Action, Engine, Pool, Request, Setup, TICK, Ticket};
use muster_shm::{Mapping, Region, WHOLE};

pub const WORLD: GroupId = GroupId(1);

pub struct Nodes {
    pub engines: Vec<Engine>,
    pub now: Instant,
    pub answers: HashMap<Ticket, Result<Received>>,
    /// For each node: the payload that has reached it, its redirects, its failures, and whether it forgot the world.
    pub arrived: Vec<u64>,
    pub redirects: Vec<Vec<u64>>,
    pub failures: Vec<Vec<(u64, Error)>>,
    pub forgotten: Vec<bool>,
    /// The most payload that one node has had in its links' queues.
    pub most_queued: u64,
    /// The most slabs that have waited in the engines at once.
    pub most_held: u64,
    node_of: Vec<usize>,
    pool: Rc<Pool>,
    memory: Arc<Mapping>,
    tickets: usize,
}

pub fn signature(kind: Kind, bytes: u64) -> Signature {
    Signature { reduction: kind.reduces().then_some(Reduction::Sum), ..Signature::new(kind, Dtype::U8, Count(bytes)) }
}

impl Nodes {
    pub fn new(node_of: impl IntoIterator<Item = usize>, early_budget: u64) -> Nodes {
        let (node_of, pool, now): (Vec<_>, Rc<Pool>, _) =
            (node_of.into_iter().collect(), Rc::default(), Instant::now());
        let count = node_of.iter().max().unwrap() + 1;
        let engine = |here| {
            let mut engine = Engine::new(Setup {
                job: WORLD,
                here: Node(here as u32),
                nodes: node_of.iter().map(|&node| Node(node as u32)).collect(),
                early_budget: Arc::new(AtomicU64::new(early_budget)),
                early_share: early_budget,
                pool: pool.clone(),
                spread: None,
            });
            let first = Rank(node_of.iter().position(|&node| node == here).unwrap() as u32);
            engine.form(now, first, WORLD, (0..node_of.len() as u32).map(Rank).collect()).unwrap();
            engine
        };
        Nodes {
            engines: (0..count).map(engine).collect(),
            now,
            answers: HashMap::new(),
            arrived: vec![0; count],
            redirects: vec![Vec::new(); count],
            failures: vec![Vec::new(); count],
            forgotten: vec![false; count],
            most_queued: 0,
            most_held: 0,
            node_of,
            pool,
            memory: Arc::new(Mapping::create("test", 2 << 20).unwrap().0),
            tickets: 0,
        }
    }

    pub fn engine(&mut self, rank: u32) -> &mut Engine {
        &mut self.engines[self.node_of[rank as usize]]
    }

    pub fn ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    /// Posts a call with blocks of `bytes`. All inputs share one place and all outputs another, so no data is judged.
    pub fn post(&mut self, rank: u32, signature: Signature, bytes: u64) -> Ticket {
        let (ticket, now, size, kind) = (self.ticket(), self.now, self.node_of.len() as u32, signature.kind);
        let region = |offset, count| {
            let blocks = Blocks::Even { first: Extent { offset, len: bytes }, count, stride: 0 };
            Region::new("buffer", &self.memory, blocks, WHOLE).unwrap()
        };
        let input = region(0, kind.input_blocks(Rank(rank), signature.root, size));
        let output = region(1 << 20, kind.output_blocks(Rank(rank), signature.root, size));
        let request = Request { ticket, signature, input, output, input_ready: u64::MAX, timeout: None };
        self.engine(rank).post(now, Rank(rank), WORLD, request);
        ticket
    }

    pub fn watch(&mut self, rank: u32, sequence: u64, signature: Signature, timeout: Option<Duration>) -> Result<()> {
        let now = self.now;
        self.engine(rank).watch(now, Rank(rank), WORLD, sequence, &signature, timeout)
    }

    /// Runs until no engine has work.
    pub fn settle(&mut self) {
        while let Some(node) = self.engines.iter().position(Engine::has_work) {
            let mut actions = Vec::new();
            while self.engines[node].has_work() {
                self.engines[node].poll(self.now);
                actions.extend(std::iter::from_fn(|| self.engines[node].next_action()));
            }
            let payload =
                |action: &Action| if let Action::Send { header, .. } = action { header.payload_len() } else { 0 };
            self.most_queued = self.most_queued.max(actions.iter().map(payload).sum::<usize>() as u64);
            for action in actions {
                self.carry_out(node, action);
            }
            // Each slab has a reference to the pool, as does each engine.
            self.most_held = self.most_held.max((Rc::strong_count(&self.pool) - 1 - self.engines.len()) as u64);
        }
    }

    pub fn wait(&mut self, time: Duration) {
        for _ in 0..time.div_duration_f64(TICK) as u32 {
            self.settle();
            self.now += TICK;
            self.engines.iter_mut().for_each(|engine| engine.tick(self.now));
        }
        self.settle();
    }

    fn carry_out(&mut self, node: usize, action: Action) {
        match action {
            Action::Send { to, header, payload, .. } => {
                self.arrived[to.index()] += header.payload_len() as u64;
                let copy = payload.map(|(_, receipt)| {
                    self.engines[node].handle_sent(receipt);
                    self.pool.take(header.payload_len())
                });
                self.engines[to.index()].handle_frame(self.now, &header, copy);
            }
            Action::Tell { to, notice } => self.engines[to.index()].handle_notice(*notice),
            Action::Done { ticket, outcome } => assert!(self.answers.insert(ticket, outcome).is_none()),
            Action::Failed { from, error, .. } => self.failures[node].push((from, error)),
            Action::Redirect { sequence, .. } => self.redirects[node].push(sequence),
            Action::Forgotten { .. } => self.forgotten[node] = true,
            Action::Recall | Action::Progress { .. } => {}
        }
    }
}
