//! An operation that goes through the rings: its staging, and the watermarks that pace it.

use std::{sync::Arc, thread, time::Duration};

use muster_api::{Blocks, Kind, Received, Resolved, Result, staging_window};
use muster_shm::{EventCount, Region, Staged, WHOLE, board::may_share, rings::Command, shelf};

use super::{CommandQueue, Detached, HeartbeatMonitor, Until, watermarks::Watermarks};
use crate::{
    api::group::Member,
    delta::Guard,
    wait::{Poll, Work},
};

/// The bytes copied between two watermarks: enough to hide the cost of a mark, and few enough that
/// the other side starts early and finds them in cache.
const STEP: u64 = 256 << 10;
/// A sleeping rank is woken for this share of a window, not for each slab.
const WAKE_SHARE: u64 = 4;

/// How a call gives its input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallMode {
    /// While it waits for the end.
    Blocking,
    /// Whole, before it returns.
    Posted,
    /// Later, as the program marks it.
    Delta,
}

/// One side of an operation. Watermarks count the bytes of each block.
struct Side {
    shared: Staged,
    /// The caller's memory, unless `shared` is that.
    private: Option<Region>,
    len: u64,
    /// How much has been copied between the two.
    copied: u64,
    /// How much of an input is final.
    marked: u64,
}

impl Side {
    /// # Safety
    /// `blocks` stay valid while the side is used.
    unsafe fn new(queue: &CommandQueue, blocks: Blocks, window: u64, in_arena: bool) -> Result<Side> {
        let len = blocks.longest();
        if blocks.count() == 0 || in_arena {
            return Ok(Side { shared: queue.arena.share(&blocks)?, private: None, len, copied: len, marked: len });
        }
        let shared = queue.arena.stage(&blocks, window)?;
        // SAFETY: the caller's promise.
        let private = Some(unsafe { Region::private(blocks) });
        Ok(Side { shared, private, len, copied: 0, marked: len })
    }

    /// Where the next copy ends, if it may go as far as `limit`.
    fn next(&self, limit: u64) -> Option<u64> {
        let blocks = u64::from(self.shared.region.blocks().count()).next_power_of_two();
        let end = (self.copied + (STEP / blocks).max(4096)).min(limit).min(self.marked);
        (end > self.copied).then_some(end)
    }

    fn wake_step(&self) -> u64 {
        self.shared.region.window().min(4 << 20) / WAKE_SHARE
    }

    fn copy_in(&mut self, taken: u64) -> bool {
        let limit = taken.saturating_add(self.shared.region.window());
        let Some((private, end)) = self.private.as_ref().zip(self.next(limit)) else { return false };
        self.shared.region.copy_from(private, self.copied..end);
        self.copied = end;
        true
    }

    fn copy_out(&mut self, ready: u64) -> bool {
        let Some((private, end)) = self.private.as_ref().zip(self.next(ready)) else { return false };
        private.copy_from(&self.shared.region, self.copied..end);
        self.copied = end;
        true
    }
}

pub(crate) struct InFlight {
    queue: Arc<CommandQueue>,
    lane: usize,
    slot: u32,
    /// The size of an element, if this is a receive, whose message may be shorter than its output.
    receives: Option<u64>,
    input: Side,
    output: Side,
    /// How much of the output the daemon had written at the last poll.
    written: u64,
    /// How much output the waiting thread needs, if not all.
    wanted: u64,
    heartbeat: HeartbeatMonitor,
    /// Protects the pages of a bracket. It raises the slot's marks, so it must go before the slot does.
    pub(crate) guard: Option<Guard>,
}

/// Posts an operation. Returns no flight if the rank has nothing to wait for.
///
/// # Safety
/// The blocks stay valid until the flight has finished or is abandoned.
pub(crate) unsafe fn start(
    queue: &Arc<CommandQueue>,
    member: &Member,
    resolved: Resolved,
    mode: CallMode,
) -> Result<Option<InFlight>> {
    let Resolved { signature, input, output, in_place } = resolved;
    let (group, lane, kind) = (member.id, queue.lane(member.id), signature.kind);
    let blocking = mode == CallMode::Blocking;
    let mut order = kind.is_collective().then(|| member.order.lock());

    if let Some(order) = order.as_mut().filter(|_| kind == Kind::Broadcast && output.count() == 1 && !member.local)
        && signature.bytes() <= shelf::CAPACITY
    {
        // SAFETY: the caller's promise.
        let target = unsafe { Region::private(output.clone()) };
        if queue.shelf(group).take(group, order.called, &signature, target.span_mut(0, 0..u64::MAX)) {
            queue.tell(group, &Command::Took { group, signature }, None, false)?;
            order.called += 1;
            return Ok(None);
        }
    }

    let leaves = output.count() == 0 && mode != CallMode::Delta && queue.may_leave(input.total());
    if let Some(order) = order.as_mut().filter(|_| leaves) {
        // A call that does not wait would miss a failure that the daemon knows of already.
        let troubles = queue.rings.troubles();
        if troubles != order.troubles {
            queue.ask(group, &Command::Check { group })?;
            order.troubles = troubles;
        }
    }
    let window = if blocking && !leaves { staging_window(kind, member.size) } else { WHOLE };
    let apart = !input.hull(WHOLE).overlaps(output.hull(WHOLE));
    let input_stays =
        !leaves && (apart || may_share(&signature, &input, &output, member.rank, member.size, member.local));
    let (input_in_arena, output_in_arena) = (input_stays && queue.arena.holds(&input), queue.arena.holds(&output));
    // The daemon cannot see that an arena output covers input which is still to be staged.
    let output_in_arena = output_in_arena && (input_in_arena || !in_place);
    // SAFETY: the caller's promise.
    let (mut input, output) = unsafe {
        (Side::new(queue, input, window, input_in_arena)?, Side::new(queue, output, window, output_in_arena)?)
    };

    if mode == CallMode::Delta {
        (input.marked, input.copied) = (0, 0);
    }
    input.copy_in(0);
    let command = Command::Post { group, signature, input: input.shared.descriptor, output: output.shared.descriptor };
    let slot = queue.submit(lane, &command, input.copied)?;
    if let Some(mut order) = order {
        order.called += 1;
    }
    queue.wake(lane);

    let receives = (kind == Kind::Recv).then(|| signature.element_size());
    let (written, wanted, heartbeat, guard) = (0, u64::MAX, HeartbeatMonitor::default(), None);
    let mut flight =
        InFlight { queue: queue.clone(), lane, slot, receives, input, output, written, wanted, heartbeat, guard };
    for step in (1_u32..).take_while(|_| window == WHOLE) {
        // On a shared core, the daemon and the neighbours should start on their first slabs before this copy ends.
        if blocking && step.is_power_of_two() && flight.input.next(window).is_some() {
            thread::yield_now();
        }
        if !flight.input.copy_in(0) {
            break;
        }
        flight.publish();
    }
    if leaves {
        flight.abandon(member, None);
        return Ok(None);
    }
    Ok(Some(flight))
}

