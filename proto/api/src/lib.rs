//! What Muster's clients and daemons agree on: the gRPC API and its vocabulary.

#![forbid(unsafe_code)]

mod blocks;
mod call;
mod error;
mod group;
pub mod grow;
pub mod human;
mod location;
mod signature;
mod vocabulary;
mod vote;

pub use blocks::{Blocks, Extent, MOST_WIDENING, WINDOW, max_slab, staging_window};
pub use call::{Call, Received, Resolved, Side};
pub use error::{Error, ErrorKind, Result, name_ranks};
pub use group::{GroupId, Membership};
pub use location::Location;
pub use signature::{ANY, ANY_LIVING, Signature};
pub use vocabulary::{Compression, Count, Dtype, Kind, Node, Rank, Reduction};
pub use vote::{Decision, Vote};

/// The port of a daemon's links, for both TCP and UDP.
pub const DEFAULT_PORT: u16 = 7411;

/// The deadline of a join or an operation, unless the rank sets another.
pub const DEFAULT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30 * 60);

/// The version of the protocol between a client and its daemon. Additions to the API leave it alone.
pub const PROTOCOL_VERSION: u32 = 1;

/// The most ranks that a job may have.
pub const MAX_RANKS: u32 = 1 << 20;

/// The encoded descriptors of [`v1`], for gRPC reflection.
pub const DESCRIPTOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptor.bin"));

/// The generated client API.
#[allow(missing_docs, clippy::all)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/muster.v1.rs"));
}

/// The generated messages between daemons.
#[allow(missing_docs, clippy::all)]
pub mod link {
    include!(concat!(env!("OUT_DIR"), "/muster.link.rs"));
}
