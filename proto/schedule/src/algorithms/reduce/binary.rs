//! Binary-tree reduce: each node combines two children's partial results with its own inputs.
//!
//! Applies where partial results are allowed. Cost: floor(log2 p) rounds, 2n bytes into an inner node.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};
use crate::topology::tree::Tree;

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_tree(Tree::Binary.outline(shape.nodes).depth)
}

fn load(shape: &Shape) -> Load {
    Form::Plain(Tree::Binary).outline(shape).reduce(shape)
}

fn build(b: &mut Builder) {
    tree::reduce(b, &Form::Plain(Tree::Binary).neighbours(b));
}
