//! What a person can see of a daemon: its jobs' failures, a view of a job across its nodes, and metrics.
//!
//! All of it is sampled at the lanes' tick or gathered on demand, and costs an operation nothing.

pub(crate) mod examine;
mod merge;
mod metrics;
mod query;

pub(crate) use self::{
    metrics::{Counters, serve_metrics},
    query::{MOST_GROUPS, MOST_PENDING, Queries, hear, query, tell},
};
