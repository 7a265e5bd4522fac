//! An operation that goes through the rings: its staging, and the watermarks that pace it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use muster_api::{Kind, Received, Result};
use muster_shm::{Arena, EventCount, Region, Staged, WHOLE, broadcast_cache, rings::Command, stage::KINDS};

use super::{
    commands::CommandQueue,
    detached::{Detached, Until},
    groups,
    heartbeat::HeartbeatMonitor,
    watermarks::Watermarks,
};
use crate::{
    path::{
        member::{Deferred, Member},
        unfinished,
    },
    session::pins::Pin,
    staging::{Buffers, CallMode, Staging},
    wait::{Poll, Work},
};

/// The bytes copied between two watermarks: enough to hide the cost of a mark, and few enough that
/// the other side starts early and finds them in cache.
const STEP: u64 = 256 << 10;
/// A sleeping rank is woken for this share of a window, not for each slab.
const WAKE_SHARE: u64 = 4;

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
    fn new(arena: &Arc<Arena>, own: Region, window: u64, is_direct: bool) -> Result<Side> {
        let len = own.blocks().longest();
        if own.blocks().count() == 0 || is_direct {
            return Ok(Side { shared: arena.share(own.blocks())?, private: None, len, copied: len, marked: len });
        }
        Ok(Side { shared: arena.stage(own.blocks(), window)?, private: Some(own), len, copied: 0, marked: len })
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

/// An operation that the daemon has. If this is dropped before the answer has been read, the operation is detached.
pub(crate) struct InFlight {
    queue: Arc<CommandQueue>,
    lane: usize,
    slot: u32,
    kind: Kind,
    /// The size of an element. A receive's message may be shorter than its output.
    element: u64,
    input: Side,
    output: Side,
    /// How much of the output the daemon had written at the last poll.
    written: u64,
    /// How much output the waiting thread needs, if not all.
    wanted: u64,
    timeout: Option<Duration>,
    heartbeat: HeartbeatMonitor,
    pin: Option<Pin>,
    unfinished: Option<unfinished::Mark>,
    /// The lock only makes the operation `Sync`.
    keep: parking_lot::Mutex<Option<Box<dyn Send>>>,
    /// Where its failure would go if it were detached. Absent once the answer has been read.
    report: Option<Arc<Deferred>>,
}

/// Posts an operation. Returns nothing if the rank has nothing to wait for.
pub(crate) fn start(
    queue: &Arc<CommandQueue>,
    member: &Member,
    buffers: Buffers,
    mode: CallMode,
    timeout: Option<Duration>,
) -> Result<Option<InFlight>> {
    let (session, record, signature) = (&member.session, groups::record(queue, member)?, buffers.signature);
    let (group, lane, kind) = (member.id, member.lane, signature.kind);
    let mut order = kind.is_collective().then(|| member.order.lock());
    let sequence = record.next(member.place);
    // A call that is bound to fail goes to the daemon and waits, to hear why.
    let is_well = if kind.is_collective() { !record.fails(sequence) } else { !record.fails_messages() };

    let is_cached =
        kind == Kind::Broadcast && signature.bytes() <= broadcast_cache::CAPACITY && !member.position.one_node;
    if is_well
        && is_cached
        && buffers.output.blocks().count() == 1
        && queue.lanes[lane].cache.take(group, sequence, &signature, buffers.output.span_mut(0, 0..u64::MAX))
    {
        // The lane is left asleep.
        let slot = queue.submit(lane, &Command::Took { group, sequence, signature }, 0)?;
        queue.detach(Detached::new(Until::Answered(slot)));
        record.advance(member.place, sequence, &signature);
        if let Some(order) = &mut order {
            order.has_taken_from_cache = true;
        }
        return Ok(None);
    }

    let Staging { returns_early, window, input_direct, output_direct } =
        buffers.staging(&session.arena, member.position, mode, |bytes| is_well && queue.may_detach(bytes));
    let pin = if returns_early { None } else { session.pins.pin([buffers.input.blocks(), buffers.output.blocks()])? };
    let sides = |input, output, window| -> Result<_> {
        let input = Side::new(&session.arena, input, window, input_direct)?;
        Ok((input, Side::new(&session.arena, output, window, output_direct)?))
    };
    // A long path needs wider windows, but a call whose arena has no room for them is only slower.
    let widening = if member.position.one_node || window == WHOLE { 0 } else { session.table.widening };
    let wide = (widening > 0).then(|| sides(buffers.input.clone(), buffers.output.clone(), window << widening));
    let (mut input, output) = match wide {
        Some(Ok(wide)) => wide,
        _ => sides(buffers.input, buffers.output, window)?,
    };
    if mode == CallMode::Delta {
        (input.marked, input.copied) = (0, 0);
    }
    input.copy_in(0);
    let command = Command::Post {
        group,
        sequence,
        signature,
        timeout,
        input: input.shared.descriptor,
        output: output.shared.descriptor,
    };
    let slot = queue.submit(lane, &command, input.copied)?;
    if let Some(order) = &mut order {
        record.advance(member.place, sequence, &signature);
        if mode != CallMode::Blocking && KINDS.contains(&kind) {
            order.posted_ahead = Some(sequence);
        }
    }
    let is_marked = !returns_early && member.is_short(&signature);
    let unfinished = order.as_ref().filter(|_| is_marked).map(|order| order.unfinished.mark(sequence));
    drop(order);
    queue.wake(lane);

    let mut in_flight = InFlight {
        queue: queue.clone(),
        lane,
        slot,
        kind,
        element: signature.element_size(),
        input,
        output,
        written: 0,
        wanted: u64::MAX,
        timeout,
        heartbeat: HeartbeatMonitor::new(timeout),
        pin,
        unfinished,
        keep: Default::default(),
        report: Some(member.deferred.clone()),
    };
    for step in (1_u32..).take_while(|_| window == WHOLE) {
        // On a shared core, the daemon and the neighbours should start on their first slabs before this copy ends.
        if mode == CallMode::Blocking && step.is_power_of_two() && in_flight.input.next(window).is_some() {
            thread::yield_now();
        }
        if !in_flight.input.copy_in(0) {
            break;
        }
        in_flight.publish();
    }
    Ok(Some(in_flight).filter(|_| !returns_early))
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
        Watermarks { queue: self.queue.clone(), lane: self.lane, slot: self.slot, timeout: self.timeout }
    }

    pub(crate) fn keep(&mut self, keep: Box<dyn Send>) {
        *self.keep.get_mut() = Some(keep);
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if self.report.is_none() {
            return self.queue.release(self.slot);
        }
        if self.kind.is_collective() {
            self.queue.lanes[self.lane].has_detached_collectives.store(true, Relaxed);
        }
        self.queue.detach(Detached {
            until: Until::Answered(self.slot),
            leases: [self.input.shared.lease.take(), self.output.shared.lease.take()],
            _pin: self.pin.take(),
            _unfinished: self.unfinished.take(),
            keep: self.keep.get_mut().take(),
            report: self.report.take(),
        });
    }
}

impl Work for InFlight {
    type Output = Received;

    #[inline]
    fn poll(&mut self) -> Result<Poll<Received>> {
        let slot = self.queue.rings.slot(self.slot);
        let (outcome, (input_taken, output_ready)) = (self.queue.rings.outcome(self.slot), slot.daemon_marks());
        // What the daemon writes once it has been given up on does not reach the program's buffers.
        self.queue.session.check_daemon()?;
        if let Some(outcome) = outcome {
            (self.report, self.unfinished) = (None, None);
            let received = outcome?;
            let end = if self.kind == Kind::Recv { received.count.saturating_mul(self.element) } else { u64::MAX };
            while self.output.copy_out(end) {}
            return Ok(Poll::Done(received));
        }
        // "All" does not say where a message ends. The answer does, and it is about to come.
        if output_ready != u64::MAX || self.kind != Kind::Recv {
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
        self.queue.watch(self.lane, &mut self.heartbeat, waited)
    }
}
