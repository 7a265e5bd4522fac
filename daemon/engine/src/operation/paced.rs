//! Offers, grants and receipts in a paced operation.
//!
//! A sender offers its messages a turn at a time, as far as the pacer lets it. A receiver grants what
//! was offered, earliest turn first, and says in each grant how much has arrived. Turns only order
//! what is ready on both sides, so a late rank holds up no other pair, and no order can deadlock.

use std::{mem, ops::Range, rc::Rc, time::Instant};

use muster_api::{Kind, Node};

use super::state::Operation;
use crate::{
    exchange::SendOrder,
    executor::{Caller, Work},
    flow::{Flow, Pacer},
    frame::{FrameKind, Header},
};

/// In a grant's `length`: the receiver has no room for the rest of the offer, and may have none for long.
const FULL: u64 = 1;

impl Operation {
    /// The bytes in some slabs of a message.
    fn bytes(&self, message: u32, slabs: Range<u32>) -> u64 {
        let step = self.plan.program.messages[message as usize].step;
        self.plan.program.bytes(step, slabs, self.executor.stream(step).length)
    }

    /// The slabs of a message that have been sent or received.
    fn moved(&self, message: u32) -> u32 {
        self.executor.stream(self.plan.program.messages[message as usize].step).next
    }

    /// The slabs of a send that are ready and may be offered.
    fn unoffered(&self, message: u32) -> Range<u32> {
        let window = &self.transfers.windows[message as usize];
        let value = self.plan.program.messages[message as usize].value.filter(|_| !window.deferred);
        window.offered..value.map_or(0, |value| self.executor.stream(value).next)
    }

    /// The caller and the block that a send takes its slabs straight from.
    fn source(&self, message: u32) -> Option<(&Caller, u32)> {
        let value = self.plan.program.messages[message as usize].value?;
        let Work::Read { caller, block } = self.plan.program.steps[value as usize].work else { return None };
        Some((self.executor.callers()[caller as usize].as_ref()?, block))
    }

    /// When a slab of a send is due.
    fn turn(&self, message: u32, slab: u32) -> u32 {
        let send = &self.plan.program.messages[message as usize];
        match (&self.transfers.order, &self.plan.turns) {
            (Some(order), _) => order.turn(send.peer, slab, self.executor.stream(send.step).slabs),
            (None, Some(turns)) => turns.in_rotation(send.peer, slab, self.transfers.row_is_shared),
            (None, None) => 0,
        }
    }

    /// Has a send wait for its next turn, if it has something to offer.
    pub(super) fn await_turn(&mut self, pacer: &mut Pacer, message: u32) {
        let slabs = self.unoffered(message);
        if !slabs.is_empty() && !mem::replace(&mut self.transfers.windows[message as usize].queued, true) {
            pacer.outlet.enqueue(self.turn(message, slabs.start), self.handle, message);
        }
    }

    /// Offers what a send has for its turn.
    pub(super) fn offer_turn(&mut self, flow: &mut Flow, now: Instant, message: u32) {
        self.transfers.windows[message as usize].queued = false;
        let (send, to) = (self.plan.program.messages[message as usize], self.plan.peer(message));
        let (stream, Range { start, end }) = (self.executor.stream(send.step), self.unoffered(message));
        if start >= end {
            return;
        }
        let turn = self.turn(message, start);
        let upto = (start + 1..end).find(|&slab| self.turn(message, slab) != turn).unwrap_or(end);
        // While a rank stages its input, a slab for each peer would only get in the way of whole turns.
        let is_partial = upto < stream.slabs && self.turn(message, upto) == turn;
        if is_partial && flow.pacer.outlet.is_busy_with_other_than(to) && self.is_being_staged(message) {
            return;
        }
        flow.pacer.outlet.passed(now, to, self.bytes(message, start..upto));
        let mut header = self.header(&flow.outbox, send.number);
        (header.length, header.slab, header.upto) = (stream.length, turn, upto);
        flow.outbox.signal(to, FrameKind::Offer, header);
        self.transfers.windows[message as usize].offered = upto;
        self.await_turn(&mut flow.pacer, message);
    }

    /// Whether more of a send will come whatever the daemon does, and wake it. That cannot be said
    /// of a kind with a delta form, whose rank may wait for output before it marks more.
    fn is_being_staged(&self, message: u32) -> bool {
        matches!(self.identity.signature.kind, Kind::Alltoall | Kind::Alltoallv)
            && self.source(message).is_some_and(|(caller, _)| caller.input_ready < caller.input.window() / 2)
    }

