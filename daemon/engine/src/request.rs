//! What goes into an engine from ranks.

use std::time::Duration;

use muster_api::{Blocks, Error, Result, Signature, max_slab};
use muster_shm::Region;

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
