//! One link: the frames that wait for a daemon, and the connection to it once there is one.

use std::{
    io,
    rc::Rc,
    task::Waker,
    time::{Duration, Instant},
};

use muster_api::{
    link::{Control, control::Message},
    v1::LinkStatus,
};
use muster_engine::{FrameKind, Header, Pool, Scratch};
use muster_wire::{Keys, Opener, Sealer};
use prost::Message as _;

use super::{
    event::Event,
    frame::Frame,
    heartbeat::{HeartbeatMonitor, Verdict},
    reader::Reader,
    signal::Signal,
    writer::Writer,
};
use crate::net::transport::{Connection, PeerId, Throttle};

/// QUIC times its round trips in the daemon, where a busy machine adds to them. After this many bytes one is clean.
const QUIC_TIMED_AFTER: u64 = 16 << 10;

/// A link gives its buffers back after so long with less than [`BURST`] bytes of traffic.
const IDLE_AFTER: Duration = Duration::from_secs(1);
const BURST: u64 = 16 << 10;

/// The sealer and the opener number the link's bytes and keep the unacknowledged, whatever connection carries them.
struct Open {
    connection: Connection,
    throttle: Throttle,
    sealer: Sealer,
    opener: Opener,
    reader: Reader,
    signal: Signal,
    /// When it was last seen busy, and its traffic until then.
    busy: (Instant, u64),
}

pub(super) struct Link {
    pub(super) peer: PeerId,
    /// Whether a connection has been chosen for it.
    pub(super) is_chosen: bool,
    /// Absent until the handshake is over. Frames queue meanwhile.
    open: Option<Open>,
    writer: Writer,
    /// Whether there may be something to write, and room for it.
    writable: bool,
    write_failed: bool,
    monitor: HeartbeatMonitor,
}

impl Link {
    pub(super) fn new(peer: PeerId) -> Link {
        let (writer, monitor) = (Writer::default(), HeartbeatMonitor::Opening(Instant::now()));
        Link { peer, is_chosen: false, open: None, writer, writable: false, write_failed: false, monitor }
    }

    pub(super) fn open(&mut self, connection: Connection, keys: Option<Keys>, lane: &Waker) {
        let ((sealer, opener), now) = (muster_wire::records(keys), Instant::now());
        let (reader, signal) = (Reader::default(), Signal::new(lane));
        self.open =
            Some(Open { connection, throttle: Throttle::default(), sealer, opener, reader, signal, busy: (now, 0) });
        self.monitor = HeartbeatMonitor::Heard(now);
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
        let Some(open) = self.open.as_mut().filter(|open| open.signal.take()) else { return Ok(false) };
        let Open { connection, sealer, opener, reader, signal, .. } = open;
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
        if reader.read((sealer, opener), |space| connection.poll_read(&mut signal.context(), space), pool, take)? {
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
        let Some(open) = self.open.as_mut().filter(|_| self.writable) else { return Ok(false) };
        let Open { connection, sealer, signal, .. } = open;
        // The peer may have closed after sending all that we need, so that is read first.
        if self.write_failed {
            return if signal.is_raised() { Ok(true) } else { Err(io::ErrorKind::BrokenPipe.into()) };
        }
        let before = (self.writer.sent, sealer.unacknowledged());
        let output = |slices: &[io::IoSlice<'_>]| connection.poll_write(&mut signal.context(), slices);
        match self.writer.write(sealer, output, |job, receipt| deliver(Event::Sent(job, receipt))) {
            Ok(more) => self.writable = more,
            Err(_) => {
                self.write_failed = true;
                signal.raise();
            }
        }
        Ok(self.write_failed || self.writable || (self.writer.sent, sealer.unacknowledged()) != before)
    }

    /// Asks for a heartbeat if the link has been silent, and returns whether it still lives.
    pub(super) fn tick(&mut self, now: Instant, timeout: Duration, is_shared: bool) -> bool {
        if let Some(Open { connection, throttle, reader, busy, .. }) = &mut self.open {
            self.writer.burst = connection.throttle(throttle, now, is_shared);
            let traffic = self.writer.sent + reader.received;
            if traffic >= busy.1 + BURST {
                *busy = (now, traffic);
            } else if now >= busy.0 + IDLE_AFTER {
                self.trim();
            }
        }
        let verdict = self.monitor.check(now, timeout);
        if verdict == Verdict::Ask {
            self.push(Frame::heartbeat(true), true);
        }
        verdict != Verdict::Dead
    }

    pub(super) fn trim(&mut self) {
        if let Some(Open { sealer, opener, .. }) = &mut self.open {
            sealer.trim();
            opener.trim();
        }
    }

    pub(super) fn round_trip(&self) -> Option<Duration> {
        self.open.as_ref()?.connection.rtt()
    }

    /// The round trip, if it has been timed well enough to choose algorithms by.
    pub(super) fn sure_round_trip(&self) -> Option<Duration> {
        let is_quic = matches!(self.open.as_ref()?.connection, Connection::Quic(_));
        self.round_trip().filter(|_| !is_quic || self.sent() >= QUIC_TIMED_AFTER)
    }

    pub(super) fn status(&self, lane: u32) -> Option<LinkStatus> {
        let open = self.open.as_ref()?;
        Some(LinkStatus {
            peer: self.peer.to_string(),
            transport: open.connection.name().into(),
            lane,
            sent_bytes: self.sent(),
            received_bytes: open.reader.received,
        })
    }
}
