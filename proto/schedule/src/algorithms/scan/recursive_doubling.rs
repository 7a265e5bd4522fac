//! Recursive-doubling scan: in round k each node sends the fold of the last 2^k nodes to the one 2^k ahead.
//!
//! Applies where each node's ranks are consecutive and partial results are allowed.
//! Cost: ceil(log2 p) rounds of n bytes.

use crate::algorithms::{Applies, Builder, Load, Method, Shape, phases::prefix};
use crate::model::Part;

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    shape.has_consecutive_ranks()?;
    shape.allows_partial_results(shape.log_ceil())
}

fn load(shape: &Shape) -> Load {
    let rounds = shape.log_ceil();
    Load {
        rounds,
        writes: 2.0 * rounds,
        wire: rounds,
        combined: 3.0 * rounds + 4.0 * shape.most,
        incast: rounds,
        ..Load::NONE
    }
}

fn build(b: &mut Builder) {
    let inputs = prefix::read_inputs(b);
    let (mut lower, mut window) = (Vec::new(), inputs.clone());
    let (before, after) = prefix::neighbours(b);
    for round in 0..b.nodes.next_power_of_two().ilog2() {
        let distance = 1 << round;
        if let Some(&to) = after.get(distance - 1) {
            window = vec![b.combine(window)];
            b.send(to, window[0]);
        }
        if let Some(&from) = before.get(distance - 1) {
            let received = b.recv(from, Part::WHOLE);
            lower.insert(0, received);
            window.insert(0, received);
        }
    }
    prefix::write_local(b, &inputs, lower);
}
