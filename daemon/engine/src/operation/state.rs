//! One operation on one node: its callers, the watermarks of its steps, and what frames do to them.

use std::{
    collections::VecDeque,
    rc::Rc,
    time::{Duration, Instant},
};

use muster_api::{Error, ErrorKind, GroupId, Kind, Node, Rank, Received, Result, Signature};
use muster_shm::Region;

use crate::{
    Action, FrameKind, Header, Request, Scratch, Ticket,
    action::MAX_BLOCK,
    exchange::send_order::SendOrder,
    flow::credit::{FRAME_COST, Flow},
    group::waits::RollCall,
    operation::plan::{Plan, Work},
};

/// Names an operation within its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub(crate) sequence: u64,
    /// A send is numbered among those of its source.
    pub(crate) source: Option<Rank>,
}

/// Names an operation in its engine, and nothing once that operation has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Handle {
    pub(crate) serial: u64,
    pub(crate) index: usize,
}

/// The number of slabs of a stream whose length is not known yet.
pub(crate) const UNKNOWN: u32 = u32::MAX;

/// The watermarks of one step, in slabs.
#[derive(Debug, Default)]
pub(crate) struct Stream {
    /// The bytes in the whole block.
    pub(crate) length: u64,
    pub(crate) slabs: u32,
    /// The step has handled the slabs below this.
    pub(crate) next: u32,
    /// It no longer needs its inputs below this: for a send, the link has taken them.
    pub(crate) done: u32,
    /// No step needs its value below this. `pieces` holds the slabs from here to `next`.
    pub(crate) released: u32,
    pub(crate) pieces: VecDeque<Scratch>,
    pub(crate) offered: u32,
    pub(crate) granted: u32,
    /// The slabs below this are paid for, by the window or the early budget.
    pub(crate) reserved: u32,
    /// The sender's credit that it holds.
    pub(crate) credit: u64,
    pub(crate) queued: bool,
    /// In a paced operation: the turn of the last offer, and the slab below which a receipt has been given or
    /// is no longer awaited.
    pub(crate) turn: u32,
    pub(crate) settled: u32,
    /// The receiver has no room for what has been offered, and the sender knows.
    pub(crate) deferred: bool,
    pub(crate) with_pacer: bool,
    pub(crate) finished: bool,
}

/// A local rank's part in an operation. Watermarks count the bytes of each block.
#[derive(Debug)]
pub(crate) struct Caller {
    /// Absent once it has been answered, or if its output is to be thrown away.
    pub(crate) ticket: Option<Ticket>,
    pub(crate) input: Region,
    pub(crate) output: Region,
    pub(crate) in_place: bool,
    pub(crate) input_ready: u64,
    pub(crate) input_taken: u64,
    pub(crate) output_taken: u64,
    /// Whether its watermarks have risen since they were last reported.
    pub(crate) moved: bool,
    pub(crate) unfinished: usize,
}

impl Caller {
    pub(crate) fn new(request: Request) -> Self {
        let Request { ticket, signature, input, output, input_ready, .. } = request;
        // Any other kind may overlap only in the rank's own block, which stays as it is.
        let in_place = signature.kind.reduces() && input.overlaps(&output);
        Caller { ticket: Some(ticket), input, output, in_place, input_ready, output_taken: 0, ..Caller::discarding() }
    }

    pub(crate) fn discarding() -> Self {
        Caller {
            ticket: None,
            input: Region::NONE,
            output: Region::NONE,
            in_place: false,
            input_ready: u64::MAX,
            input_taken: 0,
            output_taken: u64::MAX,
            moved: false,
            unfinished: 0,
        }
    }
}

/// The allocations of an ended operation, for the next.
#[derive(Default)]
pub(crate) struct Spare {
    streams: Vec<Stream>,
    callers: Vec<Option<Caller>>,
    ready: VecDeque<u32>,
}

pub(crate) struct Operation {
    pub(crate) handle: Handle,
    pub(crate) group: GroupId,
    pub(crate) key: Key,
    pub(crate) signature: Signature,
    /// A rank that called with this signature; for a send, its source.
    pub(crate) origin: Rank,
    pub(crate) plan: Rc<Plan>,
    /// One for each step, and perhaps spare ones after them.
    pub(crate) streams: Vec<Stream>,
    pub(crate) callers: Vec<Option<Caller>>,
    pub(crate) absent: usize,
    pub(crate) unfinished: usize,
    /// Steps that may be able to move.
    pub(crate) ready: VecDeque<u32>,
    /// Whether the engine will run it, and whether it waits for the early budget.
    pub(crate) scheduled: bool,
    pub(crate) starved: bool,
    /// Whether a receiver has answered since the last tick.
    pub(crate) heard_receipt: bool,
    /// The order of its turns, if not a rotation, and whether the other nodes have been told its row.
    pub(crate) order: Option<Rc<SendOrder>>,
    pub(crate) row_is_shared: bool,
    /// What it holds of the early budget.
    pub(crate) early: u64,
    pub(crate) started: Instant,
    pub(crate) deadline: Option<(Instant, Duration)>,
    /// The slabs that its steps had handled at the last tick.
    pub(crate) slabs_moved: u64,
    pub(crate) roll_call: Option<Box<RollCall>>,
}

