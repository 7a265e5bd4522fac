//! A blocking call on a one-node group, in which the rank works its own seat at the board.

use std::{sync::Arc, time::Duration};

use muster_api::{
    Error, Rank, Received, Resolved, Result, staging_window,
    v1::{self, shm_request::Request},
};
use muster_shm::{
    EventCount, Mapping, Memory, Region, WHOLE,
    board::{Board, MemberState, Progress, SharedInput, Task, may_share},
};

use super::{
    Order, interrupted,
    queue::{CommandQueue, Detached, Until},
};
use crate::{
    api::group::Member,
    wait::{Idle, Poll, Work, wait},
};

/// Members read a deposit soon after it is written, so a window that stays in a core's cache does.
const WINDOW: u64 = 512 << 10;

/// Whether the seat is free: the daemon has finished all that the rank left to it.
#[inline]
pub(super) fn take_seat(queue: &CommandQueue, member: &Member, order: &mut Order) -> Result<bool> {
    let seat = match &mut order.seat {
        Some(seat) => seat,
        vacant => {
            // The daemon must have formed the group before it can hand out the board.
            queue.ask(member.id, &muster_shm::rings::Command::Check { group: member.id })?;
            let fd = queue.socket.fetch(Request::Board(v1::FetchBoard { group: member.id.0 }))?;
            vacant.insert(MemberState::new(Arc::new(Board::open(&fd, member.size)?), member.rank))
        }
    };
    Ok(seat.board().finished(member.rank) == order.called)
}

/// # Safety
/// The blocks stay valid until this returns.
#[inline]
pub(super) unsafe fn run(
    queue: &CommandQueue,
    member: &Member,
    order: &mut Order,
    resolved: Resolved,
    mut idle: Idle,
) -> Result<Received> {
    let Order { seat: Some(seat), called, .. } = order else { unreachable!("`take_seat` has filled the seat") };
    let Resolved { signature, input, output, in_place } = resolved;
    let mut lease = None;
    // SAFETY: the caller's promise.
    let private = |blocks| unsafe { Region::private(blocks) };
    let (input, output, deposit) = if seat.board().fits_entry(&input)
        && (!in_place || input.count() == 1 && input == output)
    {
        (private(input), private(output), SharedInput::Direct(Memory::Arena))
    } else {
        let leaves = output.count() == 0 && queue.may_leave(input.total());
        let shareable =
            !leaves && (!in_place || may_share(&signature, &input, &output, member.rank, member.size, true));
        if let Some(input) = shareable.then(|| queue.arena.region(&input)).flatten() {
            // Both sides are measured from one origin, so that the seat can tell where they coincide.
            (input, queue.arena.region(&output).unwrap_or_else(|| private(output)), SharedInput::Direct(Memory::Arena))
        } else {
            // With many members a whole turn of an allreduce's chunks must fit the window.
            let window = WINDOW.max(u64::from(member.size).next_power_of_two() << 14);
            let window = if leaves { WHOLE } else { window.min(staging_window(signature.kind, member.size)) };
            let staged = queue.arena.stage(&input, window)?;
            lease = staged.lease;
            (private(input), private(output), SharedInput::Staged(staged.region))
        }
    };
    let sequence = seat.begin();
    *called += 1;
    let task = Task { signature, input, output, in_place, deposit };
    let mut turn = Turn { queue, member, seat, task, sequence, lingering: false, pulse: (0, Duration::ZERO) };
    let Some(input_needed) = wait(&mut turn, &mut idle, None)? else { return Err(turn.give_up(interrupted())) };
    if input_needed && lease.is_some() {
        let until = Until::FinishedByAll(turn.seat.board().clone(), sequence);
        queue.leave_behind(Detached { until, leases: [lease, None], keep: None, report: None });
    }
    Ok(Received::default())
}

struct Turn<'a> {
    queue: &'a CommandQueue,
    member: &'a Member,
    seat: &'a mut MemberState,
    task: Task,
    sequence: u64,
    /// The output is whole, but others still read the caller's own buffer.
    lingering: bool,
    /// The board's pulse, and when in the wait it last rose. The deadline counts from then.
    pulse: (u64, Duration),
}

impl Turn<'_> {
    #[inline]
    fn wake_others(&self) {
        self.seat.board().event().notify();
        if self.seat.board().is_daemon_active() {
            self.queue.wake(self.queue.lane(self.member.id));
        }
    }

    #[cold]
    fn give_up(&self, error: Error) -> Error {
        self.seat.board().fail(self.member.rank, self.sequence, &error);
        self.wake_others();
        error
    }
}

impl Work for Turn<'_> {
    /// Whether others may still read the deposit.
    type Output = bool;

    fn is_among_ranks(&self) -> bool {
        !self.seat.board().is_daemon_active()
    }

    #[inline]
    fn poll(&mut self) -> Result<Poll<bool>> {
        if self.lingering {
            let done = self.seat.board().is_finished_by_all(self.sequence);
            return if done {
                Ok(Poll::Done(false))
            } else {
                self.seat.board().check(self.sequence).map(|()| Poll::Stalled)
            };
        }
        let (queue, member) = (self.queue, self.member);
        let mut fetch = |peer: Rank, memory: Memory, segment| {
            let id = memory.id(member.membership.lock().members[peer.index()]);
            queue.segment(id, segment)
        };
        let progress = self.seat.advance(&self.task, u64::MAX, u64::MAX, &mut fetch);
        if !matches!(progress, Ok(Progress::Stalled)) {
            self.wake_others();
        }
        Ok(match progress? {
            Progress::Stalled => Poll::Stalled,
            Progress::Moved => Poll::Moved,
            Progress::Done { input_needed: true } if matches!(self.task.deposit, SharedInput::Direct(_)) => {
                self.lingering = true;
                Poll::Moved
            }
            Progress::Done { input_needed } => Poll::Done(input_needed),
        })
    }

    fn event(&self) -> &EventCount {
        self.seat.board().event()
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        let pulse = self.seat.board().pulse(self.sequence);
        self.pulse = (pulse, if pulse > self.pulse.0 { waited } else { self.pulse.1 });
        let checked = match self.queue.timeout.filter(|&limit| waited - self.pulse.1 >= limit) {
            Some(limit) => Err(self.seat.board().timeout(self.sequence, limit)),
            None => self.queue.watch(waited, None),
        };
        checked.map_err(|error| self.give_up(error))
    }
}

impl CommandQueue {
    /// A segment of a neighbour's memory, mapped once for all groups.
    fn segment(&self, memory: u32, segment: u32) -> Result<Arc<Mapping>> {
        let mut known = self.memories.lock();
        if let Some(mapping) = known.get(&(memory, segment)) {
            return Ok(mapping.clone());
        }
        known.retain(|_, mapping| !mapping.is_released());
        let fd = self.socket.fetch(Request::Segment(v1::FetchSegment { memory, segment }))?;
        let mapping = Arc::new(Mapping::open(&fd, false)?.numbered(segment));
        Ok(known.entry((memory, segment)).or_insert(mapping).clone())
    }
}
