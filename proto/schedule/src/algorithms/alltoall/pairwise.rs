//! Pairwise alltoall: in step k each node sends to the one k ahead, and receives from the one k behind.
//!
//! Always applies. Cost: 1 round, since no step waits for data of another; n(p-1)/p bytes a link.

use crate::algorithms::{Builder, Load, Method, Shape};
use crate::model::Part;

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Load {
        rounds: shape.crosses(),
        writes: 2.0 * shape.peers,
        wire: shape.crossing,
        incast: shape.crossing,
        ..Load::NONE
    }
}

fn build(b: &mut Builder) {
    for to in b.destinations().chain([b.node]) {
        for &source in b.ranks {
            for &dest in b.placement.ranks_of(to) {
                let value = b.read(source, dest.0, Part::WHOLE);
                if to == b.node { b.write(dest, source.0, value) } else { b.send(to, value) }
            }
        }
    }
    for from in b.sources() {
        for &source in b.placement.ranks_of(from) {
            for &dest in b.ranks {
                let value = b.recv(from, Part::WHOLE);
                b.write(dest, source.0, value);
            }
        }
    }
}
