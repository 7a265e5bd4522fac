//! Chain scan: each node adds its inputs to the fold of all lower ranks, and passes that on.
//!
//! Applies where each node's ranks are consecutive and a fold may be cut. Cost: p-1 rounds, n bytes a link.

use crate::algorithms::{Applies, Builder, Load, Method, Shape, phases::prefix};
use crate::model::Part;

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.has_consecutive_ranks()?;
    if shape.arithmetic.cuts_folds() { Ok(()) } else { shape.allows_partial_results(shape.peers) }
}

fn load(shape: &Shape) -> Load {
    Load {
        rounds: shape.peers,
        writes: shape.peers.min(2.0),
        wire: shape.crosses(),
        fill: shape.peers - shape.crosses(),
        combined: 4.0 * shape.most,
        messages: Some(shape.peers),
        ..Load::NONE
    }
}

fn build(b: &mut Builder) {
    let lower = Vec::from_iter((b.node.0 > 0).then(|| b.recv(b.behind(1), Part::WHOLE)));
    let inputs = prefix::read_inputs(b);
    if b.node.0 + 1 < b.nodes {
        let onward = b.combine([&lower[..], &inputs].concat());
        b.send(b.ahead(1), onward);
    }
    prefix::write_local(b, &inputs, lower);
}
