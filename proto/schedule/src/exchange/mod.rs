//! Contention-free steps for an exchange in which any port may send to any other.
//!
//! In a step no port sends twice or receives twice, and a step costs its longest message. The idea of
//! ordering an exchange so is from Wang, Hu and Li (2007). The steps depend on the [`Matrix`] alone, and
//! only on integer arithmetic, so all nodes that know it find the same ones.
//!
//! ```
//! use muster_schedule::exchange::{Matrix, Message, Method};
//!
//! let matrix = Matrix::new([(0, 1, 5), (0, 2, 1), (1, 2, 4)].map(|(from, to, length)| Message { from, to, length }));
//! assert_eq!(matrix.steps(Method::Split { quantum: 1 }).cost(), matrix.lower_bound());
//! ```

mod cache;
mod heaviest;
mod matching;
mod matrix;
mod method;
mod plain;
mod split;
#[cfg(test)]
mod tests;
mod whole;

pub use cache::Cache;
pub use matrix::{Matrix, Message, Steps};
pub use method::Method;
