//! Which link leads to which daemon: dials on first use, passes calls and their news to their links, and reports losses.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    rc::Rc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use muster_api::{
    Error,
    link::{control::Message, hello::Answer},
    v1::LinkStatus,
};
use muster_engine::{Header, Piece, Pool, Receipt};
use rustc_hash::FxHashMap;
use slab::Slab;
use tokio::sync::mpsc;

use super::{
    bundle::Link,
    dialer::Dialer,
    event::{Change, Event, Outbox, unreachable},
    frame::Frame,
    gauge::Gauge,
    heartbeat,
    hello::{Connector, Greeting, Handshake, Setup, Step},
    signal::Signal,
};
use crate::net::transport::{AddressBook, PeerId, Stream};

pub(crate) struct Links {
    /// Without one there are never any links.
    connector: Option<Connector>,
    handshakes: mpsc::UnboundedReceiver<Handshake>,
    handshake_signal: Signal,
    waker: Waker,
    pool: Rc<Pool>,
    links: Slab<Link>,
    by_peer: FxHashMap<PeerId, usize>,
    /// Addresses that users have named, and the daemons that turned out to hold them.
    aliases: FxHashMap<PeerId, PeerId>,
    gauge: Gauge,
    /// How many links had data waiting after the last write.
    backlogged: usize,
    /// The lane's time, as it was last told.
    now: Instant,
    changes: VecDeque<Change>,
    /// Whether several jobs use the network, in which case busy links keep their queues short.
    pub(crate) is_shared: bool,
    /// The longest time from one [tick](Links::tick) to the next.
    pub(crate) tick_interval: Duration,
}

impl Outbox for Links {
    #[inline]
    fn send(&mut self, to: PeerId, header: Header, payload: Option<(Piece, Receipt)>, urgent: bool) {
        self.push(to, Frame::new(header, payload), urgent);
    }

    fn tell(&mut self, to: PeerId, message: Message) {
        match Frame::control(message) {
            Some(frame) => self.push(to, frame, true),
            None => self.lose(to, unreachable(to, "cannot be sent so large a message")),
        }
    }

    fn recall(&mut self, job: u64) {
        for (_, link) in &mut self.links {
            link.first.channel.recall(job, &self.pool);
        }
    }
}

impl Links {
    /// Must be called on the lane's runtime. `waker` is woken whenever there is something to read or write.
    pub(crate) fn new(Setup { connector, handshakes, timeout }: Setup, waker: Waker, pool: Rc<Pool>) -> Self {
        if let Some(first) = connector.clone().filter(|connector| connector.lane == 0) {
            tokio::spawn(first.serve());
        }
        let (links, by_peer, aliases, gauge, changes) = Default::default();
        let handshake_signal = Signal::new(&waker);
        Links {
            connector,
            handshakes,
            handshake_signal,
            waker,
            pool,
            links,
            by_peer,
            aliases,
            gauge,
            backlogged: 0,
            now: Instant::now(),
            changes,
            is_shared: false,
            tick_interval: heartbeat::interval(timeout),
        }
    }

