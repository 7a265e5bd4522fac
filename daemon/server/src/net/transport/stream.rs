//! One type for the byte streams of every transport.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use super::quic::QuicStream;
use super::tcp;

/// A byte stream to a daemon that has the cluster key. Dropping it may discard what the peer has not yet read.
pub enum Stream {
    Tls(Box<TlsStream<BufReader<TcpStream>>>),
    Plain(TcpStream),
    Quic(QuicStream),
}

impl Stream {
    /// The transport, as status and logs name it.
    pub fn name(&self) -> &'static str {
        match self {
            Stream::Tls(_) => "tcp",
            Stream::Plain(_) => "tcp-plaintext",
            Stream::Quic(_) => "quic",
        }
    }

    /// Sends one short message of a handshake.
    pub async fn send(&mut self, message: &impl Message) -> io::Result<()> {
        let length = u16::try_from(message.encoded_len()).map_err(io::Error::other)?;
        self.write_all(&[&length.to_be_bytes()[..], &message.encode_to_vec()].concat()).await?;
        self.flush().await
    }

    /// Sends a message and waits for the peer to hang up, since closing first could discard it.
    pub async fn send_last(mut self, message: &impl Message) -> io::Result<()> {
        self.send(message).await?;
        let _ = self.read_u8().await;
        Ok(())
    }

    /// Reads a message from [`Stream::send`], and not a byte more.
    pub async fn receive<M: Message + Default>(&mut self) -> io::Result<M> {
        let mut bytes = vec![0; self.read_u16().await?.into()];
        self.read_exact(&mut bytes).await?;
        Ok(M::decode(&bytes[..])?)
    }

    /// The least round trip seen so far. On TCP this is a system call.
    pub fn rtt(&self) -> Option<Duration> {
        match self {
            Stream::Tls(stream) => tcp::min_rtt(stream.get_ref().0.get_ref()),
            Stream::Plain(socket) => tcp::min_rtt(socket),
            Stream::Quic(stream) => Some(stream.min_rtt()),
        }
    }
}

macro_rules! forward {
    ($stream:ident.$method:ident($($argument:expr),*)) => {
        match $stream.get_mut() {
            Stream::Tls(inner) => Pin::new(inner).$method($($argument),*),
            Stream::Plain(inner) => Pin::new(inner).$method($($argument),*),
            Stream::Quic(inner) => Pin::new(inner).$method($($argument),*),
        }
    };
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        forward!(self.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        forward!(self.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_shutdown(cx))
    }
}
