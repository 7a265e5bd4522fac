//! How far each member has got with each operation.

use std::{
    cmp::Ordering::{Equal, Greater, Less},
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use muster_api::Rank;

use super::{Board, Layout, MARKS, ROOMS, STATUS};
use crate::{mapping::Shared, ring::Line};

/// A member's watermarks in one operation.
#[repr(C)]
pub(super) struct Marks {
    /// The operation's number; in marks that are ahead, its complement, so that zero is none.
    sequence: AtomicU64,
    pub(super) ready: AtomicU64,
    pub(super) pulled: AtomicU64,
    /// `u64::MAX` once the operation is finished.
    pub(super) reduced: AtomicU64,
}

/// Where a member stands, in one cache line.
#[repr(C)]
pub(super) struct Status {
    /// Those of its first unfinished operation.
    marks: Marks,
    /// For each of its rooms for results, the number of the operation that last took it, plus one.
    users: [AtomicU64; ROOMS],
}

const _: () = assert!(size_of::<Marks>() as u64 == MARKS && size_of::<Line<Status>>() as u64 == STATUS);

// SAFETY: atomics alone.
unsafe impl Shared for Marks {}
// SAFETY: atomics alone.
unsafe impl Shared for Line<Status> {}

impl Marks {
    #[inline]
    fn restart(&self, sequence: u64) {
        for mark in [&self.ready, &self.pulled, &self.reduced] {
            mark.store(0, Relaxed);
        }
        self.sequence.store(sequence, Release); // board marks
    }

    pub(super) fn set(&self, [ready, pulled, reduced]: [u64; 3]) {
        self.ready.store(ready, Release); // board marks
        self.pulled.store(pulled, Release); // board marks
        self.reduced.store(reduced, Release); // board marks
    }

    pub(super) fn get(&self) -> [u64; 3] {
        [&self.ready, &self.pulled, &self.reduced].map(|mark| mark.load(Relaxed))
    }
}

impl Board {
    #[inline]
    fn status(&self, member: Rank) -> &Status {
        &self.mapping.at::<Line<Status>>(Layout::marks(member)).0
    }

    /// The marks of the member's first unfinished operation.
    #[inline]
    pub(super) fn marks(&self, member: Rank) -> &Marks {
        &self.status(member).marks
    }

    /// The marks of an operation that has begun before the member has finished all earlier ones.
    #[inline]
    pub(super) fn marks_ahead(&self, member: Rank, sequence: u64) -> &Marks {
        self.mapping.at(self.layout.marks_ahead(member, sequence))
    }

    pub(super) fn begin_ahead(&self, member: Rank, sequence: u64) {
        self.marks_ahead(member, sequence).restart(!sequence);
    }

    /// A mark of operation `sequence`. If the member moves on between the loads, the mark is a later
    /// operation's; that does no harm, since any value is then an underestimate.
    #[inline]
    pub(super) fn mark(&self, member: Rank, sequence: u64, mark: impl FnOnce(&Marks) -> &AtomicU64) -> u64 {
        let marks = match self.finished(member).cmp(&sequence) {
            Less => Some(self.marks_ahead(member, sequence)).filter(|marks| marks.sequence.load(Acquire) == !sequence),
            Equal => Some(self.marks(member)),
            Greater => return u64::MAX,
        };
        marks.map_or(0, |marks| mark(marks).load(Acquire)) // board marks
    }

    /// Counts the member's first unfinished operation as finished.
    #[inline]
    pub(super) fn finish(&self, member: Rank, sequence: u64) {
        self.marks(member).restart(sequence + 1);
    }

    /// How many operations `member` has finished, without a gap.
    #[inline]
    pub fn finished(&self, member: Rank) -> u64 {
        self.marks(member).sequence.load(Acquire) // board marks
    }

    /// How many operations all members have finished, whose inputs nobody reads any more.
    pub fn finished_by_all(&self) -> u64 {
        self.members().map(|member| self.finished(member)).min().unwrap_or(u64::MAX)
    }

    #[inline]
    fn has_finished(&self, member: Rank, sequence: u64) -> bool {
        self.mark(member, sequence, |marks| &marks.reduced) == u64::MAX
    }

    /// Whether all members have finished operation `sequence`, in its turn or ahead of it.
    #[inline]
    pub fn is_finished_by_all(&self, sequence: u64) -> bool {
        self.members().all(|member| self.has_finished(member, sequence))
    }

    /// A number that changes whenever more input of operation `sequence` is ready.
    pub fn progress(&self, sequence: u64) -> u64 {
        let ready = self.members().map(|member| self.mark(member, sequence, |marks| &marks.ready));
        ready.filter(|&ready| ready != u64::MAX).fold(0, u64::wrapping_add)
    }

    /// Gives operation `sequence` the first of the member's rooms that the member is done with.
    /// Returns it with its last user, which the others may still be copying from.
    pub(super) fn take_room(&self, member: Rank, sequence: u64) -> Option<(usize, Option<u64>)> {
        let users = &self.status(member).users;
        let mut rooms = users.iter().map(|user| user.load(Relaxed).checked_sub(1)).enumerate();
        let (room, last) = rooms.find(|(_, last)| last.is_none_or(|last| self.has_finished(member, last)))?;
        users[room].store(sequence + 1, Relaxed);
        Some((room, last))
    }
}
