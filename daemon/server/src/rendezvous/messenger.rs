//! How the two halves of a rendezvous reach each other, on this daemon or on another.

use muster_api::{
    Error, ErrorKind,
    link::{JobKey, Rendezvous, control::Message, rendezvous::Step},
};
use tokio::sync::mpsc;

use crate::{lane::Lanes, net::transport::PeerId};

/// Another daemon, or `None` for this daemon.
pub(crate) type Peer = Option<PeerId>;

/// What sends a client to the daemon that has taken over.
pub(super) fn replaced() -> Error {
    Error::new(ErrorKind::DaemonLost, "a new daemon has taken over from this one: connect again, and join there")
}

#[derive(Clone)]
pub(crate) struct Messenger {
    /// This daemon's, if it has a network port.
    pub(super) address: Option<PeerId>,
    pub(super) lanes: Lanes,
    loopback: mpsc::UnboundedSender<Rendezvous>,
}

impl Messenger {
    /// Also gives what this daemon tells itself.
    pub(crate) fn new(address: Option<PeerId>, lanes: Lanes) -> (Self, mpsc::UnboundedReceiver<Rendezvous>) {
        let (loopback, own) = mpsc::unbounded_channel();
        (Messenger { address, lanes, loopback }, own)
    }

    /// Where a daemon that has been replaced finds the one that holds its port.
    pub(super) fn successor(&self) -> Peer {
        self.address.map(|own| PeerId::any(own.address))
    }

    /// A daemon may have reached itself under another name.
    pub(super) fn other(&self, peer: Peer) -> Peer {
        peer.filter(|&peer| Some(peer) != self.address)
    }

    pub(super) fn tell(&self, to: Peer, key: &JobKey, step: Step) {
        let message = Rendezvous { key: Some(key.clone()), step: Some(step) };
        match self.other(to) {
            Some(to) => self.lanes.tell(to, Message::Rendezvous(message)),
            None => _ = self.loopback.send(message),
        }
    }
}
