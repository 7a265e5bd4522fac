//! QUIC: one connection with one stream, which opens with a preamble each way.
//!
//! quinn runs a connection on the runtime that accepts it. So the dialer puts the lane in its first
//! connection ID, where the acceptor can read it before accepting; the preamble then confirms it under TLS.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{
    ClientConfig, Connection, ConnectionId, Endpoint, EndpointConfig, MtuDiscoveryConfig, RecvStream, Runtime,
    SendStream, ServerConfig, TokioRuntime, TransportConfig,
};
use socket2::SockRef;

use super::failure::Failure;
use super::preamble::{MAGIC, Preamble};
use super::shared::{Packets, SharedSocket, TaggedIds};
use super::tls::{self, Tls};
use crate::handover::Lineage;

/// quinn ends a connection at 1,024 gaps in a stream. A window of this size has fewer even if every other datagram is lost.
const NEAR_WINDOW: u32 = 2 << 20;
/// A long path needs a larger one, for this many bytes a second. If congestion then ends its connection, the link resumes.
const FAR_RATE: f64 = 500e6;
const WINDOW: u32 = 16 << 20;

/// Room for several full windows. The kernel lowers this to `rmem_max` and `wmem_max`.
const SOCKET_BUFFER: usize = 64 << 20;

/// quinn hands the kernel ten datagrams at once, which together must stay under 64 KiB.
const MAX_DATAGRAM: u16 = 6400;

/// Sets how soon a lost first packet is sent again. quinn's 333 ms is meant for the internet.
const INITIAL_RTT: Duration = Duration::from_millis(20);

/// For the daemon's address number `port`. Also gives the place for the datagrams that a successor passes on.
pub fn endpoint(
    socket: UdpSocket,
    tls: &Tls,
    timeout: Duration,
    lineage: Arc<Lineage>,
    port: u32,
) -> io::Result<(Endpoint, Packets)> {
    SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER)?;
    SockRef::from(&socket).set_send_buffer_size(SOCKET_BUFFER)?;
    let server = server(tls, timeout)?;
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(MAX_DATAGRAM).map_err(io::Error::other)?;
    let instance = lineage.instance;
    config.cid_generator(move || Box::new(TaggedIds(instance)));
    let (socket, packets) = SharedSocket::new(TokioRuntime.wrap_udp_socket(socket)?, lineage, port);
    Ok((Endpoint::new_with_abstract_socket(config, Some(server), socket, Arc::new(TokioRuntime))?, packets))
}

pub fn server(tls: &Tls, timeout: Duration) -> io::Result<ServerConfig> {
    let crypto = QuicServerConfig::try_from(tls.server(MAGIC.to_vec())).map_err(io::Error::other)?;
    let mut server = ServerConfig::with_crypto(Arc::new(crypto));
    server.transport_config(transport(timeout, 1)?);
    Ok(server)
}

fn transport(failure_timeout: Duration, peer_streams: u8) -> io::Result<Arc<TransportConfig>> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_DATAGRAM);
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(peer_streams.into())
        .max_concurrent_uni_streams(0u8.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(WINDOW.into())
        .receive_window(NEAR_WINDOW.into())
        .send_window(WINDOW.into())
        .initial_rtt(INITIAL_RTT)
        .mtu_discovery_config(Some(discovery))
        .keep_alive_interval(Some(failure_timeout / 2))
        // The link's heartbeats decide when a peer has failed, so QUIC must be the more patient.
        .max_idle_timeout(Some((failure_timeout * 3).try_into().map_err(io::Error::other)?));
    Ok(Arc::new(config))
}

/// The tag of the daemon that is called, the magic, the lane, and enough random bytes to fill the 20 that an ID may have.
fn first_id(Preamble { instance, lane, .. }: Preamble) -> ConnectionId {
    ConnectionId::new(&[&instance.tag()[..], &MAGIC, &lane.to_le_bytes(), &rand::random::<[u8; 6]>()].concat())
}

/// The lane that an attempt asks for, or `None` if it is not from a daemon.
pub fn lane(attempt: &quinn::Incoming) -> Option<u32> {
    attempt.orig_dst_cid().get(4..)?.strip_prefix(&MAGIC)?.first_chunk().copied().map(u32::from_le_bytes)
}

pub async fn dial(
    endpoint: &Endpoint,
    peer: SocketAddr,
    tls: &Tls,
    own: Preamble,
    timeout: Duration,
) -> Result<QuicStream, Failure> {
    let crypto = QuicClientConfig::try_from(tls.client(MAGIC.to_vec())).map_err(Failure::broken)?;
    let mut config = ClientConfig::new(Arc::new(crypto));
    config.transport_config(transport(timeout, 0)?).initial_dst_cid_provider(Arc::new(move || first_id(own)));
    let connection = endpoint.connect_with(config, peer, tls::NAME).map_err(Failure::broken)?.await?;
    let (mut send, mut receive) = connection.open_bi().await?;
    send.write_all(&own.encode()).await.map_err(Failure::broken)?;
    own.agree(Preamble::read(&mut receive).await?)?;
    Ok(QuicStream::new(connection, send, receive))
}

pub async fn accept(attempt: quinn::Incoming, own: Preamble) -> Result<QuicStream, Failure> {
    let connection = attempt.accept()?.await?;
    let (mut send, mut receive) = connection.accept_bi().await?;
    let (own, verdict) = own.answer(Preamble::read(&mut receive).await?);
    send.write_all(&own.encode()).await.map_err(Failure::broken)?;
    if let Err(failure) = verdict {
        // Closing first would discard the answer, from which the dialer learns what is wrong.
        connection.closed().await;
        return Err(failure);
    }
    Ok(QuicStream::new(connection, send, receive))
}

/// A connection's only stream.
pub struct QuicStream {
    pub(super) connection: Connection,
    pub(super) send: SendStream,
    pub(super) receive: RecvStream,
}

impl QuicStream {
    fn new(connection: Connection, send: SendStream, receive: RecvStream) -> QuicStream {
        let wanted = (connection.min_rtt().as_secs_f64() * FAR_RATE) as u32;
        connection.set_receive_window(wanted.clamp(NEAR_WINDOW, WINDOW).into());
        QuicStream { connection, send, receive }
    }

    pub fn min_rtt(&self) -> Duration {
        self.connection.min_rtt()
    }
}

impl Drop for QuicStream {
    fn drop(&mut self) {
        // Before the send half goes, since a dropped one looks to the peer like an orderly end.
        self.connection.close(0u8.into(), b"");
    }
}
