//! Reduce-scatter in the patterns that the registry names: Träff's circulant one, or one along each axis of
//! a mesh.
//!
//! Applies where partial results are allowed, and a mesh where p has as many factors. Cost: the allgather's.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::{self, Owners, route::Route},
};

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    Route::reducing(shape.nodes, shape.phases.patterns).can_reduce(shape)
}

fn load(shape: &Shape) -> Load {
    let wire = shape.most * shape.peers;
    let pass = Route::reducing(shape.nodes, shape.phases.patterns).load(shape, wire, wire);
    Load { combined: wire + shape.most * shape.ranks, ..pass }
}

fn build(b: &mut Builder) {
    let own = Route::reducing(b.nodes, b.phases.patterns).reduce(b, Owners::Blocks);
    phases::write_own_blocks(b, own);
}
