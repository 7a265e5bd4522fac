//! Flat allreduce: every node sends to the first, which combines once and answers them all.
//!
//! Always applies. Cost: 2 rounds, 2(p-1) messages in all, n(p-1) bytes each way on the first node's link.

use muster_api::Node;

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{self, Owners, direct},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    let wire = shape.taken(shape.remote);
    Load {
        rounds: 2.0 * shape.crosses(),
        writes: 2.0 * shape.peers,
        wire,
        fill: shape.peers,
        combined: wire + shape.most,
        incast: wire,
        messages: Some(2.0 * shape.peers),
        ..Load::NONE
    }
    .star(shape)
}

fn build(b: &mut Builder) {
    let owners = Owners::Only(Node(0));
    let own = direct::reduce(b, owners);
    let all = direct::spread(b, owners, own);
    phases::write_to_all(b, all);
}
