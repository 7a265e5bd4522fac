//! Broadcast down the tree that the registry names. Always applies.
//!
//! - Chain: each node passes every slab on to the next. Cost: p-1 rounds, n bytes a link.
//! - Binary: each node passes every slab on to two others. Cost: floor(log2 p) rounds, 2n bytes from an inner node.
//! - Binomial: a node hands half of its nodes to a child, then half of the rest, and so on. Cost: floor(log2 p)
//!   rounds, n ceil(log2 p) bytes from the root.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Form::Plain(shape.phases.trees[0]).outline(shape).broadcast(shape)
}

fn build(b: &mut Builder) {
    tree::broadcast(b, &Form::Plain(b.phases.trees[0]).neighbours(b));
}
