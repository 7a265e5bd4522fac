//! Direct scan: node j takes part j of every rank's input, and gives back that part of every result.
//!
//! Always applies. Cost: 2 rounds, 2n(p-1)/p bytes a link with one rank on each node.

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{Owners, prefix},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    let parts = f64::from(shape.nodes);
    let wire = (shape.most * shape.peers + shape.ranks - shape.most) / parts;
    Load {
        rounds: 2.0 * shape.crosses(),
        writes: 4.0 * shape.peers,
        parts,
        wire,
        combined: 4.0 * shape.ranks / parts,
        incast: wire,
        ..Load::NONE
    }
}

fn build(b: &mut Builder) {
    prefix::on_owners(b, Owners::Parts);
}
