//! How each kind of step moves its watermark.

use std::{collections::VecDeque, mem, rc::Rc};

use muster_api::Rank;
use muster_shm::{Span, SpanMut, Spread};

use super::{
    caller::Caller,
    program::{Program, Work},
};
use crate::{
    piece::{Piece, Pool, Scratch},
    request::Ticket,
};

/// The number of slabs of a stream whose length is not known yet.
const UNKNOWN: u32 = u32::MAX;
/// What any step costs of the quota, so that even empty ones do not run without end.
const STEP_COST: u64 = 256;

/// What the executors of one thread share.
pub(crate) struct Workspace {
    pub(crate) pool: Rc<Pool>,
    pub(crate) spread: Option<Rc<Spread>>,
    /// The bytes that may still be copied or combined before the thread does something else.
    pub(crate) quota: u64,
}

/// Two lengths in bytes that should be equal.
#[derive(Debug, PartialEq)]
pub(crate) enum CountMismatch {
    Combine { one: u64, other: u64 },
    Write { rank: Rank, block: u32, sent: u64, wanted: u64 },
}

/// The watermarks of one step, in slabs.
#[derive(Debug, Default)]
pub(crate) struct Stream {
    /// The bytes in the whole block.
    pub(crate) length: u64,
    pub(crate) slabs: u32,
    /// The step has handled the slabs below this.
    pub(crate) next: u32,
    /// It no longer needs its inputs below this.
    pub(crate) done: u32,
    pub(crate) finished: bool,
    /// No step needs its value below this. `pieces` holds the slabs from here to `next`.
    released: u32,
    pieces: VecDeque<Scratch>,
    queued: bool,
}

/// One run of a [`Program`], which each method is given. It can be started again, and keeps its allocations.
#[derive(Default)]
pub(crate) struct Executor {
    /// One for each step, and perhaps spare ones after them.
    streams: Vec<Stream>,
    callers: Vec<Option<Caller>>,
    absent: usize,
    unfinished: usize,
    /// Steps that may be able to move.
    ready: VecDeque<u32>,
}

impl Executor {
    pub(crate) fn start(&mut self, program: &Program) {
        (self.absent, self.unfinished) = (program.shares.len(), program.steps.len());
        self.streams.resize_with(self.streams.len().max(self.unfinished), Stream::default);
        self.streams[..self.unfinished].iter_mut().for_each(|stream| stream.slabs = UNKNOWN);
        self.callers.resize_with(self.absent, || None);
    }

    /// Lets go of all buffers, and shows the tickets that have had no answer.
    pub(crate) fn stop(&mut self, program: &Program, unanswered: impl FnMut(Ticket)) {
        for stream in &mut self.streams[..program.steps.len()] {
            if !stream.pieces.is_empty() {
                stream.pieces.clear();
            }
            (stream.length, stream.slabs, stream.next, stream.done, stream.released) = (0, 0, 0, 0, 0);
            (stream.finished, stream.queued) = (false, false);
        }
        self.ready.clear();
        self.callers.iter().flatten().filter_map(|caller| caller.ticket).for_each(unanswered);
        self.callers.clear();
    }

    /// The steps that its allocations have room for.
    pub(crate) fn capacity(&self) -> usize {
        self.streams.len()
    }

    #[inline]
    pub(crate) fn stream(&self, step: u32) -> &Stream {
        &self.streams[step as usize]
    }

    /// One for each of the program's shares; absent until that rank has called.
    pub(crate) fn callers(&self) -> &[Option<Caller>] {
        &self.callers
    }

    pub(crate) fn has_all_callers(&self) -> bool {
        self.absent == 0
    }

    pub(crate) fn is_over(&self) -> bool {
        self.unfinished == 0 && self.absent == 0
    }

