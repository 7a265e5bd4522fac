//! Offers, grants and receipts in a paced operation.
//!
//! A sender offers its messages a turn at a time, as far as the pacer lets it. A receiver grants what
//! was offered, earliest turn first, and says in each grant how much has arrived. Turns only order
//! what is ready on both sides, so a late rank holds up no other pair, and no order can deadlock.

use std::{rc::Rc, time::Instant};

use muster_api::{Kind, Node};

use crate::{
    Engine, FrameKind, Header,
    engine::state::find,
    exchange::send_order::SendOrder,
    flow::credit::Flow,
    operation::{
        plan::{Plan, Work},
        state::Operation,
    },
};

/// In a grant's `length`: the receiver has no room for the rest of the offer, and may have none for long.
const FULL: u64 = 1;

impl Engine {
    pub(crate) fn pace(&mut self, now: Instant) {
        while let Some((handle, step)) = self.flow.pacer.next_offer() {
            if let Some(operation) = find(&mut self.operations, handle) {
                operation.offer_turn(&mut self.flow, now, step);
            }
        }
        while let Some((handle, step, room)) = self.flow.pacer.next_grant() {
            if let Some(operation) = find(&mut self.operations, handle) {
                operation.grant_turn(&mut self.flow, now, step, room);
            }
        }
    }
}

impl Operation {
    /// Has a send wait for its next turn, if it has something to offer.
    pub(crate) fn await_turn(&mut self, plan: &Plan, flow: &mut Flow, step: u32) {
        let Work::Send { value, .. } = plan.steps[step as usize].work else { return };
        let (available, stream) = (self.streams[value as usize].next, &self.streams[step as usize]);
        if stream.offered < available && !stream.with_pacer && !stream.deferred {
            flow.pacer.outlet.enqueue(self.turn(plan, step, stream.offered), self.handle, step);
            self.streams[step as usize].with_pacer = true;
        }
    }

    /// Offers what a send has for its turn.
    fn offer_turn(&mut self, flow: &mut Flow, now: Instant, step: u32) {
        let plan = self.plan.clone();
        let Work::Send { to, message, value } = plan.steps[step as usize].work else { return };
        self.streams[step as usize].with_pacer = false;
        let (available, stream) = (self.streams[value as usize].next, &self.streams[step as usize]);
        if stream.offered >= available || stream.deferred {
            return;
        }
        let (first, turn) = (stream.offered, self.turn(&plan, step, stream.offered));
        let upto = (first + 1..available).find(|&slab| self.turn(&plan, step, slab) != turn).unwrap_or(available);
        // While a rank stages its input, a slab for each peer would only get in the way of whole turns.
        let is_partial = upto < stream.slabs && self.turn(&plan, step, upto) == turn;
        if is_partial && flow.pacer.outlet.is_busy_with_other_than(to) && self.is_being_staged(&plan, value) {
            return;
        }
        flow.pacer.outlet.passed(now, to, plan.bytes(step, first..upto, stream.length));
        let mut header = self.header(flow, message);
        (header.length, header.slab, header.upto) = (stream.length, turn, upto);
        flow.signal(to, FrameKind::Offer, header);
        self.streams[step as usize].offered = upto;
        self.await_turn(&plan, flow, step);
    }

    /// Whether more of a value will come whatever the daemon does, and wake its sends. That cannot be said
    /// of a kind with a delta form, whose rank may wait for output before it marks more.
    fn is_being_staged(&self, plan: &Plan, value: u32) -> bool {
        let Work::Read { caller, .. } = plan.steps[value as usize].work else { return false };
        matches!(self.signature.kind, Kind::Alltoall | Kind::Alltoallv)
            && self.callers[caller].as_ref().is_some_and(|caller| caller.input_ready < caller.input.window() / 2)
    }

    /// Takes what a grant says besides: how much has arrived, and whether the rest of the offer must wait.
    pub(crate) fn handle_receipt(&mut self, flow: &mut Flow, now: Instant, step: u32, header: &Header) {
        let stream = &mut self.streams[step as usize];
        let arrived = header.slab.min(stream.next).max(stream.settled);
        flow.pacer.delivered(now, self.plan.bytes(step, stream.settled..arrived, stream.length));
        (stream.settled, stream.deferred) = (arrived, false);
        self.heard_receipt = true;
        if header.length == FULL {
            self.defer(flow, step);
        }
    }

