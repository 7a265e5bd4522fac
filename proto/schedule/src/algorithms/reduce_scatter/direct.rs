//! Direct reduce-scatter: each block goes straight to its rank's node, which combines once.
//!
//! Always applies. Cost: 1 round, n(p-1)/p bytes a link if all nodes have as many ranks.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{self, Owners, direct, relayed},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    let wire = if shape.arithmetic.combines_locally() { shape.most * shape.peers } else { shape.crossing };
    let load = Load {
        rounds: shape.crosses(),
        writes: 2.0 * shape.peers,
        wire,
        combined: wire + shape.most * shape.ranks,
        incast: wire,
        ..Load::NONE
    };
    relayed::load(shape, load)
}

fn build(b: &mut Builder) {
    let own = direct::reduce(b, Owners::Blocks);
    phases::write_own_blocks(b, own);
}
