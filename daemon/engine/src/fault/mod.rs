//! Who is still there, what has failed, how long to wait, and how survivors agree.
//!
//! A rank's node tells the group how many collectives the rank had called. Those still finish, and
//! later ones fail; so a rank that has done its part and left is no failure.

mod agreement;
mod deadline;
mod failure;
mod members;
mod ping;

pub(crate) use agreement::{Agreement, Caller, Voters};
pub(crate) use deadline::{Deadline, RollCall};
pub(crate) use failure::{Failure, Failures};
pub use members::departed;
pub(crate) use members::{Members, Presence};
pub(crate) use ping::Pings;
