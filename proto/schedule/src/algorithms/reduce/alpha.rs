//! α-tree reduce: the broadcast's mirror, shaped by the time to combine too.
//!
//! Applies where any partial results are allowed, so that whether it does is the same for all shapes.
//! Cost: between the flat tree's and the binomial tree's.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_partial_results(shape.peers)
}

fn load(shape: &Shape) -> Load {
    Form::Alpha(shape.lag).outline(shape).reduce(shape)
}

fn build(b: &mut Builder) {
    tree::reduce(b, &Form::Alpha(b.lag).neighbours(b));
}
