//! How the two halves of a rendezvous reach each other, on this daemon or on another, and whether this one takes jobs.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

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

pub(super) struct Messenger {
    /// This daemon's, if it has a network port.
    pub(super) address: Option<PeerId>,
    pub(super) lanes: Lanes,
    /// Why it takes no new job or rank, once it drains.
    pub(super) draining: OnceLock<Error>,
    /// Whether a successor holds its sockets.
    is_replaced: AtomicBool,
    loopback: mpsc::UnboundedSender<Rendezvous>,
}

impl Messenger {
    /// Also gives what this daemon tells itself.
    pub(super) fn new(address: Option<PeerId>, lanes: Lanes) -> (Arc<Self>, mpsc::UnboundedReceiver<Rendezvous>) {
        let (loopback, own) = mpsc::unbounded_channel();
        (Arc::new(Messenger { address, lanes, draining: OnceLock::new(), is_replaced: false.into(), loopback }), own)
    }

    pub(super) fn is_replaced(&self) -> bool {
        self.is_replaced.load(Relaxed)
    }

    pub(super) fn set_replaced(&self, is_replaced: bool) {
        self.is_replaced.store(is_replaced, Relaxed);
    }

    /// The daemon that holds its port, if it has one and has been replaced.
    pub(super) fn successor(&self) -> Peer {
        self.address.filter(|_| self.is_replaced()).map(|own| PeerId::any(own.address))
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
