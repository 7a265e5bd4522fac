//! Direct allgather: each node sends its ranks' blocks to every other.
//!
//! Always applies. Cost: 1 round, n(p-1)/p bytes a link if all nodes have as many ranks.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{self, Owners, direct},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Load {
        rounds: shape.crosses(),
        writes: 2.0 * shape.peers,
        wire: shape.most * shape.peers,
        incast: shape.remote,
        ..Load::NONE
    }
}

fn build(b: &mut Builder) {
    let own = phases::read_own_blocks(b);
    let all = direct::spread(b, Owners::Blocks, own);
    phases::write_to_all(b, all);
}
