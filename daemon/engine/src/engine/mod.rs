//! The engine's face: it finds the group that an event is for, and keeps what is about the whole job.

mod agreements;
mod arrivals;
mod calls;
mod state;
mod status;

pub use state::{Engine, Setup, TICK};
