//! Chain broadcast: each node passes every slab on to the next.
//!
//! Always applies. Cost: p-1 rounds, n bytes a link.

use crate::algorithms::{Builder, Load, Method, Shape, phases::tree};
use crate::topology::tree::Tree;

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Tree::Chain.outline(shape.nodes).broadcast(shape)
}

fn build(b: &mut Builder) {
    tree::broadcast(b, &tree::plain(b, Tree::Chain));
}
