//! A node's schedule in the form that its leader runs: the node's ranks have become one input and one output.
//!
//! | Kind | Input block | Output block |
//! |---|---|---|
//! | allreduce, barrier | the fold of the node's inputs | the result |
//! | reduce-scatter | the fold of the node's blocks for each rank | each local rank's |
//! | allgather | each local rank's | each rank's |
//! | alltoall | for each local rank, its block for each rank | for each local rank, its block from each rank |
//!
//! On a node with one rank, these are that rank's own blocks.

use std::ops::Range;

use muster_api::{Kind, Node, Rank, Signature};
use muster_reduce::{Codec, Kernel};
use muster_schedule::{Part, Placement, Schedule, Step, Value};
use muster_shm::stage::Slabs;

/// The most bytes in one message of a piece: a record, which stays in cache from its opening to its last use.
const MAX_MESSAGE: u64 = 64 << 10;

/// What a step does. Values are named by the index of the step that yields them, and peers by their place
/// in [`Program::peers`].
#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Read {
        block: u32,
    },
    Recv,
    /// If the result is written, it is folded straight into that output block.
    Combine {
        inputs: Vec<u32>,
        terms: Option<u32>,
        into: Option<u32>,
    },
    Send {
        peer: usize,
        message: u32,
        value: u32,
    },
    Write {
        block: u32,
        value: u32,
    },
}

#[derive(Debug)]
pub(super) struct Instruction {
    pub(super) action: Action,
    pub(super) part: Part,
    /// Whether what it yields or sends is compressed.
    pub(super) is_compressed: bool,
    /// The steps that use its value, sends first.
    pub(super) users: Vec<u32>,
}

/// Another node: the step that receives each of its messages, and whether it is sent any.
#[derive(Debug)]
pub(super) struct Peer {
    pub(super) node: Node,
    pub(super) receives: Vec<u32>,
    pub(super) is_sent_to: bool,
}

/// The steps run once for each piece: a slab, or a share of each of its parts.
#[derive(Debug, Default)]
pub(super) struct Program {
    /// In an uneven operation, which has no steps: the rank of each peer, and last this node's.
    pub(super) uneven: Option<Vec<u32>>,
    pub(super) steps: Vec<Instruction>,
    /// For each step, how many messages or values it waits for in each piece.
    pub(super) awaited: Vec<u32>,
    /// The steps, other than reads, that wait for nothing.
    pub(super) sources: Vec<u32>,
    /// How many steps are not reads.
    pub(super) work: u32,
    pub(super) peers: Vec<Peer>,
    pub(super) kernel: Option<Kernel>,
    pub(super) codec: Option<Codec>,
    pub(super) pieces: u32,
    pub(super) pieces_per_slab: u32,
    /// How many pieces may be under way at once.
    pub(super) window: u32,
    block_len: u64,
    slab: u64,
    /// A slab is cut at multiples of this.
    grain: u64,
}

impl Program {
    /// `ranks` are the node's, in a group of `size`. Gives nothing if the schedule needs their inputs apart
    /// where the node has only their fold.
    pub(super) fn new(
        mut schedule: Schedule,
        signature: &Signature,
        ranks: &[Rank],
        size: u32,
        slabs: Slabs,
    ) -> Option<Program> {
        let kernel = signature.reduction.map(|reduction| Kernel::new(signature.dtype, reduction)).transpose().ok()?;
        let codec = Codec::of(signature);
        let compressed = if codec.is_some() { schedule.compress() } else { Vec::new() };
        let (steps, peers) = translate(&schedule.steps, &compressed, signature.kind, ranks, size)?;
        let (steps, awaited) = connect(steps);
        let is_work = |&step: &u32| !matches!(steps[step as usize].action, Action::Read { .. });
        let work = || (0..steps.len() as u32).filter(is_work);

        let (block_len, slab) = (signature.bytes(), slabs.bytes);
        // An algorithm cuts all its messages into as many parts, so all nodes find the same here.
        let parts = steps.iter().map(|step| step.part.of).min()?;
        let pieces_per_slab = block_len.min(slab).div_ceil(MAX_MESSAGE * u64::from(parts)).max(1) as u32;
        let pieces = u32::try_from(block_len.div_ceil(slab).max(1) * u64::from(pieces_per_slab)).ok()?;
        Some(Program {
            uneven: None,
            sources: work().filter(|&step| awaited[step as usize] == 0).collect(),
            work: work().count() as u32,
            window: (slabs.window * pieces_per_slab).min(pieces),
            grain: codec.map_or(signature.element_size(), |_| Codec::BLOCK_BYTES),
            steps,
            awaited,
            peers,
            kernel,
            codec,
            pieces,
            pieces_per_slab,
            block_len,
            slab,
        })
    }

    /// For an uneven operation among nodes of one rank each.
    pub(super) fn uneven(placement: &Placement, here: Node) -> Program {
        let nodes = (1..=placement.nodes()).map(|ahead| Node((here.0 + ahead) % placement.nodes()));
        let uneven = Some(nodes.clone().map(|node| placement.ranks_of(node)[0].0).collect());
        let peers =
            nodes.filter(|&node| node != here).map(|node| Peer { node, receives: Vec::new(), is_sent_to: true });
        Program { uneven, peers: peers.collect(), pieces: 1, pieces_per_slab: 1, ..Program::default() }
    }

