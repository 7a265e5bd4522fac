//! What an operator does to a daemon.

mod doctor;
mod draining;
mod joining;
mod networks;
mod watchdog;

/// The script of a daemon with nothing special about it. See [`Cluster::by_scripts`](crate::harness::Cluster).
const PLAIN: &str = r#"exec "$@""#;
