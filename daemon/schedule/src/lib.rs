//! Muster's algorithms as pure functions, with their checker, cost model and simulator.
//!
//! [`choose`] picks an algorithm and a slab size from what all of a group's nodes share,
//! [`Choice::schedule`] gives one node's steps, and [`check`] proves the steps of all nodes right.
//! [`simulate`] runs them against a clock.

#![forbid(unsafe_code)]

mod algorithms;
mod arithmetic;
mod builder;
mod check;
mod cost;
pub mod exchange;
mod forced;
mod mesh;
mod phases;
mod placement;
pub mod profile;
mod registry;
mod schedule;
mod select;
mod shape;
mod simulator;
mod table;
mod trees;

pub use algorithms::Algorithm;
pub use arithmetic::Arithmetic;
pub use check::{Fault, Flaw, check};
pub use cost::CostModel;
pub use forced::Forced;
pub use placement::Placement;
pub use registry::{algorithm, algorithms};
pub use schedule::{Part, Schedule, Step, Value};
pub use select::{Choice, Order, applicable, candidates, choose, obstacle, price};
pub use simulator::{Simulated, Transfer, simulate, transfers};
pub use table::{Basis, Table};
