//! Ring reduce-scatter: each block goes round the ring, taking up inputs, and ends at its rank.
//!
//! Applies where partial results are allowed. Cost: p-1 rounds, n(p-1)/p bytes a link.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape, allgather,
    phases::{self, Owners, route::Route},
};
use crate::topology::pattern::Pattern;

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_partial_results(shape.peers)
}

fn load(shape: &Shape) -> Load {
    let pass = (allgather::ring::METHOD.load)(shape);
    Load { combined: pass.wire + shape.most * shape.ranks, ..pass }
}

fn build(b: &mut Builder) {
    let own = Route::line(b.nodes, Pattern::Ring).reduce(b, Owners::Blocks);
    phases::write_own_blocks(b, own);
}