    pub(crate) fn has_work(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Rises as long as some block of several slabs moves.
    pub(crate) fn slabs_moved(&self) -> u64 {
        self.streams.iter().filter(|stream| stream.slabs > 1).map(|stream| u64::from(stream.next)).sum()
    }

    #[inline]
    pub(crate) fn wake(&mut self, step: u32) {
        if !mem::replace(&mut self.streams[step as usize].queued, true) {
            self.ready.push_back(step);
        }
    }

    #[inline]
    fn wake_all(&mut self, steps: &[u32]) {
        steps.iter().for_each(|&step| self.wake(step));
    }

    /// Hands each receive that has begun to the owner again.
    pub(crate) fn wake_receives(&mut self, program: &Program) {
        for message in program.messages.iter().filter(|message| message.value.is_none()) {
            let stream = self.stream(message.step);
            if stream.slabs != UNKNOWN && !stream.finished {
                self.wake(message.step);
            }
        }
    }

    /// A local rank has called.
    pub(crate) fn add_caller(&mut self, program: &Program, index: usize, mut caller: Caller) {
        let share = &program.shares[index];
        caller.unfinished = share.reads.len() + share.writes.len();
        if share.reads.is_empty() {
            // Even an input that nobody reads must be final before the output overwrites it.
            caller.input_taken = if caller.in_place { caller.input_ready } else { u64::MAX };
            caller.moved = caller.input.blocks().longest() > caller.input.window();
        }
        self.callers[index] = Some(caller);
        // The first caller opens the window.
        if self.absent == self.callers.len() {
            self.wake_receives(program);
        }
        self.absent -= 1;
        self.wake_all(&share.reads);
        self.wake_all(&share.writes);
    }

    /// A caller has raised its watermarks.
    pub(crate) fn mark(&mut self, program: &Program, index: usize, input_ready: u64, output_taken: u64) {
        let (share, Some(caller)) = (&program.shares[index], &mut self.callers[index]) else { return };
        let (more_input, more_room) = (input_ready > caller.input_ready, output_taken > caller.output_taken);
        caller.input_ready = caller.input_ready.max(input_ready);
        caller.output_taken = caller.output_taken.max(output_taken);
        let frees_output = more_input && share.reads.is_empty();
        if frees_output {
            caller.input_taken = caller.input_taken.max(input_ready);
        }
        if more_input {
            self.wake_all(&share.reads);
        }
        if more_room || frees_output {
            self.wake_all(&share.writes);
        }
    }

    /// Tells what is new for each caller: how much input is taken and output ready, or `None` once it is served.
    #[inline]
    pub(crate) fn report(&mut self, program: &Program, mut tell: impl FnMut(Ticket, usize, Option<(u64, u64)>)) {
        for (index, (share, caller)) in program.shares.iter().zip(&mut self.callers).enumerate() {
            let Some(caller @ &mut Caller { ticket: Some(ticket), .. }) = caller.as_mut() else { continue };
            if caller.unfinished == 0 {
                caller.ticket = None;
                tell(ticket, index, None);
            } else if mem::take(&mut caller.moved) {
                let open =
                    share.writes.iter().map(|&step| &self.streams[step as usize]).filter(|stream| !stream.finished);
                let output_ready = open.map(|stream| u64::from(stream.next) * program.slab).min().unwrap_or(u64::MAX);
                tell(ticket, index, Some((caller.input_taken, output_ready)));
            }
        }
    }

    /// Moves steps, a slab at a time, until none can move or the quota is spent, or until it comes to a message whose
    /// length is known and which may be able to move. That one is the owner's to move.
    #[inline]
    pub(crate) fn run(&mut self, program: &Program, workspace: &mut Workspace) -> Result<Option<u32>, CountMismatch> {
        while workspace.quota > 0
            && let Some(step) = self.ready.pop_front()
        {
            let stream = &mut self.streams[step as usize];
            stream.queued = false;
            if stream.finished {
                continue;
            }
            workspace.quota = workspace.quota.saturating_sub(STEP_COST);
            let bytes = match program.steps[step as usize].work {
                Work::Read { caller, block } => self.read(program, step, caller, block),
                Work::Combine { ref inputs, terms } => self.combine(program, workspace, step, inputs, terms)?,
                Work::Write { caller, block, value } => self.write(program, step, caller, block, value)?,
                Work::Recv { .. } if stream.slabs == UNKNOWN => 0,
                Work::Recv { message } => {
                    if stream.next == stream.slabs {
                        self.finish(step, None);
                    }
                    return Ok(Some(message));
                }
                Work::Send { message, value } if self.inherit(step, value) => return Ok(Some(message)),
                Work::Send { .. } => 0,
            };
            workspace.quota = workspace.quota.saturating_sub(bytes);
        }
        Ok(None)
    }

    /// Tells a receive the length of its block, and returns whether that agrees with what it was told before.
    #[inline]
    pub(crate) fn announce(&mut self, program: &Program, step: u32, length: u64) -> bool {
        let stream = &mut self.streams[step as usize];
        if stream.slabs == UNKNOWN {
            (stream.length, stream.slabs) = (length, program.slabs(length));
        }
        let agrees = stream.length == length;
        self.wake_all(&program.steps[step as usize].users);
        self.wake(step);
        agrees
    }

    /// The slab below which a receive has room, within the window that the first caller opens.
    #[inline]
    pub(crate) fn room(&self, program: &Program, step: u32) -> u32 {
        let stream = self.stream(step);
        let room = stream.slabs.min(stream.released.saturating_add(program.depth));
        if let Some((_, caller, _)) = program.sole_write(step) {
            let bytes = self.callers[caller as usize].as_ref().map(Caller::output_room);
            return bytes.map_or(0, |bytes| {
                if bytes >= stream.length { room } else { room.min((bytes / program.slab) as u32) }
            });
        }
        if self.absent < self.callers.len() { room } else { 0 }
    }

    /// Gives a receive its next slab, whose block has just been [announced](Executor::announce).
    #[inline]
    pub(crate) fn deliver(&mut self, program: &Program, step: u32, slab: Scratch) {
        let stream = &mut self.streams[step as usize];
        stream.pieces.push_back(slab);
        stream.next += 1;
        // No window bounds these slabs, and the links may bring them faster than their steps get a turn.
        if let Some((write, caller, block)) = program.sole_write(step) {
            let _found_again_in_its_turn = self.write(program, write, caller, block, step);
        }
    }

    /// Takes the next slab of a send, which `value` has reached. It stays as it is until it is [sent](Executor::sent).
    #[inline]
    pub(crate) fn take(&mut self, program: &Program, pool: &Rc<Pool>, step: u32, value: u32) -> Piece {
        let stream = &mut self.streams[step as usize];
        let slab = stream.next;
        stream.next += 1;
        if stream.next < stream.slabs {
            self.wake(step);
        }
        let stream = self.stream(value);
        let Work::Read { caller, block } = program.steps[value as usize].work else {
            return Piece::Scratch(stream.pieces[(slab - stream.released) as usize].clone());
        };
        let input = self.callers[caller as usize].as_ref().map(|caller| &caller.input);
        let shared = input.and_then(|input| input.shared_span(block, program.range(value, slab, stream.length)));
        shared.map_or_else(|| Piece::Scratch(pool.take(0)), Piece::Input)
    }

    /// The owner no longer needs the oldest slab that it took from a send.
    #[inline]
    pub(crate) fn sent(&mut self, program: &Program, step: u32, value: u32) {
        let stream = &mut self.streams[step as usize];
        stream.done += 1;
        if stream.done == stream.slabs {
            self.finish(step, None);
        }
        self.release(program, value);
    }

    /// One slab of a value that has reached it.
    #[inline]
    pub(crate) fn span(&self, program: &Program, value: u32, slab: u32) -> Span<'_> {
        let stream = self.stream(value);
        match program.steps[value as usize].work {
            Work::Read { caller, block } => match &self.callers[caller as usize] {
                Some(caller) => caller.input.span(block, program.range(value, slab, stream.length)),
                None => Span::from(&[][..]),
            },
            _ => stream.pieces[(slab - stream.released) as usize].bytes().into(),
        }
    }

