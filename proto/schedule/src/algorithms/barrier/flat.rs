//! Flat barrier: every node tells the first, which then tells them all.
//!
//! Always applies. Cost: 2 rounds, 2(p-1) messages in all, the fewest possible.

use muster_api::Node;

use crate::algorithms::{
    Builder, Load, Method, Shape,
    phases::{self, Owners, direct},
};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Load { rounds: 2.0 * shape.crosses(), writes: 2.0 * shape.peers, messages: Some(2.0 * shape.peers), ..Load::NONE }
        .star(shape)
}

fn build(b: &mut Builder) {
    let owners = Owners::Only(Node(0));
    let arrived = direct::reduce(b, owners);
    let released = direct::spread(b, owners, arrived);
    phases::write_to_all(b, released);
}
