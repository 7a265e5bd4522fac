//! Double-tree allreduce: each half goes up a binary tree of its own to the first node, and down again.
//!
//! Applies where partial results are allowed. Cost: 2 ceil(log2 p) rounds, 2n bytes a link.

use crate::algorithms::{Applies, Builder, Load, Method, Shape, phases::tree};

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_tree(shape.log_ceil())
}

fn load(shape: &Shape) -> Load {
    let pass = tree::double_load(shape);
    // A node sends both halves up, and one half down to each of its children.
    let wire = shape.crosses() + (shape.peers - shape.crosses()).min(2.0) / 2.0;
    Load { wire, fill: 4.0 * pass.fill, combined: shape.crosses() + shape.most, ..pass.then(pass) }
}

fn build(b: &mut Builder) {
    tree::allreduce(b, &tree::double(b));
}
