//! Ring allgather: each node passes on the blocks that it last received.
//!
//! Always applies. Cost: p-1 rounds, n(p-1)/p bytes a link.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{self, Owners, route::Route},
};
use crate::topology::pattern::Pattern;

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Route::line(shape.nodes, Pattern::Ring).load(shape, shape.remote, shape.remote)
}

fn build(b: &mut Builder) {
    let own = phases::read_own_blocks(b);
    let all = Route::line(b.nodes, Pattern::Ring).spread(b, Owners::Blocks, own);
    phases::write_to_all(b, all);
}
