//! A daemon's ports, one for each of its addresses, and how it dials other daemons from them.

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use muster_api::{DEFAULT_PORT, Error, Result};
use parking_lot::RwLock;
use socket2::{Domain, Socket, Type};
use tokio::sync::{Mutex, mpsc};

use super::connection::DirectStream;
use super::failure::Failure;
use super::id::PeerId;
use super::preamble::Preamble;
use super::routes::{AddressBook, Route, race};
use super::stream::Stream;
use super::tls::Tls;
use super::{fallback, quic, shared, tcp};
use crate::config::{Config, Key, Transport, address};
use crate::handover::Lineage;

/// All of a job's daemons dial its rendezvous at once. The kernel lowers this to `somaxconn`.
const BACKLOG: i32 = 65535;

/// How often to pick another port when the one that TCP was given is taken for UDP.
const PORT_ATTEMPTS: u32 = 32;

/// The most direct links that wait to be accepted. Any more are closed.
const DIRECT_BACKLOG: usize = 1024;

/// A route that has failed is tried this often, and each try gets a few times as long.
const ROUTE_PAUSE: Duration = Duration::from_millis(500);

type PassedCall = (std::net::TcpStream, Preamble);

pub(super) struct Port {
    pub(super) listener: tokio::net::TcpListener,
    pub(super) endpoint: quinn::Endpoint,
    /// The endpoint's socket, for a successor.
    datagrams: UdpSocket,
    bound: SocketAddr,
}

/// A daemon's network ports.
pub struct Network {
    /// The first is the advertised one.
    pub(super) ports: Vec<Port>,
    pub addresses: AddressBook,
    pub(super) lineage: Arc<Lineage>,
    /// What a successor passes on: TCP connections whose preamble it has read, and the socket for datagrams.
    pub(super) passed_calls: (mpsc::UnboundedSender<PassedCall>, Mutex<mpsc::UnboundedReceiver<PassedCall>>),
    inboxes: mpsc::UnboundedSender<OwnedFd>,
    tls: RwLock<Arc<Tls>>,
    address: SocketAddr,
    transport: Transport,
    has_fallen_back: AtomicBool,
    pub meters: Arc<super::meter::Meters>,
    pub(super) own: Preamble,
    /// The time that a handshake may take.
    pub(super) timeout: Duration,
    pub(super) direct: (mpsc::Sender<DirectStream>, Mutex<mpsc::Receiver<DirectStream>>),
}

impl Network {
    /// Opens the port. The calling runtime drives the listener and the QUIC endpoint from then on.
    pub fn bind(config: &Config, key: &Key) -> Result<Network> {
        Network::open(config, key, Lineage::fresh(), Vec::new())
    }

    /// The same for a daemon of `lineage`, which may have `inherited` the first of its ports.
    pub(crate) fn open(
        config: &Config,
        key: &Key,
        lineage: Arc<Lineage>,
        inherited: Vec<(TcpListener, UdpSocket)>,
    ) -> Result<Network> {
        config.check()?;
        let tls = Tls::new(key).map_err(|cause| Error::system("set up TLS", cause))?;
        let (mut inherited, mut ports, mut packets) = (inherited.into_iter(), Vec::new(), Vec::new());
        for (number, listen) in (0..).zip(config.listens()) {
            let failed = |cause: io::Error| {
                let action = format!("listen on {listen}");
                let error = Error::system(&action, format!("{cause}; choose another with --listen"));
                if cause.kind() == io::ErrorKind::AddrNotAvailable { address::unless_early(error) } else { error }
            };
            let (listener, datagrams) = inherited.next().map_or_else(|| bind_both(listen), Ok).map_err(failed)?;
            let bound = listener.local_addr().map_err(failed)?;
            let endpoint = datagrams
                .try_clone()
                .and_then(|socket| quic::endpoint(socket, &tls, config.failure_timeout, lineage.clone(), number));
            let (endpoint, passed) = endpoint.map_err(|cause| Error::system("set up QUIC", cause))?;
            let listener = tokio::net::TcpListener::from_std(listener).map_err(failed)?;
            ports.push(Port { listener, endpoint, datagrams, bound });
            packets.push(passed);
        }
        let address = config.advertise.map_or_else(|| address::advertised(ports[0].bound), Ok)?;
        let (opened, accepted) = mpsc::channel(DIRECT_BACKLOG);
        let (pass, passed) = mpsc::unbounded_channel();
        Ok(Network {
            passed_calls: (pass, Mutex::new(passed)),
            direct: (opened, Mutex::new(accepted)),
            has_fallen_back: AtomicBool::new(false),
            meters: Arc::default(),
            address,
            addresses: AddressBook::new([address].into_iter().chain(ports[1..].iter().map(|port| port.bound))),
            ports,
            inboxes: shared::hear_successors(&lineage, packets),
            tls: RwLock::new(Arc::new(tls)),
            transport: config.transport,
            own: Preamble::new(config.plaintext, lineage.instance),
            lineage,
            timeout: config.failure_timeout,
        })
    }

    /// Uses `key` in the handshakes that begin from now on. Open connections have keys of their own.
    pub fn set_key(&self, key: &Key) -> Result<()> {
        let tls = Tls::new(key).map_err(|cause| Error::system("set up TLS", cause))?;
        let server = quic::server(&tls, self.timeout).map_err(|cause| Error::system("set up QUIC", cause))?;
        self.ports.iter().for_each(|port| port.endpoint.set_server_config(Some(server.clone())));
        *self.tls.write() = Arc::new(tls);
        Ok(())
    }