/// What names an operation to other nodes.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) group: GroupId,
    pub(crate) key: Key,
    pub(crate) signature: Signature,
    pub(crate) origin: Rank,
}

impl Operation {
    pub(crate) fn new(handle: Handle, identity: Identity, plan: Rc<Plan>, now: Instant, spare: Spare) -> Self {
        let Spare { mut streams, mut callers, ready } = spare;
        streams.resize_with(streams.len().max(plan.steps.len()), Stream::default);
        streams[..plan.steps.len()].iter_mut().for_each(|stream| stream.slabs = UNKNOWN);
        callers.resize_with(plan.shares.len(), || None);
        let Identity { group, key, signature, origin } = identity;
        Operation {
            handle,
            group,
            key,
            signature,
            origin,
            absent: plan.shares.len(),
            unfinished: plan.steps.len(),
            order: plan.turns.as_ref().and_then(|turns| turns.order.clone()),
            row_is_shared: false,
            plan,
            streams,
            callers,
            ready,
            scheduled: false,
            starved: false,
            heard_receipt: true,
            early: 0,
            started: now,
            deadline: None,
            slabs_moved: 0,
            roll_call: None,
        }
    }

    /// Ends it: gives back what it holds, and answers any callers with `error`.
    pub(crate) fn end(mut self, flow: &mut Flow, error: Option<&Error>) -> Spare {
        let mut sending = false;
        if self.plan.is_paced() {
            self.leave_pacer(flow);
        }
        for (step, stream) in self.plan.steps.iter().zip(&mut self.streams) {
            match step.work {
                Work::Recv { from, .. } => flow.refund(from, stream.credit),
                Work::Send { .. } => sending |= stream.done < stream.next,
                _ => {}
            }
            stream.pieces.clear();
            *stream = Stream { pieces: std::mem::take(&mut stream.pieces), ..Stream::default() };
        }
        flow.repay_early(self.early);
        if sending {
            flow.actions.push_back(Action::Recall);
        }
        for ticket in self.callers.drain(..).filter_map(|caller| caller?.ticket) {
            let outcome = error.cloned().map_or(Ok(Received::default()), Err);
            flow.actions.push_back(Action::Done { ticket, outcome });
        }
        self.ready.clear();
        Spare { streams: self.streams, callers: self.callers, ready: self.ready }
    }

    pub(crate) fn is_over(&self) -> bool {
        self.unfinished == 0 && self.absent == 0
    }

    #[inline]
    pub(crate) fn wake(&mut self, step: u32) {
        if !std::mem::replace(&mut self.streams[step as usize].queued, true) {
            self.ready.push_back(step);
        }
    }

    #[inline]
    pub(crate) fn wake_all(&mut self, steps: &[u32]) {
        steps.iter().for_each(|&step| self.wake(step));
    }

    /// Lets every receive see whether it may grant more.
    pub(crate) fn wake_receives(&mut self) {
        let plan = self.plan.clone();
        for &step in plan.receives.values() {
            if self.streams[step as usize].slabs != UNKNOWN && !self.streams[step as usize].finished {
                self.wake(step);
            }
        }
    }

    /// A local rank has called.
    pub(crate) fn seat(
        &mut self,
        flow: &mut Flow,
        index: usize,
        mut caller: Caller,
        deadline: Option<(Instant, Duration)>,
    ) {
        let plan = self.plan.clone();
        let share = &plan.shares[index];
        caller.unfinished = share.reads.len() + share.writes.len();
        if share.reads.is_empty() {
            // Even an input that nobody reads must be final before the output overwrites it.
            caller.input_taken = if caller.in_place { caller.input_ready } else { u64::MAX };
            caller.moved = caller.input.blocks().longest() > caller.input.window();
        }
        self.callers[index] = Some(caller);
        self.deadline = self.deadline.into_iter().chain(deadline).min();
        // The first caller opens the operation's own window.
        if self.absent == self.callers.len() {
            self.wake_receives();
        }
        self.absent -= 1;
        self.wake_all(&share.reads);
        self.wake_all(&share.writes);
        self.answer_if_served(flow, index);
    }