    pub(crate) fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    /// `peer` has been replaced, so whatever is next sent to its address asks again who holds it.
    pub(crate) fn forget_aliases(&mut self, peer: PeerId) {
        self.aliases.retain(|_, holder| *holder != peer);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    /// Jobs must hear of a loss before they send again, or they would dial a daemon whose frames are lost.
    #[inline]
    pub(crate) fn next_change(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    /// Reads what has arrived, a bounded amount from each link. Returns whether there was anything.
    #[inline]
    pub(crate) fn read(&mut self, now: Instant, mut deliver: impl FnMut(PeerId, Event)) -> bool {
        self.now = now;
        let (mut busy, mut lost) = (self.handshake_signal.take() && self.advance_handshakes(), Vec::new());
        for (_, link) in &mut self.links {
            let from = link.peer();
            match link.read(now, &self.pool, |event| deliver(from, event)) {
                Ok(heard) => busy |= heard,
                Err(error) => lost.push((from, error)),
            }
        }
        self.lose_all(lost) || busy
    }

    /// Writes what is queued, as far as the links take it. Returns whether they took anything.
    #[inline]
    pub(crate) fn write(&mut self, mut deliver: impl FnMut(PeerId, Event)) -> bool {
        let (mut busy, mut taken, mut waiting) = (false, 0, 0);
        for (_, link) in &mut self.links {
            let to = link.peer();
            let (bytes, has_more) = link.write(self.now, self.backlogged, |event| deliver(to, event));
            (busy, taken, waiting) = (busy | has_more, taken + bytes, waiting + usize::from(link.first.has_backlog()));
        }
        self.backlogged = waiting;
        self.changes.extend(self.gauge.wrote(taken, waiting > 0, Instant::now).map(Change::Bandwidth));
        busy
    }

    /// Looks after silent links, and loses those whose hosts have not answered for the failure timeout.
    pub(crate) fn tick(&mut self, now: Instant) {
        self.now = now;
        let links = self.links.iter_mut().map(|(_, link)| link);
        let lost = links.filter_map(|link| Some((link.peer(), link.tick(now, self.is_shared).err()?))).collect();
        self.lose_all(lost);
    }

    /// The daemons that are silent, and what to tell of each.
    pub(crate) fn silent(&self) -> Vec<(PeerId, Error)> {
        self.links.iter().filter_map(|(_, link)| Some((link.peer(), link.silence(self.now)?))).collect()
    }

    /// Whether there is a link to `peer`, and it is not silent.
    pub(crate) fn is_answering(&self, peer: PeerId) -> bool {
        self.find(peer).is_some_and(|link| link.silence(self.now).is_none())
    }

    /// Frees the buffers that are not in use, as idle links soon would.
    pub(crate) fn trim(&mut self) {
        for (_, link) in &mut self.links {
            link.trim();
        }
    }

    pub(crate) fn round_trip(&self, address: PeerId) -> Option<Duration> {
        self.find(address)?.first.round_trip()
    }

    /// The least round trips to those of `addresses` that have been timed well enough to choose algorithms by.
    pub(crate) fn sure_round_trips(&self, addresses: &[PeerId]) -> Vec<Duration> {
        addresses.iter().filter_map(|&address| self.find(address)?.first.sure_round_trip()).collect()
    }

    /// The round trip to `address` as far as windows go by it, and zero for this daemon.
    pub(crate) fn distance(&self, address: PeerId) -> Duration {
        // A busy machine adds less than this to a round trip that is not sure.
        const FAR: Duration = Duration::from_millis(10);
        let Some(Link { first, .. }) = self.find(address) else { return Duration::ZERO };
        first.sure_round_trip().or(first.round_trip().filter(|&round_trip| round_trip >= FAR)).unwrap_or_default()
    }

    /// The addresses of all daemons that have several, which the lanes share.
    pub(crate) fn addresses(&self) -> Option<&AddressBook> {
        self.connector.as_ref().map(|connector| &connector.network.addresses)
    }

    pub(crate) fn status(&self) -> Vec<LinkStatus> {
        self.links.iter().filter_map(|(_, link)| link.status(self.now)).collect()
    }

    #[cfg(test)]
    pub(super) fn reset_all(&mut self) {
        self.links.iter_mut().for_each(|(_, link)| link.reset());
    }

    fn find(&self, address: PeerId) -> Option<&Link> {
        self.by_peer.get(&address).map(|&index| &self.links[index])
    }

    /// The link to `peer`. A new one is dialled at `address`.
    fn entry(&mut self, connector: &Connector, peer: PeerId, address: SocketAddr) -> &mut Link {
        let new = || self.links.insert(Link::new(self.now, Dialer::new(connector, peer, address), &self.waker));
        let index = *self.by_peer.entry(peer).or_insert_with(new);
        &mut self.links[index]
    }

    #[inline]
    fn push(&mut self, to: PeerId, frame: Frame, urgent: bool) {
        if let Some(&index) = self.by_peer.get(&to).or_else(|| self.by_peer.get(self.aliases.get(&to)?)) {
            self.links[index].push(frame, urgent);
        } else if let Some(connector) = self.connector.clone() {
            self.entry(&connector, to, to.address).push(frame, urgent);
        } else {
            self.lose(to, unreachable(to, "cannot be dialled without a key"));
        }
    }

    fn advance_handshakes(&mut self) -> bool {
        let Some(connector) = self.connector.clone() else { return false };
        let mut any = false;
        while let Poll::Ready(Some(handshake)) = self.handshakes.poll_recv(&mut self.handshake_signal.context()) {
            any = true;
            match handshake {
                Handshake::Incoming(incoming) => drop(tokio::spawn(connector.clone().accept(incoming))),
                Handshake::Greeted(greeting, stream) => self.greeted(&connector, greeting, stream),
                Handshake::Step(peer, task, step) => self.step(&connector, peer, task, step),
            }
        }
        any
    }

    fn greeted(&mut self, connector: &Connector, greeting: Greeting, stream: Stream) {
        let (caller, now) = (greeting.from, self.now);
        self.forget_earlier_runs(caller);
        if (greeting.hello.partner != 0 || greeting.hello.subflow != 0) && self.find(caller).is_none() {
            tokio::spawn(connector.clone().turn_down(stream, Answer::Unknown));
        } else {
            self.entry(connector, caller, caller.address).greeted(now, greeting, stream);
        }
    }

    fn step(&mut self, connector: &Connector, peer: PeerId, task: u64, step: Step) {
        let Some(&index) = self.by_peer.get(&peer).filter(|&&index| self.links[index].is_served_by(task)) else {
            return;
        };
        match step {
            Step::Answered(Greeting { from, .. }, _) if peer.is_any() => self.identify(connector, peer, from),
            step => match self.links[index].step(self.now, task, step) {
                Ok(true) => {
                    self.changes.extend(self.round_trip(peer).map(|round_trip| Change::Opened(peer, round_trip)))
                }
                Ok(false) => {}
                Err(error) => self.lose(peer, error),
            },
        }
    }

    /// An address that a user has named has turned out to be `peer`'s.
    fn identify(&mut self, connector: &Connector, named: PeerId, peer: PeerId) {
        self.forget_earlier_runs(peer);
        let Some(queued) = self.by_peer.remove(&named).map(|index| self.links.remove(index)) else { return };
        self.aliases.insert(named, peer);
        let heir = &mut self.entry(connector, peer, named.address).first;
        heir.reroute(named.address);
        heir.adopt(queued.first);
    }

    /// A daemon has said hello, so those that had its address before it started afresh are gone.
    fn forget_earlier_runs(&mut self, PeerId { address, instance }: PeerId) {
        let is_earlier =
            |peer: &PeerId| peer.address == address && !peer.is_any() && !peer.instance.is_related(instance);
        let earlier = self.by_peer.keys().copied().filter(is_earlier);
        self.lose_all(earlier.map(|peer| (peer, unreachable(peer, "has restarted"))).collect());
    }

    fn lose(&mut self, address: PeerId, error: Error) {
        let lane = self.connector.as_ref().map_or(0, |connector| connector.lane);
        tracing::info!(%address, lane, cause = error.to_string(), "link ended");
        self.links.retain(|_, link| link.peer() != address);
        self.by_peer.remove(&address);
        let aliases = self.aliases.extract_if(|_, advertised| *advertised == address).map(|(alias, _)| alias);
        self.changes.extend(aliases.chain([address]).map(|address| Change::Lost(address, error.clone())));
    }

    /// Returns whether there were any.
    #[inline]
    fn lose_all(&mut self, lost: Vec<(PeerId, Error)>) -> bool {
        let any = !lost.is_empty();
        for (address, error) in lost {
            self.lose(address, error);
        }
        any
    }
}
