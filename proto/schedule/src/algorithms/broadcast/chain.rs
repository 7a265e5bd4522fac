//! Chain broadcast: each node passes every slab on to the next.
//!
//! Always applies. Cost: p-1 rounds, n bytes a link.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};
use crate::topology::tree::Tree;

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Form::Plain(Tree::Chain).outline(shape).broadcast(shape)
}

fn build(b: &mut Builder) {
    tree::broadcast(b, &Form::Plain(Tree::Chain).neighbours(b));
}
