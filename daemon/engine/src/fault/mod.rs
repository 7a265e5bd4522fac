//! Who is still there, what has failed, how long to wait, and how survivors agree.
//!
//! A rank's node tells the group how many collectives the rank had called. Those still finish, and
//! later ones fail; so a rank that has done its part and left is no failure.

mod agreement;
mod failure;
mod members;
mod ping;
mod roll_call;

pub(crate) use agreement::{Agreement, Caller, Voters};
pub(crate) use failure::{Failure, Failures};
pub use members::departed;
pub(crate) use members::{Members, Presence};
pub(crate) use muster_shm::Deadline;
pub(crate) use ping::Pings;
pub(crate) use roll_call::RollCall;
