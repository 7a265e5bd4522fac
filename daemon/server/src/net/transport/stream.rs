//! A connection while it is inside TLS, where two daemons say what it is for.

use std::io;
use std::time::Duration;

use muster_wire::{Keys, SECRET_LEN};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use super::connection::Connection;
use super::quic::QuicStream;
use super::tcp;
use crate::config::Transport;

/// TLS derives what it exports from this and the handshake's own secrets, in which the cluster key has no part.
const EXPORTER_LABEL: &[u8] = b"EXPORTER-muster records";

/// The first byte after TLS. Its value means nothing.
const SWITCH: u8 = 0;

/// How often the other host is asked whether it still has a connection that is only held.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// Short messages to and from a daemon that has the cluster key. The dialer speaks first, and the acceptor last.
pub enum Stream {
    Tls { stream: Box<TlsStream<TcpStream>>, plaintext: bool },
    Quic(QuicStream),
}

impl Stream {
    pub fn transport(&self) -> Transport {
        if matches!(self, Stream::Quic(_)) { Transport::Quic } else { Transport::Tcp }
    }

    /// Whether what follows the handshake must be encrypted by its records.
    pub fn needs_keys(&self) -> bool {
        matches!(self, Stream::Tls { plaintext: false, .. })
    }

    /// Returns when the connection has ended.
    pub async fn hold(mut self) {
        if let Stream::Tls { stream, .. } = &self {
            // Without this, one whose other host has vanished is only held for longer.
            let _ = tcp::keep_alive(stream.get_ref().0, KEEP_ALIVE);
        }
        let _ = self.input().read_u8().await;
    }

    pub async fn send(&mut self, message: &impl Message) -> io::Result<()> {
        let length = u16::try_from(message.encoded_len()).map_err(io::Error::other)?;
        let bytes = [&length.to_be_bytes()[..], &message.encode_to_vec()].concat();
        match self {
            Stream::Tls { stream, .. } => {
                stream.write_all(&bytes).await?;
                stream.flush().await
            }
            Stream::Quic(stream) => Ok(stream.send.write_all(&bytes).await?),
        }
    }

    /// Sends a message and waits for the peer to hang up, since closing first could discard it.
    pub async fn send_last(mut self, message: &impl Message) -> io::Result<()> {
        self.send(message).await?;
        let _ = self.input().read_u8().await;
        Ok(())
    }

    pub async fn receive<M: Message + Default>(&mut self) -> io::Result<M> {
        let mut bytes = vec![0; self.input().read_u16().await?.into()];
        self.input().read_exact(&mut bytes).await?;
        Ok(M::decode(&bytes[..])?)
    }

    fn input(&mut self) -> &mut (dyn AsyncRead + Unpin + Send) {
        match self {
            Stream::Tls { stream, .. } => stream,
            Stream::Quic(stream) => &mut stream.receive,
        }
    }

    /// Ends the handshake, once the acceptor's last message has been sent or received. There are keys for
    /// the connection's records unless it is plaintext, or is QUIC and so encrypts them itself.
    pub async fn finish(self) -> io::Result<(Connection, Option<Keys>)> {
        let (stream, plaintext) = match self {
            Stream::Tls { stream, plaintext } => (*stream, plaintext),
            Stream::Quic(stream) => return Ok((Connection::Quic(stream), None)),
        };
        // TLS reads ahead, so neither end may send a raw byte until the other has read its last message. The
        // acceptor's answer shows that it has; the dialer says so in the first raw byte.
        let (blank, label) = ([0; 2 * SECRET_LEN], EXPORTER_LABEL);
        let (socket, exported, own) = match stream {
            TlsStream::Client(stream) => {
                let (mut socket, session) = stream.into_inner();
                socket.write_u8(SWITCH).await?;
                (socket, session.export_keying_material(blank, label, None), 0)
            }
            TlsStream::Server(stream) => {
                let (mut socket, session) = stream.into_inner();
                socket.read_u8().await?;
                (socket, session.export_keying_material(blank, label, None), 1)
            }
        };
        let exported = exported.map_err(io::Error::other)?;
        let (secrets, _) = exported.as_chunks();
        let keys = (!plaintext).then(|| Keys { send: secrets[own], receive: secrets[1 - own] });
        Ok((Connection::Tcp { socket, plaintext }, keys))
    }
}
