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
    let order = || shape.placement.in_rank_order().map(|node| node.0);
    Load {
        rounds: shape.peers,
        writes: shape.peers.min(2.0),
        wire: shape.crosses(),
        fill: shape.peers - shape.crosses(),
        combined: 4.0 * shape.most,
        messages: Some(shape.peers),
        uplinks: shape.network().map(|network| network.load(order().zip(order().skip(1)))),
        ..Load::NONE
    }
}

fn build(b: &mut Builder) {
    let (before, after) = prefix::neighbours(b);
    let lower = Vec::from_iter(before.first().map(|&from| b.recv(from, Part::WHOLE)));
    let inputs = prefix::read_inputs(b);
    if let Some(&to) = after.first() {
        let onward = b.combine([&lower[..], &inputs].concat());
        b.send(to, onward);
    }
    prefix::write_local(b, &inputs, lower);
}
