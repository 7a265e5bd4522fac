//! How each kind of step moves its watermark.

use muster_api::{Error, ErrorKind, Kind, Node, Rank, Result};
use muster_shm::{Span, SpanMut};

use crate::{
    Action, FrameKind, Piece, Receipt,
    flow::credit::{FRAME_COST, Flow},
    operation::{
        plan::{Plan, Work},
        state::{Operation, UNKNOWN},
    },
};

/// A whole message of at most this many bytes overtakes bulk data.
const URGENT: u64 = 8 << 10;
/// What any step costs of the quota, so that even empty ones leave links their turn.
const STEP_COST: u64 = 256;

impl Operation {
    /// Moves steps, a slab at a time, until none can move or the quota is spent.
    pub(crate) fn run(&mut self, flow: &mut Flow) -> Result<()> {
        let plan = self.plan.clone();
        while flow.quota > 0
            && let Some(step) = self.ready.pop_front()
        {
            self.streams[step as usize].queued = false;
            if self.streams[step as usize].finished {
                continue;
            }
            let bytes = match plan.steps[step as usize].work {
                Work::Read { caller, block } => self.read(&plan, flow, step, caller, block),
                Work::Recv { from, message } => self.receive(&plan, flow, step, from, message),
                Work::Combine { ref inputs, terms } => self.combine(&plan, flow, step, inputs, terms)?,
                Work::Send { to, message, value } => self.send(&plan, flow, step, to, message, value),
                Work::Write { caller, block, value } => self.write(&plan, flow, step, caller, block, value)?,
            };
            flow.quota = flow.quota.saturating_sub(bytes + STEP_COST);
        }
        self.report(&plan, flow);
        Ok(())
    }

    fn report(&mut self, plan: &Plan, flow: &mut Flow) {
        for (share, caller) in plan.shares.iter().zip(&mut self.callers) {
            let Some(caller) = caller.as_mut().filter(|caller| caller.moved) else { continue };
            caller.moved = false;
            let Some(ticket) = caller.ticket else { continue };
            let open = share.writes.iter().map(|&step| &self.streams[step as usize]).filter(|stream| !stream.finished);
            let output_ready = open.map(|stream| u64::from(stream.next) * plan.slab).min().unwrap_or(u64::MAX);
            flow.actions.push_back(Action::Progress { ticket, input_taken: caller.input_taken, output_ready });
        }
    }

