//! What a person can see of a daemon: a view of a job across its nodes, metrics, and what `muster doctor` finds.
//!
//! All of it is sampled at the lanes' tick or gathered on demand, and costs an operation nothing.

pub(crate) mod examine;
mod merge;
mod metrics;
mod query;

pub(crate) use self::{metrics::Metrics, query::Queries};
