//! Carries an executor's sends and receives in frames, under flow control.

use std::{mem, time::Instant};

use muster_api::{Error, ErrorKind, Kind, Node, Rank, Received, Result};

use super::state::{Identity, Operation, Spare};
use crate::{
    action::{Action, Receipt},
    executor::{CountMismatch, Workspace},
    flow::{FRAME_COST, Flow, Outbox},
    frame::{FrameKind, Header},
    piece::Scratch,
    request::MAX_BLOCK,
};

/// A whole message of at most this many bytes overtakes bulk data.
const URGENT: u64 = 8 << 10;

impl Operation {
    /// Moves steps until none can move or the quota is spent.
    pub(super) fn run(&mut self, flow: &mut Flow, workspace: &mut Workspace) -> Result<()> {
        while let Some(message) =
            self.executor.run(&self.plan.program, workspace).map_err(|mismatch| self.explain(mismatch))?
        {
            match self.plan.program.messages[message as usize].value {
                Some(value) => self.send(flow, workspace, message, value),
                None => self.receive(flow, message),
            }
        }
        self.report(&mut flow.outbox);
        Ok(())
    }

    #[cold]
    fn explain(&self, mismatch: CountMismatch) -> Error {
        let Identity { key, signature, origin, .. } = self.identity;
        let (kind, dtype, sequence) = (signature.kind, signature.dtype, key.sequence);
        match mismatch {
            CountMismatch::Combine { one, other } => {
                let (one, other) = (one / signature.element_size(), other / signature.element_size());
                let message = format!("{kind} #{sequence}: ranks count one block as {one} and as {other} x {dtype}");
                Error::new(ErrorKind::Mismatch, message)
            }
            CountMismatch::Write { rank, block, sent, wanted } => {
                let source = match kind {
                    _ if kind.splits_output() => Rank(block),
                    _ if kind.has_root() => signature.root,
                    _ => origin,
                };
                signature.count_mismatch(sequence, (source, sent), (rank, wanted))
            }
        }
    }

    /// Tells the callers how far they have got, and answers those that are served.
    #[inline]
    fn report(&mut self, outbox: &mut Outbox) {
        let (program, Identity { signature, origin, .. }) = (&self.plan.program, &self.identity);
        self.executor.report(program, |ticket, caller, marks| match marks {
            Some((input_taken, output_ready)) => {
                outbox.actions.push_back(Action::Progress { ticket, input_taken, output_ready });
            }
            None if signature.kind == Kind::Send && !program.shares[caller].writes.is_empty() => {
                outbox.answer(ticket, Ok(Received { source: origin.0, tag: signature.tag, count: signature.count.0 }));
            }
            None => outbox.answer(ticket, Ok(Received::default())),
        });
    }

    /// Gives back what it holds, and answers with `error` the callers that are not served.
    pub(super) fn end(&mut self, flow: &mut Flow, error: Option<&Error>) -> Spare {
        if self.plan.is_paced() {
            self.leave_pacer(&mut flow.pacer);
        }
        for (message, window) in (0..).zip(&self.transfers.windows).filter(|(_, window)| window.credit > 0) {
            flow.credit.refund(&mut flow.outbox, self.plan.peer(message), window.credit);
        }
        flow.early.repay(self.transfers.early);
        if self.transfers.unsent > 0 {
            flow.outbox.actions.push_back(Action::Recall);
        }
        if error.is_some() {
            self.report(&mut flow.outbox);
        }
        let outcome = || error.cloned().map_or(Ok(Received::default()), Err);
        self.executor.stop(&self.plan.program, |ticket| flow.outbox.answer(ticket, outcome()));
        self.transfers.windows.clear();
        (mem::take(&mut self.executor), mem::take(&mut self.transfers.windows))
    }

    fn send(&mut self, flow: &mut Flow, workspace: &Workspace, message: u32, value: u32) {
        let (plan, send) = (&*self.plan, self.plan.program.messages[message as usize]);
        let (to, mut header) = (plan.peer(message), self.header(&flow.outbox, send.number));
        let (stream, window) = (self.executor.stream(send.step), &mut self.transfers.windows[message as usize]);
        let (slab, len) = (stream.next, plan.program.piece_len(send.step, stream.next, stream.length));
        (header.length, header.slab) = (stream.length, slab);
        // A send's first frame is always urgent and never waits, which keeps a rank's messages in order.
        let opens_send = self.identity.signature.kind == Kind::Send && slab == 0 && window.offered == 0;
        let unannounced = !plan.is_paced() || window.offered == 0 && !window.queued;
        let kind = match slab < self.executor.stream(value).next {
            true if slab < window.granted => {
                if self.transfers.unsent >= plan.most_unsent || window.queued && !plan.is_paced() {
                    if !mem::replace(&mut window.queued, true) {
                        self.transfers.held_back.push_back(message);
                    }
                    return;
                }
                FrameKind::Data
            }
            true if unannounced && plan.may_be_eager(send.step, slab, stream.length) && flow.credit.spend(to, len) => {
                if plan.is_paced() {
                    (window.offered, window.settled) = (slab + 1, slab + 1);
                }
                FrameKind::Eager
            }
            _ if plan.is_paced() => return self.await_turn(&mut flow.pacer, message),
            blocked => {
                // A receiver that has heard of a long message grants it without more offers.
                let unheard = slab == 0 || plan.may_be_eager(send.step, stream.slabs - 1, stream.length);
                if opens_send || blocked && unheard && window.offered <= slab {
                    (window.offered, header.upto) = (slab + 1, slab + 1);
                    flow.outbox.signal(to, FrameKind::Offer, header);
                }
                return;
            }
        };
        let urgent = opens_send || stream.slabs == 1 && len <= URGENT;
        let piece = self.executor.take(&plan.program, &workspace.pool, send.step, value);
        let payload = Some((piece, Receipt { operation: self.handle, message }));
        self.transfers.unsent += 1;
        flow.outbox.actions.push_back(Action::Send { to, header: header.with(kind, len as usize), payload, urgent });
    }

