//! The groups of one job on one lane, and the calls that ranks make on them. Each goes to the engine or to a board.

use std::{
    os::fd::OwnedFd,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Release},
    time::{Duration, Instant},
};

use muster_api::{Error, ErrorKind, GroupId, Rank, Result, Signature, Vote};
use muster_engine::{Engine, Pool, Request, Setup, Ticket};
use muster_shm::{
    Memory, Record, Region, Spread,
    board::{ENTRIES, may_share},
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    boards::{Boards, GroupBoard},
    records::Held,
    requests::{GrpcRequest, Origin, Requests},
    stages::Stages,
    stats::Stats,
};
use crate::job::{Job, LocalRank, PAST, limits::refusal};

/// A call whose blocks have been found, whichever way it came in.
pub(crate) struct Submission {
    pub(crate) group: GroupId,
    pub(crate) signature: Signature,
    pub(crate) timeout: Option<Duration>,
    pub(crate) input: Region,
    pub(crate) output: Region,
    /// Where the input lies.
    pub(crate) memory: Memory,
}

pub(crate) struct Groups {
    pub(super) job: Arc<Job>,
    pub(super) lane: usize,
    /// The job's time at the lane's last poll, or at the task that it runs.
    pub(super) now: Instant,
    pub(super) engine: Engine,
    /// The local ranks that have not gone.
    pub(super) present: FxHashSet<Rank>,
    pub(super) requests: Requests,
    pub(super) boards: Boards,
    pub(super) stages: Stages,
    /// The groups that local ranks hold. One without a record was refused, and has failed.
    pub(super) held: FxHashMap<GroupId, Option<Held>>,
    pub(super) stats: Stats,
}

impl Groups {
    pub(super) fn new(
        now: Instant,
        job: Arc<Job>,
        lane: usize,
        pool: Rc<Pool>,
        spread: Option<Rc<Spread>>,
    ) -> Result<Self> {
        let (early_budget, early_share) = (job.early_left.clone(), job.early_budget / job.lanes() as u64);
        let setup =
            Setup { job: job.id, here: job.here, nodes: job.nodes.clone(), early_budget, early_share, pool, spread };
        let mut part = Groups {
            engine: Engine::new(setup).with_table(job.table.clone()),
            present: job.local_ranks().collect(),
            requests: Requests::default(),
            boards: Boards::new(job.clone()),
            stages: Stages::default(),
            held: FxHashMap::default(),
            stats: Stats::new(job.clone(), now),
            job: job.clone(),
            lane,
            now,
        };
        if let Some(rank) = job.local_ranks().next().filter(|_| job.id.lane(job.lanes()) == lane) {
            part.form(rank, job.id, (0..job.nodes.len() as u32).map(Rank).collect())?;
            part.check(rank, job.id)?;
        }
        Ok(part)
    }

    /// A group past a limit is formed all the same, and fails at once on all its nodes. So its first
    /// use tells a rank that did not wait for the answer, and no peer waits for it.
    pub(super) fn form(&mut self, rank: Rank, group: GroupId, members: Vec<Rank>) -> Result<()> {
        if group.lane(self.job.lanes()) != self.lane {
            return Err(Error::invalid("group", "it belongs to another lane"));
        }
        self.engine.form(self.now, rank, group, members.clone())?;
        let (_, _, one_node) = self.engine.membership(rank, group)?;
        if self.held.contains_key(&group) {
            return Ok(());
        }
        let held = Held::new(&self.job, group, &members).and_then(|held| {
            if one_node { self.boards.create(group, members, held.lease.clone()) } else { Ok(()) }.map(|()| held)
        });
        let refusal = held.as_ref().err().cloned();
        self.held.insert(group, held.ok());
        refusal.map_or(Ok(()), |error| self.engine.refuse(rank, group, error))
    }

    /// A gRPC caller hears of a refusal at once, and then has no group to free.
    pub(crate) fn form_from_grpc(&mut self, rank: Rank, group: GroupId, members: Vec<Rank>) -> Result<()> {
        self.form(rank, group, members)?;
        if self.held.get(&group).is_some_and(Option::is_some) {
            return Ok(());
        }
        let refusal = self.engine.check(rank, group);
        refusal.and(self.free(rank, group))
    }

    /// Turns down a call that the rank has counted as made, for which the group must fail.
    #[cold]
    pub(super) fn refuse_past_in_flight(&mut self, rank: Rank, group: GroupId, sequence: u64) -> Result<()> {
        let error = refusal("operations in flight", "max-in-flight", self.job.max_in_flight as u64);
        self.catch_up(rank, group, sequence)?;
        self.engine.refuse(rank, group, error.clone()).and(Err(error))
    }

    fn release_if_unheld(&mut self, group: GroupId) {
        if !self.engine.is_held(group) {
            self.held.remove(&group);
            self.boards.close(group);
        }
    }

    fn held(&self, group: GroupId) -> Option<&Held> {
        self.held.get(&group)?.as_ref()
    }

