//! Operations on this node: an executor for each, and the frames that carry its messages.

mod paced;
mod plan;
mod running;
mod state;
mod transfer;

pub(crate) use plan::{Plans, forecast};
pub(crate) use running::Operations;
pub(crate) use state::{Identity, Key, Operation};
