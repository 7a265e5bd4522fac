//! One subflow of a link: its records, the connection that carries them while there is one, and the calls that bring another.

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
use muster_shm::socket::undelivered;
use muster_wire::Load;

use super::{
    channel::Channel,
    event::{Event, unreachable},
    frame::Frame,
    heartbeat::{self, HeartbeatMonitor, Verdict},
    hello::{Call, Caller, Connector, Greeting, Step},
    pairing::{Decision, Pairing},
    signal::Signal,
};
use crate::{
    config::Transport,
    net::transport::{Connection, PeerId, PortState, ReturnBackoff, Stream, Throttle, explain, is_stalled},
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

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Dialling,
    /// Our call has said hello, and waits for the answer.
    Greeting,
    Answering,
}

pub(super) struct Subflow {
    pub(super) peer: PeerId,
    /// Where it is dialled, which need not be the address that it advertises.
    address: SocketAddr,
    /// Its place in the link and, unless it is the first, the other end's number for the first and the first's transport.
    number: usize,
    first: Option<(u64, Transport)>,
    /// How many routes there are, and which one its last connection took.
    pub(super) routes: usize,
    route: usize,
    /// Whether its call is to replace a connection that may still work.
    is_moving: bool,
    /// Waits for its own route to work again.
    returning: Option<Call>,
    backoff: ReturnBackoff,
    pub(super) connector: Connector,
    lane: Waker,
    pub(super) channel: Channel,
    pairing: Pairing,
    /// Frames queue while there is none. It is dropped before a hello tells how far it has been read.
    open: Option<Open>,
    /// There is always one while there is no connection.
    call: Option<(Call, Phase)>,
    watcher: Option<Call>,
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
    fn new(now: Instant, peer: PeerId, address: SocketAddr, connector: &Connector, lane: &Waker) -> Subflow {
        Subflow {
            peer,
            address,
            number: 0,
            first: None,
            routes: 1,
            route: 0,
            is_moving: false,
            returning: None,
            backoff: ReturnBackoff::default(),
            connector: connector.clone(),
            lane: lane.clone(),
            channel: Channel::default(),
            pairing: Pairing::new(),
            open: None,
            call: None,
            watcher: None,
            writable: false,
            monitor: HeartbeatMonitor::new(now, connector.timeout),
            connections: ("none", 0),
            busy: (now, 0),
            wrote: (now, 0),
            obstacle: None,
        }
    }

    /// A link's first. It calls at once, unless it leads to this daemon itself.
    pub(super) fn first(
        now: Instant,
        peer: PeerId,
        address: SocketAddr,
        connector: &Connector,
        lane: &Waker,
    ) -> Subflow {
        let mut first = Subflow::new(now, peer, address, connector, lane);
        if connector.network.id() == peer {
            first.attach(now, Connection::to_itself());
        } else {
            first.dial_at(address);
        }
        first
    }

    /// A further one of the link whose first this is. It waits to be called or [opened](Subflow::open).
    pub(super) fn another(&mut self, now: Instant, number: usize) -> Subflow {
        let first = self.pairing.ends().map(|(_, theirs)| theirs).zip(self.pairing.transport());
        let new = Subflow::new(now, self.peer, self.address, &self.connector, &self.lane);
        let mut another = Subflow { number, first, route: number, ..new };
        if self.pairing.transport() == Some(Transport::Quic) {
            self.channel.acknowledge_promptly();
            another.channel.acknowledge_promptly();
        }
        another
    }

    pub(super) fn open(&mut self) {
        if self.open.is_none() && self.first.is_some() {
            self.dial_unless_calling(self.route);
        }
    }

    /// Gives a further subflow up after an error, unless it may have carried something, which then ends the link.
    pub(super) fn do_without(&mut self, error: Error) -> Result<()> {
        self.call = None;
        self.pairing.ends().map_or(Ok(()), |_| Err(error))
    }

    /// Whether it has been paired, and the other end knows it by this number.
    pub(super) fn is_paired_as(&self, number: u64) -> bool {
        self.pairing.ends().is_some_and(|(own, _)| own == number)
    }

    /// The daemon has answered at `address`, which is used from now on unless it has been reached otherwise.
    pub(super) fn reroute(&mut self, address: SocketAddr) {
        if address != self.address && self.open.is_none() && self.pairing.transport().is_none() {
            self.dial_at(address);
        }
    }