    /// Each port's TCP and UDP sockets.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = [BorrowedFd<'_>; 2]> {
        self.ports.iter().map(|port| [port.listener.as_fd(), port.datagrams.as_fd()])
    }

    /// Takes a TCP connection that a successor has accepted for this daemon.
    pub(crate) async fn take_call(&self, socket: OwnedFd, mut preamble: &[u8]) {
        if let Ok(preamble) = Preamble::read(&mut preamble).await {
            // The network holds the receiver.
            let _ = self.passed_calls.0.send((socket.into(), preamble));
        }
    }

    /// Takes the datagrams that successors pass on through `inbox`.
    pub(crate) fn hear_datagrams_on(&self, inbox: OwnedFd) {
        // The receiver is gone only when the daemon is stopping.
        let _ = self.inboxes.send(inbox);
    }

    pub(super) fn tls(&self) -> Arc<Tls> {
        self.tls.read().clone()
    }

    /// Where other daemons reach this one.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where the first port listens.
    pub fn bound(&self) -> SocketAddr {
        self.ports[0].bound
    }

    /// Tells this run of the daemon from every other.
    pub fn id(&self) -> PeerId {
        PeerId { address: self.address, instance: self.own.instance }
    }

    /// What it tries first.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// Which of the addresses that `name` has to dial, or `None` if it names this daemon.
    pub fn choose(&self, name: &str, found: &[SocketAddr]) -> Option<SocketAddr> {
        // Debian resolves a host's own name to 127.0.1.1, where a daemon need not listen.
        let is_by_name = address::parse(name, DEFAULT_PORT).is_none() && !self.bound().ip().is_loopback();
        let is_here =
            |found: &SocketAddr| is_by_name && found.ip().is_loopback() && found.port() == self.bound().port();
        let is_further = |found: &SocketAddr| self.ports[1..].iter().any(|port| port.bound == *found);
        if found.iter().any(|found| *found == self.address || is_here(found) || is_further(found)) {
            return None;
        }
        found.iter().copied().min_by_key(|found| found.is_ipv4() != self.address.is_ipv4())
    }

    /// The routes to `peer`, which has answered at `dialled`. An address that a user has named is the only one.
    pub fn routes(&self, peer: PeerId, dialled: SocketAddr) -> Vec<Route> {
        if peer.is_any() { vec![Route::to(dialled)] } else { self.addresses.routes(peer.address, dialled) }
    }

    /// Connects by one of `routes`, and says which. Without a transport it tries the daemon's own.
    /// The stream belongs to the calling runtime, and the deadline to the caller.
    pub async fn reach(
        &self,
        peer: PeerId,
        routes: &[Route],
        preferred: usize,
        by: Option<Transport>,
        lane: u32,
    ) -> Result<(Stream, usize), Failure> {
        let attempt = |route| async move {
            match by {
                Some(by) => self.connect(peer, route, by, lane).await,
                None => self.connect_or_fall_back(peer, route, lane).await,
            }
        };
        race(routes, preferred, attempt).await
    }

    /// Returns once `peer` has answered a handshake by `route`.
    pub async fn await_route(&self, peer: PeerId, route: Route, by: Transport, lane: u32) {
        loop {
            let start = std::time::Instant::now();
            if let Ok(Ok(_)) = tokio::time::timeout(6 * ROUTE_PAUSE, self.connect(peer, route, by, lane)).await {
                return self.addresses.note_handshake(route, start.elapsed());
            }
            tokio::time::sleep(ROUTE_PAUSE).await;
        }
    }

    pub(super) async fn connect(
        &self,
        peer: PeerId,
        route: Route,
        by: Transport,
        lane: u32,
    ) -> Result<Stream, Failure> {
        let (own, endpoint) =
            (Preamble { lane, instance: peer.instance, ..self.own }, &self.ports[route.port].endpoint);
        Ok(match by {
            Transport::Tcp => {
                Stream::Tls { stream: tcp::dial(route, &self.tls(), own).await?.into(), plaintext: own.plaintext }
            }
            Transport::Quic => Stream::Quic(quic::dial(endpoint, route.remote, &self.tls(), own, self.timeout).await?),
        })
    }

    async fn connect_or_fall_back(&self, peer: PeerId, route: Route, lane: u32) -> Result<Stream, Failure> {
        let by = |transport| self.connect(peer, route, transport, lane);
        let head_start = fallback::HEAD_START.min(self.timeout / 8);
        let stream = match self.transport {
            Transport::Tcp => by(Transport::Tcp).await,
            Transport::Quic => fallback::race(by(Transport::Quic), by(Transport::Tcp), head_start).await,
        }?;
        let fell_back = self.transport == Transport::Quic && !matches!(stream, Stream::Quic(_));
        if fell_back && !self.has_fallen_back.swap(true, Relaxed) {
            tracing::warn!(%peer, "no answer over QUIC, so such links fall back to TCP: is UDP allowed on that port?");
        }
        Ok(stream)
    }
}

fn bind_both(listen: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    let mut attempts = if listen.port() == 0 { PORT_ATTEMPTS } else { 1 };
    loop {
        attempts -= 1;
        let pair = bind(listen, Type::STREAM).and_then(|socket| {
            socket.listen(BACKLOG)?;
            let listener = TcpListener::from(socket);
            let datagrams = bind(listener.local_addr()?, Type::DGRAM)?;
            Ok((listener, datagrams.into()))
        });
        match pair {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse && attempts > 0 => {}
            pair => return pair,
        }
    }
}

fn bind(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // On UDP this would let a second daemon share the port and steal datagrams.
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&address.into())?;
    Ok(socket)
}
