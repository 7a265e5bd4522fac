//! TCP: a preamble each way in the clear, then TLS.
//!
//! The preamble is also the handshake's ALPN protocol, so that one altered on the way fails the handshake.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

pub use muster_shm::tcp::{info, min_rtt};
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::failure::Failure;
use super::preamble::Preamble;
use super::routes::Route;
use super::tls::{self, Tls};

/// The most unsent bytes in the kernel. A small frame waits behind these; fewer would let a fast wire run dry.
pub const NOTSENT_LOWAT: u32 = 128 << 10;

/// A link with this round trip leaves the cluster, and keeps the congestion control that the operator chose.
const FAR: Duration = Duration::from_millis(10);

/// A shallow switch queue can drop the end of a burst, which only the retransmission timer then finds. The kernel's
/// least timeout stalls a ring for 200 ms. This one is still above the 40 ms for which a peer may delay an acknowledgement.
const NEAR_RTO_US: u32 = 50_000;
const USUAL_RTO_US: u32 = 200_000;
/// Since Linux 6.15.
const TCP_RTO_MIN_US: i32 = 45;

pub async fn connect(Route { source, remote, .. }: Route) -> io::Result<TcpStream> {
    let socket = if remote.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if let Some(source) = source {
        // Otherwise each connection would take one of the address's ports, whatever its peer.
        let _ = set_option(socket.as_fd(), libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
        socket.bind((source, 0).into())?;
    }
    socket.connect(remote).await
}

pub fn set_option(socket: BorrowedFd<'_>, level: i32, option: i32, value: u32) -> io::Result<()> {
    // SAFETY: the descriptor is open while it is borrowed, and the kernel reads the four bytes of `value`.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), 4) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub async fn dial(route: Route, tls: &Tls, own: Preamble) -> Result<TlsStream<TcpStream>, Failure> {
    let mut socket = connect(route).await?;
    tune(&socket)?;
    socket.write_all(&own.encode()).await?;
    own.agree(Preamble::read(&mut socket).await?)?;

    let name = ServerName::try_from(tls::NAME).map_err(Failure::broken)?;
    Ok(TlsConnector::from(tls.client(own.encode())).connect(name, socket).await?.into())
}

/// Answers the dialer's preamble, and frees the socket from this runtime so that its lane's can take it.
pub async fn greet(
    mut socket: TcpStream,
    own: Preamble,
    theirs: Preamble,
) -> Result<(std::net::TcpStream, Preamble), Failure> {
    tune(&socket)?;
    let (own, verdict) = Preamble { lane: theirs.lane, ..own }.answer(theirs);
    // Answer even in disagreement, so that the dialer can say what is wrong.
    socket.write_all(&own.encode()).await?;
    verdict?;
    Ok((socket.into_std()?, own))
}

/// Carries on from [`greet`].
pub async fn accept(socket: std::net::TcpStream, tls: &Tls, own: Preamble) -> Result<TlsStream<TcpStream>, Failure> {
    Ok(TlsAcceptor::from(tls.server(own.encode())).accept(TcpStream::from_std(socket)?).await?.into())
}

/// Leaves the buffer sizes alone: setting them would turn off the kernel's own tuning.
fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    if min_rtt(socket).is_none_or(|round_trip| round_trip < FAR) {
        // A kernel that refuses leaves the link slower, and still right.
        let _ = avoid_bbr(socket);
        let _ = shorten_rto(socket);
    }
    SockRef::from(socket).set_tcp_notsent_lowat(NOTSENT_LOWAT)
}

/// Has the kernel ask the other host after each `pause`, and end the connection if it twice gets no answer.
pub fn keep_alive(socket: &TcpStream, pause: Duration) -> io::Result<()> {
    SockRef::from(socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause).with_retries(2))
}

/// While a link carries only grants, and these queue behind the node's other data, BBR takes their rate for the
/// link's. It then stalls the next bulk data for tens of milliseconds. Reno is the one that any user may choose.
fn avoid_bbr(socket: &TcpStream) -> io::Result<()> {
    let options = SockRef::from(socket);
    if options.tcp_congestion()?.starts_with(b"bbr") { options.set_tcp_congestion(b"reno") } else { Ok(()) }
}

/// An operator may have made the timeout shorter still.
fn shorten_rto(socket: &TcpStream) -> io::Result<()> {
    if info(socket.as_fd()).is_some_and(|info| info.tcpi_rto <= NEAR_RTO_US) {
        return Ok(());
    }
    set_option(socket.as_fd(), libc::IPPROTO_TCP, TCP_RTO_MIN_US, NEAR_RTO_US)
}

/// Whether a connection has gone unanswered for as long as so many `tries` take with the usual timeout. Each doubles it.
fn has_tried(info: &libc::tcp_info, tries: u8) -> bool {
    let more = if info.tcpi_rto >= USUAL_RTO_US << tries { 0 } else { (USUAL_RTO_US / NEAR_RTO_US).ilog2() as u8 };
    info.tcpi_probes >= tries || info.tcpi_retransmits >= tries + more
}

/// Whether a connection has ended, or has got nothing through for some seconds. The kernel would try for minutes,
/// and ever more seldom.
pub fn is_failing(socket: BorrowedFd<'_>) -> bool {
    const ESTABLISHED: u8 = 1;
    info(socket).is_some_and(|info| info.tcpi_state != ESTABLISHED || has_tried(&info, 4))
}

/// Whether a connection has got nothing through for over half a second, which is reason enough to try another route.
pub fn is_stalled(socket: BorrowedFd<'_>) -> bool {
    info(socket).is_some_and(|info| has_tried(&info, 2) && info.tcpi_last_ack_recv >= 500)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_shorter_timeout_takes_more_tries_to_count_as_a_stall() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut info = info(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap().as_fd()).unwrap();
        for (timeout, needed) in [(USUAL_RTO_US, 2), (NEAR_RTO_US, 4)] {
            let first = (0..9).find(|&tries| {
                (info.tcpi_retransmits, info.tcpi_rto) = (tries, timeout << tries);
                has_tried(&info, 2)
            });
            assert_eq!(first, Some(needed));
        }
    }

    #[tokio::test]
    async fn a_near_link_leaves_bbr_and_keeps_any_other_congestion_control() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for (chosen, expected) in [("bbr", "reno"), ("cubic", "cubic"), ("reno", "reno")] {
            let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let options = SockRef::from(&socket);
            // Only Reno is in every kernel, and open to every user.
            if options.set_tcp_congestion(chosen.as_bytes()).is_ok() && min_rtt(&socket) < Some(FAR) {
                tune(&socket).unwrap();
                assert!(options.tcp_congestion().unwrap().starts_with(expected.as_bytes()), "{chosen}");
            }
        }
    }
}
