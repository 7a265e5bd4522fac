//! Broadcast as a scatter of p-1 parts and an allgather among the nodes that got them, after van de Geijn.
//!
//! Always applies. Cost: one round more than the allgather on p-1 nodes, n bytes a link.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{self, Owners, route::Route, tree},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Route::spreading(shape.nodes.max(2) - 1, shape.phases.patterns).load_with_root(shape)
}

fn build(b: &mut Builder) {
    if b.nodes == 1 {
        return tree::broadcast(b, &tree::flat(b));
    }
    let (root, owners) = (b.root_node(), Owners::PartsWithout(b.root_node()));
    if b.node == root {
        for to in b.destinations() {
            for piece in owners.pieces(b.placement, to) {
                let value = b.read(b.signature.root, 0, piece.part);
                b.send(to, value);
                b.write_all(0, value);
            }
        }
        return;
    }
    let own = owners.pieces(b.placement, b.node).map(|piece| (piece, b.recv(root, piece.part))).collect();
    let all = Route::spreading(b.nodes - 1, b.phases.patterns).spread(b, owners, own);
    phases::write_to_all(b, all);
}
