//! The Muster daemon's I/O: gRPC service, jobs, links and configuration.
//!
//! A [`Daemon`] has one control thread, which serves gRPC, passes descriptors and starts jobs, and
//! one or more progress threads, the lanes. A lane alone owns the rings, the engine and the links
//! of the groups that it runs, so an operation never changes threads.

mod clock;
mod config;
mod daemon;
mod handover;
mod job;
mod lane;
mod net;
mod observe;
mod rendezvous;
mod service;
mod watched;

pub use config::{Changes, Config, DirectLinkPolicy, Key, LogFormat, Settings, Transport, read_profile};
pub use daemon::Daemon;
pub use handover::Role;
pub use observe::examine::{MOST_PEERS, examine, finding};
pub use rendezvous::Machine;
