//! The daemon's part in one-node groups: it works at the board for the ranks that are not waiting there themselves.

mod census;
mod proxy;

use std::{rc::Rc, sync::Arc, time::Instant};

use muster_api::{GroupId, Rank, Result, Signature};
use muster_engine::{Request, departed};
use muster_shm::{
    Memory, Record,
    board::{Board, SharedInput, Task},
};
use rustc_hash::{FxHashMap, FxHashSet};

use self::proxy::{Proxy, Queued};
use super::{origin::Origins, records::RecordLease};
use crate::{
    job::Job,
    job::limits::{Claim, Permit},
};

struct Table {
    board: Arc<Board>,
    /// Numbered in the job.
    members: Vec<Rank>,
    proxies: Vec<Proxy>,
    /// The oldest unfinished operation, and the tick that first saw it. Ranks do not read the clock for us.
    stuck: Option<(u64, Instant)>,
    /// The finished calls that the metrics know of.
    counted: u64,
    closed: bool,
    _record: Rc<RecordLease>,
    _permits: Vec<Permit>,
}

/// A job's boards on one lane.
pub(super) struct Tables {
    job: Arc<Job>,
    tables: FxHashMap<GroupId, Table>,
    /// The tables at which there is something to do.
    active: FxHashSet<GroupId>,
}

impl Table {
    fn next_sequence(&self, member: Rank) -> u64 {
        self.board.finished(member).saturating_add(self.proxies[member.index()].queue.len() as u64)
    }
}

impl Tables {
    pub(super) fn new(job: Arc<Job>) -> Self {
        Tables { job, tables: FxHashMap::default(), active: FxHashSet::default() }
    }

    /// Makes a group's board.
    pub(super) fn lay(&mut self, group: GroupId, members: Vec<Rank>, lease: Rc<RecordLease>) -> Result<()> {
        let permit = self.job.allowance.board()?;
        Claim::Running.check()?;
        let (board, fd) = Board::create(members.len() as u32, lease.record.clone())?;
        let mut _permits = self.job.allowance.shared_memory_of(&fd)?;
        _permits.push(permit);
        let board = Arc::new(board);
        let proxy = |member| Proxy::new(board.clone(), Rank(member));
        let proxies = (0..members.len() as u32).map(proxy).collect();
        self.job.boards.insert(group, (Arc::new(fd), members.clone()));
        let table = Table { board, members, proxies, stuck: None, counted: 0, closed: false, _record: lease, _permits };
        self.tables.insert(group, table);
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
        let Some(table) = self.tables.get_mut(&group) else { return false };
        let in_place = input.overlaps(&output);
        // On one node there is no algorithm to force.
        let task = Task {
            signature: Signature { forced: 0, ..signature },
            input,
            output,
            in_place,
            shared: SharedInput::Direct(memory),
        };
        table.proxies[member.index()].queue.push_back(Queued::new(now, ticket, task, timeout));
        table.board.set_daemon_active(true);
        self.active.insert(group);
        true
    }

    /// The number of the member's next operation, if the group has a board.
    pub(super) fn next_sequence(&self, group: GroupId, member: Rank) -> Option<u64> {
        self.tables.get(&group).map(|table| table.next_sequence(member))
    }

    pub(super) fn record(&self, group: GroupId) -> Option<&Record> {
        self.tables.get(&group).map(|table| table.board.record())
    }

    /// No member holds the group any more, so its board goes once its work is done.
    pub(super) fn close(&mut self, group: GroupId) {
        if let Some(table) = self.tables.get_mut(&group) {
            table.closed = true;
            self.active.insert(group);
        }
    }

    /// A rank has gone, and will raise no more watermarks.
    pub(super) fn rank_gone(&mut self, rank: Rank, crashed: bool) {
        for table in self.tables.values_mut() {
            if let Some(member) = table.members.iter().position(|&member| member == rank) {
                table.proxies[member].gone = Some(departed(Rank(member as u32), crashed));
            }
        }
    }

    /// Returns whether anything moved.
    #[inline]
    pub(super) fn work(&mut self, origins: &mut Origins) -> bool {
        if self.active.is_empty() {
            return false;
        }
        let mut moved = false;
        self.active.retain(|group| {
            let Some(Table { board, members, proxies, closed, .. }) = self.tables.get_mut(group) else { return false };
            let overtaking = proxies.iter().any(|proxy| proxy.awaits_marks(origins));
            for proxy in proxies.iter_mut().filter(|proxy| !proxy.is_idle()) {
                moved |= proxy.work(&self.job, members, origins, overtaking);
            }
            if !proxies.iter().all(Proxy::is_idle) {
                return true;
            }
            board.set_daemon_active(false);
            if *closed && let Some(mut table) = self.tables.remove(group) {
                table.inspect(*group, &self.job);
                self.job.boards.remove(group);
            }
            false
        });
        moved
    }

    pub(super) fn tick(&mut self, now: Instant) {
        for (&group, table) in &mut self.tables {
            table.inspect(group, &self.job);
            let Table { board, stuck, .. } = table;
            let sequence = board.finished_by_all();
            *stuck =
                board.called(sequence).map(|_| stuck.filter(|&(seen, _)| seen == sequence).unwrap_or((sequence, now)));
        }
        for group in &self.active {
            if let Some(table) = self.tables.get_mut(group) {
                table.proxies.iter_mut().for_each(|proxy| proxy.tick(now));
            }
        }
    }
}
