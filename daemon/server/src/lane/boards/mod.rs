//! The daemon's part in one-node groups: it works at the board for the ranks that are not waiting there themselves.

mod board;
mod member;

use std::{rc::Rc, sync::Arc, time::Instant};

use muster_api::{GroupId, Rank, Result, Signature, v1::OperationStatus};
use muster_engine::{Request, departed};
use muster_shm::{
    Memory,
    board::{SharedInput, Task},
};
use rustc_hash::{FxHashMap, FxHashSet};

pub(super) use self::board::GroupBoard;
use self::member::{Member, Queued};
use super::{records::RecordLease, requests::Requests};
use crate::job::Job;

/// A job's boards on one lane.
pub(super) struct Boards {
    job: Arc<Job>,
    boards: FxHashMap<GroupId, GroupBoard>,
    /// The boards at which there is something to do.
    active: FxHashSet<GroupId>,
}

impl Boards {
    pub(super) fn new(job: Arc<Job>) -> Self {
        Boards { job, boards: FxHashMap::default(), active: FxHashSet::default() }
    }

    /// Makes a group's board.
    pub(super) fn create(&mut self, group: GroupId, members: Vec<Rank>, lease: Rc<RecordLease>) -> Result<()> {
        let (entry, fd) = GroupBoard::new(&self.job, members.clone(), lease)?;
        self.job.boards.insert(group, (Arc::new(fd), members));
        self.boards.insert(group, entry);
        Ok(())
    }

    /// Returns false if the group has no board.
    pub(super) fn post(
        &mut self,
        now: Instant,
        group: GroupId,
        member: Rank,
        request: Request,
        memory: Memory,
    ) -> bool {
        let Request { ticket, signature, input, output, timeout, .. } = request;
        let Some(entry) = self.boards.get_mut(&group) else { return false };
        let in_place = input.overlaps(&output);
        // On one node there is no algorithm to force.
        let task = Task {
            signature: Signature { forced: 0, ..signature },
            input,
            output,
            in_place,
            shared: SharedInput::Direct(memory),
        };
        entry.states[member.index()].queue.push_back(Queued::new(now, ticket, task, timeout));
        entry.board.set_daemon_active(true);
        self.active.insert(group);
        true
    }

    pub(super) fn get(&self, group: GroupId) -> Option<&GroupBoard> {
        self.boards.get(&group)
    }

    /// No member holds the group any more, so its board goes once its work is done.
    pub(super) fn close(&mut self, group: GroupId) {
        if let Some(entry) = self.boards.get_mut(&group) {
            entry.closed = true;
            self.active.insert(group);
        }
    }

    /// A rank has gone, and will raise no more watermarks.
    pub(super) fn rank_gone(&mut self, rank: Rank, crashed: bool) {
        for entry in self.boards.values_mut() {
            if let Some(member) = entry.members.iter().position(|&member| member == rank) {
                entry.states[member].gone = Some(departed(Rank(member as u32), crashed));
            }
        }
    }

    /// Returns whether anything moved.
    #[inline]
    pub(super) fn work(&mut self, requests: &mut Requests) -> bool {
        if self.active.is_empty() {
            return false;
        }
        let mut moved = false;
        self.active.retain(|group| {
            let Some(GroupBoard { board, members, states, closed, .. }) = self.boards.get_mut(group) else {
                return false;
            };
            let overtaking = states.iter().any(|state| state.awaits_marks(requests));
            for state in states.iter_mut().filter(|state| !state.is_idle()) {
                moved |= state.work(&self.job, members, requests, overtaking);
            }
            if !states.iter().all(Member::is_idle) {
                return true;
            }
            board.set_daemon_active(false);
            if *closed && let Some(mut entry) = self.boards.remove(group) {
                entry.inspect(*group, &self.job);
                self.job.boards.remove(group);
            }
            false
        });
        moved
    }

    pub(super) fn tick(&mut self, now: Instant) {
        for (&group, entry) in &mut self.boards {
            entry.inspect(group, &self.job);
            entry.sample(now);
        }
        for group in &self.active {
            if let Some(entry) = self.boards.get_mut(group) {
                entry.states.iter_mut().for_each(|state| state.tick(now));
            }
        }
    }

    pub(super) fn waiters(&self) -> impl Iterator<Item = (GroupId, Rank)> {
        self.boards.iter().flat_map(|(&group, entry)| entry.waiters().into_iter().map(move |rank| (group, rank)))
    }

    pub(super) fn pending(&self, now: Instant) -> impl Iterator<Item = OperationStatus> {
        self.boards.iter().flat_map(move |(&group, entry)| entry.pending(group, now))
    }
}
