//! What comes out of an engine.

use muster_api::{Error, GroupId, Node, Received, Result, link::Notice};

use crate::{frame::Header, piece::Piece, request::Ticket};

/// Names an operation in its engine, and nothing once that operation has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Handle {
    pub(crate) serial: u64,
    pub(crate) index: usize,
}

/// Goes back to [`Engine::handle_sent`](crate::Engine::handle_sent) once a link no longer needs a payload.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    pub(crate) operation: Handle,
    pub(crate) message: u32,
}

/// Something that the engine's owner must do, in order. Nodes are numbered in the job.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Action {
    /// Sends a frame. Urgent frames and notices keep their order, and may overtake the others, which keep theirs
    /// except as [`Header::overtakes`] allows.
    Send { to: Node, header: Header, payload: Option<(Piece, Receipt)>, urgent: bool },
    /// Sends a notice.
    Tell { to: Node, notice: Box<Notice> },
    /// Replaces every unsent payload with [its own copy](Piece::make_private), because a failed
    /// operation's buffers are about to be given back.
    Recall,
    /// The engine's watermarks for a request have risen.
    Progress { ticket: Ticket, input_taken: u64, output_ready: u64 },
    /// A request has ended, and the engine no longer touches its buffers.
    Done { ticket: Ticket, outcome: Result<Received> },
    /// A group's collectives fail from number `from` on, and if that is `total`, so do its sends and receives.
    Failed { group: GroupId, from: u64, total: bool, error: Error },
    /// In a group with direct links, this is now the lowest collective that its ranks must post to the engine.
    Redirect { group: GroupId, sequence: u64 },
    /// A group with direct links has ended.
    Forgotten { group: GroupId },
}
