//! Bruck's alltoall: in round k each node passes on, to the one 2^k ahead, the blocks whose whole way has
//! bit k set.
//!
//! Always applies. Cost: ceil(log2 p) rounds, about n log2(p) / 2 bytes a link.

use crate::algorithms::{Builder, Load, Method, Shape};
use crate::model::{Part, Value};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn bits(nodes: u32) -> impl Iterator<Item = u32> {
    (0..nodes.next_power_of_two().ilog2()).map(|round| 1 << round)
}

fn load(shape: &Shape) -> Load {
    let with_bit = |bit: u32| shape.nodes / (2 * bit) * bit + (shape.nodes % (2 * bit)).saturating_sub(bit);
    let wire = bits(shape.nodes).map(|bit| f64::from(with_bit(bit))).sum::<f64>() * shape.most * shape.most;
    Load {
        rounds: shape.log_ceil(),
        writes: 2.0 * shape.log_ceil(),
        frames: 2.0 * wire,
        wire,
        incast: wire,
        ..Load::NONE
    }
}

fn build(b: &mut Builder) {
    let placement = b.placement;
    let pairs = |from, to| {
        let dests = placement.ranks_of(to);
        placement.ranks_of(from).iter().flat_map(move |&source| dests.iter().map(move |&dest| (source, dest)))
    };
    // Entry i has the blocks that are here now, of those whose whole way is i nodes long.
    let mut held: Vec<Vec<Value>> = (0..b.nodes)
        .map(|way| pairs(b.node, b.ahead(way)).map(|(source, dest)| b.read(source, dest.0, Part::WHOLE)).collect())
        .collect();
    for bit in bits(b.nodes) {
        for way in (0..b.nodes).filter(|way| way & bit != 0) {
            held[way as usize].iter().for_each(|&value| b.send(b.ahead(bit), value));
            let gone = way % (2 * bit);
            held[way as usize] =
                pairs(b.behind(gone), b.ahead(way - gone)).map(|_| b.recv(b.behind(bit), Part::WHOLE)).collect();
        }
    }
    for (way, values) in (0..).zip(held) {
        pairs(b.behind(way), b.node).zip(values).for_each(|((source, dest), value)| b.write(dest, source.0, value));
    }
}
