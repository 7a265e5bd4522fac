//! Where a node's ranks meet for the operations that they run over direct links.
//!
//! Each member stages its input, some of them fold the inputs, the leader (member 0) exchanges the node's data with
//! the other nodes, and each member copies its output. All of that moves a slab at a time. In a long reduction the
//! members instead add their inputs in turn, with nothing staged. Every line of marks has one writer, and a member
//! reads those of all others only if it folds their data.
//!
//! The daemon maps the stage too. It only signals redirects, and counts the operations for its metrics.

mod cache;
mod member;
mod plan;
mod signals;

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

use muster_api::{Error, Kind, Result};

pub use self::{
    member::{Disagreement, Member},
    plan::{Machine, Plan, Slabs},
    signals::Signals,
};
use crate::{Mapping, mapping::Shared, ring::Line};

/// The kinds that may run over direct links at any size: those in which no rank can finish before all have called.
pub const KINDS: [Kind; 7] = {
    use Kind::*;
    [Barrier, Allreduce, Allgather, ReduceScatter, Alltoall, Allgatherv, Alltoallv]
};

/// Each member's room for its input, and for its output where no other member wants that.
const MEMBER_ROOM: u64 = 1 << 20;
/// The room for the node's folded input, and for an output that all members want: what an operation may have under way.
const NODE_ROOM: u64 = 4 << 20;
const LINE: u64 = size_of::<Line<Marks>>() as u64;

// SAFETY: atomics alone.
unsafe impl Shared for Signals {}

/// How much output the leader has written.
#[repr(C)]
struct Published {
    /// Pair "published": the operation's number plus one. It changes only once all members have entered that operation.
    stamp: AtomicU64,
    slabs: AtomicU32,
    _rest_of_line: [AtomicU32; 13],
    /// Changes whenever the leader gets somewhere, which puts off the deadlines of all members.
    progress: AtomicU64,
}

// SAFETY: atomics alone.
unsafe impl Shared for Published {}

/// What one member writes.
#[repr(C)]
struct Marks {
    /// Pair "entered": the number plus one of the operation to which the next four belong.
    stamp: AtomicU64,
    signature: [AtomicU64; 3],
    /// Pair "slabs": how many it has staged, folded its share of, and copied out.
    staged: AtomicU32,
    folded: AtomicU32,
    copied: AtomicU32,
    attached: AtomicU32,
    _rest_of_line: [AtomicU64; 2],
    /// The operations of each of [`KINDS`] that it has finished.
    counts: [AtomicU64; KINDS.len()],
}

// SAFETY: atomics alone.
unsafe impl Shared for Marks {}

/// One group's stage on one node.
#[derive(Debug)]
pub struct Stage {
    mapping: Arc<Mapping>,
    members: u32,
}

/// Where the rooms begin.
struct Rooms {
    inputs: u64,
    folded: u64,
    outputs: u64,
    end: u64,
}

impl Rooms {
    /// A node with one rank uses that rank's own buffers, and needs none.
    fn new(members: u32) -> Rooms {
        let (members, shared) = (u64::from(members), u64::from(members > 1));
        let inputs = ((2 + members) * LINE).next_multiple_of(4096);
        let folded = inputs + shared * members * MEMBER_ROOM;
        let outputs = folded + shared * NODE_ROOM;
        Rooms { inputs, folded, outputs, end: outputs + shared * NODE_ROOM.max(members * MEMBER_ROOM) }
    }
}

impl Stage {
    /// Makes a stage for a node's `members`.
    pub fn create(members: u32) -> Result<(Stage, OwnedFd)> {
        let (mapping, fd) = Mapping::create("muster-stage", Rooms::new(members).end)?;
        Ok((Stage { mapping: Arc::new(mapping), members }, fd))
    }

    /// Maps the stage of a node's `members`.
    pub fn open(fd: &impl AsFd, members: u32) -> Result<Stage> {
        let mapping = Mapping::open(fd, true)?;
        if mapping.size() != Rooms::new(members).end {
            return Err(Error::invalid("stage", format!("it was not made for {members} ranks")));
        }
        Ok(Stage { mapping: Arc::new(mapping), members })
    }

    /// How many ranks the node has in the group.
    #[inline]
    pub fn members(&self) -> u32 {
        self.members
    }

    /// What wakes its members, and tells them of a redirect.
    #[inline]
    pub fn signals(&self) -> &Signals {
        self.mapping.at(0)
    }

    #[inline]
    fn published(&self) -> &Published {
        self.mapping.at(LINE)
    }

    #[inline]
    fn marks(&self, member: u32) -> &Marks {
        self.mapping.at((2 + u64::from(member)) * LINE)
    }

    /// Says that `member` has mapped the stage, and will use it.
    pub fn attach(&self, member: u32) {
        self.marks(member).attached.store(1, Relaxed);
    }

    /// Whether all members have.
    pub fn is_attached(&self) -> bool {
        (0..self.members).all(|member| self.marks(member).attached.load(Relaxed) != 0)
    }

    /// A number that changes whenever the leader gets somewhere.
    pub fn progress(&self) -> u64 {
        self.published().progress.load(Relaxed)
    }

    /// How many operations of each of [`KINDS`] `member` has finished here.
    pub fn counts(&self, member: u32) -> [u64; KINDS.len()] {
        self.marks(member).counts.each_ref().map(|count| count.load(Relaxed))
    }
}
