//! Direct reduce: a direct reduce-scatter, then a gather.
//!
//! The root's node owns no part, since the results alone fill its link.
//!
//! Always applies. Cost: 2 rounds, n bytes a link.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{self, Owners, direct, relayed},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    let parts = shape.peers.max(1.0);
    let taken = shape.taken(shape.remote) / parts;
    let wire = taken.max(shape.given() * shape.crosses());
    let load = Load {
        rounds: 2.0 * shape.crosses(),
        writes: 2.0 * shape.peers,
        parts,
        wire,
        fill: shape.peers,
        combined: taken + shape.most,
        incast: wire,
        ..Load::NONE
    };
    relayed::load(shape, load)
}

fn build(b: &mut Builder) {
    let owners = if b.nodes == 1 { Owners::Parts } else { Owners::PartsWithout(b.root_node()) };
    let own = direct::reduce(b, owners);
    let all = direct::gather(b, owners, own);
    phases::write_to_all(b, all);
}
