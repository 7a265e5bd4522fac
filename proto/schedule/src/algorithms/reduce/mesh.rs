//! Mesh reduce: up a tree in every row, and then up one in the root's column.
//!
//! Applies from 4 nodes, or 8 with three axes, where partial results are allowed.
//! Cost: the sum of its trees' costs on their sides.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};
use crate::topology::nested::Nested;

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    let trees = Nested::new(shape.nodes, shape.phases.trees.iter());
    trees.fits()?;
    shape.allows_tree(trees.outline().depth)
}

fn load(shape: &Shape) -> Load {
    Form::Mesh(shape.phases.trees).outline(shape).reduce(shape)
}

fn build(b: &mut Builder) {
    tree::reduce(b, &Form::Mesh(b.phases.trees).neighbours(b));
}
