//! What the daemon can read off a board, whose ranks tell it nothing. They may have written anything there.

use std::{collections::BTreeMap, time::Instant};

use muster_api::{ErrorKind, GroupId, Kind, Rank, Signature, v1::OperationStatus};

use super::{Boards, GroupBoard};
use crate::job::{Job, PAST};

impl GroupBoard {
    fn finished(&self) -> impl Iterator<Item = u64> {
        (0..self.members.len() as u32).map(|member| self.board.finished(Rank(member)))
    }

    /// The members, numbered in the job, that have neither posted an operation nor left it to the daemon.
    fn absent(&self, sequence: u64) -> Vec<u32> {
        let missing = self.board.missing(sequence).into_iter().map(Rank);
        missing.filter(|&member| self.next_sequence(member) <= sequence).map(|it| self.members[it.index()].0).collect()
    }

    fn past(&self) -> Vec<(u64, Signature)> {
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
        let met = self.board.has_turned_away() || last_called.is_some_and(|last| self.board.check(last).is_err());
        if met || error.kind() != ErrorKind::RankFailed {
            job.fail(&error, group, &self.past());
        }
    }
}

impl Boards {
    pub(in crate::lane) fn has(&self, group: GroupId) -> bool {
        self.boards.contains_key(&group)
    }

    /// The last operations on a group's board, oldest first.
    pub(in crate::lane) fn past(&self, group: GroupId) -> Option<Vec<(u64, Signature)>> {
        self.boards.get(&group).map(GroupBoard::past)
    }

    /// The ranks that have called their board's oldest unfinished operation.
    pub(in crate::lane) fn waiters(&self) -> impl Iterator<Item = (GroupId, Rank)> {
        let stuck = self.boards.iter().filter_map(|(&group, entry)| Some((group, entry, entry.stuck?.0)));
        stuck.filter(|(_, entry, sequence)| entry.board.check(*sequence).is_ok()).flat_map(
            |(group, entry, sequence)| {
                let missing = entry.board.missing(sequence);
                let called =
                    (0..).zip(&entry.members).filter(move |(member, _)| missing.binary_search(member).is_err());
                called.map(move |(_, &rank)| (group, rank))
            },
        )
    }

    /// Each board's oldest unfinished operation, and those that ranks have left to the daemon.
    pub(in crate::lane) fn pending(&self, now: Instant) -> Vec<OperationStatus> {
        let mut list = Vec::new();
        for (group, entry) in &self.boards {
            let mut operations = BTreeMap::<u64, (Kind, Instant)>::new();
            let oldest = entry.board.finished_by_all();
            if let Some(kind) = entry.board.called(oldest) {
                let since = entry.stuck.filter(|&(seen, _)| seen == oldest).map_or(now, |(_, since)| since);
                operations.insert(oldest, (kind, since));
            }
            for (first, state) in entry.finished().zip(&entry.states) {
                for (place, queued) in (0..).zip(&state.queue) {
                    let known = operations.entry(first.saturating_add(place));
                    let (_, since) = known.or_insert((queued.task.signature.kind, queued.since));
                    *since = queued.since.min(*since);
                }
            }
            operations.retain(|&sequence, _| entry.board.check(sequence).is_ok());
            list.extend(operations.into_iter().map(|(sequence, (kind, since))| OperationStatus {
                group: group.0,
                sequence,
                kind: kind as i32,
                waited_ms: now.saturating_duration_since(since).as_millis() as u64,
                absent: entry.absent(sequence),
                rank: None,
            }));
        }
        list
    }
}
