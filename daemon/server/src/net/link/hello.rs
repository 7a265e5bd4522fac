//! Connecting a link: once the transport has proved the key, each daemon says who it is and how far it has read.
//!
//! Each step that waits is a task on the lane's runtime, and reports to the lane's links with a [`Handshake`].

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use muster_api::{
    Error, ErrorKind, Result,
    link::{Hello, hello::Answer},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};

use super::{event::unreachable, heartbeat};
use crate::{
    clock::timeout,
    config::Transport,
    net::{
        task::Task,
        transport::{self, AttemptTimer, Connection, Failure, Incoming, Network, PeerId, PortState, Route, Stream},
    },
};

/// The pause after a call's first failure. A daemon that is dying may still take one call.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
/// How seldom a QUIC link tries again to be watched, where TCP has never got through.
const UNWATCHED_PAUSE: Duration = Duration::from_secs(10);

/// Another daemon's hello, and how it came.
pub(super) struct Greeting {
    pub(super) from: PeerId,
    pub(super) hello: Hello,
    pub(super) transport: Transport,
    /// Whether the connection leaves it to the records to encrypt.
    pub(super) needs_keys: bool,
}

pub(super) enum Handshake {
    /// Another daemon is calling, and has proved nothing yet.
    Incoming(Incoming),
    /// It has said hello, and waits to hear whether its call stands.
    Greeted(Greeting, Stream),
    /// News of the task with this number, which works for the link to this daemon.
    Step(PeerId, u64, Step),
}

pub(super) enum Step {
    /// A call has got through, and needs its hello.
    Connected(oneshot::Sender<Hello>),
    /// It has been answered. There is a connection if the answer was yes.
    Answered(Greeting, Option<Connection>),
    /// The other's call is complete. It had opened so much.
    Taken(u64, Connection),
    /// An attempt is taking long, and this is what its host does meanwhile.
    Slow(PortState),
    /// The subflow's own route works again.
    RouteBack,
    /// One attempt has failed, for a reason that may pass.
    Failed(Error),
    /// The link cannot go on.
    Ended(Error),
}

/// A task of a [`Caller`], with the number that its news carries.
pub(super) struct Call {
    pub(super) number: u64,
    _task: Task,
}

/// What one lane's links are made from.
pub(crate) struct Setup {
    pub(super) connector: Option<Connector>,
    pub(super) handshakes: mpsc::UnboundedReceiver<Handshake>,
    pub(super) timeout: Duration,
}

/// One [`Setup`] for each of `lanes`. Without a network, every daemon is lost as soon as it is sent to.
pub(crate) fn setups(network: Option<Arc<Network>>, lanes: usize, timeout: Duration) -> Vec<Setup> {
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..lanes).map(|_| mpsc::unbounded_channel()).unzip();
    let lanes: Arc<[_]> = senders.into();
    let connector = |lane| Some(Connector { network: network.clone()?, lane, timeout, lanes: lanes.clone() });
    (0..).zip(receivers).map(|(lane, handshakes)| Setup { connector: connector(lane), handshakes, timeout }).collect()
}

/// Makes and takes one lane's calls.
#[derive(Clone)]
pub(super) struct Connector {
    pub(super) network: Arc<Network>,
    pub(super) lane: u32,
    pub(super) timeout: Duration,
    /// Leads to each lane's links.
    lanes: Arc<[mpsc::UnboundedSender<Handshake>]>,
}

impl Connector {
    /// Serves the port for all lanes.
    pub(super) async fn serve(self) {
        let Connector { network, lanes, .. } = self;
        let to_its_lane = move |incoming: Incoming| {
            let _ = lanes[incoming.lane as usize % lanes.len()].send(Handshake::Incoming(incoming));
        };
        transport::serve(network, to_its_lane).await;
    }

    fn signed(&self, hello: Hello) -> Hello {
        let PeerId { address, instance } = self.network.id();
        Hello {
            daemon: instance.0,
            address: address.to_string(),
            further: self.network.addresses.further(address),
            ..hello
        }
    }

    async fn hear(&self, stream: &mut Stream) -> io::Result<Greeting> {
        let hello: Hello = stream.receive().await?;
        let from = PeerId::parse(&hello.address, hello.daemon).filter(|from| !from.is_any());
        let from = from.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "it did not say hello"))?;
        self.network.addresses.learn(from.address, &hello.further);
        Ok(Greeting { from, hello, transport: stream.transport(), needs_keys: stream.needs_keys() })
    }

    /// Only a predecessor or a successor shares our address. Any other could not be reached at it.
    fn check_address(&self, PeerId { address, instance }: PeerId) -> Result<()> {
        let own = self.network.id();
        if own.address == address && !own.instance.is_related(instance) {
            let fix = "set `advertise` on each to an address that the other reaches";
            return Err(Error::new(ErrorKind::Refused, format!("two daemons both advertise {address}: {fix}")));
        }
        Ok(())
    }

    fn report(&self, outcome: Handshake) {
        // The links are gone only when the daemon is stopping.
        let _ = self.lanes[self.lane as usize].send(outcome);
    }

    /// Starts a task for the link to `peer`, which is dialled at `address`.
    pub(super) fn spawn<F>(&self, peer: PeerId, address: SocketAddr, work: impl FnOnce(Caller) -> F) -> Call
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let number = rand::random();
        Call { number, _task: Task::spawn(work(Caller { connector: self.clone(), peer, address, number })) }
    }

    pub(super) async fn accept(self, incoming: Incoming) {
        let mut stream = match incoming.establish().await {
            Ok(stream) => stream,
            Err(error) if error.kind() == ErrorKind::Refused => return tracing::warn!("refused a link: {error}"),
            // Of two calls that cross, one is given up half-way.
            Err(error) => return tracing::debug!("dropped a link: {error}"),
        };
        match timeout(self.timeout, self.hear(&mut stream)).await {
            Ok(Ok(greeting)) => match self.check_address(greeting.from) {
                Ok(()) if greeting.hello.watches => stream.hold().await,
                Ok(()) if greeting.hello.end == 0 => self.turn_down(stream, Answer::Surplus).await,
                Ok(()) => self.report(Handshake::Greeted(greeting, stream)),
                Err(error) => {
                    tracing::warn!("refused a link: {error}");
                    self.turn_down(stream, Answer::Surplus).await;
                }
            },
            Ok(Err(cause)) => tracing::debug!("dropped a link: {cause}"),
            Err(_) => tracing::debug!("dropped a link that said nothing"),
        }
    }

    pub(super) async fn turn_down(self, stream: Stream, answer: Answer) {
        let hello = self.signed(Hello { answer: answer.into(), ..Hello::default() });
        // However it ends, the connection is of no more use.
        let _ = timeout(self.timeout, stream.send_last(&hello)).await;
    }
}

