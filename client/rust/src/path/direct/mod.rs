//! Direct links: collectives that the ranks run themselves, because they must wait anyway or have little to send.
//!
//! Each node's first rank is its leader. It runs the same schedule as the daemon would, over connections that the
//! daemon has handed to it, while the node's other ranks fold and copy on the stage.

mod call;
mod connection;
mod exchange;
mod executor;
mod inbox;
mod link;
mod plan;
mod posted;
mod program;
mod record;
mod sender;
mod settling;
mod setup;
#[cfg(test)]
mod tests;
mod uneven;

pub(super) use self::{
    call::{Call, Endpoint, Operation, Outcome},
    connection::{Delivery, Fetch},
    plan::{Layout, Plan},
    setup::{Direct, Supplier},
};
