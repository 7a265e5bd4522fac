//! Flat reduce: every node sends to the root's node, which combines once.
//!
//! Always applies. Cost: 1 round, n(p-1) bytes into the root.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{self, Owners, direct},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    let wire = shape.taken(shape.away_from_root);
    Load {
        rounds: shape.crosses(),
        writes: shape.peers,
        wire,
        combined: wire + shape.most,
        incast: wire,
        messages: Some(shape.peers),
        ..Load::NONE
    }
    .star(shape)
}

fn build(b: &mut Builder) {
    let result = direct::reduce(b, Owners::Only(b.root_node()));
    phases::write_to_all(b, result);
}
