//! Dissemination barrier: in round k each node tells the one 2^k ahead all that it has heard.
//!
//! Always applies. Cost: ceil(log2 p) rounds of one message a node.

use crate::algorithms::{Builder, Load, Method, Shape};
use crate::model::Part;

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load, build };

fn load(shape: &Shape) -> Load {
    Load { rounds: shape.log_ceil(), writes: 2.0 * shape.log_ceil(), ..Load::NONE }
}

fn build(b: &mut Builder) {
    let arrivals = b.read_all(0, Part::WHOLE);
    let mut heard = b.combine(arrivals);
    for round in 0..b.nodes.next_power_of_two().ilog2() {
        b.send(b.ahead(1 << round), heard);
        let more = b.recv(b.behind(1 << round), Part::WHOLE);
        heard = b.combine(vec![heard, more]);
    }
    b.write_all(0, heard);
}
