//! One subflow of a link: its records, and the connection that carries them while there is one.

use std::{
    io,
    net::SocketAddr,
    rc::Rc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use muster_api::{
    Error, Result,
    link::{Hello, hello::Answer},
};
use muster_engine::Pool;
use muster_shm::tcp::undelivered;
use muster_wire::Load;

use super::{
    channel::Channel,
    dialer::{Dialer, Phase},
    event::{Event, unreachable},
    frame::Frame,
    heartbeat::{self, HeartbeatMonitor, Verdict},
    hello::{Greeting, Step},
    pairing::Decision,
    signal::Signal,
};
use crate::{
    config::Transport,
    net::transport::{Connection, PortState, Stream, Throttle, explain, is_stalled},
};

/// QUIC times its round trips in the daemon, where a busy machine adds to them. After this many bytes one is clean.
const QUIC_TIMED_AFTER: u64 = 16 << 10;

/// A link gives its buffers back after so long with less than [`BURST`] bytes of traffic.
const IDLE_AFTER: Duration = Duration::from_secs(1);
const BURST: u64 = 16 << 10;

/// A connection that has brought nothing is replaced only after this, so that a path which breaks each is not flooded.
const FRUITLESS_PAUSE: Duration = Duration::from_millis(10);

struct Open {
    connection: Connection,
    throttle: Throttle,
    signal: Signal,
    /// The peer may have closed after sending all that we need, so that is read before this ends the connection.
    write_error: Option<io::Error>,
}

pub(super) struct Subflow {
    pub(super) dialer: Dialer,
    lane: Waker,
    pub(super) channel: Channel,
    /// Frames queue while there is none. It is dropped before a hello tells how far it has been read.
    open: Option<Open>,
    /// Whether there may be something to write, and room for it.
    writable: bool,
    pub(super) monitor: HeartbeatMonitor,
    /// The name of its transport, and how many connections it has had.
    pub(super) connections: (&'static str, u64),
    /// When it was last seen busy, and its traffic until then.
    busy: (Instant, u64),
    /// When it was last seen to have written, and how much by then.
    wrote: (Instant, u64),
    /// Why the last attempt to connect has failed, unless one has succeeded since.
    obstacle: Option<Error>,
}

impl Subflow {
    fn new(now: Instant, dialer: Dialer, lane: &Waker) -> Subflow {
        Subflow {
            monitor: HeartbeatMonitor::new(now, dialer.connector.timeout),
            dialer,
            lane: lane.clone(),
            channel: Channel::default(),
            open: None,
            writable: false,
            connections: ("none", 0),
            busy: (now, 0),
            wrote: (now, 0),
            obstacle: None,
        }
    }

    /// A link's first. It calls at once, unless it leads to this daemon itself.
    pub(super) fn first(now: Instant, dialer: Dialer, lane: &Waker) -> Subflow {
        let mut first = Subflow::new(now, dialer, lane);
        if first.dialer.connector.network.id() == first.dialer.peer {
            first.attach(now, Connection::to_itself());
        } else {
            first.dialer.dial_at(first.dialer.address);
        }
        first
    }

    /// A further one of the link whose first this is. It waits to be called or [opened](Subflow::open).
    pub(super) fn another(&mut self, now: Instant, number: usize) -> Subflow {
        let mut another = Subflow::new(now, self.dialer.another(number), &self.lane);
        if self.dialer.pairing.transport() == Some(Transport::Quic) {
            self.channel.acknowledge_promptly();
            another.channel.acknowledge_promptly();
        }
        another
    }

    pub(super) fn open(&mut self) {
        if self.open.is_none() && self.dialer.first.is_some() {
            self.dialer.dial_unless_calling(self.dialer.route);
        }
    }

    /// Gives a further subflow up after an error, unless it may have carried something, which then ends the link.
    pub(super) fn do_without(&mut self, error: Error) -> Result<()> {
        self.dialer.call = None;
        if self.dialer.is_paired() { Err(error) } else { Ok(()) }
    }

    /// The daemon has answered at `address`, which is used from now on unless it has been reached otherwise.
    pub(super) fn reroute(&mut self, address: SocketAddr) {
        if address != self.dialer.address && self.open.is_none() && !self.dialer.is_paired() {
            self.dialer.dial_at(address);
        }
    }

    fn hello(&mut self) -> Hello {
        self.open = None;
        self.dialer.hello(self.channel.opened())
    }

    fn pair(&mut self, greeting: &Greeting) {
        if let Some(keys) = self.dialer.pair(greeting) {
            self.channel.set_keys(keys);
        }
    }

    /// The other daemon calls.
    pub(super) fn greeted(&mut self, greeting: Greeting, stream: Stream) {
        match self.dialer.judge_call(&greeting) {
            Decision::Accept => {
                self.pair(&greeting);
                let hello = self.hello();
                self.dialer.answer(stream, hello, greeting.hello.opened);
            }
            Decision::TurnDown(answer) => self.dialer.turn_down(stream, answer),
            Decision::Verify => {
                self.open = None;
                self.dialer.dial_unless_calling(self.dialer.route);
                self.dialer.turn_down(stream, Answer::Surplus);
            }
        }
    }

    /// Takes news of one of its tasks. Returns whether that has brought its first connection.
    pub(super) fn step(&mut self, now: Instant, step: Step) -> Result<bool> {
        let peer = self.dialer.peer;
        match step {
            Step::Connected(reply) => {
                self.dialer.set_phase(Phase::Greeting);
                // The task is there for as long as the link keeps it.
                let _ = reply.send(self.hello());
            }
            Step::Answered(greeting, Some(connection))
                if self.dialer.pairing.judge(&greeting.hello, greeting.transport) == Decision::Accept =>
            {
                self.pair(&greeting);
                return self.resume(now, greeting.hello.opened, connection);
            }
            Step::Answered(greeting, None) if greeting.hello.answer() == Answer::Surplus => {
                self.dialer.set_phase(Phase::Dialling)
            }
            Step::Answered(..) => return Err(unreachable(peer, "has given the link up; its log says why")),
            Step::Taken(opened, connection) => return self.resume(now, opened, connection),
            Step::Slow(PortState::Held) => self.monitor.note_kernel_answer(now),
            Step::Slow(PortState::Refused) if self.monitor.is_overdue(now) => {
                return Err(unreachable(peer, "has stopped: it is silent, and its port refuses connections"));
            }
            Step::Slow(PortState::Refused) => {}
            Step::RouteBack => self.dialer.move_to(self.dialer.number),
            // Whoever has named an address wants to hear soon that it is wrong.
            Step::Failed(error) if peer.is_any() => return Err(error),
            Step::Failed(error) => {
                tracing::debug!(address = %peer, lane = self.dialer.connector.lane, "{error}");
                self.obstacle = Some(error);
                match self.dialer.call {
                    Some((_, Phase::Answering)) => self.dialer.dial(self.dialer.route, FRUITLESS_PAUSE),
                    _ => self.dialer.set_phase(Phase::Dialling),
                }
            }
            Step::Ended(error) => return Err(error),
        }
        Ok(false)
    }

    fn resume(&mut self, now: Instant, opened: u64, connection: Connection) -> Result<bool> {
        self.channel
            .resume(opened)
            .map_err(|cause| unreachable(self.dialer.peer, format_args!("broke off: {cause}")))?;
        self.attach(now, connection);
        let Dialer { peer: address, number: subflow, route, .. } = self.dialer;
        let (lane, (transport, count)) = (self.dialer.connector.lane, self.connections);
        if count == 1 {
            tracing::debug!(%address, transport, lane, subflow, route, "link open");
        } else {
            tracing::info!(%address, transport, lane, subflow, route, "link resumed");
            self.channel.ask();
        }
        Ok(count == 1)
    }

    fn attach(&mut self, now: Instant, connection: Connection) {
        self.connections = (connection.name(), self.connections.1 + 1);
        let (throttle, signal) = (Throttle::default(), Signal::new(&self.lane));
        self.open = Some(Open { connection, throttle, signal, write_error: None });
        (self.dialer.call, self.dialer.is_moving) = (None, false);
        (self.obstacle, self.writable) = (None, true);
        self.monitor.note_connected(now);
    }

    #[cold]
    pub(super) fn break_off(&mut self, cause: &io::Error) {
        let Dialer { peer, connector, .. } = &self.dialer;
        tracing::info!(address = %peer, lane = connector.lane, cause = explain(cause), "link broke off");
        self.open = None;
        if self.monitor.is_heard_since_connected() {
            self.dialer.dial(self.dialer.route, Duration::ZERO);
        } else {
            self.dialer.dial(self.dialer.route + 1, FRUITLESS_PAUSE);
        }
    }

    #[inline]
    pub(super) fn push(&mut self, frame: Frame, urgent: bool) {
        self.writable |= urgent || self.channel.writer.is_empty();
        self.channel.push(frame, urgent);
    }

    /// Takes over the frames of a link that never opened.
    pub(super) fn adopt(&mut self, other: Subflow) {
        self.channel.writer.append(other.channel.writer);
        self.writable = true;
    }

    /// Says whether the link deals the bulk frames, or leaves them all to this subflow.
    #[inline]
    pub(super) fn set_striped(&mut self, is_striped: bool) {
        self.writable |= std::mem::replace(&mut self.channel.writer.is_striped, is_striped) != is_striped;
    }

    pub(super) fn is_full(&self) -> bool {
        self.open.is_none() || self.channel.is_full()
    }

    /// There is none without a connection, or with one that is being replaced.
    pub(super) fn load(&self) -> Option<Load> {
        let open = self.open.as_ref().filter(|_| !self.dialer.is_moving)?;
        Some(self.channel.load(open.connection.socket().map(undelivered)))
    }

    /// Writes what it has just been dealt.
    pub(super) fn flush(&mut self, deliver: impl FnMut(Event)) {
        self.writable |= self.channel.is_full();
        self.write(deliver);
    }

    /// Whether frames wait for room in the connection.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.open.is_some() && !self.channel.writer.is_empty()
    }

    #[inline]
    pub(super) fn sent(&self) -> u64 {
        self.channel.writer.sent
    }

    /// Reads a bounded amount, and returns whether there was anything. An error ends the link. `first` is the link's
    /// first subflow, unless this is that.
    #[inline]
    pub(super) fn read(
        &mut self,
        now: Instant,
        first: Option<&mut Channel>,
        pool: &Rc<Pool>,
        deliver: impl FnMut(Event),
    ) -> Result<bool> {
        let Some(open) = self.open.as_mut().filter(|open| open.signal.take()) else { return Ok(false) };
        let Open { connection, signal, write_error, .. } = open;
        self.writable = true;
        let (before, mut has_read, mut end) = (self.channel.received(), false, None);
        let input = |space: &mut [u8]| {
            end = Some(match std::task::ready!(connection.poll_read(&mut signal.context(), space)) {
                Ok(0) => io::Error::new(io::ErrorKind::UnexpectedEof, "the other end closed the connection"),
                Ok(count) => {
                    has_read = true;
                    return Poll::Ready(count);
                }
                Err(cause) => cause,
            });
            Poll::Pending
        };
        let more = self.channel.read(first, input, pool, deliver).map_err(|cause| {
            let Dialer { peer, connector, .. } = &self.dialer;
            tracing::warn!(address = %peer, lane = connector.lane, cause = explain(&cause), "link corrupted");
            unreachable(*peer, format_args!("broke off: {cause}"))
        })?;
        let heard = self.channel.received() > before;
        if heard {
            self.monitor.note_heard(now);
        } else if has_read {
            self.monitor.note_repeated(now, self.dialer.routes > 1);
        }
        if more {
            signal.raise();
        } else if let Some(cause) = write_error.take().or(end) {
            self.break_off(&cause);
        }
        Ok(has_read)
    }

    /// Writes a bounded amount, and returns whether the lane should come back at once.
    #[inline]
    pub(super) fn write(&mut self, deliver: impl FnMut(Event)) -> bool {
        let Some(open) = self.open.as_mut().filter(|_| self.writable) else { return false };
        let (Open { connection, signal, write_error, .. }, before) = (open, self.channel.write_progress());
        if write_error.is_none() {
            match self.channel.write(|slices| connection.poll_write(&mut signal.context(), slices), deliver) {
                Ok(more) => self.writable = more,
                Err(cause) => {
                    *write_error = Some(cause);
                    signal.raise();
                }
            }
        }
        self.writable || self.channel.write_progress() != before
    }

    /// Does what the link's silence calls for. An error ends the link.
    pub(super) fn tick(&mut self, now: Instant, is_shared: bool) -> Result<()> {
        if self.dialer.number > 0 && !self.dialer.is_paired() {
            // Nothing depends on it yet.
            self.monitor.note_heard(now);
            return Ok(());
        }
        if let Some(Open { connection, throttle, .. }) = &mut self.open {
            self.channel.writer.burst = connection.throttle(throttle, now, is_shared);
            self.dialer.connector.network.meters.note(self.dialer.peer.address, connection.reading());
            if self.dialer.routes > 1 && connection.socket().is_some_and(is_stalled) {
                self.dialer.move_to(self.dialer.route + 1);
            }
        }
        let traffic = self.sent() + self.channel.received();
        if traffic >= self.busy.1 + BURST {
            self.busy = (now, traffic);
        } else if now >= self.busy.0 + IDLE_AFTER {
            self.channel.trim();
        }
        // The other end's question may be stuck behind its own data, so it is answered unasked.
        if self.sent() > self.wrote.1 || self.open.is_none() || !self.channel.is_flushed() {
            self.wrote = (now, self.sent());
        } else if now >= self.wrote.0 + heartbeat::pause(self.dialer.connector.timeout) {
            self.push(Frame::heartbeat(false), true);
        }
        match self.monitor.check(now) {
            Verdict::Wait if self.open.is_some() && !self.dialer.is_moving => self.dialer.call = None,
            Verdict::Ask if self.open.is_some() => self.push(Frame::heartbeat(true), true),
            Verdict::Wait | Verdict::Ask => {}
            Verdict::Redial => self.dialer.dial_unless_calling(self.dialer.route + 1),
            Verdict::Dead => {
                let obstacle = self.obstacle.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
                let timeout = self.dialer.connector.timeout;
                return Err(unreachable(self.dialer.peer, format_args!("has been silent for {timeout:?}{obstacle}")));
            }
        }
        Ok(())
    }

    pub(super) fn round_trip(&self) -> Option<Duration> {
        self.open.as_ref()?.connection.rtt()
    }

    /// The round trip, if it has been timed well enough to choose algorithms by.
    pub(super) fn sure_round_trip(&self) -> Option<Duration> {
        let is_quic = matches!(self.open.as_ref()?.connection, Connection::Quic(_));
        self.round_trip().filter(|_| !is_quic || self.sent() >= QUIC_TIMED_AFTER)
    }
}
