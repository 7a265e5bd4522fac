//! One file for each algorithm, or for a family whose phases the registry names. In their costs, p is
//! the number of nodes and n the bytes in a rank's larger buffer.
//!
//! An algorithm gives a `method`: from a `shape` it tells whether it applies and its `load`, and it writes its steps
//! into a `builder`, mostly by composing `phases`.

mod builder;
mod load;
mod method;
mod phases;
pub(crate) mod registry;
mod shape;

pub(crate) use builder::Builder;
pub(crate) use load::{FRAME_SHARE, Load};
pub use method::{Algorithm, Order};
pub(crate) use method::{Method, Pacing};
pub(crate) use shape::{Applies, Shape};

pub(crate) mod barrier {
    pub(crate) mod dissemination;
    pub(crate) mod flat;
}
pub(crate) mod broadcast {
    pub(crate) mod alpha;
    pub(crate) mod double_tree;
    pub(crate) mod flat;
    pub(crate) mod mesh;
    pub(crate) mod scattered;
    pub(crate) mod tree;
}
pub(crate) mod reduce {
    pub(crate) mod alpha;
    pub(crate) mod direct;
    pub(crate) mod double_tree;
    pub(crate) mod flat;
    pub(crate) mod gathered;
    pub(crate) mod mesh;
    pub(crate) mod tree;
}
pub(crate) mod allreduce {
    pub(crate) mod binomial;
    pub(crate) mod direct;
    pub(crate) mod direct_ring;
    pub(crate) mod double_tree;
    pub(crate) mod exchange;
    pub(crate) mod flat;
    pub(crate) mod hierarchical;
    pub(crate) mod recursive_doubling;
    pub(crate) mod routed;
}
pub(crate) mod gather {
    pub(crate) mod direct;
}
pub(crate) mod scatter {
    pub(crate) mod direct;
}
pub(crate) mod allgather {
    pub(crate) mod direct;
    pub(crate) mod hierarchical;
    pub(crate) mod ring;
    pub(crate) mod routed;
}
pub(crate) mod reduce_scatter {
    pub(crate) mod direct;
    pub(crate) mod hierarchical;
    pub(crate) mod ring;
    pub(crate) mod routed;
}
pub(crate) mod alltoall {
    pub(crate) mod bruck;
    pub(crate) mod pairwise;
}
pub(crate) mod scan {
    pub(crate) mod chain;
    pub(crate) mod direct;
    pub(crate) mod flat;
    pub(crate) mod recursive_doubling;
}