    /// Gives a step the length of the value that it uses, and returns whether that is known.
    #[inline]
    fn inherit(&mut self, step: u32, value: u32) -> bool {
        let Stream { length, slabs, .. } = *self.stream(value);
        (self.streams[step as usize].length, self.streams[step as usize].slabs) = (length, slabs);
        slabs != UNKNOWN
    }

    #[inline]
    fn finish(&mut self, step: u32, caller: Option<u32>) {
        self.streams[step as usize].finished = true;
        self.unfinished -= 1;
        if let Some(caller) = caller.and_then(|index| self.callers[index as usize].as_mut()) {
            caller.unfinished -= 1;
        }
    }

    /// Moves a combine or a write past the slab that it has just handled.
    #[inline]
    fn pass_slab(&mut self, step: u32, caller: Option<u32>) {
        let stream = &mut self.streams[step as usize];
        stream.next += 1;
        stream.done = stream.next;
        if stream.next == stream.slabs { self.finish(step, caller) } else { self.wake(step) }
    }

    /// Drops the slabs of `value` that no step needs any more, which makes room for later ones.
    fn release(&mut self, program: &Program, value: u32) {
        let instruction = &program.steps[value as usize];
        let done = instruction.users.iter().map(|&user| self.stream(user).done).min();
        let stream = &mut self.streams[value as usize];
        let released = done.unwrap_or(stream.next);
        if released <= stream.released {
            return;
        }
        let count = released - mem::replace(&mut stream.released, released);
        let Work::Read { caller: index, .. } = instruction.work else {
            stream.pieces.drain(..count as usize);
            if !stream.finished {
                self.wake(value);
            }
            return;
        };
        if released == stream.slabs {
            self.finish(value, Some(index));
        }
        let (share, Some(caller)) = (&program.shares[index as usize], &mut self.callers[index as usize]) else {
            return;
        };
        let windowed = caller.input.blocks().longest() > caller.input.window();
        if !windowed && !caller.in_place {
            return;
        }
        let open = share.reads.iter().map(|&step| &self.streams[step as usize]).filter(|stream| !stream.finished);
        let taken = open.map(|stream| u64::from(stream.released) * program.slab).min().unwrap_or(u64::MAX);
        if taken > caller.input_taken {
            (caller.input_taken, caller.moved) = (taken, caller.moved || windowed);
            if caller.in_place {
                self.wake_all(&share.writes);
            }
        }
    }

