//! The new daemon's side of a take-over. Until it commits, the old daemon serves as if nothing had happened.

use std::{
    io,
    net::{SocketAddr, TcpListener, UdpSocket},
    os::fd::OwnedFd,
    path::Path,
    sync::Arc,
    time::Duration,
};

use muster_api::{
    Error, ErrorKind, Result,
    link::Handover,
    v1::{self, shm_request::Request},
};
use muster_shm::socket::{self, peer_user, shm_path};
use socket2::{Domain, SockAddr, Socket, Type};

use super::{
    instance::Instance,
    lineage::{Lineage, Role},
    predecessor::Predecessor,
};
use crate::config::Config;

/// How long the old daemon has for each answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// The old daemon's listening sockets, as far as the new one's settings ask for them.
#[derive(Default)]
pub(crate) struct Inheritance {
    /// The gRPC socket and the shared-memory socket.
    pub(crate) local: Option<[OwnedFd; 2]>,
    /// One for each of its addresses, in order.
    pub(crate) ports: Vec<(TcpListener, UdpSocket)>,
    pub(crate) metrics: Option<TcpListener>,
}

/// A take-over that has begun. Dropping it before [`TakeOver::commit`] calls it off.
pub(crate) struct TakeOver {
    connection: Socket,
    pub(crate) lineage: Arc<Lineage>,
}

fn failed(cause: io::Error) -> Error {
    let cause = match cause.kind() {
        io::ErrorKind::WouldBlock => format!("it did not answer within {ANSWER_TIMEOUT:?}"),
        io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
            "it has stopped, or another daemon has taken over first".to_owned()
        }
        _ => cause.to_string(),
    };
    Error::system("take over from the running daemon", cause)
}

fn connect(path: &Path) -> io::Result<Socket> {
    let connection = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
    connection.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    connection.set_write_timeout(Some(ANSWER_TIMEOUT))?;
    connection.connect(&SockAddr::unix(shm_path(path))?)?;
    Ok(connection)
}

/// Whether `listener` is what binding `wanted` could have given.
fn is_at(listener: &TcpListener, wanted: SocketAddr) -> bool {
    listener.local_addr().is_ok_and(|bound| bound.ip() == wanted.ip() && [0, bound.port()].contains(&wanted.port()))
}

fn receive(connection: &Socket) -> io::Result<(Inheritance, Vec<Arc<Predecessor>>)> {
    let short = || io::Error::other("too few descriptors came: raise this daemon's `ulimit -n`");
    let (Handover { has_port, has_metrics, instances, further_ports }, fds) = socket::receive(connection)?;
    let mut fds = fds.into_iter();
    let mut next = || fds.next().ok_or_else(short);
    let local = Some([next()?, next()?]);
    let mut ports = if has_port { vec![(next()?.into(), next()?.into())] } else { Vec::new() };
    let metrics = if has_metrics { Some(next()?.into()) } else { None };
    for _ in 0..further_ports {
        ports.push((next()?.into(), next()?.into()));
    }
    let predecessor = |instance| {
        let [messages, datagrams] = socket::receive::<()>(connection)?.1.try_into().map_err(|_| short())?;
        Ok(Arc::new(Predecessor { instance: Instance(instance), messages, datagrams }))
    };
    Ok((Inheritance { local, ports, metrics }, instances.into_iter().map(predecessor).collect::<io::Result<_>>()?))
}

impl TakeOver {
    /// Asks the daemon at the same socket for what it listens on. Gives `None` if there is no such daemon.
    pub(crate) fn begin(config: &Config) -> Result<Option<(TakeOver, Inheritance)>> {
        let connection = match connect(&config.socket) {
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                return Ok(None);
            }
            connection => connection.map_err(failed)?,
        };
        let refused = |why: String| {
            let socket = config.socket.display();
            Error::new(ErrorKind::Refused, format!("cannot take over from the daemon at {socket}: {why}"))
        };
        let owner = peer_user(&connection).map_err(failed)?;
        if owner != rustix::process::geteuid() {
            let fix = "run this as that user, or use `systemctl reload muster` if it is the service";
            return Err(refused(format!("it belongs to user {}: {fix}", owner.as_raw())));
        }
        socket::send(&connection, &v1::ShmRequest { request: Some(Request::TakeOver(true)) }, &[]).map_err(failed)?;
        let (reply, _) = socket::receive::<v1::ShmReply>(&connection).map_err(failed)?;
        match reply.error.map(Error::from) {
            Some(error) if error.argument() == Some("request") => {
                return Err(refused("its release cannot hand over: stop it when `muster probe idle` succeeds".into()));
            }
            Some(error) => return Err(refused(error.to_string())),
            None => {}
        }
        let (mut inheritance, predecessors) = receive(&connection).map_err(failed)?;
        let mut wanted = config.listens().into_iter().filter(|_| config.key.is_some());
        for (listener, _) in &inheritance.ports {
            if !wanted.next().is_some_and(|wanted| is_at(listener, wanted)) {
                let fix = "keep `listen` and a `key-file`, with any new address last, or stop it first";
                let bound = listener.local_addr().map_err(failed)?;
                return Err(refused(format!("its jobs' links need the port at {bound}: {fix}")));
            }
        }
        inheritance.metrics.take_if(|listener| !config.metrics.is_some_and(|wanted| is_at(listener, wanted)));
        Ok(Some((TakeOver { connection, lineage: Lineage::after(predecessors) }, inheritance)))
    }

    /// Has the old daemon stop accepting, and starts to. The old one does not exit before this is dropped.
    pub(crate) fn commit(&self) -> Result<()> {
        socket::send(&self.connection, &(), &[])
            .and_then(|()| socket::receive::<()>(&self.connection))
            .map_err(failed)?;
        self.lineage.change_role(&[Role::Starting], Role::Holding);
        Ok(())
    }
}
