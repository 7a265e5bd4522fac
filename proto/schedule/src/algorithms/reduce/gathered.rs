//! Reduce as a reduce-scatter of p-1 parts among the other nodes and a gather, after Rabenseifner. The root's
//! node adds its inputs last, so no other waits for them.
//!
//! Applies where partial results are allowed. Cost: one round more than the reduce-scatter on p-1 nodes,
//! n bytes a link.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::{Owners, route::Route, tree},
};

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_partial_results(load(shape).rounds)
}

fn load(shape: &Shape) -> Load {
    let load = Route::reducing(shape.nodes.max(2) - 1, shape.phases.patterns).load_with_root(shape);
    Load { combined: load.wire + shape.most, incast: load.wire, ..load }
}

fn build(b: &mut Builder) {
    if b.nodes == 1 {
        return tree::reduce(b, &tree::flat(b));
    }
    let (root, owners) = (b.root_node(), Owners::PartsWithout(b.root_node()));
    if b.node != root {
        for (_, inputs) in Route::reducing(b.nodes - 1, b.phases.patterns).collect(b, owners) {
            let partial = b.combine(inputs);
            b.send(root, partial);
        }
        return;
    }
    for from in b.sources() {
        for piece in owners.pieces(b.placement, from) {
            let mut inputs = b.read_all(0, piece.part);
            inputs.push(b.recv(from, piece.part));
            let result = b.complete(inputs);
            b.write(b.signature.root, 0, result);
        }
    }
}