    /// A link no longer needs the oldest payload of a send.
    #[inline]
    pub(super) fn handle_sent(&mut self, message: u32) {
        let (program, transfers) = (&self.plan.program, &mut self.transfers);
        let send = program.messages[message as usize];
        if let Some(value) = send.value {
            self.executor.sent(program, send.step, value);
        }
        transfers.unsent -= 1;
        if let Some(next) = transfers.held_back.pop_front() {
            transfers.windows[next as usize].queued = false;
            self.executor.wake(program.messages[next as usize].step);
        }
    }

    fn receive(&mut self, flow: &mut Flow, message: u32) {
        let (plan, receive) = (&*self.plan, self.plan.program.messages[message as usize]);
        let (stream, window) = (self.executor.stream(receive.step), &mut self.transfers.windows[message as usize]);
        if !stream.finished {
            // The rest of a short message follows on credit, or its sender will make an offer.
            if window.offered <= stream.next && plan.may_be_eager(receive.step, stream.slabs - 1, stream.length) {
                return;
            }
            window.reserved = window.reserved.max(self.executor.room(&plan.program, receive.step));
            // While a local rank is late, the early budget pays for more.
            let wanted = stream.slabs.min(stream.next.saturating_add(plan.program.depth));
            while !self.executor.has_all_callers() && window.reserved < wanted {
                let cost = plan.program.piece_len(receive.step, window.reserved, stream.length) + FRAME_COST;
                if !flow.early.take(cost) {
                    if !mem::replace(&mut self.transfers.starved, true) {
                        flow.early.starved.push_back(self.handle);
                    }
                    break;
                }
                self.transfers.early += cost;
                window.reserved += 1;
            }
        }
        let (limit, granted) = (window.reserved, window.granted);
        if plan.is_paced() {
            self.await_room(flow, message);
        } else if limit > granted
            && (granted == stream.next || limit - granted >= plan.program.depth / 2 || limit == stream.slabs)
        {
            window.granted = limit;
            let mut header = self.header(&flow.outbox, receive.number);
            header.upto = limit;
            flow.outbox.signal(plan.peer(message), FrameKind::Grant, header);
        }
    }

    pub(crate) fn handle_grant(&mut self, flow: &mut Flow, now: Instant, header: &Header) {
        let Some(&message) = self.plan.sends.get(&(Node(header.node), header.message)) else { return };
        let window = &mut self.transfers.windows[message as usize];
        window.granted = window.granted.max(header.upto);
        if self.plan.is_paced() {
            self.handle_receipt(&mut flow.pacer, now, message, header);
        }
        self.executor.wake(self.plan.program.messages[message as usize].step);
    }

    /// Takes an offer, or a slab with the offer that rides on it.
    pub(crate) fn handle_data(
        &mut self,
        flow: &mut Flow,
        now: Instant,
        header: &Header,
        payload: Option<Scratch>,
    ) -> Result<()> {
        let (program, from, eager) = (&self.plan.program, Node(header.node), header.kind() == Some(FrameKind::Eager));
        let out_of_step = || {
            let (kind, sequence) = (self.identity.signature.kind, self.identity.key.sequence);
            Err(Error::new(
                ErrorKind::Mismatch,
                format!("{kind} #{sequence}: node {from} sent a frame that fits no step"),
            ))
        };
        let credit = if eager { header.payload_len() as u64 + FRAME_COST } else { 0 };
        let Some(&message) = self.plan.receives.get(&(from, header.message)) else {
            flow.credit.refund(&mut flow.outbox, from, credit);
            return out_of_step();
        };
        let (step, window) = (program.messages[message as usize].step, &mut self.transfers.windows[message as usize]);
        window.credit += credit;
        let is_sound = header.length <= MAX_BLOCK && header.length & (program.element - 1) == 0;
        if !is_sound || !self.executor.announce(program, step, header.length) {
            return out_of_step();
        }
        let stream = self.executor.stream(step);
        window.offered = window.offered.max(header.upto.min(stream.slabs));
        let Some(payload) = payload else {
            window.turn = header.slab;
            return Ok(());
        };
        let (len, slab, was_granted) = (payload.bytes().len() as u64, stream.next, stream.next < window.granted);
        let expected = header.slab == slab && slab < stream.slabs && (eager || was_granted);
        if !expected || len != program.piece_len(step, slab, stream.length) {
            return out_of_step();
        }
        if self.plan.is_paced() && was_granted {
            flow.pacer.arrived(now, len);
        } else {
            window.settled = slab + 1;
        }
        (window.granted, window.reserved) = (window.granted.max(slab + 1), window.reserved.max(slab + 1));
        self.executor.deliver(program, step, payload);
        Ok(())
    }
}
