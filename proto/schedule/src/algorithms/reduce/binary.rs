//! Binary-tree reduce: each node combines two children's partial results with its own inputs.
//!
//! Applies where partial results are allowed. Cost: floor(log2 p) rounds, 2n bytes into an inner node.

use crate::algorithms::{Applies, Builder, Load, Method, Shape, phases::tree};
use crate::topology::tree::Tree;

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_partial_results(Tree::Binary.outline(shape.nodes).depth)
}

fn load(shape: &Shape) -> Load {
    Tree::Binary.outline(shape.nodes).reduce(shape)
}

fn build(b: &mut Builder) {
    tree::reduce(b, &tree::plain(b, Tree::Binary));
}
