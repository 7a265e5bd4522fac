//! Double-tree reduce: each half goes up a binary tree of its own.
//!
//! Applies where partial results are allowed. Cost: ceil(log2 p) rounds, n bytes a link.

use crate::algorithms::{Applies, Builder, Load, Method, Shape, phases::tree};

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_tree(shape.log_ceil())
}

fn load(shape: &Shape) -> Load {
    Load { combined: shape.crosses() + shape.most, ..tree::double_load(shape) }
}

fn build(b: &mut Builder) {
    tree::reduce(b, &tree::double(b));
}