    /// Lets other sends have the turn of one whose receiver takes nothing for now. Its next grant ends that.
    fn defer(&mut self, flow: &mut Flow, step: u32) {
        let stream = &mut self.streams[step as usize];
        flow.pacer.outlet.cancelled(self.plan.bytes(step, stream.settled..stream.offered, stream.length));
        (stream.settled, stream.deferred) = (stream.offered, stream.granted < stream.offered);
    }

    /// Passes over the receivers that have been silent since the last call, such as one whose ranks have not
    /// formed the group yet.
    pub(crate) fn skip_silent_receivers(&mut self, flow: &mut Flow) {
        if self.plan.is_paced() && !std::mem::take(&mut self.heard_receipt) {
            self.plan.clone().sends.values().for_each(|&step| self.defer(flow, step));
        }
    }

    /// Has a receive wait for the pacer if it may grant more, and otherwise tells its sender how things stand.
    pub(crate) fn await_room(&mut self, flow: &mut Flow, step: u32, from: Node, message: u32) {
        let stream = &mut self.streams[step as usize];
        if stream.granted < stream.reserved.min(stream.offered) {
            if !std::mem::replace(&mut stream.with_pacer, true) {
                flow.pacer.intake.enqueue(stream.turn, self.handle, step);
            }
        } else if stream.next == stream.granted {
            let full = stream.granted < stream.offered;
            if stream.settled < stream.next || full && !stream.deferred {
                self.grant_paced(flow, step, from, message, full);
            }
        }
    }

    /// The pacer has `room` for a receive.
    fn grant_turn(&mut self, flow: &mut Flow, now: Instant, step: u32, room: u64) {
        let plan = self.plan.clone();
        let Work::Recv { from, message } = plan.steps[step as usize].work else { return };
        let (stream, mut bytes) = (&mut self.streams[step as usize], 0);
        stream.with_pacer = false;
        let before = stream.granted;
        while bytes < room && stream.granted < stream.reserved.min(stream.offered) {
            bytes += plan.piece_len(step, stream.granted, stream.length);
            stream.granted += 1;
        }
        if stream.granted > before {
            flow.pacer.intake.passed(now, from, bytes);
            self.grant_paced(flow, step, from, message, false);
            self.await_room(flow, step, from, message);
        }
    }

    fn grant_paced(&mut self, flow: &mut Flow, step: u32, to: Node, message: u32, full: bool) {
        let mut header = self.header(flow, message);
        let stream = &mut self.streams[step as usize];
        (stream.settled, stream.deferred) = (stream.next, full);
        (header.slab, header.upto, header.length) = (stream.next, stream.granted, if full { FULL } else { 0 });
        flow.signal(to, FrameKind::Grant, header);
    }

    /// Gives back to the pacer what an operation that is ending still has outstanding.
    pub(crate) fn leave_pacer(&self, flow: &mut Flow) {
        for (index, (step, stream)) in (0..).zip(self.plan.steps.iter().zip(&self.streams)) {
            let bytes = |slabs| self.plan.bytes(index, slabs, stream.length);
            match step.work {
                Work::Recv { .. } => flow.pacer.intake.cancelled(bytes(stream.next..stream.granted)),
                Work::Send { .. } => flow.pacer.outlet.cancelled(bytes(stream.settled..stream.offered)),
                _ => {}
            }
        }
    }

    /// Takes its remaining turns in another order.
    pub(crate) fn follow(&mut self, flow: &mut Flow, order: Option<Rc<SendOrder>>) {
        self.order = order;
        flow.pacer.outlet.forget(self.handle);
        let plan = self.plan.clone();
        for &step in plan.sends.values() {
            if std::mem::take(&mut self.streams[step as usize].with_pacer) {
                self.await_turn(&plan, flow, step);
            }
        }
    }

    /// When a slab of a send is due.
    fn turn(&self, plan: &Plan, step: u32, slab: u32) -> u32 {
        let to = plan.steps[step as usize].peer;
        match (&self.order, &plan.turns) {
            (Some(order), _) => order.turn(to, slab, self.streams[step as usize].slabs),
            (None, turns) => turns.as_ref().map_or(0, |turns| turns.in_rotation(to, slab, self.row_is_shared)),
        }
    }
}
