//! The path through the rings, on which the rank gives commands and the daemon does the work.

pub(crate) mod commands;
pub(crate) mod detached;
pub(crate) mod groups;
pub(crate) mod heartbeat;
mod neighbours;
pub(crate) mod operation;
mod pulse;
pub(crate) mod repeat;
mod tail;
pub(crate) mod watermarks;
