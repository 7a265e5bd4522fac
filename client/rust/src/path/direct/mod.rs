//! Direct links: a blocking collective that no rank can leave before all have come, run by the ranks themselves.
//!
//! Each node's first rank is its leader. It runs the same schedule as the daemon would, over connections that the
//! daemon has handed to it, while the node's other ranks fold and copy on the stage.

mod call;
mod connection;
mod exchange;
mod executor;
mod link;
mod plan;
mod program;
mod setup;
#[cfg(test)]
mod tests;
mod uneven;

pub(super) use self::{
    call::{Call, Endpoint, Operation, Outcome},
    connection::{Delivery, Fetch},
    plan::Layout,
    setup::{Direct, Supplier},
};
