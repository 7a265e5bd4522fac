//! One node's lane with a job on it, and the other end of its ranks' rings.

use std::{cell::Cell, collections::HashMap, os::fd::OwnedFd, rc::Rc, sync::Arc, time::Instant};

use muster_api::{
    Blocks, Extent, GroupId, Node, Rank, Received, Result,
    link::{JobKey, Start, Terms, control::Message},
};
use muster_engine::{Header, Piece, Pool, Receipt};
use muster_shm::{
    Descriptor, Mapping, Memory, Region, WHOLE,
    rings::{Command, Rings},
};
use rustix::event::{EventfdFlags, eventfd};
use tokio::{
    runtime::{Builder, Runtime},
    sync::Notify,
};

use super::link::Queued;
use crate::{
    config::Config,
    job::{Job, JobLog, LocalRank, Preferences, limits::Limits},
    lane::{Groups, LaneJob, jobs::Jobs},
    net::{link::Outbox, transport::PeerId},
};

pub const JOB: GroupId = GroupId(1);

thread_local! {
    /// Every rank's arena in all of a test's runs, because touching fresh pages would take most of their time.
    static MEMORY: (Arc<Mapping>, Arc<OwnedFd>) = {
        let (mapping, fd) = Mapping::create("simulated", 1 << 30).unwrap();
        (Arc::new(mapping), Arc::new(fd))
    };
    static CONFIG: Config = Config::new("unused");
    /// Doorbells must be registered with one, though nothing here sleeps.
    static RUNTIME: Runtime = Builder::new_current_thread().enable_io().build().unwrap();
}

/// Hands out the bytes of one run.
#[derive(Default)]
pub struct Arena(Cell<u64>);

impl Arena {
    pub fn take(&self, len: u64) -> u64 {
        self.0.replace(self.0.get() + len.next_multiple_of(64))
    }

    pub fn region(&self, blocks: Blocks, window: u64) -> Region {
        MEMORY.with(|(memory, _)| Region::new("buffer", memory, blocks, window).unwrap())
    }

    pub fn describe(&self, region: &Region) -> Descriptor {
        Descriptor::with_table(region, self.take(16 * u64::from(region.blocks().count())))
    }

    pub fn store(&self, words: &[u32]) -> Region {
        let len = 4 * words.len() as u64;
        let region = self.region(Blocks::single(Extent { offset: self.take(len), len }), WHOLE);
        region.span_mut(0, 0..len).copy_from(bytemuck::cast_slice::<_, u8>(words).into());
        region
    }
}

/// Only a name: no socket is opened.
pub fn address(node: usize) -> PeerId {
    PeerId::any(([127, 0, 0, 1], 1 + node as u16).into())
}

/// What a lane has given its links: each frame with its node and whether it is urgent, and `None` for a recall.
#[derive(Default)]
pub struct Sent(pub Vec<Option<(usize, Queued, bool)>>);

impl Outbox for Sent {
    fn send(&mut self, to: PeerId, header: Header, payload: Option<(Piece, Receipt)>, urgent: bool) {
        self.0.push(Some((usize::from(to.address.port()) - 1, Queued::Frame(header, payload), urgent)));
    }

    fn tell(&mut self, to: PeerId, message: Message) {
        let Message::Notice(notice) = message else { panic!("a job sent {message:?}") };
        self.0.push(Some((usize::from(to.address.port()) - 1, Queued::Notice(notice), true)));
    }

    fn recall(&mut self, _: u64) {
        self.0.push(None);
    }
}

/// A rank's end of its ring.
pub struct Client {
    pub rings: Arc<Rings>,
    pub expelled: Arc<Notify>,
    position: u32,
    free: Vec<u32>,
}

impl Client {
    /// Returns the command's slot.
    pub fn submit(&mut self, command: &Command, input_ready: u64) -> u32 {
        let slot = self.free.pop().unwrap_or(self.position);
        self.rings.slot(slot).fill(command, input_ready);
        self.rings.submit(0, self.position, slot);
        self.position += 1;
        slot
    }

    pub fn take_answer(&mut self, slot: u32) -> Option<Result<Received>> {
        self.rings.outcome(slot).inspect(|_| self.free.push(slot))
    }
}

pub struct Daemon {
    pub(super) jobs: Jobs,
    pub job: Arc<Job>,
    pub clients: HashMap<u32, Client>,
}

impl Daemon {
    /// Node `here` of a job whose ranks are on `nodes`.
    pub fn new(
        now: Instant,
        nodes: &[Node],
        here: usize,
        early_budget: u64,
        preferences: Preferences,
        pool: Rc<Pool>,
    ) -> Self {
        let start = Start {
            job: JOB.0,
            addresses: (0..=nodes.iter().max().unwrap().index()).map(|node| address(node).to_string()).collect(),
            nodes: nodes.iter().map(|node| node.0).collect(),
            here: here as u32,
            terms: Some(Terms { lanes: 1, early_budget, ..Terms::default() }.into()),
            ..Start::default()
        };
        let (allowance, log) = (Limits::new(64, 64).of(rustix::process::geteuid().as_raw()), JobLog::new(|_, _| ()));
        let job = CONFIG.with(|config| Job::new(JobKey::default(), &start, Default::default(), config, allowance, log));
        let job = Arc::new(job.unwrap());
        let mut part = LaneJob::new(Groups::new(now, job.clone(), 0, pool, None).unwrap());
        let attach = |rank: Rank| {
            let (rings, expelled) = (Arc::new(Rings::create().unwrap().0), Arc::<Notify>::default());
            let (mapping, fd) = MEMORY.with(Clone::clone);
            let arena = job.memories.insert(Memory::Arena.id(rank), mapping, fd, Vec::new());
            let (caller, doorbell) = (LocalRank { rank, preferences }, eventfd(0, EventfdFlags::CLOEXEC).unwrap());
            RUNTIME.with(|runtime| {
                let _inside = runtime.enter();
                part.attach(caller, expelled.clone(), rings.clone(), arena, doorbell).unwrap();
            });
            (rank.0, Client { rings, expelled, position: 0, free: Vec::new() })
        };
        let (clients, mut jobs) = (job.local_ranks().map(attach).collect(), Jobs::default());
        jobs.running.insert(JOB, part);
        Daemon { jobs, job, clients }
    }

    pub fn client(&mut self, rank: u32) -> &mut Client {
        self.clients.get_mut(&rank).unwrap()
    }
}