    /// One slab of a value that has reached it.
    #[inline]
    pub(crate) fn span(&self, plan: &Plan, value: u32, slab: u32) -> Span<'_> {
        let stream = &self.streams[value as usize];
        match plan.steps[value as usize].work {
            Work::Read { caller, block } => match &self.callers[caller] {
                Some(caller) => caller.input.span(block, plan.range(value, slab, stream.length)),
                None => Span::from(&[][..]),
            },
            _ => stream.pieces[(slab - stream.released) as usize].bytes().into(),
        }
    }

    fn piece(&self, plan: &Plan, flow: &Flow, value: u32, slab: u32) -> Piece {
        let stream = &self.streams[value as usize];
        let Work::Read { caller, block } = plan.steps[value as usize].work else {
            return Piece::Scratch(stream.pieces[(slab - stream.released) as usize].clone());
        };
        let input = self.callers[caller].as_ref().map(|caller| &caller.input);
        let shared = input.and_then(|input| input.shared_span(block, plan.range(value, slab, stream.length)));
        shared.map_or_else(|| Piece::Scratch(flow.pool.take(0)), Piece::Input)
    }

    /// Gives a step the length of the value that it uses, and returns whether that is known.
    #[inline]
    fn inherit(&mut self, step: u32, value: u32) -> bool {
        let (length, slabs) = (self.streams[value as usize].length, self.streams[value as usize].slabs);
        (self.streams[step as usize].length, self.streams[step as usize].slabs) = (length, slabs);
        slabs != UNKNOWN
    }

    fn finish(&mut self, flow: &mut Flow, step: u32, caller: Option<usize>) {
        self.streams[step as usize].finished = true;
        self.unfinished -= 1;
        if let Some(index) = caller {
            self.callers[index].iter_mut().for_each(|caller| caller.unfinished -= 1);
            self.answer_if_served(flow, index);
        }
    }

    /// Drops the slabs of `value` that no step needs any more, which makes room for later ones.
    pub(crate) fn release(&mut self, plan: &Plan, flow: &mut Flow, value: u32) {
        let planned = &plan.steps[value as usize];
        let done = planned.users.iter().map(|&user| self.streams[user as usize].done).min();
        let stream = &mut self.streams[value as usize];
        let released = done.unwrap_or(stream.next);
        if released <= stream.released {
            return;
        }
        let count = released - std::mem::replace(&mut stream.released, released);
        let Work::Read { caller: index, .. } = planned.work else {
            stream.pieces.drain(..count as usize);
            return if !stream.finished {
                self.wake(value)
            };
        };
        if released == stream.slabs {
            self.finish(flow, value, Some(index));
        }
        let share = &plan.shares[index];
        let Some(caller) = &mut self.callers[index] else { return };
        let windowed = caller.input.blocks().longest() > caller.input.window();
        if !windowed && !caller.in_place {
            return;
        }
        let open = share.reads.iter().map(|&step| &self.streams[step as usize]).filter(|stream| !stream.finished);
        let taken = open.map(|stream| u64::from(stream.released) * plan.slab).min().unwrap_or(u64::MAX);
        if taken > caller.input_taken {
            (caller.input_taken, caller.moved) = (taken, caller.moved || windowed);
            if caller.in_place {
                self.wake_all(&share.writes);
            }
        }
    }

    fn read(&mut self, plan: &Plan, flow: &mut Flow, step: u32, caller: usize, block: u32) -> u64 {
        let Some(caller) = &self.callers[caller] else { return 0 };
        let stream = &mut self.streams[step as usize];
        stream.length = caller.input.blocks().get(block).len;
        stream.slabs = plan.slabs(stream.length);
        stream.next =
            if caller.input_ready >= stream.length { stream.slabs } else { (caller.input_ready / plan.slab) as u32 };
        let users = &plan.steps[step as usize].users;
        self.wake_all(users);
        if users.is_empty() {
            self.release(plan, flow, step);
        }
        0
    }

    /// The slab below which a receive may grant: its window, or as far as the early budget goes.
    fn reserve(&mut self, plan: &Plan, flow: &mut Flow, step: u32) -> u32 {
        let stream = &mut self.streams[step as usize];
        if self.absent < self.callers.len() {
            stream.reserved = stream.reserved.max(stream.slabs.min(stream.released.saturating_add(plan.depth)));
        }
        while self.absent > 0 && stream.reserved < stream.slabs.min(stream.next.saturating_add(plan.depth)) {
            let cost = plan.piece_len(step, stream.reserved, stream.length) + FRAME_COST;
            if !flow.borrow_early(cost) {
                if !std::mem::replace(&mut self.starved, true) {
                    flow.starved.push_back(self.handle);
                }
                break;
            }
            self.early += cost;
            stream.reserved += 1;
        }
        stream.reserved
    }

    fn receive(&mut self, plan: &Plan, flow: &mut Flow, step: u32, from: Node, message: u32) -> u64 {
        let stream = &self.streams[step as usize];
        if stream.slabs == UNKNOWN {
            return 0;
        }
        if stream.next == stream.slabs {
            if plan.is_paced() {
                self.await_room(flow, step, from, message);
            }
            self.finish(flow, step, None);
            return 0;
        }
        // The rest of a short message follows on credit, or its sender will make an offer.
        if stream.offered <= stream.next && plan.may_be_eager(step, stream.slabs - 1, stream.length) {
            return 0;
        }
        let limit = self.reserve(plan, flow, step);
        let stream = &mut self.streams[step as usize];
        if plan.is_paced() {
            self.await_room(flow, step, from, message);
        } else if limit > stream.granted
            && (stream.granted == stream.next || limit - stream.granted >= plan.depth / 2 || limit == stream.slabs)
        {
            stream.granted = limit;
            let mut header = self.header(flow, message);
            header.upto = limit;
            flow.signal(from, FrameKind::Grant, header);
        }
        0
    }

    fn combine(&mut self, plan: &Plan, flow: &mut Flow, step: u32, inputs: &[u32], terms: Option<u32>) -> Result<u64> {
        let slab = self.streams[step as usize].next;
        let has_room = slab < self.streams[step as usize].released.saturating_add(plan.depth);
        // Searching from the end finds a missing input soonest, since they tend to arrive in order.
        if !has_room || inputs.iter().rev().any(|&input| self.streams[input as usize].next <= slab) {
            return Ok(0);
        }
        self.inherit(step, inputs[0]);
        let length = self.streams[step as usize].length;
        if let Some(&odd) = inputs.iter().find(|&&input| self.streams[input as usize].length != length) {
            let (signature, sequence) = (self.signature, self.key.sequence);
            let (one, other) = (length / plan.element, self.streams[odd as usize].length / plan.element);
            let message = format!(
                "{} #{sequence}: ranks count one block as {one} and as {other} x {}",
                signature.kind, signature.dtype
            );
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        let len = plan.piece_len(step, slab, length);
        let mut result = flow.pool.take(len as usize);
        if let Some(kernel) = plan.kernel {
            let (target, spans) =
                (SpanMut::from(result.bytes_mut()), inputs.iter().map(|&input| self.span(plan, input, slab)));
            match &flow.spread {
                Some(spread) => target.fold_spread(kernel, spans, terms, &**spread),
                None => target.fold(kernel, spans, terms),
            }
        }
        self.streams[step as usize].pieces.push_back(result);
        self.wake_all(&plan.steps[step as usize].users);
        self.pass_slab(flow, step, None);
        inputs.iter().for_each(|&input| self.release(plan, flow, input));
        Ok(len * inputs.len() as u64)
    }

    /// Moves a combine or a write past the slab that it has just handled.
    #[inline]
    fn pass_slab(&mut self, flow: &mut Flow, step: u32, caller: Option<usize>) {
        let stream = &mut self.streams[step as usize];
        stream.next += 1;
        stream.done = stream.next;
        if stream.next == stream.slabs { self.finish(flow, step, caller) } else { self.wake(step) }
    }

    fn send(&mut self, plan: &Plan, flow: &mut Flow, step: u32, to: Node, message: u32, value: u32) -> u64 {
        if !self.inherit(step, value) {
            return 0;
        }
        let (available, mut header) = (self.streams[value as usize].next, self.header(flow, message));
        let stream = &mut self.streams[step as usize];
        let (slab, len) = (stream.next, plan.piece_len(step, stream.next, stream.length));
        (header.length, header.slab) = (stream.length, slab);
        // A send's first frame is always urgent and never waits, which keeps a rank's messages in order.
        let opens_send = self.signature.kind == Kind::Send && slab == 0 && stream.offered == 0;
        let unannounced = !plan.is_paced() || stream.offered == 0 && !stream.with_pacer;
        let kind = match slab < available {
            true if slab < stream.granted => FrameKind::Data,
            true if unannounced && plan.may_be_eager(step, slab, stream.length) && flow.spend(to, len) => {
                if plan.is_paced() {
                    (stream.offered, stream.settled) = (slab + 1, slab + 1);
                }
                FrameKind::Eager
            }
            _ if plan.is_paced() => {
                self.await_turn(plan, flow, step);
                return 0;
            }
            blocked => {
                // A receiver that has heard of a long message grants it without more offers.
                let unheard = slab == 0 || plan.may_be_eager(step, stream.slabs - 1, stream.length);
                if opens_send || blocked && unheard && stream.offered <= slab {
                    (stream.offered, header.upto) = (slab + 1, slab + 1);
                    flow.signal(to, FrameKind::Offer, header);
                }
                return 0;
            }
        };
        stream.next += 1;
        let urgent = opens_send || stream.slabs == 1 && len <= URGENT;
        if stream.next < stream.slabs {
            self.wake(step);
        }
        let payload = Some((self.piece(plan, flow, value, slab), Receipt { operation: self.handle, step }));
        flow.actions.push_back(Action::Send { to, header: header.with(kind, len as usize), payload, urgent });
        0
    }

    /// A link no longer needs the oldest payload of a send.
    pub(crate) fn handle_sent(&mut self, flow: &mut Flow, step: u32) {
        let (plan, stream) = (self.plan.clone(), &mut self.streams[step as usize]);
        stream.done += 1;
        if stream.done == stream.slabs {
            self.finish(flow, step, None);
        }
        if let Work::Send { value, .. } = plan.steps[step as usize].work {
            self.release(&plan, flow, value);
        }
    }

    fn write(&mut self, plan: &Plan, flow: &mut Flow, step: u32, index: usize, block: u32, value: u32) -> Result<u64> {
        if !self.inherit(step, value) {
            return Ok(0);
        }
        let Some(caller) = &self.callers[index] else { return Ok(0) };
        let (slab, length, kind) =
            (self.streams[step as usize].next, self.streams[step as usize].length, self.signature.kind);
        let wanted = caller.output.blocks().get(block).len;
        if wanted != length && kind != Kind::Send && caller.ticket.is_some() {
            let source = match kind {
                _ if kind.splits_output() => Rank(block),
                _ if kind.has_root() => self.signature.root,
                _ => self.origin,
            };
            return Err(self.signature.count_mismatch(
                self.key.sequence,
                (source, length),
                (plan.shares[index].rank, wanted),
            ));
        }
        let end = length.min((u64::from(slab) + 1) * plan.slab);
        let has_room = end <= caller.output_taken.saturating_add(caller.output.window());
        if slab >= self.streams[value as usize].next || !has_room || caller.in_place && caller.input_taken < end {
            return Ok(0);
        }
        let data = self.span(plan, value, slab);
        let len = data.size() as u64;
        caller.output.span_mut(block, plan.range(step, slab, length)).copy_from(data);
        // The end of a short block may be what the watermark of a longer one was waiting for.
        self.callers[index].iter_mut().for_each(|caller| caller.moved |= end < caller.output.blocks().longest());
        self.pass_slab(flow, step, Some(index));
        self.release(plan, flow, value);
        Ok(len)
    }
}
