//! Direct gather: every node sends its ranks' blocks to the root's node.
//!
//! Always applies. Cost: 1 round; each block from another node crosses the root's link once.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{self, Owners, direct},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    let wire = shape.away_from_root;
    Load { rounds: shape.crosses(), writes: shape.peers, wire, incast: wire, messages: Some(shape.peers), ..Load::NONE }
        .star(shape)
}

fn build(b: &mut Builder) {
    let own = phases::read_own_blocks(b);
    for (piece, value) in direct::gather(b, Owners::Blocks, own) {
        b.write(b.signature.root, piece.block, value);
    }
}
