//! The ways to find steps.

use super::{
    matrix::{Matrix, Steps},
    plain, split, whole,
};

/// How to find the steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    /// Messages stay whole. The steps are the fewest possible, and a heuristic keeps their cost low.
    Whole,
    /// Messages may be cut. Counted in whole quanta, the cost is the busiest port's load.
    Split {
        /// Each piece but a message's last is a multiple of this. A larger one gives fewer steps.
        quantum: u64,
    },
    /// In step k each port sends to the one k ahead.
    Rotation,
    /// Each message, from the longest down, takes the first step in which both its ports are free.
    Greedy,
}

impl Matrix {
    /// Orders the messages. It takes time in proportion to about the steps times the ports in use.
    pub fn steps(&self, method: Method) -> Steps {
        match method {
            Method::Whole => whole::by_length(self).unwrap_or_else(|| whole::steps(self)),
            Method::Split { quantum } => whole::by_length(self).unwrap_or_else(|| split::steps(self, quantum.max(1))),
            Method::Rotation => plain::rotation(self),
            Method::Greedy => plain::greedy(self),
        }
    }
}
