//! The daemon's part in one-node groups: it works the seats of ranks that are not waiting at the
//! board themselves, and marks on the board when a rank has gone.

mod census;
mod proxy;

use std::{sync::Arc, time::Instant};

use muster_api::{Error, ErrorKind, GroupId, Rank, Result, Signature};
use muster_engine::{Request, departed};
use muster_shm::{
    Memory,
    board::{Board, SharedInput, Task},
};
use rustc_hash::{FxHashMap, FxHashSet};

use self::proxy::{Proxy, Queued};
use super::origin::Origins;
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
    _permits: Vec<Permit>,
}

/// A job's boards on one lane.
pub(super) struct Tables {
    job: Arc<Job>,
    tables: FxHashMap<GroupId, Table>,
    /// The tables at which there is something to do.
    active: FxHashSet<GroupId>,
    /// The ranks that have gone, and whether they crashed.
    gone: FxHashMap<Rank, bool>,
}

impl Table {
    fn next_sequence(&self, member: Rank) -> u64 {
        self.board.finished(member).saturating_add(self.proxies[member.index()].queue.len() as u64)
    }
}

impl Tables {
    pub(super) fn new(job: Arc<Job>) -> Self {
        Tables { job, tables: FxHashMap::default(), active: FxHashSet::default(), gone: FxHashMap::default() }
    }

    /// Makes a group's board.
    pub(super) fn lay(&mut self, group: GroupId, members: Vec<Rank>) -> Result<()> {
        let permit = self.job.allowance.board()?;
        Claim::Running.check()?;
        let (board, fd) = Board::create(members.len() as u32)?;
        let mut _permits = self.job.allowance.shared_memory_of(&fd)?;
        _permits.push(permit);
        let board = Arc::new(board);
        let proxy = |member| Proxy::new(board.clone(), Rank(member));
        let proxies = (0..members.len() as u32).map(proxy).collect();
        self.job.boards.insert(group, (Arc::new(fd), members.clone()));
        let gone: Vec<_> =
            (0..).zip(&members).filter_map(|(member, rank)| Some((Rank(member), *self.gone.get(rank)?))).collect();
        self.tables.insert(group, Table { board, members, proxies, stuck: None, counted: 0, _permits });
        // A new board has met no mismatch.
        gone.into_iter().try_for_each(|(member, crashed)| self.leave(group, member, Some(crashed)))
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
            deposit: SharedInput::Direct(memory),
        };
        table.proxies[member.index()].queue.push_back(Queued::new(now, ticket, task, timeout));
        table.board.set_daemon_active(true);
        self.active.insert(group);
        true
    }

    pub(super) fn check(&self, group: GroupId, member: Rank) -> Result<()> {
        self.tables.get(&group).map_or(Ok(()), |table| table.board.check(table.next_sequence(member)))
    }

    /// Fails the operations that `member` has not called.
    pub(super) fn revoke(&mut self, group: GroupId, member: Rank, error: &Error) {
        self.tables
            .get(&group)
            .into_iter()
            .for_each(|table| table.board.fail(member, table.next_sequence(member), error));
    }

    pub(super) fn abort(&mut self, group: GroupId, member: Rank, error: &Error) {
        self.tables.get(&group).into_iter().for_each(|table| table.board.fail(member, 0, error));
    }

    /// A member has freed the group or, with `crashed`, has gone. The error is any mismatch on the board.
    pub(super) fn leave(&mut self, group: GroupId, member: Rank, crashed: Option<bool>) -> Result<()> {
        let Some(table) = self.tables.get_mut(&group) else { return Ok(()) };
        let proxy = &mut table.proxies[member.index()];
        proxy.gone |= crashed.is_some();
        self.active.insert(group);
        if proxy.leaving.is_some() {
            return Ok(());
        }
        proxy.leaving = Some(departed(member, crashed == Some(true)));
        table
            .board
            .check(u64::MAX)
            .or_else(|error| if error.kind() == ErrorKind::Mismatch { Err(error) } else { Ok(()) })
    }

    pub(super) fn rank_gone(&mut self, rank: Rank, crashed: bool) -> Result<()> {
        self.gone.insert(rank, crashed);
        let seat = |(&group, table): (&GroupId, &Table)| {
            Some((group, table.members.iter().position(|&member| member == rank)?))
        };
        let seats: Vec<_> = self.tables.iter().filter_map(seat).collect();
        // It leaves every seat, whatever mismatch one of them reports.
        let mut outcome = Ok(());
        for (group, member) in seats {
            outcome = outcome.and(self.leave(group, Rank(member as u32), Some(crashed)));
        }
        outcome
    }

    /// Returns whether anything moved.
    #[inline]
    pub(super) fn work(&mut self, origins: &mut Origins) -> bool {
        if self.active.is_empty() {
            return false;
        }
        let mut moved = false;
        self.active.retain(|group| {
            let Some(Table { board, members, proxies, .. }) = self.tables.get_mut(group) else { return false };
            let overtaking = proxies.iter().any(|proxy| proxy.awaits_marks(origins));
            for proxy in proxies.iter_mut().filter(|proxy| !proxy.is_idle() || proxy.leaving.is_some()) {
                moved |= proxy.work(&self.job, members, origins, overtaking);
            }
            if !proxies.iter().all(Proxy::is_idle) {
                return true;
            }
            board.set_daemon_active(false);
            if proxies.iter().all(|proxy| proxy.leaving.is_some()) {
                self.tables.remove(group).iter_mut().for_each(|table| table.inspect(*group, &self.job));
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
            self.tables
                .get_mut(group)
                .into_iter()
                .flat_map(|table| &mut table.proxies)
                .for_each(|proxy| proxy.tick(now));
        }
    }
}
