//! One group's board, and what the daemon can read off it. Its ranks tell it nothing, and may have written anything there.

use std::{collections::BTreeMap, os::fd::OwnedFd, rc::Rc, sync::Arc, time::Instant};

use muster_api::{ErrorKind, GroupId, Kind, Rank, Result, Signature, v1::OperationStatus};
use muster_shm::board::Board;

use super::member::Member;
use crate::{
    job::{
        Job, PAST,
        limits::{Claim, Permit},
    },
    lane::records::RecordLease,
};

pub(crate) struct GroupBoard {
    pub(crate) board: Arc<Board>,
    /// Numbered in the job.
    pub(super) members: Vec<Rank>,
    pub(super) states: Vec<Member>,
    /// The oldest unfinished operation, and the tick that first saw it. Ranks do not read the clock for us.
    stuck: Option<(u64, Instant)>,
    /// The finished calls that the metrics know of.
    counted: u64,
    pub(super) closed: bool,
    _record: Rc<RecordLease>,
    _permits: Vec<Permit>,
}

impl GroupBoard {
    pub(super) fn new(job: &Job, members: Vec<Rank>, _record: Rc<RecordLease>) -> Result<(Self, OwnedFd)> {
        let permit = job.allowance.board()?;
        Claim::Running.check()?;
        let (board, fd) = Board::create(members.len() as u32, _record.record.clone())?;
        let (board, mut _permits) = (Arc::new(board), job.allowance.shared_memory_of(&fd)?);
        _permits.push(permit);
        let states = (0..members.len() as u32).map(|member| Member::new(board.clone(), Rank(member))).collect();
        Ok((GroupBoard { board, members, states, stuck: None, counted: 0, closed: false, _record, _permits }, fd))
    }

    /// The number of the member's next operation.
    pub(crate) fn next_sequence(&self, member: Rank) -> u64 {
        self.board.finished(member).saturating_add(self.states[member.index()].queue.len() as u64)
    }

    fn finished(&self) -> impl Iterator<Item = u64> {
        (0..self.members.len() as u32).map(|member| self.board.finished(Rank(member)))
    }

    /// The members, numbered in the job, that have neither posted an operation nor left it to the daemon.
    fn absent(&self, sequence: u64) -> Vec<u32> {
        let missing = self.board.missing(sequence).into_iter().map(Rank);
        missing.filter(|&member| self.next_sequence(member) <= sequence).map(|it| self.members[it.index()].0).collect()
    }

    /// The last operations, oldest first.
    pub(crate) fn past(&self) -> Vec<(u64, Signature)> {
        let latest = self.finished().max().unwrap_or(0);
        let recent = latest.saturating_sub(PAST as u64)..=latest;
        recent.filter_map(|sequence| Some((sequence, self.board.signature(sequence)?))).collect()
    }

    /// Counts the calls that have finished since the last time, and records a failure that a call has met.
    pub(super) fn inspect(&mut self, group: GroupId, job: &Job) {
        let finished = self.finished().fold(0, u64::saturating_add);
        if finished > self.counted {
            job.log.counters.board_operations.inc_by(finished - self.counted);
            self.counted = finished;
        }
        if job.has_failed() {
            return;
        }
        let Err(error) = self.board.check(u64::MAX) else { return };
        // A member that leaves fails the operations after its last, which harms nobody until one is called.
        let latest = self.finished().max().unwrap_or(0);
        let last_called = if self.board.called(latest).is_some() { Some(latest) } else { latest.checked_sub(1) };
        let met = self.board.has_refused() || last_called.is_some_and(|last| self.board.check(last).is_err());
        if met || error.kind() != ErrorKind::RankFailed {
            job.fail(&error, group, &self.past());
        }
    }

    pub(super) fn sample(&mut self, now: Instant) {
        let oldest = self.board.finished_by_all();
        let known = self.stuck.filter(|&(seen, _)| seen == oldest);
        self.stuck = self.board.called(oldest).map(|_| known.unwrap_or((oldest, now)));
    }

    /// The ranks that have called the oldest unfinished operation.
    pub(super) fn waiters(&self) -> Vec<Rank> {
        let Some((oldest, _)) = self.stuck.filter(|&(oldest, _)| self.board.check(oldest).is_ok()) else {
            return Vec::new();
        };
        let missing = self.board.missing(oldest);
        (0..)
            .zip(&self.members)
            .filter(|(member, _)| missing.binary_search(member).is_err())
            .map(|(_, &rank)| rank)
            .collect()
    }

    /// The oldest unfinished operation, and those that ranks have left to the daemon.
    pub(super) fn pending(&self, group: GroupId, now: Instant) -> impl Iterator<Item = OperationStatus> {
        let mut operations = BTreeMap::<u64, (Kind, Instant)>::new();
        let oldest = self.board.finished_by_all();
        if let Some(kind) = self.board.called(oldest) {
            let since = self.stuck.filter(|&(seen, _)| seen == oldest).map_or(now, |(_, since)| since);
            operations.insert(oldest, (kind, since));
        }
        for (first, state) in self.finished().zip(&self.states) {
            for (place, queued) in (0..).zip(&state.queue) {
                let known = operations.entry(first.saturating_add(place));
                let (_, since) = known.or_insert((queued.task.signature.kind, queued.since));
                *since = queued.since.min(*since);
            }
        }
        operations.retain(|&sequence, _| self.board.check(sequence).is_ok());
        operations.into_iter().map(move |(sequence, (kind, since))| OperationStatus {
            group: group.0,
            sequence,
            kind: kind as i32,
            waited_ms: now.saturating_duration_since(since).as_millis() as u64,
            absent: self.absent(sequence),
            rank: None,
        })
    }
}
