//! How a job starts. Every daemon can be a job's rendezvous ([`coordinator`]), and enlists its own ranks with the
//! rendezvous that they name ([`participant`]). Both halves run in one [`task`], beside the [`waitlist`] of
//! those who wait to join a running job.

mod coordinator;
mod machine;
mod messenger;
mod participant;
mod rejected;
mod task;
mod terms;
mod waitlist;

pub use self::machine::Machine;
pub(crate) use self::{
    messenger::Peer,
    participant::{Admission, Joining, Resources},
    task::RendezvousHandle,
    waitlist::Newcomer,
};
