//! Direct scatter: the root's node sends every node its ranks' blocks.
//!
//! Always applies. Cost: 1 round; each block for another node crosses the root's link once.

use crate::algorithms::{Builder, Load, Method, Shape};
use crate::model::Part;

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Load {
        rounds: shape.crosses(),
        writes: shape.peers,
        wire: shape.away_from_root,
        messages: Some(shape.peers),
        ..Load::NONE
    }
    .star(shape)
}

fn build(b: &mut Builder) {
    let (root, root_node) = (b.signature.root, b.root_node());
    if b.node == root_node {
        for to in b.destinations() {
            for rank in b.placement.ranks_of(to) {
                let value = b.read(root, rank.0, Part::WHOLE);
                b.send(to, value);
            }
        }
    }
    for &rank in b.ranks {
        let value =
            if b.node == root_node { b.read(root, rank.0, Part::WHOLE) } else { b.recv(root_node, Part::WHOLE) };
        b.write(rank, 0, value);
    }
}
