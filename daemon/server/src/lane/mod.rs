//! The progress threads. Each alone owns the rings, the engines, the boards and the links of the groups that it runs.

mod census;
mod handle;
mod job;
mod origin;
mod port;
mod records;
mod table;
mod thread;

pub(crate) use self::{
    census::{MOST_GROUPS, MOST_PENDING},
    handle::{Lanes, stopping},
    job::{LaneJob, Posting},
    origin::{Handoff, Marks},
    thread::{Inbound, Setup, run},
};
