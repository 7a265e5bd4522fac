//! Double-tree reduce: each half goes up a binary tree of its own.
//!
//! Applies where partial results are allowed. Cost: ceil(log2 p) rounds, n bytes a link.

use crate::{
    algorithms::{
        Method,
        builder::Builder,
        phases::tree,
        shape::{Applies, Shape},
    },
    select::cost::Load,
    topology::double,
};

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_partial_results(double::depth(shape))
}

fn load(shape: &Shape) -> Load {
    Load { combined: shape.crosses() + shape.most, ..double::load(shape) }
}

fn build(b: &mut Builder) {
    tree::reduce(b, &double::neighbours(b));
}
