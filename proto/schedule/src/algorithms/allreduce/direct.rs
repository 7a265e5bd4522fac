//! Direct allreduce: node j combines part j of every input, and sends the result to all.
//!
//! Always applies. Cost: 2 rounds, 2n(p-1)/p bytes a link.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{self, Owners, direct, relayed},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    let parts = f64::from(shape.nodes);
    let wire = (shape.given() + 1.0) * shape.peers / parts;
    let load = Load {
        rounds: 2.0 * shape.crosses(),
        writes: 4.0 * shape.peers,
        parts,
        wire,
        combined: shape.peers / parts + shape.most - shape.crosses() / parts,
        incast: wire,
        ..Load::NONE
    };
    relayed::load(shape, load)
}

fn build(b: &mut Builder) {
    let own = direct::reduce(b, Owners::Parts);
    let all = direct::spread(b, Owners::Parts, own);
    phases::write_to_all(b, all);
}
