//! Binomial-tree allreduce: a reduce to the first node, then a broadcast.
//!
//! Applies where partial results are allowed. Cost: 2 floor(log2 p) rounds, 2(p-1) messages in all,
//! n ceil(log2 p) bytes each way on the first node's link.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};
use crate::topology::tree::Tree;

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_tree(shape.log_floor())
}

fn load(shape: &Shape) -> Load {
    let tree = Form::Plain(Tree::Binomial).outline(shape);
    let both = tree.reduce(shape).then(tree.broadcast(shape));
    Load { wire: tree.neighbours, fill: both.fill + tree.children, ..both }
}

fn build(b: &mut Builder) {
    tree::allreduce(b, &Form::Plain(Tree::Binomial).neighbours(b));
}
