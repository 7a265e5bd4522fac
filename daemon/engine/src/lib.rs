//! Runs Muster's schedules: events in, actions out, time as an argument.
//!
//! An [`Engine`] is one job on one progress thread of one node. Its owner tells it what ranks
//! call and what links bring, lets it [`poll`](Engine::poll), and carries out its [`Action`]s.
//!
//! Each step of a schedule is a stream of slabs with a watermark. A step handles slab `k` when the
//! values that it uses have reached `k`, and runs only a few slabs ahead of the steps that use its
//! own. So scratch memory is bounded, and whatever does not depend on a local rank goes ahead without it.

#![forbid(unsafe_code)]

mod action;
mod engine;
mod exchange;
mod executor;
mod fault;
mod flow;
mod frame;
mod group;
mod operation;
mod p2p;
mod piece;

pub use action::{Action, Receipt, Request, Ticket};
pub use engine::state::{Engine, Setup};
pub use frame::{FrameKind, Header, MAX_PAYLOAD};
pub use group::ending::departed;
pub use group::waits::TICK;
pub use piece::{Piece, Pool, Scratch};
