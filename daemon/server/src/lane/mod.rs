//! The progress threads. Each alone owns the rings, the engines, the boards and the links of the groups that it runs.

mod boards;
mod commands;
mod groups;
mod handle;
mod job;
mod jobs;
mod queue;
mod records;
mod report;
mod requests;
mod shutdown;
mod silence;
mod stages;
mod stats;
#[cfg(test)]
mod tests;
mod thread;

pub(crate) use self::{
    groups::{Groups, Submission},
    handle::{Lanes, stopping},
    job::LaneJob,
    report::{MOST_GROUPS, MOST_PENDING},
    requests::{GrpcRequest, Marks},
    thread::{Inbound, Setup, run},
};
