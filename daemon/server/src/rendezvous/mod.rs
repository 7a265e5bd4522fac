//! How a job starts. Every daemon can be a job's rendezvous ([`coordinator`]), and enlists its own ranks with the
//! rendezvous that they name ([`participant`]). Both halves run in one [`task`], beside the [`lobby`] of
//! those who wait to join a running job.

mod coordinator;
mod lobby;
mod machine;
mod messenger;
mod participant;
mod rejected;
mod task;
mod terms;

pub use self::machine::Machine;
pub(crate) use self::{
    lobby::Newcomer,
    messenger::Peer,
    participant::{Admission, Joining, Resources},
    task::RendezvousHandle,
};
