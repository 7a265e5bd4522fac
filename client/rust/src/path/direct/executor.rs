//! Runs a [`Program`] on the caller's thread. It does no I/O: messages are handed in, and handed to an [`Outbox`].
//!
//! A message is combined, forwarded or written while it still lies where it was opened. It is copied only if a
//! combine needs another message too, or if it comes before its piece may begin.

use std::mem;

use muster_shm::{Region, Span, SpanMut};

use super::{
    program::{Action, Program},
    record::Label,
    uneven::Uneven,
};

/// Where messages go.
pub(super) trait Outbox {
    /// Takes a message, however much is waiting.
    fn send(&mut self, peer: usize, message: u32, piece: u32, data: Span<'_>);

    /// Whether earlier messages are still waiting for the connections that this piece may take.
    fn is_backlogged(&self, peer: usize, piece: u32) -> bool;
}

/// A peer sent a message that the program does not expect.
#[derive(Debug, PartialEq)]
pub(super) struct Unexpected;

/// A piece that is under way.
#[derive(Default)]
struct Piece {
    /// What each step still waits for.
    awaited: Vec<u32>,
    /// Values that a combine will need.
    kept: Vec<(u32, Vec<u8>)>,
    /// The steps that have not run.
    work: u32,
}

/// The state of a run. It is kept for the next, so that a call allocates nothing.
#[derive(Default)]
pub(super) struct State {
    /// Piece `n` is at `n % window`.
    pieces: Vec<Piece>,
    /// Counts of pieces, in rising order. A piece is begun when its state is set up.
    completed: u32,
    begun: u32,
    limit: u32,
    /// The next source to run: its piece, and its place among the program's sources.
    cursor: (u32, usize),
    /// Messages for pieces at or past the limit: piece, peer, step and data.
    early: Vec<(u32, usize, u32, Vec<u8>)>,
    /// For each peer, the messages that have not come.
    due: Vec<u64>,
    /// The bytes sent, less those received.
    lead: i64,
    spare: Vec<Vec<u8>>,
    pub(super) uneven: Uneven,
}

impl State {
    #[inline]
    pub(super) fn reset(&mut self, program: &Program) {
        (self.completed, self.begun, self.limit, self.cursor, self.lead) = (0, 0, 0, (0, 0), 0);
        self.pieces.resize_with(self.pieces.len().max(program.window as usize), Piece::default);
        self.early.clear();
        self.due.clear();
        self.due.extend(program.peers.iter().map(|peer| peer.receives.len() as u64 * u64::from(program.pieces)));
    }

    /// How many pieces have been written and sent whole.
    #[inline]
    pub(super) fn completed(&self) -> u32 {
        self.completed
    }

    /// Whether more messages must come from a peer.
    #[inline]
    pub(super) fn expects(&self, peer: usize) -> bool {
        self.due[peer] > 0
    }

    /// A buffer of `len` bytes, whatever they hold.
    fn scratch(&mut self, len: usize) -> Vec<u8> {
        let mut buffer = self.spare.pop().unwrap_or_default();
        buffer.resize(len, 0);
        buffer
    }

    fn copy(&mut self, data: Span<'_>) -> Vec<u8> {
        let mut buffer = self.scratch(data.size());
        SpanMut::from(&mut buffer[..]).copy_from(data);
        buffer
    }
}

/// One operation of one node.
pub(super) struct Run<'a> {
    pub(super) program: &'a Program,
    pub(super) state: &'a mut State,
    pub(super) input: &'a Region,
    pub(super) output: &'a Region,
    /// Whether a result lands on the input that it was made from.
    pub(super) in_place: bool,
    /// How many bytes more than it has received the node may send. Where every node receives as much as it
    /// sends, that bounds what is in the network, so that senders do not overflow a switch's queue.
    pub(super) max_lead: i64,
}

impl<'a> Run<'a> {
    /// A burst that takes all of a short call.
    pub(super) const WHOLE: u64 = u32::MAX as u64;

