//! Binomial-tree reduce: each node combines its children's partial results with its own inputs.
//!
//! Applies where partial results are allowed. Cost: floor(log2 p) rounds, n ceil(log2 p) bytes into the root.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};
use crate::topology::tree::Tree;

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_tree(Tree::Binomial.outline(shape.nodes).depth)
}

fn load(shape: &Shape) -> Load {
    Form::Plain(Tree::Binomial).outline(shape).reduce(shape)
}

fn build(b: &mut Builder) {
    tree::reduce(b, &Form::Plain(Tree::Binomial).neighbours(b));
}
