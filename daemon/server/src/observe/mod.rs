//! What a person can see of a daemon: a view of a job across its nodes, its trace, metrics, and what `muster doctor` finds.
//!
//! All of it is sampled at the lanes' tick or gathered on demand, and no operation passes through here.

pub(crate) mod examine;
mod late;
mod merge;
mod metrics;
mod query;
mod slow;
mod trace;

pub(crate) use self::{metrics::Metrics, query::Queries, trace::Tracer};
