//! Runs Muster's schedules: events in, actions out, time as an argument.
//!
//! An [`Engine`] is one job on one progress thread of one node. Its owner tells it what ranks
//! call and what links bring, lets it [`poll`](Engine::poll), and carries out its [`Action`]s.
//!
//! Each folder imports only those that stand before it here:
//!
//! | Folder | Job |
//! |---|---|
//! | `executor` | runs one schedule over the ranks' buffers, and knows nothing of links |
//! | `flow` | the queue of actions, credit, the early budget and the pacer |
//! | `exchange` | the order in which a paced operation serves its peers |
//! | `fault` | who is there, what has failed, deadlines, and agreements |
//! | `operation` | an executor whose messages travel in frames, and the queue of those to run |
//! | `p2p` | matches sends with receives |
//! | `group` | one group's order of calls, and what ends or fails its operations |
//! | `engine` | hands each event to its group |

#![forbid(unsafe_code)]

mod action;
mod engine;
mod exchange;
mod executor;
mod fault;
mod flow;
mod frame;
mod group;
mod layout;
mod operation;
mod p2p;
mod piece;
mod request;

pub use action::{Action, Receipt};
pub use engine::{Engine, Setup, TICK};
pub use fault::departed;
pub use frame::{FrameKind, Header, MAX_PAYLOAD};
pub use piece::{Piece, Pool, Scratch};
pub use request::{Request, Ticket};
