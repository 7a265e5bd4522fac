//! A schedule with the indexes that running it needs. Plans are cached, so this work is seldom done.

use std::{ops::Range, sync::Arc};

use muster_api::{Kind, Node, Rank, Result, Signature, max_slab};
use muster_reduce::Kernel;
use muster_schedule::{Part, Placement, Schedule, Step, Table, Value};
use rustc_hash::FxHashMap;

use crate::exchange::turns::Turns;

/// What an operation may have on its way to a node: enough for 100 Gbit/s over 300 µs.
pub(crate) const WINDOW: u64 = 4 << 20;
/// A message may start without a grant for this many bytes, which covers the first grant's round trip.
const EAGER: u64 = 256 << 10;
/// The slab of a send. Its first one overtakes bulk data, so it is short.
pub(crate) const SEND_SLAB: u64 = 64 << 10;

/// A step, with nodes numbered in the job and ranks by their place among the operation's callers.
#[derive(Debug)]
pub(crate) enum Work {
    Read { caller: usize, block: u32 },
    Recv { from: Node, message: u32 },
    Combine { inputs: Vec<u32>, terms: Option<u32> },
    Send { to: Node, message: u32, value: u32 },
    Write { caller: usize, block: u32, value: u32 },
}

#[derive(Debug)]
pub(crate) struct Planned {
    pub(crate) work: Work,
    pub(crate) part: Part,
    /// For a send, its receiver, numbered in the group.
    pub(crate) peer: Node,
    /// The steps that use its value.
    pub(crate) users: Vec<u32>,
}

/// The steps that touch one local rank's buffers.
#[derive(Debug)]
pub(crate) struct Share {
    pub(crate) rank: Rank,
    pub(crate) reads: Vec<u32>,
    pub(crate) writes: Vec<u32>,
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) steps: Vec<Planned>,
    pub(crate) shares: Vec<Share>,
    pub(crate) receives: FxHashMap<(Node, u32), u32>,
    pub(crate) sends: FxHashMap<(Node, u32), u32>,
    pub(crate) kernel: Option<Kernel>,
    pub(crate) slab: u64,
    pub(crate) element: u64,
    /// Present if it is paced.
    pub(crate) turns: Option<Turns>,
    /// How many slabs a step may be ahead of the slowest step that uses its value.
    pub(crate) depth: u32,
}

/// Where a group's ranks are, and what it chooses algorithms by.
#[derive(Debug)]
pub(crate) struct Map {
    pub(crate) placement: Placement,
    /// The job's number for each of the group's nodes.
    pub(crate) nodes: Vec<Node>,
    /// This node, numbered in the group.
    pub(crate) here: Node,
    pub(crate) table: Arc<Table>,
}

impl Map {
    /// The node of `rank`, numbered in the job.
    pub(crate) fn node_of(&self, rank: Rank) -> Node {
        self.nodes[self.placement.node_of(rank).index()]
    }

    pub(crate) fn local_ranks(&self) -> &[Rank] {
        self.placement.ranks_of(self.here)
    }

    /// The place of `rank` among this node's ranks, if it is here.
    pub(crate) fn local(&self, rank: Rank) -> Option<usize> {
        self.local_ranks().binary_search(&rank).ok()
    }

    /// The group's ranks on a node that is numbered in the job.
    pub(crate) fn ranks_on(&self, node: Node) -> &[Rank] {
        self.place_of(node).map_or(&[], |place| self.placement.ranks_of(place))
    }

    /// The group's number for a node that is numbered in the job.
    pub(crate) fn place_of(&self, node: Node) -> Option<Node> {
        self.nodes.iter().position(|&other| other == node).map(|place| Node(place as u32))
    }

    /// The group's other nodes, numbered in the job.
    pub(crate) fn others(&self) -> impl Iterator<Item = Node> {
        self.nodes.iter().copied().filter(|&node| node != self.nodes[self.here.index()])
    }
}

impl Plan {
    pub(crate) fn collective(signature: &Signature, map: &Map) -> Result<Plan> {
        let choice = map.table.choose(signature, &map.placement)?;
        let schedule = choice.schedule(signature, &map.placement, map.here);
        let plan = Plan::new(schedule, signature, map, map.local_ranks(), choice.slab, choice.paced)?;
        Ok(Plan { turns: choice.paced.then(|| Turns::new(&plan, signature, map, &choice)), ..plan })
    }

    /// A send from `source`. Its callers are whichever of the source and the destination are here, in that order.
    pub(crate) fn send(signature: &Signature, source: Rank, map: &Map) -> Result<Plan> {
        let (dest, value, part) = (signature.root, Value(0), Part::WHOLE);
        let (from, to) = (map.placement.node_of(source), map.placement.node_of(dest));
        let first = if from == map.here {
            Step::Read { rank: source, block: 0, part }
        } else {
            Step::Recv { from, message: 0, part }
        };
        let last = if to == map.here {
            Step::Write { rank: dest, block: 0, value }
        } else {
            Step::Send { to, message: 0, value }
        };
        let callers: Vec<Rank> = [source, dest].into_iter().filter(|&rank| map.local(rank).is_some()).collect();
        let slab = SEND_SLAB.min(max_slab(Kind::Send, 1));
        Plan::new(Schedule { steps: vec![first, last] }, signature, map, &callers, slab, false)
    }

