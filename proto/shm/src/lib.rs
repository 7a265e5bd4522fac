//! Muster's shared-memory protocol: arena, rings, group records, broadcast cache and board.
//!
//! Whatever lies in shared memory is untrusted, because another process can change it at any
//! moment. Control words are atomics, descriptors are copied once and checked before use, and data
//! is only ever copied or combined, for which every bit pattern is valid.

mod arena;
mod backoff;
pub mod board;
pub mod broadcast_cache;
mod command;
mod copy;
mod deadline;
mod error_cell;
mod event_count;
mod mapping;
mod memfd;
mod record;
mod region;
pub mod replay;
mod ring;
pub mod rings;
mod segment;
mod slot;
pub mod socket;
mod span;
pub mod stage;
mod sync;
pub mod tcp;
pub mod trace;

pub use arena::{Arena, LEAVE_BUDGET, LEAVE_LIMIT, Lease, Registry, Staged};
pub use backoff::Backoff;
pub use deadline::{Clock, Deadline};
pub use event_count::EventCount;
pub use mapping::Mapping;
pub use memfd::Memfds;
pub use record::{Record, Records};
pub use region::{Descriptor, Region, Segments, SharedSpan, WHOLE};
pub use span::{Span, SpanMut, Spread};

/// One of the two memories in which a rank's data may lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The arena that the rank attached.
    Arena = 0,
    /// The arena in which the daemon keeps the bytes of the rank's gRPC calls.
    Inline = 1,
}

impl Memory {
    /// How a request on the shared-memory socket names this memory of a job's `rank`.
    pub fn id(self, rank: muster_api::Rank) -> u32 {
        rank.0 * 2 + self as u32
    }
}
