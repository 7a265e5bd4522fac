//! Hierarchical allgather: each block goes round a ring of racks, and then round a ring in each. In one rack it is the ring.
//!
//! Always applies. Cost, with r racks of k nodes: (k-1) + (r-1) rounds, n(p-1)/p bytes a link, and n(r-1)/r an uplink.

use super::ring;
use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{
        self, Owners,
        hierarchy::{self, Hierarchy},
    },
};

pub(crate) const METHOD: Method = Method { load, build, ..ring::METHOD };

fn load(shape: &Shape) -> Load {
    let Some(network) = shape.network() else { return (ring::METHOD.load)(shape) };
    hierarchy::load(shape, network, shape.most, 1.0)
}

fn build(b: &mut Builder) {
    let Some(network) = b.placement.network() else { return (ring::METHOD.build)(b) };
    let own = phases::read_own_blocks(b);
    let all = Hierarchy::new(network, b.node, Owners::Blocks).spread(b, own);
    phases::write_to_all(b, all);
}
