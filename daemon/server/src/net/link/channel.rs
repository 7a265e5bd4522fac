//! The part of a subflow that outlives its connections: frames go in and come out, whatever carries the bytes between.
//!
//! This does no I/O and reads no clock, so the simulated cluster runs it as it is.

use std::{
    io::{self, IoSlice},
    rc::Rc,
    task::Poll,
};

use muster_api::link::{Control, control::Message};
use muster_engine::{FrameKind, Header, Pool, Scratch};
use muster_wire::{Keys, Load, Opener, RecordError, Sealer};
use prost::Message as _;

use super::{
    event::Event,
    frame::Frame,
    reader::Reader,
    writer::{MOST_UNACKNOWLEDGED, Writer},
};

/// How often acknowledgements go where the transport does not tell what has arrived.
const PROMPT: u64 = 32 << 10;

pub(crate) struct Channel {
    pub(super) writer: Writer,
    reader: Reader,
    sealer: Sealer,
    opener: Opener,
    /// The furthest that any connection has brought the stream.
    received: u64,
}

impl Default for Channel {
    fn default() -> Self {
        let ((sealer, opener), (writer, reader)) = (muster_wire::records(None), Default::default());
        Channel { writer, reader, sealer, opener, received: 0 }
    }
}

impl Channel {
    /// Frames may be queued already, but nothing may have been written.
    pub(crate) fn set_keys(&mut self, keys: Keys) {
        (self.sealer, self.opener) = muster_wire::records(Some(keys));
    }

    #[inline]
    pub(crate) fn push(&mut self, frame: Frame, urgent: bool) {
        self.writer.push(frame, urgent);
    }

    /// Queues a question that the other end answers at once.
    pub(crate) fn ask(&mut self) {
        self.writer.push(Frame::heartbeat(true), true);
    }

    pub(crate) fn recall(&mut self, job: u64, pool: &Rc<Pool>) {
        self.writer.recall(job, pool);
    }

    /// It rises only with bytes that no connection has brought before.
    #[inline]
    pub(crate) fn received(&self) -> u64 {
        self.received
    }

    /// Where the other end must go on from. Nothing may be read between this and [`Channel::resume`].
    pub(crate) fn opened(&self) -> u64 {
        self.opener.opened()
    }

    /// Goes on over a new connection, whose other end has `opened` so much.
    pub(crate) fn resume(&mut self, opened: u64) -> Result<(), RecordError> {
        self.opener.restart(self.opener.opened())?;
        self.sealer.rewind(opened)
    }

    /// Reads a bounded amount. Returns true if it stopped although `input` may have more. An error is final, so
    /// `input` keeps its own to itself. `first` is the link's first subflow, unless this is that.
    #[inline]
    pub(crate) fn read(
        &mut self,
        first: Option<&mut Channel>,
        input: impl FnMut(&mut [u8]) -> Poll<usize>,
        pool: &Rc<Pool>,
        mut deliver: impl FnMut(Event),
    ) -> io::Result<bool> {
        let mut asked = false;
        let take = |header: Header, payload: Option<Scratch>| {
            match (header.kind(), payload) {
                (Some(FrameKind::Control), Some(payload)) => match Control::decode(payload.bytes())?.message {
                    Some(Message::Heartbeat(heartbeat)) => asked |= heartbeat.ask,
                    Some(message) => deliver(Event::Control(message)),
                    None => {}
                },
                (_, payload) => deliver(Event::Frame(header, payload)),
            }
            Ok(())
        };
        let first = first.map(|first| &mut first.reader);
        let more = self.reader.read((&mut self.sealer, &mut self.opener), first, input, pool, take)?;
        // Whatever is queued already will do as an answer.
        if asked && self.writer.is_empty() {
            self.writer.push(Frame::heartbeat(false), true);
        }
        self.received = self.received.max(self.opener.received());
        Ok(more)
    }

    /// Writes a bounded amount. Returns true if it stopped although `output` may take more. Errors are `output`'s.
    #[inline]
    pub(crate) fn write(
        &mut self,
        output: impl FnMut(&[IoSlice<'_>]) -> Poll<io::Result<usize>>,
        mut deliver: impl FnMut(Event),
    ) -> io::Result<bool> {
        self.writer.write(&mut self.sealer, output, |job, receipt| deliver(Event::Sent(job, receipt)))
    }

    /// Seals about `piece` bytes of its bulk frames, for itself or an `other` subflow, and returns how many.
    pub(super) fn deal(&mut self, other: Option<&mut Channel>, piece: u64, mut deliver: impl FnMut(Event)) -> u64 {
        let other = other.map(|other| (&mut other.writer, &mut other.sealer));
        self.writer.deal(&mut self.sealer, other, piece, |job, receipt| deliver(Event::Sent(job, receipt)))
    }

    /// Whether more records would have to wait.
    pub(super) fn is_full(&self) -> bool {
        self.sealer.backlog() > 0 || self.sealer.unacknowledged() >= MOST_UNACKNOWLEDGED
    }

    /// How it stands, if its connection has `undelivered` bytes. Otherwise the other end must
    /// [acknowledge promptly](Channel::acknowledge_promptly).
    pub(super) fn load(&self, undelivered: Option<u64>) -> Load {
        let unacknowledged = || self.sealer.unacknowledged().saturating_sub(self.sealer.backlog() + PROMPT);
        self.sealer.load(undelivered.unwrap_or_else(unacknowledged))
    }

    pub(super) fn acknowledge_promptly(&mut self) {
        self.sealer.acknowledge_after(PROMPT);
    }

    /// Changes whenever [`Channel::write`] has done anything.
    #[inline]
    pub(super) fn write_progress(&self) -> (u64, u64) {
        (self.writer.sent, self.sealer.unacknowledged())
    }

    /// Whether the connection has taken all that there is to write.
    pub(crate) fn is_flushed(&self) -> bool {
        self.writer.is_empty() && self.sealer.backlog() == 0
    }

    pub(super) fn trim(&mut self) {
        self.sealer.trim();
        self.opener.trim();
    }
}
