//! A lane's links: one to each daemon that it talks to, opened on first use and shared by all jobs.
//!
//! A link outlives its connections: after a reset it is dialled again, and goes on from the last record that arrived.
//! It may have several at once, its subflows, over which bulk data is striped.
//!
//! A lane owns a [`Links`], which it has read, write and tick. Its jobs see only an [`Outbox`].

mod bundle;
mod channel;
mod dialer;
mod event;
mod frame;
mod gauge;
mod heartbeat;
mod hello;
mod pairing;
mod reader;
mod signal;
mod subflow;
mod table;
#[cfg(test)]
mod tests;
mod writer;

#[cfg(test)]
pub(crate) use self::{
    channel::Channel,
    frame::Frame,
    heartbeat::{HeartbeatMonitor, Verdict},
};
pub(crate) use self::{
    event::{Change, Event, Outbox},
    hello::{Setup, setups},
    table::Links,
};
