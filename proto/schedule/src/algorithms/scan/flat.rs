//! Flat scan: the first node takes every rank's input, and gives back every result.
//!
//! Always applies. Cost: 2 rounds, n bytes each way on the first node's link for each rank elsewhere.

use muster_api::Node;

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{Owners, prefix},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    let wire = shape.remote;
    Load {
        rounds: 2.0 * shape.crosses(),
        writes: 2.0 * shape.peers,
        wire,
        fill: wire,
        combined: 4.0 * shape.ranks,
        incast: wire,
        messages: Some(2.0 * shape.peers),
        ..Load::NONE
    }
    .star(shape)
}

fn build(b: &mut Builder) {
    prefix::on_owners(b, Owners::Only(Node(0)));
}
