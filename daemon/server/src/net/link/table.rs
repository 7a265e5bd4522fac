//! Which link leads to which daemon: dials on first use, settles calls that cross, and reports losses.

use std::{
    collections::VecDeque,
    rc::Rc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use muster_api::{Error, Result, link::control::Message, v1::LinkStatus};
use muster_engine::{Header, Piece, Pool, Receipt};
use rustc_hash::FxHashMap;
use slab::Slab;
use tokio::sync::mpsc;

use super::{
    event::{Change, Event, Outbox, unreachable},
    frame::Frame,
    gauge::Gauge,
    heartbeat,
    hello::{Greeter, Handshake, Ready, Setup, broke_off},
    peer::Link,
    signal::Signal,
};
use crate::net::transport::{PeerId, Stream};

pub(crate) struct Links {
    greeter: Greeter,
    handshakes: mpsc::UnboundedReceiver<Handshake>,
    handshake_signal: Signal,
    waker: Waker,
    pool: Rc<Pool>,
    links: Slab<Link>,
    /// The link to send on. A daemon that has dialled itself under another name has a second to read.
    by_peer: FxHashMap<PeerId, usize>,
    /// Addresses that users have named, and the daemons that turned out to hold them.
    aliases: FxHashMap<PeerId, PeerId>,
    gauge: Gauge,
    changes: VecDeque<Change>,
    /// Whether several jobs use the network, in which case busy links keep their queues short.
    pub(crate) is_shared: bool,
}

impl Outbox for Links {
    #[inline]
    fn send(&mut self, to: PeerId, header: Header, payload: Option<(Piece, Receipt)>, urgent: bool) {
        self.link_to(to).push(Frame::new(header, payload), urgent);
    }

    fn tell(&mut self, to: PeerId, message: Message) {
        match Frame::control(message) {
            Some(frame) => self.link_to(to).push(frame, true),
            None => self.lose(to, unreachable(to, "cannot be sent so large a message")),
        }
    }

    fn recall(&mut self, job: u64) {
        for (_, link) in &mut self.links {
            link.recall(job, &self.pool);
        }
    }
}

impl Links {
    /// Must be called on the lane's runtime. `waker` is woken whenever there is something to read or write.
    pub(crate) fn new(Setup { greeter, handshakes, server }: Setup, waker: Waker, pool: Rc<Pool>) -> Self {
        if let Some(server) = server {
            tokio::spawn(server.run());
        }
        let (links, by_peer, aliases, gauge, changes) = Default::default();
        let handshake_signal = Signal::new(&waker);
        Links {
            greeter,
            handshakes,
            handshake_signal,
            waker,
            pool,
            links,
            by_peer,
            aliases,
            gauge,
            changes,
            is_shared: false,
        }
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
        let (mut busy, mut lost) = (self.handshake_signal.take() && self.advance_handshakes(), Vec::new());
        for (_, link) in &mut self.links {
            let from = link.peer;
            match link.read(now, &self.pool, |event| deliver(from, event)) {
                Ok(heard) => busy |= heard,
                Err(cause) => lost.push((from, broke_off(from, cause))),
            }
        }
        self.lose_all(lost) || busy
    }

    /// Writes what is queued, as far as the links take it. Returns whether they took anything.
    #[inline]
    pub(crate) fn write(&mut self, mut deliver: impl FnMut(PeerId, Event)) -> bool {
        let (mut busy, mut lost, mut taken, mut waiting) = (false, Vec::new(), 0, false);
        for (_, link) in &mut self.links {
            let (to, before) = (link.peer, link.sent());
            match link.write(|event| deliver(to, event)) {
                Ok(wrote) => busy |= wrote,
                Err(cause) => lost.push((to, broke_off(to, cause))),
            }
            taken += link.sent() - before;
            waiting |= link.has_backlog();
        }
        self.changes.extend(self.gauge.wrote(taken, waiting, Instant::now).map(Change::Bandwidth));
        self.lose_all(lost) || busy
    }

    /// Asks silent links for a heartbeat, and loses those that have not answered.
    pub(crate) fn tick(&mut self, now: Instant) {
        let (timeout, mut lost) = (self.greeter.timeout, Vec::new());
        for (_, link) in &mut self.links {
            if !link.tick(now, timeout, self.is_shared) {
                lost.push((link.peer, unreachable(link.peer, format_args!("has been silent for {timeout:?}"))));
            }
        }
        self.lose_all(lost);
    }

    /// Frees the buffers that are not in use, as idle links soon would.
    pub(crate) fn trim(&mut self) {
        for (_, link) in &mut self.links {
            link.trim();
        }
    }

    /// When [`Links::tick`] next has something to do, at the latest.
    pub(crate) fn next_tick(&self, now: Instant) -> Instant {
        now + heartbeat::interval(self.greeter.timeout)
    }

    pub(crate) fn round_trip(&self, address: PeerId) -> Option<Duration> {
        self.find(address)?.round_trip()
    }

    /// The least round trips to those of `addresses` that have been timed well enough to choose algorithms by.
    pub(crate) fn sure_round_trips(&self, addresses: &[PeerId]) -> Vec<Duration> {
        addresses.iter().filter_map(|&address| self.find(address)?.sure_round_trip()).collect()
    }

    pub(crate) fn status(&self) -> Vec<LinkStatus> {
        self.links.iter().filter_map(|(_, link)| link.status(self.greeter.lane)).collect()
    }

    fn find(&self, address: PeerId) -> Option<&Link> {
        self.by_peer.get(&address).map(|&index| &self.links[index])
    }

    /// The link to send to `address` on, which waits for a connection if it is new.
    fn entry(&mut self, address: PeerId) -> usize {
        *self.by_peer.entry(address).or_insert_with(|| self.links.insert(Link::new(address)))
    }

    #[inline]
    fn link_to(&mut self, to: PeerId) -> &mut Link {
        let index = self.by_peer.get(&to).or_else(|| self.by_peer.get(self.aliases.get(&to)?)).copied();
        let index = index.unwrap_or_else(|| {
            tokio::spawn(self.greeter.clone().dial(to, to.address));
            self.entry(to)
        });
        &mut self.links[index]
    }

    fn advance_handshakes(&mut self) -> bool {
        let mut any = false;
        while let Poll::Ready(Some(handshake)) = self.handshakes.poll_recv(&mut self.handshake_signal.context()) {
            any = true;
            match handshake {
                Handshake::Incoming(incoming) => drop(tokio::spawn(self.greeter.clone().accept(incoming))),
                Handshake::Greeted(caller, stream) => self.greeted(caller, stream),
                Handshake::Answered(caller, outcome) => self.answered(caller, outcome),
                Handshake::Dialled(address, outcome) => self.dialled(address, outcome),
            }
        }
        any
    }

    /// Another daemon has dialled. If we are dialling it too, only one of the calls stands.
    fn greeted(&mut self, caller: PeerId, stream: Stream) {
        self.forget_earlier_runs(caller);
        if self.find(caller).is_some_and(|link| link.is_chosen || self.greeter.outranks(caller)) {
            tokio::spawn(self.greeter.clone().turn_down(stream));
        } else {
            let index = self.entry(caller);
            self.links[index].is_chosen = true;
            tokio::spawn(self.greeter.clone().answer(caller, stream));
        }
    }

    fn answered(&mut self, caller: PeerId, outcome: Result<Ready>) {
        if self.find(caller).is_some_and(|link| link.is_chosen && !link.is_open()) {
            match outcome {
                Ok(ready) => self.open(self.by_peer[&caller], ready),
                Err(error) => self.lose(caller, error),
            }
        }
    }

    /// Our call to `dialled` has been answered, or has failed.
    fn dialled(&mut self, dialled: PeerId, outcome: Result<(PeerId, Option<Ready>)>) {
        let waiting = self.by_peer.get(&dialled).copied().filter(|&index| !self.links[index].is_chosen);
        let (peer, ready) = match outcome {
            Ok(answer) => answer,
            Err(error) if waiting.is_some() => return self.lose(dialled, error),
            Err(_) => return,
        };
        self.forget_earlier_runs(peer);
        if let Some(index) = waiting.filter(|_| dialled.is_any()) {
            self.by_peer.remove(&dialled);
            self.aliases.insert(dialled, peer);
            if !self.by_peer.contains_key(&peer) {
                tokio::spawn(self.greeter.clone().dial(peer, dialled.address));
            }
            let (queued, heir) = (self.links.remove(index), self.entry(peer));
            self.links[heir].adopt(queued);
        }
        if let Some(ready) = ready {
            let mut index = self.entry(peer);
            if self.links[index].is_chosen {
                index = self.links.insert(Link::new(peer));
            }
            self.links[index].is_chosen = true;
            self.open(index, ready);
        }
    }

    fn open(&mut self, index: usize, (connection, keys): Ready) {
        let link = &mut self.links[index];
        tracing::debug!(address = %link.peer, transport = connection.name(), lane = self.greeter.lane, "link open");
        link.open(connection, keys, &self.waker);
        self.changes.extend(link.round_trip().map(|round_trip| Change::Opened(link.peer, round_trip)));
    }

    /// A daemon has said hello, so those that had its address before it started afresh are gone.
    fn forget_earlier_runs(&mut self, PeerId { address, instance }: PeerId) {
        let is_earlier =
            |peer: &PeerId| peer.address == address && !peer.is_any() && !peer.instance.is_related(instance);
        let earlier = self.by_peer.keys().copied().filter(is_earlier);
        self.lose_all(earlier.map(|peer| (peer, unreachable(peer, "has restarted"))).collect());
    }

    fn lose(&mut self, address: PeerId, error: Error) {
        tracing::debug!(%address, lane = self.greeter.lane, "link lost: {error}");
        self.links.retain(|_, link| link.peer != address);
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
