//! Connections to the gRPC socket. When descriptors are short, a few at a time are let in for a
//! moment, so that a rank hears why it is refused and `muster status` still works.

use std::{
    fs,
    io::{self, IoSlice},
    os::fd::AsRawFd,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::Duration,
};

use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{UnixListener, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Sleep, sleep},
};
use tokio_stream::{Stream, wrappers::ReceiverStream};
use tonic::transport::server::Connected;

use super::listeners::pause_accepting;
use crate::{
    handover::Lineage,
    job::limits::{Claim, Limits, Permit},
};

/// How many connections may borrow from the reserve of descriptors, and for how long: enough for a `Status` call.
const MOST_FROM_RESERVE: usize = 4;
const RESERVE_TIMEOUT: Duration = Duration::from_secs(3);

/// What a call knows of its connection.
#[derive(Clone)]
pub(super) struct Caller {
    pub(super) uid: u32,
    /// Absent for a process in a PID namespace that the daemon cannot see.
    pub(super) pid: Option<Pid>,
    /// Its descriptor is from the reserve, so it will soon be closed.
    pub(super) uses_reserve: bool,
    /// Lives as long as the connection.
    pub(super) connection: Weak<()>,
}

impl Caller {
    /// Whether it is in another PID namespace than the daemon, where its uid may be an unrelated container's too.
    pub(super) fn is_in_other_container(&self) -> bool {
        // A pidfd tells the number in each namespace, even where `/proc` hides the process.
        let depth = |pid| {
            let pidfd = pidfd_open(pid, PidfdFlags::empty()).ok()?;
            let facts = fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
            Some(facts.lines().find(|line| line.starts_with("NSpid:"))?.split_whitespace().count())
        };
        self.pid.is_none_or(|pid| depth(pid) != depth(getpid()))
    }
}

pub(super) struct Connection {
    stream: UnixStream,
    /// If its descriptor is from the reserve: when it is closed, and its place among those that are.
    expiry: Option<(Pin<Box<Sleep>>, OwnedSemaphorePermit)>,
    _permit: Option<Permit>,
    caller: Caller,
    _open: Arc<()>,
}

/// A task of the calling runtime accepts them. Those that a successor has `relayed` come with their caller's uid.
pub(super) fn connections(
    listener: UnixListener,
    limits: Arc<Limits>,
    lineage: Arc<Lineage>,
    mut relayed: mpsc::UnboundedReceiver<(UnixStream, u32)>,
) -> impl Stream<Item = io::Result<Connection>> {
    let (reserve, (sender, connections)) = (Arc::new(Semaphore::new(MOST_FROM_RESERVE)), mpsc::channel(1));
    tokio::spawn(async move {
        while let Ok(place) = sender.reserve().await {
            let accepted = tokio::select! {
                accepted = lineage.while_holding(|| listener.accept()) => accepted.map(|(stream, _)| (stream, None)),
                Some((stream, uid)) = relayed.recv() => Ok((stream, Some(uid))),
            };
            if let Some(connection) = admit(accepted, limits.clone(), reserve.clone()).await {
                place.send(Ok(connection));
            }
        }
    });
    ReceiverStream::new(connections)
}

async fn admit(
    accepted: io::Result<(UnixStream, Option<u32>)>,
    limits: Arc<Limits>,
    reserve: Arc<Semaphore>,
) -> Option<Connection> {
    let (stream, uid) = match accepted {
        Ok(accepted) => accepted,
        Err(cause) => {
            pause_accepting(&cause).await;
            return None;
        }
    };
    let peer = stream.peer_cred().ok()?;
    let uid = uid.unwrap_or(peer.uid());
    let _permit = limits.of(uid).descriptors(1).ok();
    let place = match _permit {
        Some(_) if Claim::Newcomer.allows(&stream) => None,
        Some(_) => Some(reserve.acquire_owned().await.ok()?),
        // A user who is past their share must not hold up the others.
        None => Some(reserve.try_acquire_owned().ok()?),
    };
    let (pid, _open) = (peer.pid().and_then(|pid| Pid::from_raw(pid.max(0))), Arc::new(()));
    let caller = Caller { uid, pid, uses_reserve: place.is_some(), connection: Arc::downgrade(&_open) };
    let expiry = place.map(|place| (Box::pin(sleep(RESERVE_TIMEOUT)), place));
    Some(Connection { caller, _open, stream, expiry, _permit })
}

impl Connection {
    fn stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut UnixStream>> {
        let due = self.expiry.as_mut().is_some_and(|(end, _)| end.as_mut().poll(context).is_ready());
        if due { Err(io::ErrorKind::TimedOut.into()) } else { Ok(Pin::new(&mut self.stream)) }
    }
}

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, target: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.get_mut().stream(context)?.poll_read(context, target)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().stream(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().stream(context)?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().stream(context)?.poll_shutdown(context)
    }
}
