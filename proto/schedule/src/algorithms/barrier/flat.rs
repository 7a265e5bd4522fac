//! Flat barrier: every node tells the first, which then tells them all.
//!
//! Always applies. Cost: 2 rounds, 2(p-1) messages in all, the fewest possible.

use crate::algorithms::{Load, Method, Shape, allreduce};

pub(crate) const METHOD: Method = Method { load, ..allreduce::flat::METHOD };

fn load(shape: &Shape) -> Load {
    Load { rounds: 2.0 * shape.crosses(), writes: 2.0 * shape.peers, messages: Some(2.0 * shape.peers), ..Load::NONE }
        .star(shape)
}
