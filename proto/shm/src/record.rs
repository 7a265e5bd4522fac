//! The one record that a node keeps of each group: each local member's next operation and last signature, and the
//! group's failure.
//!
//! The daemon and the group's ranks all read it. A rank writes its own place, and either side may mark a failure.
//! A job's records lie in a few tables, each twice as long as the last, so a group costs no mapping of its own.

use std::{
    mem,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{
            AtomicU32, AtomicU64,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
};

use muster_api::{Error, GroupId, Result, Signature};

use crate::{
    error_cell::ErrorCell,
    event_count::EventCount,
    mapping::{Mapping, Shared},
    ring::Line,
};

/// The records in the first table.
const FIRST_TABLE: u32 = 8;
/// In the failure word, the bits that say which cell has the reason.
const CELL_BITS: u32 = 21;
/// The daemon's cells come before the members'. It has two, so that it never writes the one that is being read.
const DAEMON_CELLS: u32 = 2;
const LINE: u64 = mem::size_of::<Line<u8>>() as u64;
const CELL: u64 = mem::size_of::<ErrorCell>() as u64;

/// All that a call reads of the record is in one cache line, which is written only for a sleeper or a failure.
#[repr(C)]
struct Header {
    event: EventCount,
    fails_messages: AtomicU32,
    /// The group that has the record now.
    group: AtomicU64,
    /// The complement of the first failed sequence number and its cell, so that zero is no failure.
    failure: AtomicU64,
    words: [AtomicU64; Record::WORDS],
}

/// What one local member has called.
#[repr(C)]
struct Place {
    next: AtomicU64,
    signature: [AtomicU64; 3],
    digest: AtomicU64,
    settled: AtomicU64,
}

// SAFETY: atomics alone.
unsafe impl Shared for Line<Header> {}
// SAFETY: atomics alone.
unsafe impl Shared for Line<Place> {}

/// One group's record. A member's place is its number among the group's members on this node.
#[derive(Clone, Debug)]
pub struct Record {
    table: Arc<Mapping>,
    group: GroupId,
    index: u32,
    /// How many ranks the job has on this node.
    ranks: u32,
    header: u64,
    cells: u64,
}

/// The bytes of one record's header and places, and of its cells. The cells lie apart, since few are ever touched.
fn lengths(ranks: u32) -> (u64, u64) {
    const { assert!(mem::size_of::<Line<Header>>() as u64 == LINE) };
    ((1 + u64::from(ranks)) * LINE, u64::from(DAEMON_CELLS + ranks) * CELL)
}

fn table_len(table: u32, ranks: u32) -> u64 {
    let (head, cells) = lengths(ranks);
    (u64::from(FIRST_TABLE) << table) * (head + cells)
}

impl Record {
    /// How many [words](Record::words) it has for a path's own use.
    pub const WORDS: usize = 13;

    /// The number of the table that holds the record with this index.
    pub fn table(index: u32) -> u32 {
        (index / FIRST_TABLE + 1).ilog2()
    }

    /// The record with this `index`, in its `table`, for a job that has so many `ranks` on the node.
    pub fn open(table: Arc<Mapping>, ranks: u32, index: u32, group: GroupId) -> Result<Record> {
        let (number, (head, cells)) = (Record::table(index), lengths(ranks));
        if table.size() != table_len(number, ranks) {
            return Err(Error::invalid("records", format!("their table was not made for {ranks} ranks")));
        }
        let count = u64::from(FIRST_TABLE) << number;
        let place = u64::from(index) + u64::from(FIRST_TABLE) - count;
        Ok(Record { table, group, index, ranks, header: place * head, cells: count * head + place * cells })
    }

    /// Its number in its job.
    pub fn index(&self) -> u32 {
        self.index
    }

    #[inline]
    fn header(&self) -> &Header {
        &self.table.at::<Line<Header>>(self.header).0
    }

    #[inline]
    fn place(&self, place: u32) -> &Place {
        debug_assert!(place < self.ranks);
        &self.table.at::<Line<Place>>(self.header + (1 + u64::from(place)) * LINE).0
    }

    fn cell(&self, cell: u32) -> &ErrorCell {
        self.table.at(self.cells + u64::from(cell % (DAEMON_CELLS + self.ranks)) * CELL)
    }

    /// Where the group's members sleep. It is notified when a failure is marked, and by whoever advances at the board.
    #[inline]
    pub fn event(&self) -> &EventCount {
        &self.header().event
    }

    /// Words that start as zeros, for a path's own use.
    #[inline]
    pub fn words(&self) -> &[AtomicU64; Record::WORDS] {
        &self.header().words
    }

    /// The number of the member's next collective. It has finished all earlier ones, or has given them to the daemon.
    #[inline]
    pub fn next(&self, place: u32) -> u64 {
        self.place(place).next.load(Acquire) // next
    }

    /// The signature of the member's last collective, if it has called any.
    pub fn signature(&self, place: u32) -> Option<Signature> {
        Signature::from_words(self.place(place).signature.each_ref().map(|word| word.load(Relaxed)))
    }

    /// A hash of the signatures of all the member's collectives.
    #[inline]
    pub fn digest(&self, place: u32) -> u64 {
        self.place(place).digest.load(Relaxed)
    }

    /// Below this number, every rank of the group has the result of each short call.
    #[inline]
    pub fn settled(&self, place: u32) -> u64 {
        self.place(place).settled.load(Relaxed)
    }

    /// Rank: raises that number.
    #[inline]
    pub fn settle(&self, place: u32, below: u64) {
        if self.is_current() && below > self.settled(place) {
            self.place(place).settled.store(below, Relaxed);
        }
    }

    /// Rank: it has finished collective `sequence` by itself, or has put it on its ring.
    #[inline]
    pub fn advance(&self, place: u32, sequence: u64, signature: &Signature) {
        if self.is_current() {
            let place = self.place(place);
            let mut digest = place.digest.load(Relaxed);
            for (word, value) in place.signature.iter().zip(signature.to_words()) {
                word.store(value, Relaxed);
                digest = (digest.rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            }
            place.digest.store(digest, Relaxed);
            place.next.store(sequence.wrapping_add(1), Release); // next
        }
    }

    /// Once all local members have freed the group, the record goes to another.
    #[inline]
    fn is_current(&self) -> bool {
        self.header().group.load(Relaxed) == self.group.0
    }

    /// The first failed sequence number, and the cell that has the reason.
    #[inline]
    fn first_failure(&self) -> Option<(u64, u32)> {
        let word = self.header().failure.load(Acquire); // failure
        (word != 0).then_some((!word >> CELL_BITS, (!word & ((1 << CELL_BITS) - 1)) as u32))
    }

    /// Whether collective `sequence` has failed.
    #[inline]
    pub fn fails(&self, sequence: u64) -> bool {
        self.first_failure().is_some_and(|(from, _)| sequence >= from) || !self.is_current()
    }

    /// Whether sends and receives have failed too.
    #[inline]
    pub fn fails_messages(&self) -> bool {
        self.header().fails_messages.load(Relaxed) != 0
    }

    /// Says why collective `sequence` has failed, if it has.
    #[inline]
    pub fn check(&self, sequence: u64) -> Result<()> {
        if self.fails(sequence) { Err(self.reason()) } else { Ok(()) }
    }

    #[cold]
    fn reason(&self) -> Error {
        match self.first_failure().filter(|_| self.is_current()) {
            Some((_, cell)) => self.cell(cell).load(),
            None => Error::invalid("group", "it has been closed"),
        }
    }

    /// Daemon: the number from which a failure that was marked in a member's name holds.
    #[inline]
    pub fn failed_by_member(&self) -> Option<u64> {
        self.first_failure().filter(|&(_, cell)| cell >= DAEMON_CELLS).map(|(from, _)| from)
    }

    /// Fails collective `from` and all later ones in the name of the member at `place`, unless it has failed already.
    #[cold]
    pub fn fail_as(&self, place: u32, from: u64, error: &Error) {
        self.mark(DAEMON_CELLS + place, from, error);
    }

    /// Daemon: fails collective `from` and all later ones, and if `total` the sends and receives too.
    #[cold]
    pub fn fail(&self, from: u64, total: bool, error: &Error) {
        self.header().fails_messages.fetch_or(total.into(), Relaxed);
        self.mark(self.first_failure().is_some_and(|(_, cell)| cell == 0).into(), from, error);
    }

    fn mark(&self, cell: u32, from: u64, error: &Error) {
        let (failure, from) = (&self.header().failure, from.min((u64::MAX >> CELL_BITS) - 1));
        let is_first = |word: u64| from < !word >> CELL_BITS;
        if self.is_current() && is_first(failure.load(Relaxed)) {
            self.cell(cell).store(error);
            let ours = !(from << CELL_BITS | u64::from(cell));
            // Pair "failure". Losing the race means that an earlier failure stands.
            let _ = failure.fetch_update(AcqRel, Relaxed, |word| is_first(word).then_some(ours));
        }
        self.event().notify();
    }
}

/// The daemon's side of one job's records.
#[derive(Debug)]
pub struct Records {
    ranks: u32,
    tables: Vec<(Arc<Mapping>, Arc<OwnedFd>)>,
    free: Vec<u32>,
    /// Records from here on were never used.
    fresh: u32,
}

impl Records {
    /// For a job that has so many `ranks` on this node.
    pub fn new(ranks: u32) -> Self {
        Records { ranks, tables: Vec::new(), free: Vec::new(), fresh: 0 }
    }

    /// A blank record for `group`, which has so many `members` on this node.
    pub fn take(&mut self, group: GroupId, members: u32) -> Result<Record> {
        let index = self.free.last().copied().unwrap_or(self.fresh);
        let number = Record::table(index);
        if number as usize == self.tables.len() {
            let (table, fd) = Mapping::create("muster-records", table_len(number, self.ranks))?;
            self.tables.push((Arc::new(table), Arc::new(fd)));
        }
        let record = Record::open(self.tables[number as usize].0.clone(), self.ranks, index, group)?;
        if self.free.pop().is_none() {
            self.fresh += 1;
        }
        let Header { fails_messages, group: owner, failure, words, .. } = record.header();
        owner.store(group.0, Relaxed);
        fails_messages.store(0, Relaxed);
        let places = (0..members.min(self.ranks)).map(|place| record.place(place));
        let counters = places.flat_map(|place| [&place.next, &place.signature[0], &place.digest, &place.settled]);
        for word in counters.chain(words).chain([failure]) {
            word.store(0, Release); // failure
        }
        Ok(record)
    }

    /// No local member will call on the record's group again.
    pub fn give_back(&mut self, record: &Record) {
        self.free.push(record.index);
    }

    /// The descriptor by which ranks map a table.
    pub fn descriptor(&self, table: u32) -> Option<Arc<OwnedFd>> {
        self.tables.get(table as usize).map(|(_, fd)| fd.clone())
    }
}

#[cfg(test)]
mod tests {
    use muster_api::{Count, Dtype, ErrorKind, Kind};

    use super::*;

    fn error(text: &str) -> Error {
        Error::new(ErrorKind::Aborted, text)
    }

    #[test]
    fn many_records_take_few_tables_and_a_rank_sees_each_apart() {
        let mut records = Records::new(2);
        let all: Vec<_> = (0..20_000).map(|group| records.take(GroupId(group), 2).unwrap()).collect();
        assert_eq!(records.tables.len(), 12);
        let signature = Signature::new(Kind::Barrier, Dtype::U8, Count(0));
        all.iter().for_each(|record| record.advance(1, record.group.0, &signature));
        all[23].fail(5, false, &error("twenty-three"));
        for index in [0, 7, 8, 22, 23, 24, 19_999] {
            let table = Mapping::open(&records.descriptor(Record::table(index)).unwrap(), true).unwrap();
            let seen = Record::open(Arc::new(table), 2, index, GroupId(index.into())).unwrap();
            assert_eq!((seen.next(0), seen.next(1)), (0, u64::from(index) + 1));
            assert_eq!((seen.signature(0), seen.signature(1)), (None, Some(signature)));
            assert_eq!(seen.check(5).err(), (index == 23).then(|| error("twenty-three")));
        }
    }

    #[test]
    fn the_earliest_failure_stands_and_spares_what_came_before() {
        let record = Records::new(3).take(GroupId(1), 3).unwrap();
        record.fail(9, false, &error("late"));
        record.fail_as(2, 4, &error("first"));
        record.fail(4, true, &error("second"));
        assert_eq!((record.check(3), record.check(4)), (Ok(()), Err(error("first"))));
        assert_eq!((record.failed_by_member(), record.fails_messages()), (Some(4), true));
    }

    #[test]
    fn a_record_that_has_gone_to_another_group_is_blank_and_out_of_the_old_ones_reach() {
        let (mut records, signature) = (Records::new(1), Signature::new(Kind::Barrier, Dtype::U8, Count(0)));
        let old = records.take(GroupId(1), 1).unwrap();
        old.advance(0, 0, &signature);
        old.fail(1, true, &error("old"));
        records.give_back(&old);
        let new = records.take(GroupId(2), 1).unwrap();
        old.advance(0, 7, &signature);
        old.fail_as(0, 0, &error("stale"));
        assert_eq!((new.index(), new.next(0), new.check(9), new.fails_messages()), (old.index(), 0, Ok(()), false));
        assert!(old.fails(0));
    }
}
