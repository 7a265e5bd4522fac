//! Hierarchical allreduce: a ring reduce-scatter in each rack, then one among the racks, and an allgather back the same way.
//! In one rack it is the ring.
//!
//! Applies where partial results are allowed. Cost, with r racks of k nodes: 2(k-1) + 2(r-1) rounds, or one less with
//! two racks; 2n(p-1)/p bytes a link, and 2n(r-1)/r an uplink.

use super::routed;
use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{
        self, Owners,
        hierarchy::{self, Hierarchy},
    },
};

pub(crate) const METHOD: Method = Method { load, build, ..routed::METHOD };

fn load(shape: &Shape) -> Load {
    let Some(network) = shape.network() else { return (routed::METHOD.load)(shape) };
    let parts = f64::from(shape.nodes);
    let pass = hierarchy::load(shape, network, 1.0 / parts, parts);
    let mut load = Load { parts, combined: pass.wire + shape.most - 1.0 / parts, ..pass.then(pass) };
    if let (2, Some(uplinks)) = (network.children.len(), &mut load.uplinks) {
        load.rounds -= 1.0;
        uplinks.crossings -= 1.0;
    }
    load
}

fn build(b: &mut Builder) {
    let Some(network) = b.placement.network() else { return (routed::METHOD.build)(b) };
    let all = Hierarchy::new(network, b.node, Owners::Parts).allreduce(b);
    phases::write_to_all(b, all);
}
