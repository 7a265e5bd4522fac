//! Mesh broadcast, after Hartmann, Kühnemann, Rauber and Rünger: down a tree in the root's column, and
//! then down one in every row.
//!
//! Applies from 4 nodes, or 8 with three axes. Cost: the sum of its trees' costs on their sides.

use crate::algorithms::{Applies, Builder, Load, Method, Shape, phases::tree};
use crate::topology::nested::Nested;

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    Nested::new(shape.nodes, shape.phases.trees.iter()).fits()
}

fn load(shape: &Shape) -> Load {
    Nested::new(shape.nodes, shape.phases.trees.iter().rev()).outline().broadcast(shape)
}

fn build(b: &mut Builder) {
    tree::broadcast(b, &tree::nested(b, &Nested::new(b.nodes, b.phases.trees.iter().rev())));
}
