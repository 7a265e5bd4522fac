//! What goes into an engine from ranks, and what comes out of it.

use std::time::Duration;

use muster_api::{Blocks, Error, Node, Received, Result, Signature, link::Notice, max_slab};
use muster_shm::Region;

use crate::{Header, Piece, operation::state::Handle};

/// The owner's name for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub usize);

/// One rank's call. Watermarks count the bytes of each block.
#[derive(Debug)]
pub struct Request {
    /// Named in the actions about it.
    pub ticket: Ticket,
    /// What the other ranks must agree on.
    pub signature: Signature,
    /// What the rank gives.
    pub input: Region,
    /// What the rank gets. It overlaps the input only as [`may_share`](muster_shm::board::may_share) allows.
    pub output: Region,
    /// How much of the input is there already.
    pub input_ready: u64,
    /// How long it may take.
    pub timeout: Option<Duration>,
}

impl Request {
    /// Whether the rank will raise watermarks, which [`Engine::mark`](crate::Engine::mark) must then be told of.
    pub fn is_streaming(&self) -> bool {
        self.input_ready < self.input.blocks().longest() || self.output.blocks().longest() > self.output.window()
    }

    /// Refuses regions that do not fit the signature, in a group of `size`.
    pub fn check(&self, size: u32) -> Result<()> {
        let signature = &self.signature;
        for (name, region) in [("input", &self.input), ("output", &self.output)] {
            let fits = |len: u64| {
                let counted = if signature.kind.is_uneven() {
                    len.is_multiple_of(signature.element_size())
                } else {
                    len == signature.bytes()
                };
                counted && len <= MAX_BLOCK
            };
            let lengths_fit = match region.blocks() {
                Blocks::Even { first, count, .. } => *count == 0 || fits(first.len),
                Blocks::Listed(list) => list.iter().all(|block| fits(block.len)),
            };
            if !lengths_fit {
                return Err(Error::invalid(name, format!("its blocks do not fit {signature}")));
            }
            if region.window() < max_slab(signature.kind, size) {
                return Err(Error::invalid(name, "its window is smaller than a slab"));
            }
        }
        Ok(())
    }
}

/// Slabs are counted in 32 bits, and none is under 4 KiB.
pub(crate) const MAX_BLOCK: u64 = 1 << 43;

/// Goes back to [`Engine::handle_sent`](crate::Engine::handle_sent) once a link no longer needs a payload.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    pub(crate) operation: Handle,
    pub(crate) step: u32,
}

/// Something that the engine's owner must do, in order. Nodes are numbered in the job.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Action {
    /// Sends a frame. Urgent frames and notices keep their order, and may overtake the others, which keep theirs.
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
    /// Some group has met a failure, of which ranks that do not wait should hear.
    Trouble,
}