    pub(crate) fn mark(&mut self, index: usize, input_ready: u64, output_taken: u64) {
        let (plan, Some(caller)) = (self.plan.clone(), &mut self.callers[index]) else { return };
        let (more_input, more_room) = (input_ready > caller.input_ready, output_taken > caller.output_taken);
        caller.input_ready = caller.input_ready.max(input_ready);
        caller.output_taken = caller.output_taken.max(output_taken);
        let frees_output = more_input && plan.shares[index].reads.is_empty();
        if frees_output {
            caller.input_taken = caller.input_taken.max(input_ready);
        }
        if more_input {
            self.wake_all(&plan.shares[index].reads);
        }
        if more_room || frees_output {
            self.wake_all(&plan.shares[index].writes);
        }
    }

    pub(crate) fn answer_if_served(&mut self, flow: &mut Flow, index: usize) {
        let Some(caller) = self.callers[index].as_mut().filter(|caller| caller.unfinished == 0) else { return };
        let receives = self.signature.kind == Kind::Send && !self.plan.shares[index].writes.is_empty();
        let message = Received { source: self.origin.0, tag: self.signature.tag, count: self.signature.count.0 };
        if let Some(ticket) = caller.ticket.take() {
            flow.actions
                .push_back(Action::Done { ticket, outcome: Ok(if receives { message } else { Received::default() }) });
        }
    }

    pub(crate) fn header(&self, flow: &Flow, message: u32) -> Header {
        let mut header = flow.header();
        (header.group, header.sequence, header.signature) =
            (self.group.0, self.key.sequence, self.signature.to_words());
        (header.origin, header.message) = (self.origin.0, message);
        header
    }

    /// The nodes with which it still has to exchange something. A node may be named several times.
    pub(crate) fn partners(&self) -> impl Iterator<Item = Node> {
        let open = self.plan.steps.iter().zip(&self.streams).filter(|(_, stream)| !stream.finished);
        open.filter_map(|(step, stream)| match step.work {
            Work::Recv { .. } if stream.next == stream.slabs => None,
            Work::Recv { from: node, .. } | Work::Send { to: node, .. } => Some(node),
            _ => None,
        })
    }

    fn out_of_step(&self, from: Node) -> Error {
        let (kind, sequence) = (self.signature.kind, self.key.sequence);
        Error::new(ErrorKind::Mismatch, format!("{kind} #{sequence}: node {from} sent a frame that fits no step"))
    }

    pub(crate) fn handle_grant(&mut self, flow: &mut Flow, now: Instant, header: &Header) {
        if let Some(&step) = self.plan.sends.get(&(Node(header.node), header.message)) {
            let stream = &mut self.streams[step as usize];
            stream.granted = stream.granted.max(header.upto);
            if self.plan.is_paced() {
                self.handle_receipt(flow, now, step, header);
            }
            self.wake(step);
        }
    }

    /// Takes an offer, or a slab with the offer that rides on it.
    pub(crate) fn handle_data(
        &mut self,
        flow: &mut Flow,
        now: Instant,
        header: &Header,
        payload: Option<Scratch>,
    ) -> Result<()> {
        let (plan, from, eager) = (self.plan.clone(), Node(header.node), header.kind() == Some(FrameKind::Eager));
        let credit = if eager { header.payload_len() as u64 + FRAME_COST } else { 0 };
        let Some(&step) = plan.receives.get(&(from, header.message)) else {
            flow.refund(from, credit);
            return Err(self.out_of_step(from));
        };
        let stream = &mut self.streams[step as usize];
        stream.credit += credit;
        if stream.slabs == UNKNOWN && header.length <= MAX_BLOCK && header.length.is_multiple_of(plan.element) {
            (stream.length, stream.slabs) = (header.length, plan.slabs(header.length));
        }
        if stream.slabs == UNKNOWN || stream.length != header.length {
            return Err(self.out_of_step(from));
        }
        stream.offered = stream.offered.max(header.upto.min(stream.slabs));
        if payload.is_none() {
            stream.turn = header.slab;
        }
        if let Some(payload) = payload {
            let (len, was_granted) = (payload.bytes().len() as u64, stream.next < stream.granted);
            let expected = header.slab == stream.next && stream.next < stream.slabs && (eager || was_granted);
            if !expected || len != plan.piece_len(step, header.slab, stream.length) {
                return Err(self.out_of_step(from));
            }
            if plan.is_paced() && was_granted {
                flow.pacer.arrived(now, len);
            } else {
                stream.settled = stream.next + 1;
            }
            stream.pieces.push_back(payload);
            stream.next += 1;
            (stream.granted, stream.reserved) = (stream.granted.max(stream.next), stream.reserved.max(stream.next));
        }
        self.wake_all(&plan.steps[step as usize].users);
        self.wake(step);
        Ok(())
    }
}