    fn new(
        schedule: Schedule,
        signature: &Signature,
        map: &Map,
        callers: &[Rank],
        slab: u64,
        paced: bool,
    ) -> Result<Plan> {
        let mut plan = Plan {
            steps: Vec::with_capacity(schedule.steps.len()),
            shares: callers.iter().map(|&rank| Share { rank, reads: Vec::new(), writes: Vec::new() }).collect(),
            receives: FxHashMap::default(),
            sends: FxHashMap::default(),
            kernel: signature.reduction.map(|reduction| Kernel::new(signature.dtype, reduction)).transpose()?,
            slab,
            element: signature.element_size(),
            turns: None,
            depth: 0,
        };
        let mut incoming = 0;
        for (index, step) in (0..).zip(schedule.steps) {
            let mut take = |value: Value| {
                plan.steps[value.0 as usize].users.push(index);
                plan.steps[value.0 as usize].part
            };
            let peer = if let Step::Send { to, .. } = step { to } else { map.here };
            // A rank that sends to itself is two callers: the first reads and the last writes.
            let (work, part) = match step {
                Step::Read { rank, block, part } => {
                    let caller = callers.iter().position(|&caller| caller == rank).unwrap_or_default();
                    plan.shares[caller].reads.push(index);
                    (Work::Read { caller, block }, part)
                }
                Step::Recv { from, message, part } => {
                    let from = map.nodes[from.index()];
                    plan.receives.insert((from, message), index);
                    incoming += slab / u64::from(part.of);
                    (Work::Recv { from, message }, part)
                }
                Step::Combine { inputs, terms } => {
                    let part = inputs.iter().fold(Part::WHOLE, |_, &input| take(input));
                    (Work::Combine { inputs: inputs.iter().map(|input| input.0).collect(), terms }, part)
                }
                Step::Send { to, message, value } => {
                    let (to, part) = (map.nodes[to.index()], take(value));
                    plan.sends.insert((to, message), index);
                    (Work::Send { to, message, value: value.0 }, part)
                }
                Step::Write { rank, block, value } => {
                    let (caller, part) =
                        (callers.iter().rposition(|&caller| caller == rank).unwrap_or_default(), take(value));
                    plan.shares[caller].writes.push(index);
                    (Work::Write { caller, block, value: value.0 }, part)
                }
            };
            plan.steps.push(Planned { work, part, peer, users: Vec::new() });
        }
        // Nodes that send in turns use few of their windows at a time, and each must cover a grant's round trip.
        let window = if paced && plan.kernel.is_none() { 4 * WINDOW } else { WINDOW };
        plan.depth = (window / incoming.max(slab)).clamp(2, 64) as u32;
        Ok(plan)
    }

    #[inline]
    pub(crate) fn is_paced(&self) -> bool {
        self.turns.is_some()
    }

    /// The slabs in a block of `length` bytes. An empty block has one, so that its ends compare counts.
    #[inline]
    pub(crate) fn slabs(&self, length: u64) -> u32 {
        ((length + self.slab - 1) >> self.slab.trailing_zeros()).max(1) as u32
    }

    /// The bytes of a block of `length` that a step handles in one slab.
    #[inline]
    pub(crate) fn range(&self, step: u32, slab: u32, length: u64) -> Range<u64> {
        let start = u64::from(slab) * self.slab;
        let part = self.steps[step as usize].part.range(length.saturating_sub(start).min(self.slab), self.element);
        start + part.start..start + part.end
    }

    /// The bytes in one slab of a step.
    #[inline]
    pub(crate) fn piece_len(&self, step: u32, slab: u32, length: u64) -> u64 {
        let range = self.range(step, slab, length);
        range.end - range.start
    }

    /// The bytes in some slabs of a step.
    pub(crate) fn bytes(&self, step: u32, slabs: Range<u32>, length: u64) -> u64 {
        slabs.map(|slab| self.piece_len(step, slab, length)).sum()
    }

    /// Whether a send may go without a grant. Where many nodes send to one, only tiny messages do.
    #[inline]
    pub(crate) fn may_be_eager(&self, step: u32, slab: u32, length: u64) -> bool {
        if let Some(turns) = &self.turns {
            return self.slabs(length) == 1 && self.piece_len(step, 0, length) <= turns.one_shot;
        }
        slab == 0 || u64::from(slab + 1) * self.slab <= EAGER * u64::from(self.steps[step as usize].part.of)
    }
}
