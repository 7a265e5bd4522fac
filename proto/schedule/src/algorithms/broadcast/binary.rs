//! Binary-tree broadcast: each node passes every slab on to two others.
//!
//! Always applies. Cost: floor(log2 p) rounds, 2n bytes from an inner node.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};
use crate::topology::tree::Tree;

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Form::Plain(Tree::Binary).outline(shape).broadcast(shape)
}

fn build(b: &mut Builder) {
    tree::broadcast(b, &Form::Plain(Tree::Binary).neighbours(b));
}