impl InFlight {
    fn publish(&self) {
        self.queue.rings.slot(self.slot).mark(self.input.copied, self.output.copied);
        self.queue.wake(self.lane);
    }

    /// Hands the daemon the first `bytes` of a delta call's input.
    #[inline]
    pub(crate) fn give(&mut self, bytes: u64) {
        self.input.marked = bytes;
        if self.input.private.is_none() {
            self.input.copied = bytes;
            self.publish();
        }
        while self.input.copy_in(0) {
            self.publish();
        }
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.queue.rings.slot(self.slot).has_succeeded() == Some(false)
    }

    /// How many bytes of the output were in the caller's memory at the last poll, or `u64::MAX` for all.
    pub(crate) fn arrived(&self) -> u64 {
        if self.output.private.is_some() { self.output.copied } else { self.written }
    }

    /// Asks to be woken when `bytes` of the output are there.
    pub(crate) fn want(&mut self, bytes: u64) {
        self.wanted = bytes;
    }

    /// Whether the daemon uses the caller's own input, and its own output.
    pub(crate) fn lies_shared(&self) -> (bool, bool) {
        (self.input.private.is_none(), self.output.private.is_none())
    }

    pub(crate) fn watermarks(&self) -> Watermarks {
        Watermarks { queue: self.queue.clone(), lane: self.lane, slot: self.slot }
    }

    pub(crate) fn abandon(mut self, member: &Member, keep: Option<Box<dyn Send>>) {
        self.guard = None;
        let (leases, report) = ([self.input.shared.lease, self.output.shared.lease], Some(member.deferred.clone()));
        self.queue.leave_behind(Detached { until: Until::Answered(self.slot), leases, keep, report });
    }
}

impl Work for InFlight {
    type Output = Received;

    #[inline]
    fn poll(&mut self) -> Result<Poll<Received>> {
        if let Some(outcome) = self.queue.rings.outcome(self.slot) {
            self.guard = None;
            self.queue.release(self.slot);
            let received = outcome?;
            let end = self.receives.map_or(u64::MAX, |element| received.count.saturating_mul(element));
            while self.output.copy_out(end) {}
            return Ok(Poll::Done(received));
        }
        let slot = self.queue.rings.slot(self.slot);
        let (input_taken, output_ready) = slot.daemon_marks();
        // "All" does not say where a message ends. The answer does, and it is about to come.
        if output_ready != u64::MAX || self.receives.is_none() {
            self.written = output_ready;
        }
        let staged = self.input.copy_in(input_taken);
        // In place, output must not land on input that is still to be staged.
        let staged_so_far = if self.input.copied < self.input.len { self.input.copied } else { u64::MAX };
        let drained = self.output.copy_out(self.written.min(staged_so_far));
        if staged || drained && self.output.len > self.output.shared.region.window() {
            self.publish();
        }
        if staged || drained {
            return Ok(Poll::Moved);
        }
        let wanted =
            |side: &Side, from: u64| if side.copied < side.marked { from + side.wake_step() } else { u64::MAX };
        let long = self.input.len.max(self.output.len) > self.output.wake_step().min(self.input.wake_step());
        if long || self.wanted != u64::MAX {
            let room_from = self.input.copied.saturating_sub(self.input.shared.region.window());
            slot.wake_at(wanted(&self.input, room_from), wanted(&self.output, self.output.copied).min(self.wanted));
        }
        Ok(Poll::Stalled)
    }

    fn event(&self) -> &EventCount {
        self.queue.rings.event()
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        let limit = self.queue.timeout.filter(|_| self.heartbeat.is_silent(&self.queue, self.lane));
        // A daemon that was given up on may only be stopped, and go on with this memory later.
        self.queue.watch(waited, limit).inspect_err(|_| self.queue.arena.freeze())
    }
}
