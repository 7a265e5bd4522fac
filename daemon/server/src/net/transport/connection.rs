//! A connection after its handshake: a stream of bytes each way, whatever the transport.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use muster_wire::Keys;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf, SimplexStream};
use tokio::net::TcpStream;

use super::id::PeerId;
use super::meter::Reading;
use super::quic::QuicStream;
use super::tcp;
use super::throttle::Throttle;

/// A throttled connection is written to in bursts of about this long, and of no fewer bytes than this.
const BURSTS_A_SECOND: u32 = 5000;
const LEAST_BURST: u32 = 8 << 10;

/// One end of a direct link. The next byte that it reads is the first that the other end's owner writes.
pub struct DirectStream {
    /// Non-blocking, and watched by no runtime.
    pub socket: std::net::TcpStream,
    /// Its own, from which nothing else can be derived. There are none under `--plaintext`.
    pub keys: Option<Keys>,
    /// What the dialer said that it is for.
    pub label: Vec<u8>,
    /// The other daemon, with the address that it advertises.
    pub peer: PeerId,
    /// The number of the route that it has taken.
    pub route: usize,
}

/// Dropping it may discard what the peer has not yet read.
pub enum Connection {
    Tcp { socket: TcpStream, plaintext: bool },
    Quic(QuicStream),
    Loop(SimplexStream),
}

impl Connection {
    /// One that reads what it writes, for a daemon that has reached itself under another name.
    pub fn to_itself() -> Connection {
        Connection::Loop(SimplexStream::new_unsplit(tcp::NOTSENT_LOWAT as usize))
    }

    /// The transport, as status and logs name it.
    pub fn name(&self) -> &'static str {
        match self {
            Connection::Tcp { plaintext: false, .. } => "tcp",
            Connection::Tcp { plaintext: true, .. } => "tcp-plaintext",
            Connection::Quic(_) => "quic",
            Connection::Loop(_) => "loop",
        }
    }

    /// The least round trip seen so far. On TCP this is a system call.
    pub fn rtt(&self) -> Option<Duration> {
        match self {
            Connection::Tcp { socket, .. } => tcp::min_rtt(socket),
            Connection::Quic(stream) => Some(stream.min_rtt()),
            Connection::Loop(_) => None,
        }
    }

    /// The socket, if it is TCP.
    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        if let Connection::Tcp { socket, .. } = self { Some(socket.as_fd()) } else { None }
    }

    pub fn reading(&self) -> Option<Reading> {
        match self {
            Connection::Tcp { socket, .. } => Reading::of_tcp(socket.as_fd()),
            Connection::Quic(stream) => Some(Reading::of_quic(&stream.connection)),
            Connection::Loop(_) => None,
        }
    }

    /// [Throttles](Throttle::adjust) a TCP connection, and returns the most to write to it at once. That is also
    /// about as much as the kernel then keeps unsent, where no later frame can pass it.
    pub fn throttle(&self, throttle: &mut Throttle, now: Instant, is_shared: bool) -> Option<u32> {
        let Connection::Tcp { socket, .. } = self else { return None };
        let burst = |cap: Option<u32>| cap.map(|cap| (cap / BURSTS_A_SECOND).clamp(LEAST_BURST, tcp::NOTSENT_LOWAT));
        let (before, burst) = (burst(throttle.cap()), burst(throttle.adjust(socket.as_fd(), now, is_shared)));
        if burst != before {
            let _ = SockRef::from(socket).set_tcp_notsent_lowat(burst.unwrap_or(tcp::NOTSENT_LOWAT));
        }
        burst
    }

    /// Returns how many bytes it has read, which is 0 only at the end of the stream.
    #[inline]
    pub fn poll_read(&mut self, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        let outcome = match self {
            Connection::Tcp { socket, .. } => Pin::new(socket).poll_read(context, &mut buffer),
            Connection::Quic(stream) => AsyncRead::poll_read(Pin::new(&mut stream.receive), context, &mut buffer),
            Connection::Loop(pipe) => Pin::new(pipe).poll_read(context, &mut buffer),
        };
        outcome.map_ok(|()| buffer.filled().len())
    }

    /// Returns how many bytes it has taken. They need no flush.
    #[inline]
    pub fn poll_write(&mut self, context: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        match (self, slices) {
            (Connection::Tcp { socket, .. }, [only]) => Pin::new(socket).poll_write(context, only),
            (Connection::Tcp { socket, .. }, _) => Pin::new(socket).poll_write_vectored(context, slices),
            (Connection::Quic(stream), _) => Pin::new(&mut stream.send).poll_write_vectored(context, slices),
            (Connection::Loop(pipe), _) => Pin::new(pipe).poll_write_vectored(context, slices),
        }
    }
}
