//! What an operator does to a daemon.

mod bottlenecks;
mod doctor;
mod draining;
mod jobs;
mod joining;
mod networks;
mod reloading;
mod taking_over;
mod tracing;
mod watchdog;

/// The script of a daemon with nothing special about it. See [`Cluster::by_scripts`](crate::harness::Cluster).
const PLAIN: &str = r#"exec "$@""#;
