//! Allgather in the patterns that the registry names: Bruck's, Träff's circulant one, or one along each axis
//! of a mesh.
//!
//! A mesh applies where p has as many factors. Cost: the sum of the patterns' rounds on their sides, which
//! is ceil(log2 p) for the first two; n(p-1)/p bytes a link if all nodes have as many ranks.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::{self, Owners, route::Route},
};

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    Route::spreading(shape.nodes, shape.phases.patterns).fits()
}

fn load(shape: &Shape) -> Load {
    let wire = shape.most * shape.peers;
    Route::spreading(shape.nodes, shape.phases.patterns).load(shape, wire, wire)
}

fn build(b: &mut Builder) {
    let own = phases::read_own_blocks(b);
    let all = Route::spreading(b.nodes, b.phases.patterns).spread(b, Owners::Blocks, own);
    phases::write_to_all(b, all);
}