    /// Takes early messages and runs sources, for the pieces below `ready`: those whose input is there and whose
    /// output has room. It stops after sending about `burst` bytes. Returns whether it did anything, or else a peer
    /// that has sent a message twice.
    #[inline]
    pub(super) fn advance(&mut self, ready: u32, burst: u64, outbox: &mut impl Outbox) -> Result<bool, usize> {
        if self.program.uneven.is_some() {
            return Ok(self.advance_uneven(burst, outbox));
        }
        let (program, state) = (self.program, &mut *self.state);
        let limit = ready.min(state.completed + program.window).min(program.pieces);
        let mut moved = false;
        if limit > mem::replace(&mut state.limit, limit) && !state.early.is_empty() {
            for (piece, peer, step, data) in state.early.extract_if(.., |early| early.0 < limit).collect::<Vec<_>>() {
                self.deliver(piece, step, data[..].into(), outbox).map_err(|Unexpected| peer)?;
                self.state.spare.push(data);
                moved = true;
            }
        }
        let quota = self.state.lead + burst as i64;
        while self.state.cursor.0 < limit && self.state.lead < quota.min(self.max_lead) && !self.is_held_up(outbox) {
            self.run_source(outbox);
            moved = true;
        }
        Ok(moved)
    }

    /// Whether every step that waits for nothing has run.
    #[inline]
    pub(super) fn has_run_sources(&self) -> bool {
        self.state.cursor.0 == self.program.pieces
    }

    /// Takes any number of labelled messages.
    #[inline]
    pub(super) fn receive_all(
        &mut self,
        peer: usize,
        mut messages: &[u8],
        outbox: &mut impl Outbox,
    ) -> Result<(), Unexpected> {
        while !messages.is_empty() {
            let (label, rest) = messages.split_at_checked(size_of::<Label>()).ok_or(Unexpected)?;
            let [message, piece]: Label = bytemuck::pod_read_unaligned(label);
            messages = &rest[self.receive(peer, message, piece, rest, outbox)?..];
        }
        Ok(())
    }

    /// Takes the message that `bytes` begin with, and returns its length.
    #[inline]
    fn receive(
        &mut self,
        peer: usize,
        message: u32,
        piece: u32,
        bytes: &[u8],
        outbox: &mut impl Outbox,
    ) -> Result<usize, Unexpected> {
        let (program, state) = (self.program, &mut *self.state);
        if program.uneven.is_some() {
            let len = state.uneven.receive(peer, (message, piece), bytes, self.output).ok_or(Unexpected)?;
            (state.due[peer], state.completed) = (state.uneven.expects(peer).into(), state.uneven.is_finished().into());
            return Ok(len);
        }
        let &step = program.peers[peer].receives.get(message as usize).ok_or(Unexpected)?;
        // No node completes a piece that this one has not begun, so none is more than a window further.
        if !(state.completed..program.pieces.min(state.begun + program.window)).contains(&piece) {
            return Err(Unexpected);
        }
        let data = Span::from(bytes.get(..program.size(step, &program.range(step, piece))).ok_or(Unexpected)?);
        state.due[peer] = state.due[peer].checked_sub(1).ok_or(Unexpected)?;
        state.lead -= data.size() as i64;
        if piece < state.limit {
            self.deliver(piece, step, data, outbox)?;
        } else {
            let copy = state.copy(data);
            state.early.push((piece, peer, step, copy));
        }
        Ok(data.size())
    }

    fn advance_uneven(&mut self, burst: u64, outbox: &mut impl Outbox) -> bool {
        let (State { uneven, due, completed, .. }, mut moved, mut sent) = (&mut *self.state, false, 0);
        while let Some((peer, message, piece, data)) = uneven.next_summary() {
            outbox.send(peer, message, piece, data);
            (due[peer], moved) = (1, true);
        }
        while sent < burst
            && let Some((peer, message, piece, data)) =
                uneven.next_piece(self.input, self.max_lead, |peer, piece| outbox.is_backlogged(peer, piece))
        {
            sent += data.size() as u64;
            outbox.send(peer, message, piece, data);
        }
        moved |= sent > 0 || uneven.copy_own(self.input, self.output);
        *completed = uneven.is_finished().into();
        moved
    }

    #[inline]
    fn is_held_up(&self, outbox: &impl Outbox) -> bool {
        let (piece, index) = self.state.cursor;
        let Some(&step) = self.program.sources.get(index) else { return false };
        matches!(self.program.steps[step as usize].action, Action::Send { peer, .. } if outbox.is_backlogged(peer, piece))
    }

    #[inline]
    fn piece(&mut self, piece: u32) -> &mut Piece {
        &mut self.state.pieces[(piece % self.program.window) as usize]
    }

    #[inline]
    fn begin_through(&mut self, last: u32) {
        let program = self.program;
        while self.state.begun <= last {
            let piece = self.piece(self.state.begun);
            piece.awaited.clone_from(&program.awaited);
            piece.kept.clear();
            // One more, so that a piece with no source still completes only after the cursor has passed it.
            piece.work = program.work + 1;
            self.state.begun += 1;
        }
    }

