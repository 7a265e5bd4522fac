//! Another daemon's call, on its way to the thread that finishes its handshake.

use std::net::SocketAddr;
use std::sync::Arc;

use muster_api::Result;

use super::pending::Slot;
use super::preamble::Preamble;
use super::stream::Stream;
use super::tls::Tls;
use super::{quic, tcp};

/// A connection that has named its lane and proved nothing yet. Dropping it turns the peer away.
pub struct Incoming {
    /// The lane that the peer asks for, which may be any number.
    pub lane: u32,
    pub(super) peer: SocketAddr,
    pub(super) own: Preamble,
    pub(super) slot: Slot,
    pub(super) half: Half,
}

/// A connection that belongs to no runtime yet.
pub(super) enum Half {
    Tcp(std::net::TcpStream, Arc<Tls>),
    Quic(Box<quinn::Incoming>),
}

impl Incoming {
    /// Finishes the handshake within the failure timeout. The stream belongs to the calling runtime.
    pub async fn establish(mut self) -> Result<Stream> {
        let stream = match self.half {
            Half::Tcp(socket, tls) => {
                let accepted = self.slot.limit(tcp::accept(socket, &tls, self.own)).await;
                accepted.map(|stream| Stream::Tls { stream: stream.into(), plaintext: self.own.plaintext })
            }
            Half::Quic(attempt) => self.slot.limit(quic::accept(*attempt, self.own)).await.map(Stream::Quic),
        };
        stream.map_err(|failure| failure.into_error(self.peer))
    }
}