    /// The bytes of its block that a step handles in one piece.
    #[inline]
    pub(super) fn range(&self, step: u32, piece: u32) -> Range<u64> {
        let part = self.steps[step as usize].part;
        if self.pieces == 1 {
            return part.range(self.block_len, self.grain);
        }
        let start = u64::from(piece / self.pieces_per_slab) * self.slab;
        let part = part.range((self.block_len - start).min(self.slab), self.grain);
        let share = Part { index: piece % self.pieces_per_slab, of: self.pieces_per_slab };
        let share = share.range(part.end - part.start, self.grain);
        start + part.start + share.start..start + part.start + share.end
    }

    /// The bytes that a step's `range` takes, as it is held and sent.
    #[inline]
    pub(super) fn size(&self, step: u32, range: &Range<u64>) -> usize {
        let form = self.codec.and_then(|codec| codec.form(self.steps[step as usize].is_compressed));
        Codec::size(form, range.end - range.start) as usize
    }
}

/// Renumbers blocks, and leaves out what the node's ranks do on the stage: their fold, and all but one copy of a result.
fn translate(
    schedule: &[Step],
    compressed: &[bool],
    kind: Kind,
    ranks: &[Rank],
    size: u32,
) -> Option<(Vec<Instruction>, Vec<Peer>)> {
    let folded = ranks.len() > 1 && (kind.reduces() || kind == Kind::Barrier);
    let local = |rank: &Rank| ranks.binary_search(rank).ok().map(|index| index as u32);
    let (mut steps, mut peers) = (Vec::<Instruction>::new(), Vec::<Peer>::new());
    let mut peer_of = |node: Node, step: Option<u32>| {
        // A schedule keeps to one node for a while, so the search is short.
        let peer = peers.iter().rposition(|peer| peer.node == node).unwrap_or(peers.len());
        if peer == peers.len() {
            peers.push(Peer { node, receives: Vec::new(), is_sent_to: false });
        }
        peers[peer].receives.extend(step);
        peers[peer].is_sent_to |= step.is_none();
        peer
    };
    let mut renamed: Vec<Option<u32>> = Vec::with_capacity(schedule.len());
    for (index, step) in schedule.iter().enumerate() {
        let value = |value: &Value| renamed[value.0 as usize].map(|value| (value, steps[value as usize].part));
        let translated = match step {
            Step::Read { .. } if folded => None,
            Step::Read { rank, block, part } => Some((
                Action::Read {
                    block: match kind {
                        Kind::Allgather => local(rank)?,
                        _ => local(rank)? * size + block,
                    },
                },
                *part,
            )),
            Step::Combine { inputs, terms: None } if folded && value(&inputs[0]).is_none() => {
                let &Step::Read { block, part, .. } = &schedule[inputs[0].0 as usize] else { return None };
                let reads = inputs.iter().map(|input| schedule[input.0 as usize].clone());
                let is_local_fold = reads.eq(ranks.iter().map(|&rank| Step::Read { rank, block, part }));
                Some(is_local_fold.then_some((Action::Read { block }, part))?)
            }
            Step::Combine { inputs, terms } => {
                let part = value(&inputs[0])?.1;
                let inputs = inputs.iter().map(|input| Some(value(input)?.0)).collect::<Option<_>>()?;
                Some((Action::Combine { inputs, terms: *terms, into: None }, part))
            }
            Step::Recv { from, part, .. } => {
                peer_of(*from, Some(steps.len() as u32));
                Some((Action::Recv, *part))
            }
            Step::Send { to, message, value: sent } => {
                let (value, part) = value(sent)?;
                Some((Action::Send { peer: peer_of(*to, None), message: *message, value }, part))
            }
            Step::Write { rank, block, value: written } => {
                let (value, part) = value(written)?;
                let block = match kind {
                    Kind::Alltoall => Some(local(rank)? * size + block),
                    Kind::ReduceScatter => Some(local(rank)?),
                    _ => (*rank == ranks[0]).then_some(*block),
                };
                block.map(|block| (Action::Write { block, value }, part))
            }
        };
        renamed.push(translated.is_some().then_some(steps.len() as u32));
        let is_compressed = compressed.get(index) == Some(&true);
        steps.extend(translated.map(|(action, part)| Instruction { action, part, is_compressed, users: Vec::new() }));
    }
    Some((steps, peers))
}

/// Tells each step its users, and counts what each waits for. Reads are there from the start.
fn connect(mut steps: Vec<Instruction>) -> (Vec<Instruction>, Vec<u32>) {
    let mut awaited = vec![0; steps.len()];
    for (user, awaited) in awaited.iter_mut().enumerate() {
        let (earlier, rest) = steps.split_at_mut(user);
        let used = match &rest[0].action {
            Action::Read { .. } | Action::Recv => &[][..],
            Action::Combine { inputs, .. } => inputs,
            Action::Send { value, .. } | Action::Write { value, .. } => std::slice::from_ref(value),
        };
        *awaited = u32::from(rest[0].action == Action::Recv);
        for &value in used {
            let value = &mut earlier[value as usize];
            *awaited += u32::from(!matches!(value.action, Action::Read { .. }));
            let place = if matches!(rest[0].action, Action::Send { .. }) { 0 } else { value.users.len() };
            value.users.insert(place, user as u32);
            if let (Action::Combine { into, .. }, Action::Write { block, .. }) = (&mut value.action, &rest[0].action) {
                *into = Some(*block);
            }
        }
    }
    (steps, awaited)
}
