//! Hierarchical reduce-scatter: each block goes round a ring in each rack, and then round a ring of racks. In one rack
//! it is the ring.
//!
//! Applies where partial results are allowed. Cost: the allgather's.

use super::ring;
use crate::algorithms::{
    Builder, Load, Method, Shape, allgather,
    phases::{self, Owners, hierarchy::Hierarchy},
};

pub(crate) const METHOD: Method = Method { load, build, ..ring::METHOD };

fn load(shape: &Shape) -> Load {
    let pass = (allgather::hierarchical::METHOD.load)(shape);
    Load { combined: pass.wire + shape.most * shape.ranks, ..pass }
}

fn build(b: &mut Builder) {
    let Some(network) = b.placement.network() else { return (ring::METHOD.build)(b) };
    let own = Hierarchy::new(network, b.node, Owners::Blocks).reduce(b);
    phases::write_own_blocks(b, own);
}
