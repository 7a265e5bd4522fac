//! The rank's end of the socket that passes descriptors.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    sync::{Arc, Weak},
};

use muster_api::{
    Error, ErrorKind, Result,
    v1::{self, shm_request::Request},
};
use muster_shm::{Arena, Mapping, Registry, rings, socket};
use parking_lot::Mutex;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt},
    process::{PidfdFlags, getpid, pidfd_open},
};

use crate::{errors::daemon_lost, wait::GRACE};

pub(crate) fn no_daemon(socket: &Path, cause: &io::Error) -> Error {
    let socket = socket.display();
    match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Error::new(
            ErrorKind::NoDaemon,
            format!("no daemon at {socket}: start one with `muster daemon`, or use `muster run`"),
        ),
        _ => Error::new(ErrorKind::NoDaemon, format!("no daemon at {socket} can be reached: {cause}")),
    }
}

pub(crate) struct ShmSocket {
    fd: OwnedFd,
    /// Keeps each reply with its request.
    exchanging: Mutex<()>,
}

impl ShmSocket {
    pub(crate) fn connect(daemon: &Path) -> Result<ShmSocket> {
        let path = socket::shm_path(daemon);
        let connect = || -> io::Result<OwnedFd> {
            let fd = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
            let address = SocketAddrUnix::new(&path)?;
            rustix::io::retry_on_intr(|| net::connect(&fd, &address))?;
            socket::check_owner(daemon, &fd)?;
            sockopt::set_socket_timeout(&fd, sockopt::Timeout::Recv, Some(GRACE * 6))?;
            Ok(fd)
        };
        Ok(ShmSocket { fd: connect().map_err(|cause| no_daemon(&path, &cause))?, exchanging: Mutex::new(()) })
    }

    /// Hands over the arena and any rings, and returns the descriptors of the reply.
    pub(crate) fn attach(
        daemon: &Path,
        session: u64,
        arena: &Arena,
        rings: Option<BorrowedFd<'_>>,
    ) -> Result<(Arc<ShmSocket>, Vec<OwnedFd>)> {
        let socket = ShmSocket::connect(daemon)?;
        // Without a pidfd the daemon still sees the socket close, unless a forked child holds it open.
        let pidfd = pidfd_open(getpid(), PidfdFlags::empty()).ok();
        let fds: Vec<_> = [Some(arena.fd()), rings, pidfd.as_ref().map(AsFd::as_fd)].into_iter().flatten().collect();
        let rings_version = rings.map_or(0, |_| rings::VERSION);
        let (reply, _) = socket.exchange(Request::Attach(v1::Attach { session, rings_version }), &fds)?;
        let socket = Arc::new(socket);
        arena.register(Arc::new(Announcer(Arc::downgrade(&socket))));
        Ok((socket, reply))
    }

    /// The descriptors of the reply, and the rest of it.
    pub(crate) fn exchange(&self, request: Request, fds: &[BorrowedFd<'_>]) -> Result<(Vec<OwnedFd>, v1::ShmReply)> {
        let _alone = self.exchanging.lock();
        socket::send(&self.fd, &v1::ShmRequest { request: Some(request) }, fds).map_err(|_| daemon_lost())?;
        self.receive()
    }

    /// Says that no request will follow, which the daemon of a trace answers.
    pub(crate) fn await_last_reply(&self) -> Result<()> {
        // The daemon may have answered and hung up already.
        let _ = net::shutdown(&self.fd, net::Shutdown::Write);
        self.receive().map(drop)
    }

    fn receive(&self) -> Result<(Vec<OwnedFd>, v1::ShmReply)> {
        let received = socket::receive::<v1::ShmReply>(&self.fd).inspect_err(|_| self.shut());
        let (mut reply, fds) = received.map_err(|_| daemon_lost())?;
        reply.error.take().map_or(Ok((fds, reply)), |error| Err(error.into()))
    }

    pub(crate) fn fetch(&self, request: Request) -> Result<OwnedFd> {
        let (mut fds, _) = self.exchange(request, &[])?;
        fds.pop().ok_or_else(|| Error::system("receive a descriptor", "too many files are open"))
    }

    /// Ends the rank's part in the job, even if a forked child has the socket too.
    pub(crate) fn shut(&self) {
        // It fails only on a socket that is closed already.
        let _ = net::shutdown(&self.fd, net::Shutdown::Both);
    }

    pub(crate) fn is_closed(&self) -> bool {
        let mut fds = [PollFd::new(&self.fd, PollFlags::RDHUP)];
        poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    }
}

/// Tells the daemon of the arena's segments. A buffer that outlives its job does not keep the socket open.
struct Announcer(Weak<ShmSocket>);

impl Registry for Announcer {
    fn add(&self, mapping: &Arc<Mapping>, fd: &Arc<OwnedFd>) -> Result<()> {
        let socket = self.0.upgrade().ok_or_else(daemon_lost)?;
        socket.exchange(Request::AddSegment(mapping.segment()), &[fd.as_fd()]).map(drop)
    }

    fn remove(&self, segment: u32) {
        if let Some(socket) = self.0.upgrade() {
            // A daemon that has gone has no segments.
            let _ = socket::send(&socket.fd, &v1::ShmRequest { request: Some(Request::RemoveSegment(segment)) }, &[]);
        }
    }
}