/// What a [`Call`] works with.
pub(super) struct Caller {
    connector: Connector,
    peer: PeerId,
    address: SocketAddr,
    number: u64,
}

impl Caller {
    fn report(&self, step: Step) {
        self.connector.report(Handshake::Step(self.peer, self.number, step));
    }

    fn fail(&self, failure: Failure) {
        let is_final = failure.is_final();
        let error = match failure {
            Failure::Closed if !self.peer.is_any() => {
                unreachable(self.peer, "has stopped: its port refuses connections")
            }
            failure => failure.into_error(self.address),
        };
        self.report(if is_final { Step::Ended(error) } else { Step::Failed(error) });
    }

    /// Calls again and again after `delay`, until a call is accepted or the task is ended.
    pub(super) async fn call(self, transport: Option<Transport>, preferred: usize, delay: Duration) {
        let unit = heartbeat::pause(self.connector.timeout);
        let (mut pause, mut timer) = (delay, AttemptTimer::new(unit, self.connector.timeout));
        loop {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            pause = (2 * pause).max(FIRST_PAUSE).min(unit / 4);
            let routes = self.connector.network.routes(self.peer, self.address);
            tokio::select! {
                biased;
                attempt = self.attempt(transport, &routes, preferred) => match attempt {
                    Ok(true) => return,
                    Ok(false) => {}
                    Err(failure) => self.fail(failure),
                },
                failure = timer.expire(&routes, |state| self.report(Step::Slow(state))) => self.fail(failure),
            }
        }
    }

    /// Returns whether there is no more to do.
    async fn attempt(&self, transport: Option<Transport>, routes: &[Route], preferred: usize) -> Result<bool, Failure> {
        let Connector { network, lane, .. } = &self.connector;
        let (mut stream, route) = network.reach(self.peer, routes, preferred, transport, *lane).await?;
        let (reply, hello) = oneshot::channel();
        self.report(Step::Connected(reply));
        let Ok(hello) = hello.await else { return Ok(true) };
        stream.send(&self.connector.signed(Hello { route: route as u32, ..hello })).await?;
        let mut answer = self.connector.hear(&mut stream).await?;
        answer.hello.route = route as u32;
        if let Err(error) = self.connector.check_address(answer.from) {
            self.report(Step::Ended(error));
            return Ok(true);
        }
        let is_accepted = answer.hello.answer() == Answer::Accepted;
        self.report(Step::Answered(answer, if is_accepted { Some(stream.finish().await?.0) } else { None }));
        Ok(is_accepted)
    }

    /// Accepts the other's call, whose hello has said that it has `opened` so much.
    pub(super) async fn answer(self, mut stream: Stream, hello: Hello, opened: u64) {
        let answer = async {
            stream.send(&self.connector.signed(hello)).await?;
            stream.finish().await
        };
        match timeout(2 * heartbeat::pause(self.connector.timeout), answer).await {
            Ok(Ok((connection, _))) => self.report(Step::Taken(opened, connection)),
            Ok(Err(cause)) => self.report(Step::Failed(Failure::from(cause).into_error(self.address))),
            Err(_) => self.fail(Failure::broken("it did not finish the handshake in time")),
        }
    }

    /// Reports when `route` works again, but not before `delay` has passed.
    pub(super) async fn await_route(self, route: Route, transport: Transport, delay: Duration) {
        sleep(delay).await;
        self.connector.network.await_route(self.peer, route, transport, self.connector.lane).await;
        self.report(Step::RouteBack);
    }

    /// A process that dies closes its TCP connections, and says nothing over QUIC. So this keeps one open.
    pub(super) async fn watch(self) {
        let network = &self.connector.network;
        let (hello, mut pause, mut has_got_through) = (Hello { watches: true, ..Hello::default() }, FIRST_PAUSE, false);
        let hello = self.connector.signed(hello);
        loop {
            let routes = network.routes(self.peer, self.address);
            let connected = network.reach(self.peer, &routes, 0, Some(Transport::Tcp), self.connector.lane);
            match timeout(self.connector.timeout, connected).await.unwrap_or_else(|late| Err(Failure::broken(late))) {
                Ok((mut stream, _)) => {
                    (has_got_through, pause) = (true, FIRST_PAUSE);
                    if stream.send(&hello).await.is_ok() {
                        stream.hold().await;
                    }
                }
                Err(failure @ Failure::Restarted) => return self.fail(failure),
                Err(failure @ Failure::Closed) if has_got_through => return self.fail(failure),
                Err(_) => pause = (2 * pause).min(if has_got_through { UNWATCHED_PAUSE / 10 } else { UNWATCHED_PAUSE }),
            }
            sleep(pause).await;
        }
    }
}
