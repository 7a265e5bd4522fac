//! How one signature's data is laid out on a stage, and who folds which share of it.

use std::ops::Range;

use muster_api::{Blocks, Extent, Kind, Result, Signature};
use muster_reduce::Kernel;

use super::{MEMBER_ROOM, NODE_ROOM, Rooms, Stage, cache};
use crate::Region;

/// The most of a block in one slab, where the algorithm leaves that free: one record on a link.
const SLAB: u64 = 64 << 10;
/// The input bytes that are worth handing to another member to fold.
const FOLD_SHARE: u64 = 64 << 10;
/// Two writers keep this far apart, since a processor fetches cache lines in pairs.
const APART: u64 = 128;

/// How blocks are cut. All nodes of an operation have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slabs {
    /// The bytes of each block in one slab: a power of two.
    pub bytes: u64,
    /// How many may be under way at once: a power of two.
    pub window: u32,
}

fn round_down(number: u64) -> u64 {
    1 << number.max(1).ilog2()
}

impl Slabs {
    /// For a group of `size`, in which some node has several ranks if `staged`. An allreduce keeps the slab that was
    /// `chosen` with its algorithm, since that decides the order of a sum. Gives nothing if no slab fits a stage.
    pub fn new(kind: Kind, size: u32, staged: bool, chosen: u64) -> Option<Slabs> {
        let blocks = if kind.splits_input() || kind.splits_output() { u64::from(size) } else { 1 };
        let bytes = match kind {
            Kind::Allreduce | Kind::Barrier => chosen,
            _ if staged => round_down(MEMBER_ROOM / 2 / blocks).min(SLAB),
            _ => SLAB,
        };
        let room = if staged && kind == Kind::Alltoall { MEMBER_ROOM } else { NODE_ROOM };
        let window = round_down(room / blocks / bytes).clamp(2, 64) as u32;
        (APART..=MEMBER_ROOM).contains(&bytes).then_some(Slabs { bytes, window })
    }
}

/// The machine that a stage is on, as all of its members see it.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// How many of the group's nodes it has.
    pub nodes: u32,
    /// The cores that those share, if that is known.
    pub cores: Option<u32>,
}

/// Who folds the members' inputs. Either way the result is their left fold.
#[derive(Debug)]
pub(super) enum Folders {
    /// Every member stages its input, and these fold a share each.
    Shares(Range<u32>),
    /// Each member adds its input to what those before it have left. That moves half the bytes, but a slab is with
    /// one member at a time.
    Chain,
}

/// One signature on one stage with several members.
#[derive(Debug)]
pub struct Plan {
    pub(super) signature: Signature,
    pub(super) slabs: Slabs,
    pub(super) slab_count: u32,
    /// The members' inputs, one after the other: `input_blocks` of each, and `input_window` slabs of those.
    pub(super) inputs: Region,
    pub(super) input_blocks: u32,
    pub(super) input_window: u32,
    /// Present if the inputs are folded, with the place of the result.
    pub(super) fold: Option<(Kernel, Region, Folders)>,
    pub(super) outputs: Region,
    /// How many blocks of the outputs each member has to itself; 0 if all want all.
    pub(super) own_outputs: u32,
    /// Whether the outputs of the machine's ranks together would not stay in its caches.
    pub(super) is_beyond_cache: bool,
}

impl Plan {
    /// For a group of `size`. `slabs` were made for a staged group of that size.
    pub fn new(stage: &Stage, signature: Signature, size: u32, machine: Machine, slabs: Slabs) -> Result<Plan> {
        let (kind, len, members, rooms) = (signature.kind, signature.bytes(), stage.members, Rooms::new(stage.members));
        let region = |offset: u64, count: u32, window: u32, align: u64| {
            let window = slabs.bytes * u64::from(window);
            let stride = len.min(window).next_multiple_of(align);
            Region::new("stage", &stage.mapping, Blocks::Even { first: Extent { offset, len }, count, stride }, window)
        };
        let input_blocks = if kind.splits_input() { size } else { 1 };
        let input_window = (round_down(MEMBER_ROOM / u64::from(input_blocks) / slabs.bytes) as u32).min(slabs.window);
        let work = len.min(slabs.bytes) * u64::from(input_blocks) * u64::from(members);
        let slab_count = len.div_ceil(slabs.bytes).max(1) as u32;
        let running = machine.cores.map_or(members, |cores| cores.div_ceil(machine.nodes).min(members));
        // A chain needs enough slabs to keep the cores busy, and would round `f16` and `bf16` at every member.
        let folders = if slab_count.min(slabs.window) >= 2 * running && !signature.dtype.is_half() {
            Folders::Chain
        } else if work < FOLD_SHARE {
            // The leader has the links to see to, so it folds only what is too little to hand over.
            Folders::Shares(0..1)
        } else {
            Folders::Shares(1..members.min(1 + (work / FOLD_SHARE) as u32))
        };
        let fold = signature.reduction.map(|reduction| -> Result<_> {
            Ok((
                Kernel::new(signature.dtype, reduction)?,
                region(rooms.folded, input_blocks, slabs.window, 1)?,
                folders,
            ))
        });
        let (own_outputs, output_blocks) = match kind {
            Kind::Alltoall => (size, members * size),
            Kind::ReduceScatter => (1, members),
            Kind::Allgather => (0, size),
            _ => (0, 1),
        };
        let align = if input_blocks == 1 { APART } else { 1 };
        let outputs = u64::from(machine.nodes * members) * if kind.splits_output() { u64::from(size) } else { 1 };
        Ok(Plan {
            is_beyond_cache: cache::TOTAL.is_some_and(|total| len.saturating_mul(outputs) > total),
            inputs: region(rooms.inputs, members * input_blocks, input_window, align)?,
            fold: fold.transpose()?,
            outputs: region(rooms.outputs, output_blocks, slabs.window, 1)?,
            signature,
            slabs,
            slab_count,
            input_blocks,
            input_window,
            own_outputs,
        })
    }

    /// What the leader takes as the node's input.
    #[inline]
    pub fn node_input(&self) -> &Region {
        self.fold.as_ref().map_or(&self.inputs, |(_, folded, _)| folded)
    }

    /// Where it puts the node's output.
    #[inline]
    pub fn node_output(&self) -> &Region {
        &self.outputs
    }

    #[inline]
    pub(super) fn range(&self, slab: u32) -> Range<u64> {
        let start = u64::from(slab) * self.slabs.bytes;
        start..self.signature.bytes().min(start + self.slabs.bytes)
    }

    /// The members that fold a share each, if any do.
    #[inline]
    pub(super) fn sharers(&self) -> Option<Range<u32>> {
        match &self.fold {
            Some((_, _, Folders::Shares(members))) => Some(members.clone()),
            _ => None,
        }
    }

    /// The blocks, and the bytes of them, that `member` folds in a slab.
    #[inline]
    pub(super) fn share(&self, member: u32, slab: u32) -> Option<(Range<u32>, Range<u64>)> {
        let folders = self.sharers().filter(|folders| folders.contains(&member))?;
        let (index, of, range) = (member - folders.start, folders.len() as u32, self.range(slab));
        if self.input_blocks > 1 {
            return Some((self.input_blocks * index / of..self.input_blocks * (index + 1) / of, range));
        }
        let len = (range.end - range.start).div_ceil(of.into()).next_multiple_of(APART);
        let cut = |index: u32| range.end.min(range.start + u64::from(index) * len);
        Some((0..1, cut(index)..cut(index + 1)))
    }
}
