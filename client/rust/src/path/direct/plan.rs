//! Whether a signature may run over direct links, and all that can be worked out for it in advance.

use std::{sync::Arc, time::Duration};

use muster_api::{Kind, Node, Signature};
use muster_reduce::Codec;
use muster_schedule::{Arithmetic, Placement, Table};
use muster_shm::stage::{self, Machine, Slabs, Stage};

use super::{program::Program, uneven::BURST};

/// The most blocks that a node's leader handles in an alltoall. Its program has two steps for each.
const MOST_BLOCKS: usize = 1 << 16;
/// Where many nodes send to one, each may be this many bytes ahead of what it has received, in messages of half
/// that. A switch's queue takes about as much.
const PACED_LEAD: u64 = 64 << 10;
/// The most bytes that one core sends in a second, while it receives as many.
const LEADER_RATE: f64 = 4e9;
/// A lead that is not paced is at least this, or the writes would be too short.
const LEAST_LEAD: i64 = 576 << 10;
/// From this widening of a job's windows on, that of a direct link would not fill its longest path.
const FAR: u32 = 2;

/// An uneven operation takes a link to every other node, so it leaves larger groups' links to the other kinds.
const MOST_UNEVEN_NODES: u32 = 64;

/// Where a group's ranks are, and what it chooses algorithms by.
pub(crate) struct Layout {
    pub(crate) placement: Placement,
    pub(crate) here: Node,
    pub(crate) table: Arc<Table>,
}

/// How many bytes more than it has received a node may send.
#[derive(Clone, Copy)]
pub(super) enum Lead {
    Paced,
    /// Enough to keep the links busy. More would only let data leave the cache between its sealing and its last use.
    Cached,
    /// Where a node may have to send more than it receives.
    Unbounded,
}

impl Lead {
    /// On links with at most this `round_trip`.
    #[inline]
    pub(super) fn bytes(self, round_trip: Duration) -> i64 {
        match self {
            Lead::Paced => PACED_LEAD as i64,
            Lead::Cached => LEAST_LEAD.max((LEADER_RATE * round_trip.as_secs_f64()) as i64),
            Lead::Unbounded => i64::MAX,
        }
    }
}

pub(crate) struct Plan {
    /// Absent on a node with one rank.
    pub(crate) stage: Option<stage::Plan>,
    /// Present for the leader.
    pub(super) program: Option<Program>,
    pub(super) lead: Lead,
    /// Whether the rank needs nothing from the others, and so must not wait for them.
    pub(crate) only_sends: bool,
    /// Whether the call is short, and each rank can send all its messages at once.
    is_one_hop: bool,
}

impl Plan {
    /// The program, if a non-blocking call can run it.
    #[inline]
    pub(super) fn posted(&self) -> Option<&Program> {
        self.program.as_ref().filter(|_| self.is_one_hop)
    }

    /// Whether it can.
    #[inline]
    pub(crate) fn may_be_posted(&self) -> bool {
        self.posted().is_some()
    }

    /// Gives nothing for an operation that is the daemon's. All of a group's ranks get the same answer.
    pub(crate) fn new(layout: &Layout, stage: &Stage, is_leader: bool, signature: &Signature) -> Option<Plan> {
        let Layout { placement, here, table } = layout;
        let (kind, size, choice) = (signature.kind, placement.size(), table.choose(signature, placement).ok()?);
        let most = (0..placement.nodes()).map(|node| placement.ranks_of(Node(node)).len()).max()?;
        // Direct links have windows of a fixed size. Beside a long round trip the way through the daemon costs nothing.
        let is_far = table.widening >= FAR;
        if kind.is_uneven() && !kind.has_root() {
            // Among more than two nodes, a long allgatherv has better algorithms than sending to each.
            let fits = most == 1 && size <= MOST_UNEVEN_NODES && (size == 2 || signature.bytes() <= BURST);
            let program = (fits && !is_far && signature.forced == 0).then(|| Program::uneven(placement, *here))?;
            let (only_sends, is_one_hop) = (false, false);
            return Some(Plan { stage: None, program: Some(program), lead: Lead::Paced, only_sends, is_one_hop });
        }
        // The daemon paces with grants. A leader can only keep in step with what it receives, which takes a single
        // round in which each node receives as much as it sends.
        let is_one_round = choice.rounds(signature, placement) == 1;
        let is_one_hop = choice.is_one_hop(signature, placement);
        let can_be_paced = kind == Kind::Alltoall && is_one_round;
        if choice.paced && !can_be_paced
            || !kind.waits_for_all() && !is_one_hop
            || most > 1 && !Arithmetic::of(signature).combines_locally()
            || kind == Kind::Alltoall && most * size as usize > MOST_BLOCKS
        {
            return None;
        }
        let mut slabs = Slabs::new(kind, size, most > 1, choice.slab)?;
        if is_far
            && (choice.paced || choice.window.is_some() || signature.bytes() > slabs.bytes * u64::from(slabs.window))
        {
            return None;
        }
        if signature.compression.is_some() && slabs.bytes < Codec::BLOCK_BYTES {
            return None;
        }
        if let Some(window) = choice.window {
            slabs.window = slabs.window.min(1 << window.ilog2());
        }
        if choice.paced {
            slabs.bytes = slabs.bytes.min(PACED_LEAD / 2);
        }
        let program = || {
            let schedule = choice.schedule(signature, placement, *here);
            Program::new(schedule, signature, placement.ranks_of(*here), size, slabs)
        };
        let program = if is_leader { Some(program()?) } else { None };
        let (sharers, cores) = (table.model.sharers, table.model.cores);
        let machine = Machine { nodes: sharers.min(placement.nodes()), cores: (sharers > 1).then_some(cores) };
        let on_stage = || stage::Plan::new(stage, *signature, size, machine, slabs);
        let is_swap = is_one_round && placement.nodes() == 2 && 2 * most == size as usize && kind.waits_for_all();
        let lead = match choice.paced {
            true => Lead::Paced,
            false if can_be_paced || is_swap => Lead::Cached,
            false => Lead::Unbounded,
        };
        Some(Plan {
            only_sends: program.as_ref().is_some_and(|it| it.peers.iter().all(|peer| peer.receives.is_empty())),
            is_one_hop: is_one_hop && !choice.paced && program.as_ref().is_some_and(|it| it.pieces <= it.window),
            program,
            stage: (stage.members() > 1).then(on_stage).transpose().ok()?,
            lead,
        })
    }
}
