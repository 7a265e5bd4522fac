//! Recursive-doubling allreduce: in round k, nodes that differ in bit k swap their partial results.
//!
//! Each node past the last power of two gives its inputs to a partner, and takes the result from it.
//!
//! Applies where partial results are allowed. Cost: log2 p rounds of n bytes, or floor(log2 p) + 2.

use muster_api::Node;

use crate::algorithms::{Applies, Builder, Load, Method, Shape};
use crate::model::Part;
use crate::topology::domain::{Domain, UplinkLoad};

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.allows_partial_results(shape.log_ceil())
}

fn load(shape: &Shape) -> Load {
    let wire = shape.log_ceil();
    let rounds = 2.0 * wire - shape.log_floor();
    let core = f64::from(1 << shape.nodes.ilog2());
    // In a pair, a node's own term is still in cache from being sent, so its one combine costs no more than a copy.
    let cached = if shape.nodes == 2 { 1.0 } else { 0.0 };
    Load {
        rounds,
        writes: 2.0 * wire,
        wire,
        combined: 2.0 * wire + shape.most - shape.crosses() - cached,
        incast: wire,
        messages: Some(core * shape.log_floor() + 2.0 * (shape.peers + 1.0 - core)),
        uplinks: shape.network().map(|network| uplinks(shape, network)),
        ..Load::NONE
    }
}

/// A round stays in the racks if they all begin at a multiple of twice its distance.
fn uplinks(shape: &Shape, network: &Domain) -> UplinkLoad {
    let parts = network.parts();
    let most_senders = network.most_senders();
    let inner = parts.iter().map(|part| part.nodes.start.trailing_zeros()).min().unwrap_or(0);
    let rounds = inner..shape.nodes.next_power_of_two().ilog2();
    let senders: u32 = rounds.clone().map(|round| most_senders.min(1 << round)).sum();
    UplinkLoad { wire: senders.into(), crossings: rounds.len() as f64 + shape.log_ceil() - shape.log_floor() }
}

fn build(b: &mut Builder) {
    let rounds = b.nodes.ilog2();
    let partner = Node(b.node.0 ^ (1 << rounds));
    let mut inputs = b.read_all(0, Part::WHOLE);
    if partner < b.node {
        let partial = b.combine(inputs);
        b.send(partner, partial);
        let result = b.recv(partner, Part::WHOLE);
        return b.write_all(0, result);
    }
    let partner = (partner.0 < b.nodes).then_some(partner);
    inputs.extend(partner.map(|partner| b.recv(partner, Part::WHOLE)));
    for round in 0..rounds {
        let peer = Node(b.node.0 ^ (1 << round));
        let ours = b.combine(inputs);
        b.send(peer, ours);
        let theirs = b.recv(peer, Part::WHOLE);
        // Both ends take the same order, to get the same bits.
        inputs = if b.node < peer { vec![ours, theirs] } else { vec![theirs, ours] };
    }
    let result = b.complete(inputs);
    if let Some(partner) = partner {
        b.send(partner, result);
    }
    b.write_all(0, result);
}
