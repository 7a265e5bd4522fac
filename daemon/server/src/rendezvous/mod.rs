//! How a job starts. Every daemon can be a job's rendezvous ([`coordinator`]), and enlists its own ranks with the
//! rendezvous that they name ([`participant`]). Both halves run in one [`task`].

mod coordinator;
mod machine;
mod messenger;
mod participant;
mod rejected;
mod task;
mod terms;

pub use self::machine::Machine;
pub(crate) use self::{
    messenger::Messenger,
    participant::{Admission, Joining, Participant},
    task::{Event, RendezvousHandle, run},
};
