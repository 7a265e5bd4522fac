//! α-tree broadcast: the tree that ends soonest for the cost model's latency, gap and bandwidth.
//!
//! Always applies. Cost: between the flat tree's and the binomial tree's.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::tree::{self, Form},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Form::Alpha(shape.lag).outline(shape).broadcast(shape)
}

fn build(b: &mut Builder) {
    tree::broadcast(b, &Form::Alpha(b.lag).neighbours(b));
}
