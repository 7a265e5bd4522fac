//! A take-over: a new daemon gets the listening sockets and all new jobs, and the old one serves its jobs to their end.
//!
//! The daemons that have followed each other on a node are a [`Lineage`]. Only one of them accepts on the sockets. It
//! passes on what is meant for a [`Predecessor`], and if it dies, the newest of those takes the sockets back.
//! `handover.proto` has the messages, and `service::handover` is the old daemon's side.

mod instance;
mod lineage;
mod predecessor;
mod successor;

pub use self::{instance::Instance, lineage::Role};
pub(crate) use self::{
    lineage::Lineage,
    predecessor::{Inbox, Predecessor},
    successor::{Inheritance, TakeOver},
};