    fn read(&mut self, program: &Program, step: u32, caller: u32, block: u32) -> u64 {
        let Some(caller) = &self.callers[caller as usize] else { return 0 };
        let stream = &mut self.streams[step as usize];
        stream.length = caller.input.blocks().get(block).len;
        stream.slabs = program.slabs(stream.length);
        stream.next =
            if caller.input_ready >= stream.length { stream.slabs } else { (caller.input_ready / program.slab) as u32 };
        let users = &program.steps[step as usize].users;
        self.wake_all(users);
        if users.is_empty() {
            self.release(program, step);
        }
        0
    }

    fn combine(
        &mut self,
        program: &Program,
        workspace: &Workspace,
        step: u32,
        inputs: &[u32],
        terms: Option<u32>,
    ) -> Result<u64, CountMismatch> {
        let Stream { next: slab, released, .. } = *self.stream(step);
        let has_room = slab < released.saturating_add(program.depth);
        // Searching from the end finds a missing input soonest, since they tend to arrive in order.
        if !has_room || inputs.iter().rev().any(|&input| self.stream(input).next <= slab) {
            return Ok(0);
        }
        self.inherit(step, inputs[0]);
        let length = self.stream(step).length;
        if let Some(other) = inputs.iter().map(|&input| self.stream(input).length).find(|&other| other != length) {
            return Err(CountMismatch::Combine { one: length, other });
        }
        let len = program.piece_len(step, slab, length);
        let mut result = workspace.pool.take(len as usize);
        let is_compressed = |&step: &u32| program.steps[step as usize].is_compressed;
        if let Some(codec) = program.codec.filter(|_| is_compressed(&step) || inputs.iter().any(is_compressed)) {
            let spans = inputs.iter().map(|input| (self.span(program, *input, slab), is_compressed(input)));
            let (target, range) = (SpanMut::from(result.bytes_mut()), program.range(step, slab, length));
            target.fold_compressed((codec, is_compressed(&step)), spans, range.end - range.start, terms);
        } else if let Some(kernel) = program.kernel {
            let (target, spans) =
                (SpanMut::from(result.bytes_mut()), inputs.iter().map(|&input| self.span(program, input, slab)));
            match &workspace.spread {
                Some(spread) => target.fold_spread(kernel, spans, terms, &**spread),
                None => target.fold(kernel, spans, terms),
            }
        }
        self.streams[step as usize].pieces.push_back(result);
        self.wake_all(&program.steps[step as usize].users);
        self.pass_slab(step, None);
        inputs.iter().for_each(|&input| self.release(program, input));
        Ok(len * inputs.len() as u64)
    }

    fn write(
        &mut self,
        program: &Program,
        step: u32,
        index: u32,
        block: u32,
        value: u32,
    ) -> Result<u64, CountMismatch> {
        if !self.inherit(step, value) {
            return Ok(0);
        }
        let Some(caller) = &self.callers[index as usize] else { return Ok(0) };
        let Stream { next: slab, length, .. } = *self.stream(step);
        let wanted = caller.output.blocks().get(block).len;
        if wanted != length && !program.allows_spare_room && caller.ticket.is_some() {
            return Err(CountMismatch::Write {
                rank: program.shares[index as usize].rank,
                block,
                sent: length,
                wanted,
            });
        }
        if slab >= self.stream(value).next {
            // The output may have gained the room that the receive was waiting for.
            if program.crowded && matches!(program.steps[value as usize].work, Work::Recv { .. }) {
                self.wake(value);
            }
            return Ok(0);
        }
        let end = length.min((u64::from(slab) + 1) * program.slab);
        if end > caller.output_room() || caller.in_place && caller.input_taken < end {
            return Ok(0);
        }
        let data = self.span(program, value, slab);
        let len = data.size() as u64;
        caller.output.span_mut(block, program.range(step, slab, length)).copy_from(data);
        if let Some(caller) = &mut self.callers[index as usize] {
            // The end of a short block may be what the watermark of a longer one was waiting for.
            caller.moved |= end < caller.output.blocks().longest();
        }
        self.pass_slab(step, Some(index));
        self.release(program, value);
        Ok(len)
    }
}