    #[inline]
    fn run_source(&mut self, outbox: &mut impl Outbox) {
        let (piece, index) = self.state.cursor;
        self.begin_through(piece);
        if let Some(&step) = self.program.sources.get(index) {
            self.run(piece, step, None, outbox);
        }
        self.state.cursor.1 += 1;
        if index + 1 >= self.program.sources.len() {
            self.state.cursor = (piece + 1, 0);
            self.piece(piece).work -= 1;
            self.retire();
        }
    }

    #[inline]
    fn deliver(&mut self, piece: u32, step: u32, data: Span<'_>, outbox: &mut impl Outbox) -> Result<(), Unexpected> {
        // The input must have been sent before this message's result replaces it.
        while self.in_place && self.state.cursor.0 <= piece {
            self.run_source(outbox);
        }
        self.begin_through(piece);
        if piece < self.state.completed || mem::take(&mut self.piece(piece).awaited[step as usize]) == 0 {
            return Err(Unexpected);
        }
        self.piece(piece).work -= 1;
        self.pass_on(piece, step, data, outbox);
        self.retire();
        Ok(())
    }

    #[inline]
    fn retire(&mut self) {
        while self.state.completed < self.state.begun && self.piece(self.state.completed).work == 0 {
            let state = &mut *self.state;
            let piece = &mut state.pieces[(state.completed % self.program.window) as usize];
            state.spare.extend(piece.kept.drain(..).map(|(_, buffer)| buffer));
            state.completed += 1;
        }
    }

    /// Runs the steps that were waiting only for this value, and keeps it if others need it later.
    fn pass_on(&mut self, piece: u32, value: u32, data: Span<'_>, outbox: &mut impl Outbox) {
        let users = &self.program.steps[value as usize].users;
        if users.iter().any(|&user| self.piece(piece).awaited[user as usize] > 1) {
            let copy = self.state.copy(data);
            self.piece(piece).kept.push((value, copy));
        }
        for &user in users {
            let awaited = &mut self.piece(piece).awaited[user as usize];
            *awaited -= 1;
            if *awaited == 0 {
                self.run(piece, user, Some((value, data)), outbox);
            }
        }
    }

    /// Runs a step whose values are all there. `fresh` is the last of them to come.
    fn run(&mut self, piece: u32, step: u32, fresh: Option<(u32, Span<'_>)>, outbox: &mut impl Outbox) {
        let (program, input, output) = (self.program, self.input, self.output);
        let range = program.range(step, piece);
        self.piece(piece).work -= 1;
        let at_hand = |value: u32| match (&program.steps[value as usize].action, fresh) {
            (&Action::Read { block }, _) => Some(input.span(block, range.clone())),
            (_, fresh) => fresh.filter(|fresh| fresh.0 == value).map(|fresh| fresh.1),
        };
        let empty = Span::from(&[][..]);
        match program.steps[step as usize].action {
            Action::Read { .. } | Action::Recv => {}
            Action::Send { peer, message, value } => {
                self.state.lead += program.size(step, &range) as i64;
                outbox.send(peer, message, piece, at_hand(value).unwrap_or(empty));
            }
            Action::Write { block, value } => {
                output.span_mut(block, range.clone()).copy_from(at_hand(value).unwrap_or(empty));
            }
            Action::Combine { ref inputs, terms, into } => {
                let mut scratch = into.is_none().then(|| self.state.scratch(program.size(step, &range)));
                let block = into.unwrap_or_default();
                let target = match &mut scratch {
                    Some(scratch) => SpanMut::from(&mut scratch[..]),
                    None => output.span_mut(block, range.clone()),
                };
                let kept = &self.piece(piece).kept;
                let find = |value: u32| kept.iter().find(|kept| kept.0 == value).map(|kept| Span::from(&kept.1[..]));
                let spans = inputs.iter().map(|&value| at_hand(value).or_else(|| find(value)).unwrap_or(empty));
                let is_compressed = |&step: &u32| program.steps[step as usize].is_compressed;
                if let Some(codec) = program.codec.filter(|_| is_compressed(&step) || inputs.iter().any(is_compressed))
                {
                    let spans = spans.zip(inputs.iter().map(is_compressed));
                    target.fold_compressed((codec, is_compressed(&step)), spans, range.end - range.start, terms);
                } else if let Some(kernel) = program.kernel {
                    target.fold(kernel, spans, terms);
                }
                let result = scratch.as_deref().map_or_else(|| output.span(block, range.clone()), Span::from);
                self.pass_on(piece, step, result, outbox);
                self.state.spare.extend(scratch);
            }
        }
    }
}