    /// A board outlasts the last member that holds its group, while it has work.
    pub(super) fn record(&self, group: GroupId) -> Option<&Record> {
        self.held(group).map(Held::record).or_else(|| Some(self.boards.get(group)?.board.record()))
    }

    /// The index of the group's record. A group that was refused has none.
    pub(super) fn open(&mut self, rank: Rank, group: GroupId) -> Result<u32> {
        self.engine.membership(rank, group)?;
        let index = self.held(group).map(|held| held.record().index());
        index.ok_or_else(|| self.refusal(rank, group))
    }

    /// The descriptors of the group's stage, for one of its members. `links` is kept until the group has ended.
    pub(crate) fn open_stage(
        &mut self,
        rank: Rank,
        group: GroupId,
        links: impl FnOnce() -> Box<dyn Send>,
    ) -> Result<Vec<Arc<OwnedFd>>> {
        self.engine.membership(rank, group)?;
        let place = self.held(group).and_then(|held| held.place(rank)).ok_or_else(|| self.refusal(rank, group))?;
        let fds = self.stages.open(group, place, &self.job.allowance, links)?;
        self.engine.open_direct(group);
        Ok(fds)
    }

    #[cold]
    fn refusal(&mut self, rank: Rank, group: GroupId) -> Error {
        self.engine.check(rank, group).err().unwrap_or_else(|| Error::system("use the group", "it has no record"))
    }

    #[inline]
    fn read_record(&mut self, group: GroupId) {
        if let Some(Some(held)) = self.held.get_mut(&group) {
            held.read_record(group, &mut self.engine);
        }
    }

    /// A rank has met a failure by itself. If it now leaves, that failure is named and not the rank.
    #[cold]
    pub(super) fn note_own_failure(&mut self, rank: Rank, group: GroupId, sequence: u64) {
        self.read_record(group);
        let _known_to_the_rank = self.catch_up(rank, group, sequence).and_then(|()| self.engine.check(rank, group));
    }

    /// Whether a call may be skipped, since all ranks have its result from their direct links.
    #[inline]
    pub(super) fn is_settled(&mut self, group: GroupId, sequence: u64, signature: &Signature) -> bool {
        signature.kind.is_collective() && {
            self.read_record(group);
            self.engine.is_settled(group, sequence, signature)
        }
    }

    /// Tells the engine what has happened without it. `next` is the rank's next collective, unless a board knows better.
    fn catch_up(&mut self, rank: Rank, group: GroupId, next: u64) -> Result<()> {
        let (member, ..) = self.engine.membership(rank, group)?;
        self.read_record(group);
        self.engine.advance_to(rank, group, self.boards.get(group).map_or(next, |board| board.next_sequence(member)))
    }

    /// As [`Groups::catch_up`], for a rank that will make no more calls on the group.
    fn catch_up_last(&mut self, rank: Rank, group: GroupId) -> Result<()> {
        self.catch_up(rank, group, self.held(group).and_then(|held| held.next(rank)).unwrap_or(0))
    }

    /// Is answered once the group's other nodes, or the job's, have compared this node's operations with their own.
    pub(super) fn flush(&mut self, group: Option<GroupId>, origin: Origin) {
        // On a board they are compared as they are posted.
        for _ in 0..ENTRIES {
            if !self.boards.work(&mut self.requests) {
                break;
            }
        }
        self.engine.flush(self.now, group, self.requests.open(origin));
    }

    /// Takes a gRPC call. Unless this fails, the answer comes through `shared`.
    pub(crate) fn post_from_grpc(
        &mut self,
        caller: &LocalRank,
        submission: Submission,
        shared: Arc<GrpcRequest>,
    ) -> Result<()> {
        // A send may be answered before the engine has looked at it.
        if submission.signature.kind.is_collective()
            || self.record(submission.group).is_some_and(Record::fails_messages)
        {
            self.check(caller.rank, submission.group).inspect_err(|error| self.note_failure(error))?;
        }
        self.post(caller, submission, Origin::Grpc(shared))
    }

    #[inline]
    pub(super) fn post(&mut self, caller: &LocalRank, submission: Submission, origin: Origin) -> Result<()> {
        let Submission { group, signature, timeout, input, output, memory } = submission;
        let (member, size, one_node) = self.engine.membership(caller.rank, group)?;
        let signature = caller.preferences.sign(signature);
        let mut request = Request { ticket: Ticket(0), signature, input, output, input_ready: 0, timeout };
        request.check(size)?;
        let Request { input, output, .. } = &request;
        if input.overlaps(output) && !may_share(&signature, input.blocks(), output.blocks(), member, size, one_node) {
            return Err(Error::invalid("input", "it must be staged, since the output overwrites it"));
        }
        request.ticket = self.requests.open(origin);
        if one_node && signature.kind.is_collective() {
            let ticket = request.ticket;
            if !self.boards.post(self.now, group, member, request, memory) {
                let refusal = self.refusal(caller.rank, group);
                self.note_failure(&refusal);
                self.requests.complete(ticket, Err(refusal));
            }
            return Ok(());
        }
        self.stats.count(signature.kind, 1);
        self.read_record(group);
        request.input_ready = self.requests.rank_marks(request.ticket).0;
        if request.is_streaming() {
            self.requests.follow(request.ticket, request.input_ready);
        }
        self.engine.post(self.now, caller.rank, group, request);
        Ok(())
    }

