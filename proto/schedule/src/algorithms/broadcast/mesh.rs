//! Mesh broadcast, after Hartmann, Kühnemann, Rauber and Rünger: down a tree in the root's column, and
//! then down one in every row.
//!
//! Applies from 4 nodes, or 8 with three axes. Cost: the sum of its trees' costs on their sides.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};
use crate::topology::{nested::Nested, tree::Tree};

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    Nested::new(shape.nodes, shape.phases.trees.iter()).fits()
}

fn rows_first(trees: &[Tree]) -> Vec<Tree> {
    trees.iter().rev().copied().collect()
}

fn load(shape: &Shape) -> Load {
    Form::Mesh(&rows_first(shape.phases.trees)).outline(shape).broadcast(shape)
}

fn build(b: &mut Builder) {
    tree::broadcast(b, &Form::Mesh(&rows_first(b.phases.trees)).neighbours(b));
}