    fn dial_at(&mut self, address: SocketAddr) {
        self.address = address;
        self.dial(0, Duration::ZERO);
        let is_watched = self.connector.network.transport() == Transport::Quic && !self.peer.is_any();
        self.watcher = is_watched.then(|| self.connector.spawn(self.peer, address, Caller::watch));
    }

    /// Any route will do, but `route` is tried first.
    fn dial(&mut self, route: usize, delay: Duration) {
        let transport = self.pairing.transport().or(self.first.map(|(_, transport)| transport));
        let task = self.connector.spawn(self.peer, self.address, |caller| caller.call(transport, route, delay));
        self.call = Some((task, Phase::Dialling));
    }

    fn dial_unless_calling(&mut self, route: usize) {
        if self.call.is_none() {
            self.dial(route, Duration::ZERO);
        }
    }

    fn move_to(&mut self, route: usize) {
        self.is_moving = true;
        self.dial_unless_calling(route);
    }

    fn hello(&mut self) -> Hello {
        self.open = None;
        if self.peer.is_any() {
            return Hello::default();
        }
        let (subflow, first) = (self.number as u32, self.first.map_or(0, |(end, _)| end));
        Hello { subflow, first, ..self.pairing.hello(self.channel.opened()) }
    }

    fn pair(&mut self, greeting: &Greeting) {
        if let Some(keys) = self.pairing.accept(&greeting.hello, greeting.transport).filter(|_| greeting.needs_keys) {
            self.channel.set_keys(keys);
        }
        let routes = self.connector.network.routes(self.peer, self.address);
        self.routes = routes.len().max(1);
        let own = self.number % self.routes;
        self.route = greeting.hello.route as usize % self.routes;
        // One end alone sees to the return, or their calls would cross.
        self.returning = (self.route != own && self.outranks()).then(|| {
            let (route, transport, delay) = (routes[own], greeting.transport, self.backoff.next(Instant::now()));
            tracing::info!(address = %self.peer, unreached = %route.remote, "a link goes on without one of its routes");
            self.connector.spawn(self.peer, self.address, |caller| caller.await_route(route, transport, delay))
        });
        match greeting.transport {
            Transport::Tcp => self.watcher = None,
            Transport::Quic if self.watcher.is_some() || self.number > 0 => {}
            Transport::Quic => self.watcher = Some(self.connector.spawn(self.peer, self.address, Caller::watch)),
        }
    }

    fn outranks(&self) -> bool {
        self.connector.network.id().instance < self.peer.instance
    }

    pub(super) fn turn_down(&self, stream: Stream, answer: Answer) {
        tokio::spawn(self.connector.clone().turn_down(stream, answer));
    }

    /// The other daemon calls. If both have said hello, the call of the one with the lower number stands.
    pub(super) fn greeted(&mut self, greeting: Greeting, stream: Stream) {
        let answer = match self.pairing.judge(&greeting.hello, greeting.transport) {
            Decision::Accept if self.outranks() && matches!(self.call, Some((_, Phase::Greeting))) => Answer::Surplus,
            Decision::Accept => {
                self.pair(&greeting);
                let (hello, opened) = (self.hello(), greeting.hello.opened);
                let task = self.connector.spawn(self.peer, self.address, |caller| caller.answer(stream, hello, opened));
                return self.call = Some((task, Phase::Answering));
            }
            Decision::TurnDown(answer) => answer,
            Decision::Verify => {
                self.open = None;
                self.dial_unless_calling(self.route);
                Answer::Surplus
            }
        };
        self.turn_down(stream, answer);
    }

    /// Whether news of the task with this number still matters.
    pub(super) fn is_served_by(&self, task: u64) -> bool {
        self.call.iter().map(|(call, _)| call).chain(&self.watcher).chain(&self.returning).any(|own| own.number == task)
    }

