//! Binomial-tree broadcast: a node hands half of its nodes to a child, then half of the rest, and so on.
//!
//! Always applies. Cost: floor(log2 p) rounds, n ceil(log2 p) bytes from the root.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};
use crate::topology::tree::Tree;

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Form::Plain(Tree::Binomial).outline(shape).broadcast(shape)
}

fn build(b: &mut Builder) {
    tree::broadcast(b, &Form::Plain(Tree::Binomial).neighbours(b));
}
