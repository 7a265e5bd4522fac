//! Three engines run operations while their links spoil, repeat, drop and invent frames and notices.
//! No engine may panic, stay busy for ever, or answer a request twice.

#![no_main]

use std::{
    collections::{HashSet, VecDeque},
    rc::Rc,
    sync::{Arc, LazyLock, atomic::AtomicU64},
    time::{Duration, Instant},
};

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use muster_api::{
    Call, Dtype, GroupId, Kind, Node, Rank, Reduction, Side,
    link::{Control, Notice, control::Message},
};
use muster_engine::{Action, Engine, FrameKind, Header, Pool, Request, Setup, TICK, Ticket};
use muster_shm::{Mapping, Region, WHOLE};
use prost::Message as _;

/// The node of each rank.
const NODES: [usize; 4] = [0, 1, 0, 2];
const SIZE: u32 = NODES.len() as u32;
/// The world, and a group that each node forms when a step says so.
const GROUPS: [GroupId; 2] = [GroupId(1), GroupId(2)];
/// Elements in a block: none, one frame's worth, and more than is sent without a grant.
const COUNTS: [u64; 8] = [0, 1, 1, 3, 100, 100, 5000, 80_000];
/// Room for the longest input or output.
const BUFFER: u64 = 80_000 * 4 * SIZE as u64;
const EARLY_BUDGET: u64 = 4 << 20;
/// Far more than the few megabytes of a run can take.
const MOST_POLLS: usize = 100_000;

static ARENA: LazyLock<Arc<Mapping>> = LazyLock::new(|| Arc::new(Mapping::create("arena", 2 * BUFFER).unwrap().0));

#[derive(Arbitrary, Debug)]
enum Step {
    /// The ranks that are not in the mask `absent` call an operation.
    Call {
        absent: u8,
        group: bool,
        kind: u8,
        count: u8,
        root: u8,
    },
    Form {
        node: u8,
    },
    Deliver {
        packets: u8,
    },
    /// Changes bits in one 32-bit word of the next header, or one byte of the next notice.
    Spoil {
        place: u8,
        bits: u32,
    },
    Repeat,
    Drop,
    Delay,
    Frame {
        to: u8,
        header: [u8; Header::SIZE],
    },
    /// A notice from a real peer about one of the groups.
    Notice {
        to: u8,
        from: u8,
        group: bool,
        bytes: Vec<u8>,
    },
    Tick {
        ticks: u8,
    },
}

#[derive(Clone)]
enum Packet {
    Frame([u8; Header::SIZE]),
    Control(Vec<u8>),
}

struct Cluster {
    engines: Vec<Engine>,
    pool: Rc<Pool>,
    wire: VecDeque<(usize, Packet)>,
    now: Instant,
    tickets: usize,
    open: HashSet<Ticket>,
}

fn control(notice: Notice) -> Packet {
    Packet::Control(Control { message: Some(Message::Notice(notice)) }.encode_to_vec())
}

impl Cluster {
    fn new() -> Cluster {
        let pool = Rc::<Pool>::default();
        let engine = |here| {
            Engine::new(Setup {
                job: GROUPS[0],
                here: Node(here),
                nodes: NODES.map(|node| Node(node as u32)).into(),
                early_budget: Arc::new(AtomicU64::new(EARLY_BUDGET)),
                early_share: EARLY_BUDGET,
                pool: pool.clone(),
                spread: None,
            })
        };
        let engines = (0..3).map(engine).collect();
        let mut cluster =
            Cluster { engines, pool, wire: VecDeque::new(), now: Instant::now(), tickets: 0, open: HashSet::new() };
        (0..3).for_each(|node| cluster.form(node, GROUPS[0]));
        cluster
    }

    fn form(&mut self, node: usize, group: GroupId) {
        for rank in (0..SIZE).map(Rank).filter(|rank| NODES[rank.index()] == node) {
            // It is refused if a notice has said that the rank is gone.
            let _ = self.engines[node].form(self.now, rank, group, (0..SIZE).map(Rank).collect());
        }
    }

    fn call(&mut self, rank: Rank, group: GroupId, kind: Kind, count: u64, root: u32) {
        let counts = [count; SIZE as usize];
        let side = |address| Side { address, len: BUFFER, counts: &counts, displacements: &[] };
        let reduction = kind.reduces().then_some(Reduction::Sum);
        let call = Call { reduction, root, input: side(0), output: side(BUFFER), ..Call::new(kind, Dtype::U32, count) };
        let call = call.resolve(rank, SIZE).unwrap();
        let [input, output] =
            [call.input, call.output].map(|blocks| Region::new("buffer", &ARENA, blocks, WHOLE).unwrap());
        let (ticket, timeout) = (Ticket(self.tickets), Some(Duration::from_secs(5)));
        let request = Request { ticket, signature: call.signature, input, output, input_ready: u64::MAX, timeout };
        request.check(SIZE).unwrap();
        self.tickets += 1;
        self.open.insert(ticket);
        self.engines[NODES[rank.index()]].post(self.now, rank, group, request);
    }

