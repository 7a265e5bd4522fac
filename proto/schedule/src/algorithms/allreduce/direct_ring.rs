//! A direct reduce-scatter, which keeps every arithmetic rule, and then a ring allgather.
//!
//! Always applies. Cost: p rounds, 2n(p-1)/p bytes a link.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{self, Owners, direct, route::Route},
};
use crate::topology::pattern::Pattern;

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Load { rounds: shape.crosses() + shape.peers, ..(super::direct::METHOD.load)(shape) }
}

fn build(b: &mut Builder) {
    let own = direct::reduce(b, Owners::Parts);
    let all = Route::line(b.nodes, Pattern::Ring).spread(b, Owners::Parts, own);
    phases::write_to_all(b, all);
}
