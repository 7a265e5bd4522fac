//! Reduce up the tree that the registry names: each node combines its children's partial results with its own inputs.
//!
//! Applies where partial results are allowed. Cost: the broadcast's, with the bytes going the other way.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_tree(shape.phases.trees[0].outline(shape.nodes).depth)
}

fn load(shape: &Shape) -> Load {
    Form::Plain(shape.phases.trees[0]).outline(shape).reduce(shape)
}

fn build(b: &mut Builder) {
    tree::reduce(b, &Form::Plain(b.phases.trees[0]).neighbours(b));
}
