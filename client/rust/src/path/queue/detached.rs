//! What calls that have already returned still need, and when that is free again.

use std::{collections::VecDeque, sync::Arc};

use muster_shm::{LEAVE_BUDGET, Lease, board::Board, rings::Rings};

use crate::{
    path::{member::Deferred, unfinished},
    session::pins::Pin,
};

/// How many operations a rank may leave behind before it must wait for one: back-pressure.
pub(super) const MOST_DETACHED: usize = 1024;

/// When a detached call is over.
pub(crate) enum Until {
    Answered(u32),
    FinishedByAll(Arc<Board>, u64),
}

/// A call that nobody waits for, with what it holds.
pub(crate) struct Detached {
    pub(crate) until: Until,
    pub(crate) leases: [Option<Lease>; 2],
    pub(crate) _pin: Option<Pin>,
    pub(crate) _unfinished: Option<unfinished::Mark>,
    /// The program's own, which may call back into the client when it is dropped.
    pub(crate) keep: Option<Box<dyn Send>>,
    /// Where a failure goes.
    pub(crate) report: Option<Arc<Deferred>>,
}

impl Detached {
    pub(crate) fn new(until: Until) -> Self {
        Detached { until, leases: [None, None], _pin: None, _unfinished: None, keep: None, report: None }
    }

    fn bytes(&self) -> u64 {
        self.leases.iter().flatten().map(|lease| lease.extent().len).sum()
    }

    /// Whether it is over. If so its failure is reported, and its slot goes to `free`.
    fn settle(&self, rings: &Rings, free: &mut Vec<u32>) -> bool {
        let outcome = match &self.until {
            Until::Answered(slot) => rings.outcome(*slot).inspect(|_| free.push(*slot)).map(|it| it.map(drop)),
            Until::FinishedByAll(board, sequence) if board.finished_by_all() > *sequence => Some(Ok(())),
            Until::FinishedByAll(board, sequence) => board.check(*sequence).err().map(Err),
        };
        let Some(outcome) = outcome else { return false };
        if let (Err(error), Some(report)) = (outcome, &self.report) {
            report.set(error);
        }
        true
    }
}

/// A rank's detached calls, oldest first.
pub(super) struct DetachedCalls {
    calls: VecDeque<Detached>,
    bytes: u64,
}

impl Default for DetachedCalls {
    /// With room for all, so that a call allocates nothing.
    fn default() -> Self {
        DetachedCalls { calls: VecDeque::with_capacity(MOST_DETACHED), bytes: 0 }
    }
}

impl DetachedCalls {
    pub(super) fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// How much of the arena they hold.
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn has_room(&self, bytes: u64) -> bool {
        self.calls.len() < MOST_DETACHED && self.bytes + bytes <= LEAVE_BUDGET
    }

    /// How many slots they hold.
    pub(super) fn slots(&self) -> usize {
        self.calls.iter().filter(|call| matches!(call.until, Until::Answered(_))).count()
    }

    pub(super) fn push(&mut self, call: Detached) {
        self.bytes += call.bytes();
        self.calls.push_back(call);
    }

    /// Removes those that are over: `all` of them, or the oldest up to the first that is not. Returns what the program
    /// gave them to keep.
    pub(super) fn reap(&mut self, rings: &Rings, free: &mut Vec<u32>, all: bool) -> Vec<Box<dyn Send>> {
        let mut kept = Vec::new();
        let mut is_over = |call: &mut Detached| {
            let is_over = call.settle(rings, free);
            if is_over {
                self.bytes -= call.bytes();
                kept.extend(call.keep.take());
            }
            is_over
        };
        if all {
            self.calls.retain_mut(|call| !is_over(call));
        } else {
            while self.calls.front_mut().is_some_and(&mut is_over) {
                self.calls.pop_front();
            }
        }
        kept
    }
}
