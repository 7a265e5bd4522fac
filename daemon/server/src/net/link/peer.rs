//! One link: the frames that wait for a daemon, and the connection to it once there is one.

use std::{
    io,
    net::SocketAddr,
    rc::Rc,
    task::Waker,
    time::{Duration, Instant},
};

use muster_api::{
    link::{Control, control::Message},
    v1::LinkStatus,
};
use muster_engine::{FrameKind, Header, Pool, Scratch};
use prost::Message as _;

use super::{
    event::Event,
    frame::Frame,
    heartbeat::{HeartbeatMonitor, Verdict},
    reader::Reader,
    signal::Signal,
    writer::Writer,
};
use crate::net::transport::Stream;

/// QUIC times its round trips in the daemon, where a busy machine adds to them. After this many bytes one is clean.
const QUIC_TIMED_AFTER: u64 = 16 << 10;

struct Open {
    stream: Stream,
    reader: Reader,
    signal: Signal,
}

pub(super) struct Link {
    pub(super) address: SocketAddr,
    /// Which run of the daemon it leads to, from when a connection is chosen for it.
    pub(super) daemon: Option<u64>,
    /// Absent until the handshake is over. Frames queue meanwhile.
    open: Option<Open>,
    writer: Writer,
    /// Whether there may be something to write, and room for it.
    writable: bool,
    write_failed: bool,
    monitor: HeartbeatMonitor,
}

impl Link {
    pub(super) fn new(address: SocketAddr) -> Link {
        let (writer, monitor) = (Writer::default(), HeartbeatMonitor::Opening(Instant::now()));
        Link { address, daemon: None, open: None, writer, writable: false, write_failed: false, monitor }
    }

    pub(super) fn open(&mut self, stream: Stream, lane: &Waker) {
        self.open = Some(Open { stream, reader: Reader::default(), signal: Signal::new(lane) });
        self.monitor = HeartbeatMonitor::Heard(Instant::now());
    }

    pub(super) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    #[inline]
    pub(super) fn push(&mut self, frame: Frame, urgent: bool) {
        self.writable |= urgent || self.writer.is_empty();
        self.writer.push(frame, urgent);
    }

    /// Takes over the frames of a link that never opened.
    pub(super) fn adopt(&mut self, other: Link) {
        self.writer.append(other.writer);
        self.writable = true;
    }

    pub(super) fn recall(&mut self, job: u64, pool: &Rc<Pool>) {
        self.writer.recall(job, pool);
    }

    /// Whether frames wait for room in the connection.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.is_open() && !self.writer.is_empty()
    }

    #[inline]
    pub(super) fn sent(&self) -> u64 {
        self.writer.sent
    }

    /// Reads a bounded amount, and returns whether there was anything.
    #[inline]
    pub(super) fn read(&mut self, now: Instant, pool: &Rc<Pool>, mut deliver: impl FnMut(Event)) -> io::Result<bool> {
        let Some(Open { stream, reader, signal }) = self.open.as_mut().filter(|open| open.signal.take()) else {
            return Ok(false);
        };
        self.writable = true;
        let (before, mut asked) = (reader.received, false);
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
        if reader.read(stream, &mut signal.context(), pool, take)? {
            signal.raise();
        }
        // Whatever is queued already will do as an answer.
        if asked && self.writer.is_empty() {
            self.writer.push(Frame::heartbeat(false), true);
        }
        let heard = reader.received > before;
        if heard {
            self.monitor = HeartbeatMonitor::Heard(now);
        }
        Ok(heard)
    }

    /// Writes a bounded amount, and returns whether the lane should come back at once.
    #[inline]
    pub(super) fn write(&mut self, mut deliver: impl FnMut(Event)) -> io::Result<bool> {
        let Some(Open { stream, signal, .. }) = self.open.as_mut().filter(|_| self.writable) else { return Ok(false) };
        // The peer may have closed after sending all that we need, so that is read first.
        if self.write_failed {
            return if signal.is_raised() { Ok(true) } else { Err(io::ErrorKind::BrokenPipe.into()) };
        }
        let before = self.writer.sent;
        match self.writer.write(stream, &mut signal.context(), |job, receipt| deliver(Event::Sent(job, receipt))) {
            Ok(more) => self.writable = more,
            Err(_) => {
                self.write_failed = true;
                signal.raise();
            }
        }
        Ok(self.write_failed || self.writer.sent > before)
    }

    /// Asks for a heartbeat if the link has been silent, and returns whether it still lives.
    pub(super) fn tick(&mut self, now: Instant, timeout: Duration) -> bool {
        let verdict = self.monitor.check(now, timeout);
        if verdict == Verdict::Ask {
            self.push(Frame::heartbeat(true), true);
        }
        verdict != Verdict::Dead
    }

    pub(super) fn round_trip(&self) -> Option<Duration> {
        self.open.as_ref()?.stream.rtt()
    }

    /// The round trip, if it has been timed well enough to choose algorithms by.
    pub(super) fn sure_round_trip(&self) -> Option<Duration> {
        let is_quic = matches!(self.open.as_ref()?.stream, Stream::Quic(_));
        self.round_trip().filter(|_| !is_quic || self.sent() >= QUIC_TIMED_AFTER)
    }

    pub(super) fn status(&self, lane: u32) -> Option<LinkStatus> {
        let open = self.open.as_ref()?;
        Some(LinkStatus {
            peer: self.address.to_string(),
            transport: open.stream.name().into(),
            lane,
            sent_bytes: self.sent(),
            received_bytes: open.reader.received,
        })
    }
}
