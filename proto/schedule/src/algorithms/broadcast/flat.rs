//! Flat broadcast: the root's node sends to every other.
//!
//! Always applies. Cost: 1 round, n(p-1) bytes from the root.

use crate::algorithms::{Builder, Load, Method, Shape, phases::tree};
use crate::topology::tree::Tree;

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Tree::Flat.outline(shape.nodes).broadcast(shape).star(shape)
}

fn build(b: &mut Builder) {
    tree::broadcast(b, &tree::flat(b));
}
