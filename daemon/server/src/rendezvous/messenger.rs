//! How the two halves of a rendezvous reach each other, on this daemon or on another.

use muster_api::link::{JobKey, Rendezvous, control::Message, rendezvous::Step};
use tokio::sync::mpsc;

use crate::{lane::Lanes, net::transport::PeerId};

/// Another daemon, or `None` for this daemon.
pub(crate) type Peer = Option<PeerId>;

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
