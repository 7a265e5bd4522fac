//! Chain reduce: each node adds its inputs to a partial result and passes it toward the root.
//!
//! Applies where partial results are allowed. Cost: p-1 rounds, n bytes a link.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};
use crate::topology::tree::Tree;

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_tree(Tree::Chain.outline(shape.nodes).depth)
}

fn load(shape: &Shape) -> Load {
    Form::Plain(Tree::Chain).outline(shape).reduce(shape)
}

fn build(b: &mut Builder) {
    tree::reduce(b, &Form::Plain(Tree::Chain).neighbours(b));
}