    /// Takes back a gRPC call whose caller has gone. Returns false if it has had an effect, or still may.
    pub(crate) fn withdraw(&mut self, group: GroupId, shared: &Arc<GrpcRequest>) -> bool {
        shared.output_taken.store(u64::MAX, Release);
        let Some(ticket) = self.requests.find(shared) else {
            return !matches!(shared.marks.borrow().outcome, Some(Ok(_)));
        };
        let withdrawn = self.engine.withdraw(group, ticket);
        if withdrawn {
            self.requests.complete(ticket, Err(Error::new(ErrorKind::Aborted, "the call was withdrawn")));
        }
        withdrawn
    }

    /// Says why the rank's next collective is bound to fail, if it is.
    pub(super) fn check(&mut self, rank: Rank, group: GroupId) -> Result<()> {
        self.catch_up(rank, group, 0)?;
        self.engine.check(rank, group)
    }

    pub(crate) fn free(&mut self, rank: Rank, group: GroupId) -> Result<()> {
        self.catch_up_last(rank, group)?;
        let outcome = self.engine.free(rank, group);
        self.release_if_unheld(group);
        outcome
    }

    pub(crate) fn abort(&mut self, rank: Rank, group: GroupId) -> Result<()> {
        self.read_record(group);
        let error = self.engine.abort(rank, group)?;
        // The engine's action would come only after the caller has its answer.
        if let Some(record) = self.record(group) {
            record.fail(0, true, &error);
        }
        Ok(())
    }

    /// Takes a gRPC call, whose answer comes through `shared`.
    pub(crate) fn vote_from_grpc(
        &mut self,
        caller: &LocalRank,
        group: GroupId,
        (vote, timeout): (Vote, Option<Duration>),
        output: Region,
        shared: Arc<GrpcRequest>,
    ) {
        match vote {
            Vote::Shrink => self.shrink(caller, group, 0, output, Origin::Grpc(shared)),
            _ => self.vote(caller.rank, group, (vote, timeout), output, Origin::Grpc(shared)),
        }
    }

    pub(super) fn vote(
        &mut self,
        rank: Rank,
        group: GroupId,
        (vote, timeout): (Vote, Option<Duration>),
        votes: Region,
        origin: Origin,
    ) {
        let ticket = self.requests.open(origin);
        if let Err(error) = self.engine.vote(self.now, rank, group, vote, (ticket, votes), timeout) {
            self.requests.complete(ticket, Err(error));
        }
    }

    /// `next` is the number of the rank's next collective.
    pub(super) fn shrink(&mut self, caller: &LocalRank, group: GroupId, next: u64, flags: Region, origin: Origin) {
        let (rank, ticket, timeout) = (caller.rank, self.requests.open(origin), caller.preferences.timeout);
        let caught_up = self.catch_up(rank, group, next);
        if let Err(error) = caught_up.and_then(|()| self.engine.shrink(self.now, rank, group, (ticket, flags), timeout))
        {
            self.requests.complete(ticket, Err(error));
        }
    }

    /// The rank has left the job, or has `crashed`. The error is any mismatch that it has not heard of.
    pub(super) fn depart(&mut self, rank: Rank, crashed: bool) -> Result<()> {
        if !self.present.remove(&rank) {
            return Ok(());
        }
        self.poll_marks();
        let groups: Vec<_> = self.held.keys().copied().collect();
        for &group in &groups {
            let _may_be_no_member = self.catch_up_last(rank, group);
        }
        let outcome = self.engine.rank_gone(rank, crashed);
        self.boards.rank_gone(rank, crashed);
        groups.into_iter().for_each(|group| self.release_if_unheld(group));
        outcome.inspect_err(|error| self.note_failure(error))
    }

    /// Counts the calls that ranks have finished over direct links.
    pub(super) fn count_direct_calls(&mut self) {
        self.stages.count_calls(|kind, count| self.stats.count(kind, count));
    }

    /// Tells the engine of the watermarks that ranks have raised.
    #[inline]
    pub(super) fn poll_marks(&mut self) {
        self.requests
            .poll_marks(|ticket, input_ready, output_taken| self.engine.mark(ticket, input_ready, output_taken));
    }

    /// A call has failed. If that is the job's first failure, it is recorded with what led up to it.
    #[cold]
    pub(super) fn note_failure(&self, error: &Error) {
        if error.kind() != ErrorKind::InvalidArgument && !self.job.has_failed() {
            let (group, past) = self.engine.trace(error, PAST as u64).unwrap_or((self.job.id, Vec::new()));
            // Of a one-node group the engine sees only sends and receives.
            self.job.fail(error, group, &self.boards.get(group).map_or(past, GroupBoard::past));
        }
    }
}
