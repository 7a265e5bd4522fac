//! A blocking collective of a one-node group, in which the rank works at the board itself.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{
    Error, Rank, Result,
    v1::{self, shm_request::Request},
};
use muster_shm::{
    Deadline, EventCount, Lease, Memory,
    board::{Board, MemberState, Progress, SharedInput, Task},
};

use super::{
    member::Member,
    queue::{
        commands::CommandQueue,
        detached::{Detached, Until},
        groups,
    },
};
use crate::{
    errors::{daemon_lost, interrupted},
    staging::{Buffers, CallMode},
    wait::{Idle, Poll, Work, finish},
};

/// The rank's state at the board, unless the daemon is still at work on a call that the rank left to it.
#[inline]
pub(super) fn claim<'a>(
    queue: &CommandQueue,
    member: &Member,
    order: &'a mut Option<MemberState>,
) -> Result<Option<&'a mut MemberState>> {
    let state = match order {
        Some(state) => state,
        vacant => vacant.insert(open(queue, member)?),
    };
    let board = state.board();
    Ok((board.finished(member.position.rank) == board.record().next(member.place)).then_some(state))
}

#[cold]
fn open(queue: &CommandQueue, member: &Member) -> Result<MemberState> {
    let record = groups::record(queue, member)?.clone();
    let fd = queue.socket.fetch(Request::Board(v1::FetchBoard { group: member.id.0 }))?;
    let board = Arc::new(Board::open(&fd, member.position.size, record)?);
    member.session.note_board(&board, member.position.rank);
    Ok(MemberState::new(board, member.position.rank))
}

/// Puts the input where the other members can read it.
#[inline]
fn share(queue: &CommandQueue, member: &Member, board: &Board, buffers: Buffers) -> Result<(Task, Option<Lease>)> {
    let (arena, blocks) = (&member.session.arena, buffers.input.blocks());
    let is_copied_at_once =
        board.fits_entry(blocks) && (!buffers.in_place || blocks.count() == 1 && blocks == buffers.output.blocks());
    let may_return = |bytes| queue.may_detach(bytes);
    let staging = (!is_copied_at_once).then(|| buffers.staging(arena, member.position, CallMode::Board, may_return));
    let Buffers { signature, input, output, in_place } = buffers;
    let mut task = Task { signature, input, output, in_place, shared: SharedInput::Direct(Memory::Arena) };
    let Some(staging) = staging else { return Ok((task, None)) };
    if staging.input_direct
        && let Some(input) = arena.region(task.input.blocks())
    {
        task.input = input;
        // Where the two overlap they are measured from one origin, so that the member can tell where they coincide.
        if let Some(output) = staging.output_direct.then(|| arena.region(task.output.blocks())).flatten() {
            task.output = output;
        }
        return Ok((task, None));
    }
    let staged = arena.stage(task.input.blocks(), staging.window)?;
    task.shared = SharedInput::Staged(staged.region);
    Ok((task, staged.lease))
}

#[inline]
pub(super) fn run(
    queue: &CommandQueue,
    member: &Member,
    state: &mut MemberState,
    buffers: Buffers,
    timeout: Option<Duration>,
    idle: &mut Idle,
) -> Result<()> {
    let kind = buffers.signature.kind;
    let (task, lease) = share(queue, member, state.board(), buffers).map_err(|error| member.refuse(kind, error))?;
    let sequence = state.begin();
    let mut call = LocalCall { queue, member, state, task, sequence, timeout, lingering: false, deadline: None };
    let fail = |error: &Error| groups::fail(queue, member, sequence, error);
    let input_needed = finish(&mut call, idle, |_| fail(&interrupted())).inspect_err(fail)?.ok_or_else(interrupted)?;
    let board = call.state.board();
    board.record().advance(member.place, sequence, &call.task.signature);
    if input_needed && lease.is_some() {
        let until = Until::FinishedByAll(board.clone(), sequence);
        queue.detach(Detached { leases: [lease, None], ..Detached::new(until) });
    }
    Ok(())
}

struct LocalCall<'a> {
    queue: &'a CommandQueue,
    member: &'a Member,
    state: &'a mut MemberState,
    task: Task,
    sequence: u64,
    timeout: Option<Duration>,
    /// The output is whole, but others still read the caller's own buffer.
    lingering: bool,
    /// Made only once the wait is long, since a short one never reads the clock.
    /// With the time from which its wait is counted.
    deadline: Option<(Option<Deadline>, Instant)>,
}

impl Work for LocalCall<'_> {
    /// Whether others may still read the input.
    type Output = bool;

    fn is_among_ranks(&self) -> bool {
        !self.state.board().is_daemon_active()
    }

    #[inline]
    fn poll(&mut self) -> Result<Poll<bool>> {
        if self.lingering {
            let board = self.state.board();
            let done = board.is_finished_by_all(self.sequence);
            return if done { Ok(Poll::Done(false)) } else { board.check(self.sequence).map(|()| Poll::Stalled) };
        }
        let (queue, member) = (self.queue, self.member);
        let mut fetch = |peer: Rank, memory: Memory, segment| {
            let id = memory.id(member.membership.lock().members[peer.index()]);
            queue.neighbours.segment(&queue.socket, id, segment)
        };
        let progress = self.state.advance(&self.task, u64::MAX, u64::MAX, &mut fetch);
        if !matches!(progress, Ok(Progress::Stalled)) {
            self.event().notify();
            if self.state.board().is_daemon_active() {
                queue.wake(member.lane);
            }
        }
        Ok(match progress? {
            Progress::Stalled => Poll::Stalled,
            Progress::Moved => Poll::Moved,
            Progress::Done { input_needed: true } if matches!(self.task.shared, SharedInput::Direct(_)) => {
                self.lingering = true;
                Poll::Moved
            }
            Progress::Done { input_needed } => Poll::Done(input_needed),
        })
    }

    #[inline]
    fn event(&self) -> &EventCount {
        self.state.board().record().event()
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        let (board, now) = (self.state.board(), Instant::now());
        let (deadline, start) = self.deadline.get_or_insert_with(|| (Deadline::new(now, self.timeout), now));
        match deadline.as_mut().and_then(|it| it.expired(*start + waited, board.progress(self.sequence))) {
            Some(limit) => Err(board.timeout(self.sequence, limit)),
            None if self.queue.socket.is_closed() => Err(daemon_lost()),
            None => Ok(()),
        }
    }
}
