//! Allreduce as a reduce-scatter of p parts and an allgather back the same way: round a ring, in the
//! circulant pattern, or in one along each axis of a mesh.
//!
//! Applies as the reduce-scatter does. Cost: twice its rounds, 2n(p-1)/p bytes a link.

use crate::algorithms::{
    Applies, Builder, Load, Method, Shape,
    phases::{self, Owners, route::Route},
};

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    Route::reducing(shape.nodes, shape.phases.patterns).can_reduce(shape)
}

fn load(shape: &Shape) -> Load {
    let parts = f64::from(shape.nodes);
    let pass = Route::reducing(shape.nodes, shape.phases.patterns).load(shape, shape.peers / parts, shape.peers);
    Load { parts, combined: pass.wire + shape.most - shape.crosses() / parts, ..pass.then(pass) }
}

fn build(b: &mut Builder) {
    let route = Route::reducing(b.nodes, b.phases.patterns);
    let own = route.reduce(b, Owners::Parts);
    let all = route.spread(b, Owners::Parts, own);
    phases::write_to_all(b, all);
}
