//! Opening a link: once the transport has proved the key, each daemon says who it is.
//!
//! Each step that waits is a task on the lane's runtime, and reports to the lane's links with a [`Handshake`].

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use muster_api::{Error, ErrorKind, Result, link::Hello};
use muster_wire::Keys;
use tokio::{sync::mpsc, time::timeout};

use super::event::unreachable;
use crate::net::transport::{self, Connection, Incoming, Instance, Network, PeerId, Stream};

/// A connection whose handshake is over, and the keys for its records.
pub(super) type Ready = (Connection, Option<Keys>);

pub(super) enum Handshake {
    /// Another daemon is calling, and has proved nothing yet.
    Incoming(Incoming),
    /// It has said hello, and waits to hear whether its call stands.
    Greeted(PeerId, Stream),
    /// It has been told that it does.
    Answered(PeerId, Result<Ready>),
    /// Our call to this daemon has been answered. There is no connection if we only asked who is there, or if the
    /// other's own call stands instead.
    Dialled(PeerId, Result<(PeerId, Option<Ready>)>),
}

/// What one lane's links are made from.
pub(crate) struct Setup {
    pub(super) greeter: Greeter,
    pub(super) handshakes: mpsc::UnboundedReceiver<Handshake>,
    /// The first lane serves the port for all.
    pub(super) server: Option<Server>,
}

/// One [`Setup`] for each of `lanes`. Without a network, every daemon is lost as soon as it is sent to.
pub(crate) fn setups(network: Option<Arc<Network>>, lanes: usize, timeout: Duration) -> Vec<Setup> {
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..lanes).map(|_| mpsc::unbounded_channel()).unzip();
    let mut server = network.clone().map(|network| Server { network, lanes: senders.clone() });
    let setup = |(lane, (outcomes, handshakes))| Setup {
        greeter: Greeter { network: network.clone(), lane, timeout, outcomes },
        handshakes,
        server: server.take(),
    };
    (0..).zip(senders.into_iter().zip(receivers)).map(setup).collect()
}

pub(super) struct Server {
    network: Arc<Network>,
    lanes: Vec<mpsc::UnboundedSender<Handshake>>,
}

impl Server {
    pub(super) async fn run(self) {
        let Server { network, lanes } = self;
        let to_its_lane = move |incoming: Incoming| {
            let _ = lanes[incoming.lane as usize % lanes.len()].send(Handshake::Incoming(incoming));
        };
        transport::serve(network, to_its_lane).await;
    }
}

/// Makes and takes one lane's calls.
#[derive(Clone)]
pub(super) struct Greeter {
    network: Option<Arc<Network>>,
    pub(super) lane: u32,
    pub(super) timeout: Duration,
    outcomes: mpsc::UnboundedSender<Handshake>,
}

impl Greeter {
    /// Of two daemons that dial each other at once, the one with the lower number keeps its call.
    pub(super) fn outranks(&self, other: PeerId) -> bool {
        Instance(self.hello(false).daemon) < other.instance
    }

    fn hello(&self, surplus: bool) -> Hello {
        let own = self.network.as_ref().map(|network| (network.id().instance.0, network.address().to_string()));
        let (daemon, address) = own.unwrap_or_default();
        Hello { daemon, address, surplus }
    }

    /// Only a predecessor or a successor shares our address. Any other could not be reached at it.
    fn check_address(&self, PeerId { address, instance }: PeerId) -> Result<()> {
        if self.network.as_ref().is_some_and(|own| own.address() == address && !own.id().instance.is_related(instance))
        {
            let fix = "set `advertise` on each to an address that the other reaches";
            return Err(Error::new(ErrorKind::Refused, format!("two daemons both advertise {address}: {fix}")));
        }
        Ok(())
    }

    async fn in_time<T>(&self, peer: PeerId, step: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| Err(unreachable(peer, format_args!("did not answer within {:?}", self.timeout)));
        timeout(self.timeout, step).await.unwrap_or_else(late)
    }

    fn report(&self, outcome: Handshake) {
        // The links are gone only when the daemon is stopping.
        let _ = self.outcomes.send(outcome);
    }

    /// Calls `peer` at `address`, which need not be the one that it advertises.
    pub(super) async fn dial(self, peer: PeerId, address: SocketAddr) {
        let call = async {
            let network = self.network.as_ref().ok_or_else(|| unreachable(peer, "cannot be dialled without a key"))?;
            let mut stream = network.dial(PeerId { address, ..peer }, self.lane).await?;
            stream.send(&self.hello(peer.is_any())).await.map_err(|cause| broke_off(peer, cause))?;
            let (identity, surplus) = hear(&mut stream).await.map_err(|cause| broke_off(peer, cause))?;
            self.check_address(identity)?;
            let ready =
                if surplus { None } else { Some(stream.finish().await.map_err(|cause| broke_off(peer, cause))?) };
            Ok((identity, ready))
        };
        self.report(Handshake::Dialled(peer, self.in_time(peer, call).await));
    }

    pub(super) async fn accept(self, incoming: Incoming) {
        let mut stream = match incoming.establish().await {
            Ok(stream) => stream,
            Err(error) => return tracing::warn!("refused a link: {error}"),
        };
        match timeout(self.timeout, hear(&mut stream)).await {
            Ok(Ok((identity, only_asks))) => match self.check_address(identity) {
                Ok(()) if only_asks => self.turn_down(stream).await,
                Ok(()) => self.report(Handshake::Greeted(identity, stream)),
                Err(error) => {
                    tracing::warn!("refused a link: {error}");
                    self.turn_down(stream).await;
                }
            },
            Ok(Err(cause)) => tracing::debug!("dropped a link: {cause}"),
            Err(_) => tracing::debug!("dropped a link that said nothing"),
        }
    }

    pub(super) async fn answer(self, caller: PeerId, mut stream: Stream) {
        let answer = async {
            stream.send(&self.hello(false)).await?;
            stream.finish().await
        };
        let answer = async { answer.await.map_err(|cause| broke_off(caller, cause)) };
        self.report(Handshake::Answered(caller, self.in_time(caller, answer).await));
    }

    pub(super) async fn turn_down(self, stream: Stream) {
        // However it ends, the connection is of no more use.
        let _ = timeout(self.timeout, stream.send_last(&self.hello(true))).await;
    }
}

/// Who the other end is, and whether it says that the call is surplus.
async fn hear(stream: &mut Stream) -> io::Result<(PeerId, bool)> {
    let Hello { daemon, address, surplus } = stream.receive().await?;
    let peer = PeerId::parse(&address, daemon).filter(|peer| !peer.is_any());
    Ok((peer.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "it did not say hello"))?, surplus))
}

/// The error for a connection that has failed.
pub(super) fn broke_off(peer: PeerId, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => unreachable(peer, "closed its link"),
        _ => unreachable(peer, format_args!("broke off: {cause}")),
    }
}