    /// Takes news of one of its tasks. Returns whether that has brought its first connection.
    pub(super) fn step(&mut self, now: Instant, step: Step) -> Result<bool> {
        match step {
            Step::Connected(reply) => {
                self.set_phase(Phase::Greeting);
                // The task is there for as long as the link keeps it.
                let _ = reply.send(self.hello());
            }
            Step::Answered(greeting, Some(connection))
                if self.pairing.judge(&greeting.hello, greeting.transport) == Decision::Accept =>
            {
                self.pair(&greeting);
                return self.resume(now, greeting.hello.opened, connection);
            }
            Step::Answered(greeting, None) if greeting.hello.answer() == Answer::Surplus => {
                self.set_phase(Phase::Dialling)
            }
            Step::Answered(..) => return Err(unreachable(self.peer, "has given the link up; its log says why")),
            Step::Taken(opened, connection) => return self.resume(now, opened, connection),
            Step::Slow(PortState::Held) => self.monitor.note_kernel_answer(now),
            Step::Slow(PortState::Refused) if self.monitor.is_overdue(now) => {
                return Err(unreachable(self.peer, "has stopped: it is silent, and its port refuses connections"));
            }
            Step::Slow(PortState::Refused) => {}
            Step::RouteBack => self.move_to(self.number),
            // Whoever has named an address wants to hear soon that it is wrong.
            Step::Failed(error) if self.peer.is_any() => return Err(error),
            Step::Failed(error) => {
                tracing::debug!(address = %self.peer, lane = self.connector.lane, "{error}");
                self.obstacle = Some(error);
                match self.call {
                    Some((_, Phase::Answering)) => self.dial(self.route, FRUITLESS_PAUSE),
                    _ => self.set_phase(Phase::Dialling),
                }
            }
            Step::Ended(error) => return Err(error),
        }
        Ok(false)
    }

    fn set_phase(&mut self, next: Phase) {
        if let Some((_, phase)) = &mut self.call {
            *phase = next;
        }
    }

    fn resume(&mut self, now: Instant, opened: u64, connection: Connection) -> Result<bool> {
        self.channel.resume(opened).map_err(|cause| unreachable(self.peer, format_args!("broke off: {cause}")))?;
        self.attach(now, connection);
        let (address, lane, (transport, count)) = (self.peer, self.connector.lane, self.connections);
        let (subflow, route) = (self.number, self.route);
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
        (self.call, self.obstacle, self.writable, self.is_moving) = (None, None, true, false);
        self.monitor.note_connected(now);
    }

    #[cold]
    pub(super) fn break_off(&mut self, cause: &io::Error) {
        tracing::info!(address = %self.peer, lane = self.connector.lane, cause = explain(cause), "link broke off");
        self.open = None;
        if self.monitor.is_heard_since_connected() {
            self.dial(self.route, Duration::ZERO);
        } else {
            self.dial(self.route + 1, FRUITLESS_PAUSE);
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
        let open = self.open.as_ref().filter(|_| !self.is_moving)?;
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
        let (before, mut end) = (self.channel.received(), None);
        let input = |space: &mut [u8]| {
            end = Some(match std::task::ready!(connection.poll_read(&mut signal.context(), space)) {
                Ok(0) => io::Error::new(io::ErrorKind::UnexpectedEof, "the other end closed the connection"),
                Ok(count) => return Poll::Ready(count),
                Err(cause) => cause,
            });
            Poll::Pending
        };
        let more = self.channel.read(first, input, pool, deliver).map_err(|cause| {
            tracing::warn!(address = %self.peer, lane = self.connector.lane, cause = explain(&cause), "link corrupted");
            unreachable(self.peer, format_args!("broke off: {cause}"))
        })?;
        let heard = self.channel.received() > before;
        if heard {
            self.monitor.note_heard(now);
        }
        if more {
            signal.raise();
        } else if let Some(cause) = write_error.take().or(end) {
            self.break_off(&cause);
        }
        Ok(heard || more)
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
        if self.number > 0 && self.pairing.ends().is_none() {
            // Nothing depends on it yet.
            self.monitor.note_heard(now);
            return Ok(());
        }
        if let Some(Open { connection, throttle, .. }) = &mut self.open {
            self.channel.writer.burst = connection.throttle(throttle, now, is_shared);
            self.connector.network.meters.note(self.peer.address, connection.reading());
            if self.routes > 1 && connection.socket().is_some_and(is_stalled) {
                self.move_to(self.route + 1);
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
        } else if now >= self.wrote.0 + heartbeat::pause(self.connector.timeout) {
            self.push(Frame::heartbeat(false), true);
        }
        match self.monitor.check(now) {
            Verdict::Wait if self.open.is_some() && !self.is_moving => self.call = None,
            Verdict::Ask if self.open.is_some() => self.push(Frame::heartbeat(true), true),
            Verdict::Wait | Verdict::Ask => {}
            Verdict::Redial => self.dial_unless_calling(self.route + 1),
            Verdict::Dead => {
                let obstacle = self.obstacle.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
                let timeout = self.connector.timeout;
                return Err(unreachable(self.peer, format_args!("has been silent for {timeout:?}{obstacle}")));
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
