//! A lane's links: one connection to each daemon that it talks to, opened on first use and shared by all jobs.
//!
//! A lane owns a [`Links`], which it has read, write and tick. Its jobs see only an [`Outbox`].

mod event;
mod frame;
mod gauge;
mod heartbeat;
mod hello;
mod peer;
mod reader;
mod signal;
mod table;
#[cfg(test)]
mod tests;
mod writer;

pub(crate) use self::{
    event::{Change, Event, Outbox},
    hello::{Setup, setups},
    table::Links,
};
