//! Muster's algorithms as pure functions, with their checker, cost model and simulator.
//!
//! [`choose`] picks an algorithm and a slab size from what all of a group's nodes share,
//! [`Choice::schedule`] gives one node's steps, and [`check`] proves the steps of all nodes right.
//! [`simulate`] runs them against a clock.
//!
//! The folders import one way: `topology`, `model`, `algorithms`, `select` and `simulate`. `check` needs only
//! `model`, and `exchange` nothing.

#![forbid(unsafe_code)]

mod algorithms;
mod check;
pub mod exchange;
mod model;
mod select;
mod simulate;
mod topology;

pub use algorithms::{
    Algorithm, Order,
    registry::{algorithm, algorithms},
};
pub use check::{Fault, Flaw, check};
pub use model::{Arithmetic, Part, Placement, Schedule, Step, Value};
pub use select::{
    choice::{Choice, applicable, candidates, choose, is_short, obstacle, price},
    cost::CostModel,
    forced::Forced,
    profile,
    table::{Basis, Table},
};
pub use simulate::{Simulated, Transfer, simulate, transfers};
