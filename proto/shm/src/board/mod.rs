//! Where the ranks of a one-node group meet, with no daemon in between.
//!
//! For each operation every member posts an entry: its signature, and its input or where that lies.
//! It then pulls its own output from the others' inputs. A member writes only its own part of the
//! board and runs its operations in order, through a [`MemberState`]. A rank in a blocking call does its
//! own work; otherwise the daemon does, so an absent rank owes no work.
//!
//! An operation whose input is still being produced may take any time, and its producer may be
//! waiting for a later one. So the daemon can also run a member's operations [ahead](MemberState::ahead).

mod entry;
mod marks;
mod member;
mod task;

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use muster_api::{Blocks, Error, Extent, Kind, Rank, Result, Signature};

pub use member::{MemberState, Progress};
pub use task::{SharedInput, Task, may_share, own_blocks_coincide};

use crate::{Mapping, mapping::Shared, record::Record, region::TABLE_ENTRY};

/// How many operations a member that needs no result may be ahead of the slowest.
pub const ENTRIES: u64 = 128;
/// The most bytes of a block that a member handles in one step.
pub const CHUNK: u64 = 64 << 10;
/// The bytes of an entry before its data.
const ENTRY_HEAD: u64 = 48;
/// Each member's room for its share of a large allreduce, which the others copy from.
const RESULTS: u64 = 256 << 10;
/// How many such rooms a member has. All but the first serve only operations that run ahead.
const ROOMS: usize = 4;
const PAGE: u64 = 4096;
/// The bytes of a member's watermarks in one operation, and of the line that says where it stands.
const MARKS: u64 = 32;
const STATUS: u64 = 128;

#[repr(C)]
struct Header {
    /// Set while the daemon works for a member, so that members wake it too.
    daemon_active: AtomicU32,
    /// Set by a call that found the board failed, and so left no entry for the daemon to see.
    refused: AtomicU32,
}

// SAFETY: atomics alone.
unsafe impl Shared for Header {}

/// Where things lie, for a group of `size`.
#[derive(Clone, Copy, Debug)]
struct Layout {
    size: u32,
    entry: u64,
    members: u64,
    member: u64,
}

impl Layout {
    fn new(size: u32) -> Self {
        // An entry holds a small input itself, or else the table of an uneven one.
        let entry = (ENTRY_HEAD + u64::from(size) * TABLE_ENTRY).next_multiple_of(128).max(1024 + 128);
        let members = Layout::marks(Rank(size)).next_multiple_of(PAGE);
        let member = (PAGE + ROOMS as u64 * RESULTS + ENTRIES * entry).next_multiple_of(PAGE);
        Layout { size, entry, members, member }
    }

    #[inline]
    fn marks(member: Rank) -> u64 {
        (1 + u64::from(member.0)) * STATUS
    }

    #[inline]
    fn start(&self, member: Rank) -> u64 {
        self.members + u64::from(member.0) * self.member
    }

    #[inline]
    fn marks_ahead(&self, member: Rank, sequence: u64) -> u64 {
        const { assert!(ENTRIES * MARKS <= PAGE) };
        self.start(member) + sequence % ENTRIES * MARKS
    }

    #[inline]
    fn results(&self, member: Rank, room: usize) -> u64 {
        self.start(member) + PAGE + room as u64 * RESULTS
    }

    #[inline]
    fn entry(&self, member: Rank, sequence: u64) -> u64 {
        self.results(member, ROOMS) + sequence % ENTRIES * self.entry
    }

    fn len(&self) -> u64 {
        self.start(Rank(self.size))
    }
}

/// One group's board, which its ranks and their daemon all map.
#[derive(Debug)]
pub struct Board {
    mapping: Mapping,
    layout: Layout,
    record: Record,
}

impl Board {
    /// Makes a board for a group of `size`.
    pub fn create(size: u32, record: Record) -> Result<(Board, OwnedFd)> {
        let layout = Layout::new(size);
        Mapping::create("muster-board", layout.len()).map(|(mapping, fd)| (Board { mapping, layout, record }, fd))
    }

    /// Maps the board of a group of `size`.
    pub fn open(fd: &impl AsFd, size: u32, record: Record) -> Result<Board> {
        let (mapping, layout) = (Mapping::open(fd, true)?, Layout::new(size));
        if mapping.size() != layout.len() {
            return Err(Error::invalid("board", format!("it was not made for {size} ranks")));
        }
        Ok(Board { mapping, layout, record })
    }

    #[inline]
    fn header(&self) -> &Header {
        self.mapping.at(0)
    }

    #[inline]
    fn members(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.layout.size).map(Rank)
    }

    /// The group's record, which has its failure and the event on which its members sleep.
    #[inline]
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Whether a member that has notified the event must also wake the daemon.
    #[inline]
    pub fn is_daemon_active(&self) -> bool {
        self.header().daemon_active.load(Relaxed) != 0
    }

    /// Daemon: says whether it is working for any member.
    pub fn set_daemon_active(&self, is_active: bool) {
        self.header().daemon_active.store(is_active.into(), Relaxed);
    }

    /// Whether an input is small enough to lie in its entry, and so needs no other memory.
    #[inline]
    pub fn fits_entry(&self, input: &Blocks) -> bool {
        matches!(input, Blocks::Even { .. }) && input.total() <= self.layout.entry - ENTRY_HEAD
    }

    /// The error for operation `sequence`, which has not finished within `limit`.
    pub fn timeout(&self, sequence: u64, limit: Duration) -> Error {
        Error::timeout(self.missing(sequence), limit)
    }

    /// The kind of operation `sequence`, if some member has called it.
    pub fn called(&self, sequence: u64) -> Option<Kind> {
        self.signature(sequence).map(|signature| signature.kind)
    }

    /// Whether a member has called an operation that had failed already.
    pub fn has_refused(&self) -> bool {
        self.header().refused.load(Relaxed) != 0
    }

    #[cold]
    fn note_refusal(&self) {
        self.header().refused.store(1, Relaxed);
    }

    /// The signature with which some member has called operation `sequence`, if that was recently.
    pub fn signature(&self, sequence: u64) -> Option<Signature> {
        let entry = self.members().map(|member| self.entry(member, sequence)).find(|entry| entry.is_posted())?;
        Signature::from_words(entry.signature())
    }

    /// The members that have not yet called operation `sequence`.
    pub fn missing(&self, sequence: u64) -> Vec<u32> {
        let absent = |&member: &Rank| self.finished(member) <= sequence && !self.entry(member, sequence).is_posted();
        self.members().filter(absent).map(|member| member.0).collect()
    }

    /// Fails operation `from` and all later ones, in `member`'s name, unless it has failed already.
    #[cold]
    pub fn fail(&self, member: Rank, from: u64, error: &Error) {
        self.record.fail_as(member.0, from, error);
    }

    /// Says why operation `sequence` has failed, if it has.
    #[inline]
    pub fn check(&self, sequence: u64) -> Result<()> {
        self.record.check(sequence)
    }

    /// Where the owner of a large allreduce's chunk puts it, in this `round`.
    #[inline]
    fn result(&self, owner: Rank, room: usize, round: u64, chunk: u64, len: u64) -> Extent {
        Extent { offset: self.layout.results(owner, room) + round * chunk % RESULTS, len }
    }
}
