//! Engines whose every event the test chooses, on links that take no time.

mod direct;
mod memory;
mod messages;
mod nodes;