    /// Passes on what a link's reader would.
    fn deliver(&mut self, to: usize, packet: &Packet) {
        match packet {
            Packet::Frame(bytes) => {
                let header = Header::from_bytes(bytes);
                let payload = match header.kind() {
                    Some(FrameKind::Data | FrameKind::Eager) => Some(self.pool.take(header.payload_len())),
                    Some(kind) if kind != FrameKind::Control && header.payload_len() == 0 => None,
                    _ => return,
                };
                self.engines[to].handle_frame(self.now, &header, payload);
            }
            Packet::Control(bytes) => {
                if let Ok(Control { message: Some(Message::Notice(notice)) }) = Control::decode(&bytes[..]) {
                    self.engines[to].handle_notice(notice);
                }
            }
        }
        self.work();
    }

    fn deliver_some(&mut self, packets: u8) {
        for _ in 0..packets {
            let Some((to, packet)) = self.wire.pop_front() else { break };
            self.deliver(to, &packet);
        }
    }

    fn work(&mut self) {
        for engine in &mut self.engines {
            for polls in 0.. {
                assert!(polls < MOST_POLLS, "an engine stays busy");
                engine.poll(self.now);
                while let Some(action) = engine.next_action() {
                    match action {
                        Action::Send { to, header, payload, .. } => {
                            self.wire.push_back((to.index(), Packet::Frame(header.as_bytes().try_into().unwrap())));
                            if let Some((_, receipt)) = payload {
                                engine.handle_sent(receipt);
                            }
                        }
                        Action::Tell { to, notice } => self.wire.push_back((to.index(), control(*notice))),
                        Action::Done { ticket, .. } => assert!(self.open.remove(&ticket), "a second answer"),
                        _ => {}
                    }
                }
                if !engine.has_work() {
                    break;
                }
            }
            engine.cache_broadcasts(|_, _, _, pieces| pieces.for_each(drop));
        }
    }

    fn take(&mut self, step: Step) {
        let node = |node: u8| usize::from(node % 3);
        match step {
            Step::Call { absent, group, kind, count, root } => {
                let kind = Kind::from_repr(1 + kind % Kind::Recv as u8).unwrap();
                let (group, count) = (GROUPS[usize::from(group)], COUNTS[usize::from(count) % COUNTS.len()]);
                for rank in (0..SIZE).filter(|rank| absent >> rank & 1 == 0) {
                    self.call(Rank(rank), group, kind, count, u32::from(root) % SIZE);
                }
            }
            Step::Form { node: which } => self.form(node(which), GROUPS[1]),
            Step::Deliver { packets } => self.deliver_some(packets),
            Step::Spoil { place, bits } => match self.wire.front_mut() {
                Some((_, Packet::Frame(header))) => {
                    let word = header[usize::from(place) * 4 % Header::SIZE..].iter_mut();
                    word.zip(bits.to_le_bytes()).for_each(|(byte, bits)| *byte ^= bits);
                }
                Some((_, Packet::Control(bytes))) => {
                    let place = usize::from(place) % bytes.len();
                    bytes[place] ^= bits as u8;
                }
                None => {}
            },
            Step::Repeat => self.wire.extend(self.wire.front().cloned()),
            Step::Drop => drop(self.wire.pop_front()),
            Step::Delay => self.wire.rotate_left(self.wire.len().min(1)),
            Step::Frame { to, header } => self.deliver(node(to), &Packet::Frame(header)),
            Step::Notice { to, from, group, bytes } => {
                if let Ok(notice) = Notice::decode(&bytes[..]) {
                    let (from, group) = (node(from) as u32, GROUPS[usize::from(group)].0);
                    self.deliver(node(to), &control(Notice { node: from, group, ..notice }));
                }
            }
            Step::Tick { ticks } => {
                self.now += TICK * ticks.into();
                for engine in &mut self.engines {
                    engine.tick(self.now);
                    engine.pending(self.now);
                }
            }
        }
        self.work();
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let mut cluster = Cluster::new();
    steps.into_iter().take(48).for_each(|step| cluster.take(step));
    cluster.deliver_some(u8::MAX);
});
