//! What goes into a lane's links, and what comes out of them.

use std::{fmt::Display, time::Duration};

use muster_api::{Error, ErrorKind, link::control::Message};
use muster_engine::{Header, Piece, Receipt, Scratch};

use crate::net::transport::PeerId;

/// All that a job needs of the network. Nothing here waits: a link is dialled if there is none.
pub(crate) trait Outbox {
    /// Queues a frame. Urgent frames keep their order, and may overtake the others, which keep theirs.
    fn send(&mut self, to: PeerId, header: Header, payload: Option<(Piece, Receipt)>, urgent: bool);

    /// Queues a control message, as an urgent frame.
    fn tell(&mut self, to: PeerId, message: Message);

    /// Makes every queued payload of a job independent of its ranks' memory.
    fn recall(&mut self, job: u64);
}

/// What one link brings.
pub(crate) enum Event {
    Frame(Header, Option<Scratch>),
    Control(Message),
    /// The link no longer needs a payload of this job.
    Sent(u64, Receipt),
}

/// What has happened to the links themselves.
#[derive(Debug)]
pub(crate) enum Change {
    /// A link has opened, with this round trip.
    Opened(PeerId, Duration),
    /// A daemon is lost, with all that was queued for it.
    Lost(PeerId, Error),
    /// The links have been seen to carry this many bytes a second.
    Bandwidth(u64),
}

pub(super) fn unreachable(address: PeerId, why: impl Display) -> Error {
    Error::new(ErrorKind::Unreachable, format!("the daemon at {address} {why}"))
}
