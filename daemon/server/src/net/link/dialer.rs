//! The calls that get a subflow its connections: which route they take, and which end at the other daemon they are for.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use muster_api::link::{Hello, hello::Answer};
use muster_wire::Keys;

use super::{
    hello::{Call, Caller, Connector, Greeting},
    pairing::{Decision, Pairing},
};
use crate::{
    config::Transport,
    net::transport::{PeerId, ReturnBackoff, Stream},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Dialling,
    /// Our call has said hello, and waits for the answer.
    Greeting,
    Answering,
}

pub(super) struct Dialer {
    pub(super) connector: Connector,
    pub(super) peer: PeerId,
    /// Where it is dialled, which need not be the address that it advertises.
    pub(super) address: SocketAddr,
    /// The subflow's place in the link and, unless it is the first, the other end's number for the first and the
    /// first's transport.
    pub(super) number: usize,
    pub(super) first: Option<(u64, Transport)>,
    pub(super) pairing: Pairing,
    /// How many routes there are, and which one the last connection took.
    pub(super) routes: usize,
    pub(super) route: usize,
    /// There is always one while there is no connection.
    pub(super) call: Option<(Call, Phase)>,
    /// Whether the call is to replace a connection that may still work.
    pub(super) is_moving: bool,
    /// Waits for the subflow's own route to work again.
    returning: Option<Call>,
    backoff: ReturnBackoff,
    watcher: Option<Call>,
}

impl Dialer {
    /// For a link's first subflow.
    pub(super) fn new(connector: &Connector, peer: PeerId, address: SocketAddr) -> Dialer {
        Dialer {
            connector: connector.clone(),
            peer,
            address,
            number: 0,
            first: None,
            pairing: Pairing::new(),
            routes: 1,
            route: 0,
            call: None,
            is_moving: false,
            returning: None,
            backoff: ReturnBackoff::default(),
            watcher: None,
        }
    }

    /// For a further subflow of the link whose first this serves.
    pub(super) fn another(&self, number: usize) -> Dialer {
        let first = self.pairing.ends().map(|(_, theirs)| theirs).zip(self.pairing.transport());
        Dialer { number, first, route: number, ..Dialer::new(&self.connector, self.peer, self.address) }
    }

    pub(super) fn is_paired(&self) -> bool {
        self.pairing.ends().is_some()
    }

    /// Whether it has been paired, and the other end knows it by this number.
    pub(super) fn is_paired_as(&self, number: u64) -> bool {
        self.pairing.ends().is_some_and(|(own, _)| own == number)
    }

    /// Whether news of the task with this number still matters.
    pub(super) fn is_served_by(&self, task: u64) -> bool {
        self.call.iter().map(|(call, _)| call).chain(&self.watcher).chain(&self.returning).any(|own| own.number == task)
    }

    fn spawn<F: Future<Output = ()> + Send + 'static>(&self, work: impl FnOnce(Caller) -> F) -> Call {
        self.connector.spawn(self.peer, self.address, work)
    }

    pub(super) fn dial_at(&mut self, address: SocketAddr) {
        self.address = address;
        self.dial(0, Duration::ZERO);
        let is_watched = self.connector.network.transport() == Transport::Quic && !self.peer.is_any();
        self.watcher = is_watched.then(|| self.spawn(Caller::watch));
    }

    /// Any route will do, but `route` is tried first.
    pub(super) fn dial(&mut self, route: usize, delay: Duration) {
        let transport = self.pairing.transport().or(self.first.map(|(_, transport)| transport));
        self.call = Some((self.spawn(|caller| caller.call(transport, route, delay)), Phase::Dialling));
    }

    pub(super) fn dial_unless_calling(&mut self, route: usize) {
        if self.call.is_none() {
            self.dial(route, Duration::ZERO);
        }
    }

    pub(super) fn move_to(&mut self, route: usize) {
        self.is_moving = true;
        self.dial_unless_calling(route);
    }

    pub(super) fn set_phase(&mut self, next: Phase) {
        if let Some((_, phase)) = &mut self.call {
            *phase = next;
        }
    }

    /// This end's next hello, which says that it has `opened` so much.
    pub(super) fn hello(&mut self, opened: u64) -> Hello {
        if self.peer.is_any() {
            return Hello::default();
        }
        let (subflow, first) = (self.number as u32, self.first.map_or(0, |(end, _)| end));
        Hello { subflow, first, ..self.pairing.hello(opened) }
    }

    /// Takes a hello that was judged acceptable. The first gives the keys, if records need any.
    pub(super) fn pair(&mut self, greeting: &Greeting) -> Option<Keys> {
        let routes = self.connector.network.routes(self.peer, self.address);
        self.routes = routes.len().max(1);
        let own = self.number % self.routes;
        self.route = greeting.hello.route as usize % self.routes;
        // One end alone sees to the return, or their calls would cross.
        self.returning = (self.route != own && self.outranks()).then(|| {
            let (route, transport, delay) = (routes[own], greeting.transport, self.backoff.next(Instant::now()));
            tracing::info!(address = %self.peer, unreached = %route.remote, "a link goes on without one of its routes");
            self.spawn(|caller| caller.await_route(route, transport, delay))
        });
        match greeting.transport {
            Transport::Tcp => self.watcher = None,
            Transport::Quic if self.watcher.is_some() || self.number > 0 => {}
            Transport::Quic => self.watcher = Some(self.spawn(Caller::watch)),
        }
        self.pairing.accept(&greeting.hello, greeting.transport).filter(|_| greeting.needs_keys)
    }

    fn outranks(&self) -> bool {
        self.connector.network.id().instance < self.peer.instance
    }

    /// Judges the other daemon's call. If both have said hello, the call of the one with the lower number stands.
    pub(super) fn judge_call(&self, greeting: &Greeting) -> Decision {
        let own_stands = self.outranks() && matches!(self.call, Some((_, Phase::Greeting)));
        match self.pairing.judge(&greeting.hello, greeting.transport) {
            Decision::Accept if own_stands => Decision::TurnDown(Answer::Surplus),
            decision => decision,
        }
    }

    /// Accepts the other daemon's call, whose hello has said that it has `opened` so much.
    pub(super) fn answer(&mut self, stream: Stream, hello: Hello, opened: u64) {
        self.call = Some((self.spawn(|caller| caller.answer(stream, hello, opened)), Phase::Answering));
    }

    pub(super) fn turn_down(&self, stream: Stream, answer: Answer) {
        tokio::spawn(self.connector.clone().turn_down(stream, answer));
    }
}