    /// Takes what a grant says besides: how much has arrived, and whether the rest of the offer must wait.
    pub(super) fn handle_receipt(&mut self, pacer: &mut Pacer, now: Instant, message: u32, header: &Header) {
        let settled = self.transfers.windows[message as usize].settled;
        let arrived = header.slab.min(self.moved(message)).max(settled);
        pacer.delivered(now, self.bytes(message, settled..arrived));
        let window = &mut self.transfers.windows[message as usize];
        (window.settled, window.deferred) = (arrived, false);
        self.transfers.unanswered = false;
        if header.length == FULL {
            self.defer(pacer, message);
        }
    }

    /// Lets other sends have the turn of one whose receiver takes nothing for now. Its next grant ends that.
    fn defer(&mut self, pacer: &mut Pacer, message: u32) {
        let window = &mut self.transfers.windows[message as usize];
        let unsettled = mem::replace(&mut window.settled, window.offered)..window.offered;
        window.deferred = window.granted < window.offered;
        pacer.outlet.cancelled(self.bytes(message, unsettled));
    }

    /// Passes over the receivers that have been silent since the last call, such as one whose ranks have not
    /// formed the group yet.
    pub(super) fn skip_silent_receivers(&mut self, pacer: &mut Pacer) {
        if self.plan.is_paced() && mem::replace(&mut self.transfers.unanswered, true) {
            self.plan.clone().sends.values().for_each(|&message| self.defer(pacer, message));
        }
    }

    /// Has a receive wait for the pacer if it may grant more, and otherwise tells its sender how things stand.
    pub(super) fn await_room(&mut self, flow: &mut Flow, message: u32) {
        let (arrived, window) = (self.moved(message), &mut self.transfers.windows[message as usize]);
        if window.granted < window.reserved.min(window.offered) {
            if !mem::replace(&mut window.queued, true) {
                flow.pacer.intake.enqueue(window.turn, self.handle, message);
            }
        } else if arrived == window.granted {
            let full = window.granted < window.offered;
            if window.settled < arrived || full && !window.deferred {
                self.grant_paced(flow, message, full);
            }
        }
    }

    /// The pacer has `room` for a receive.
    pub(super) fn grant_turn(&mut self, flow: &mut Flow, now: Instant, message: u32, room: u64) {
        let (window, mut bytes) = (self.transfers.windows[message as usize], 0);
        let mut granted = window.granted;
        while bytes < room && granted < window.reserved.min(window.offered) {
            bytes += self.bytes(message, granted..granted + 1);
            granted += 1;
        }
        let kept = &mut self.transfers.windows[message as usize];
        (kept.granted, kept.queued) = (granted, false);
        if granted > window.granted {
            flow.pacer.intake.passed(now, self.plan.peer(message), bytes);
            self.grant_paced(flow, message, false);
            self.await_room(flow, message);
        }
    }

    fn grant_paced(&mut self, flow: &mut Flow, message: u32, full: bool) {
        let mut header = self.header(&flow.outbox, self.plan.program.messages[message as usize].number);
        let (arrived, window) = (self.moved(message), &mut self.transfers.windows[message as usize]);
        (window.settled, window.deferred) = (arrived, full);
        (header.slab, header.upto, header.length) = (arrived, window.granted, if full { FULL } else { 0 });
        flow.outbox.signal(self.plan.peer(message), FrameKind::Grant, header);
    }

    /// Gives back to the pacer what an operation that is ending still has outstanding.
    pub(super) fn leave_pacer(&self, pacer: &mut Pacer) {
        for (index, (message, window)) in (0..).zip(self.plan.program.messages.iter().zip(&self.transfers.windows)) {
            match message.value {
                None => pacer.intake.cancelled(self.bytes(index, self.moved(index)..window.granted)),
                Some(_) => pacer.outlet.cancelled(self.bytes(index, window.settled..window.offered)),
            }
        }
    }

    /// The receiver and the length of each block that takes turns, until the other nodes have been told them.
    pub(crate) fn unshared_row(&self) -> Option<impl Iterator<Item = (Node, u64)> + Clone> {
        let one_shot = self.plan.turns.as_ref().filter(|_| !self.transfers.row_is_shared)?.one_shot;
        Some((0..).zip(&self.plan.program.messages).filter_map(move |(index, message)| {
            let length = self.source(index).map(|(caller, block)| caller.input.blocks().get(block).len)?;
            (length > one_shot).then_some((message.peer, length))
        }))
    }

    /// Takes its remaining turns in another order, now that the other nodes have been told its row.
    pub(crate) fn follow(&mut self, pacer: &mut Pacer, order: Option<Rc<SendOrder>>) {
        (self.transfers.order, self.transfers.row_is_shared) = (order, true);
        pacer.outlet.forget(self.handle);
        for &message in self.plan.clone().sends.values() {
            if mem::take(&mut self.transfers.windows[message as usize].queued) {
                self.await_turn(pacer, message);
            }
        }
    }
}
