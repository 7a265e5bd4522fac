//! The progress threads. Each alone owns the rings, the engines, the boards and the links of the groups that it runs.

mod boards;
mod handle;
mod job;
mod queue;
mod records;
mod requests;
mod stats;
mod thread;

pub(crate) use self::{
    handle::{Lanes, stopping},
    job::{LaneJob, Submission},
    requests::{GrpcRequest, Marks},
    stats::{MOST_GROUPS, MOST_PENDING},
    thread::{Inbound, Setup, run},
};
