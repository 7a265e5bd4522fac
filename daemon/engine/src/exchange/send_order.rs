//! This node's turns in an exchange that follows contention-free steps.

use muster_api::Node;
use muster_schedule::exchange::{Cache, Matrix, Method};

/// Planning more messages than this would keep a lane from its other work for over 10 ms or so.
pub(crate) const MOST_MESSAGES: usize = 1 << 13;
/// The fewest slabs worth a turn, since each change of sender risks a pause.
const LEAST_SLABS: u64 = 4;

/// How an exchange is cut and ordered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OrderRules {
    pub(crate) greedy: bool,
    pub(crate) slab: u64,
    /// The most of one block that may go in one turn, unless it all fits in a staging window of twice this.
    pub(crate) per_turn: u64,
}

#[derive(Debug)]
pub(crate) struct SendOrder {
    /// For each node of the group, the steps in which this one sends to it, with the bytes sent by the end of each.
    sends: Vec<Vec<(u32, u64)>>,
    steps: u32,
    /// Staging keeps a rank's blocks within a window of each other, so long ones go through the steps several times.
    rounds: u64,
}

impl SendOrder {
    /// `matrix` is between the group's `nodes`, and `longest` is the longest block in it.
    pub(crate) fn new(
        cache: &mut Cache,
        matrix: &Matrix,
        longest: u64,
        rules: OrderRules,
        (here, nodes): (Node, usize),
    ) -> SendOrder {
        let rounds = if longest <= 2 * rules.per_turn { 1 } else { longest.div_ceil(rules.per_turn) };
        let quantum = rounds.saturating_mul(LEAST_SLABS * rules.slab);
        let steps = cache.steps(matrix, if rules.greedy { Method::Greedy } else { Method::Split { quantum } });
        let mut sends = vec![Vec::<(u32, u64)>::new(); nodes];
        for (step, pieces) in (0..).zip(steps.iter()) {
            for piece in pieces.iter().filter(|piece| piece.from == here.0) {
                let sends_to = &mut sends[piece.to as usize];
                sends_to.push((step, sends_to.last().map_or(0, |&(_, sent)| sent) + piece.length));
            }
        }
        SendOrder { sends, steps: steps.len() as u32, rounds }
    }

    /// The turn of one of the `slabs` of a message for `to`. All of a pair's messages are cut in the same proportions.
    pub(crate) fn turn(&self, to: Node, slab: u32, slabs: u32) -> u32 {
        let sends_to = &self.sends[to.index()];
        let Some(&(_, total)) = sends_to.last() else { return 0 };
        // The middle of the slab, in halves of a slab, so that rounding favours neither step.
        let (position, round) = ((2 * u128::from(slab) + 1) * u128::from(self.rounds), 2 * u128::from(slabs));
        let offset = position % round * u128::from(total) / round;
        let (step, _) = sends_to[sends_to.partition_point(|&(_, sent)| u128::from(sent) <= offset)];
        u32::try_from(position / round * u128::from(self.steps) + u128::from(step)).unwrap_or(u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use muster_schedule::exchange::Message;

    use super::*;

    const SLAB: u64 = 1 << 10;

    /// The slabs that each pair moves in each turn, when `length` gives the pairs' slabs.
    fn turns(nodes: u32, per_turn: u64, length: impl Fn(u32, u32) -> u32) -> Vec<Vec<(u32, u32)>> {
        let pairs: Vec<_> = (0..nodes).flat_map(|from| (0..nodes).map(move |to| (from, to))).collect();
        let message = |&(from, to): &(u32, u32)| Message { from, to, length: u64::from(length(from, to)) * SLAB };
        let matrix = Matrix::new(pairs.iter().map(message));
        let longest = matrix.messages().iter().map(|message| message.length).max().unwrap();
        let (rules, mut turns) = (OrderRules { greedy: false, slab: SLAB, per_turn: per_turn * SLAB }, Vec::new());
        for (from, to) in pairs {
            let order = SendOrder::new(&mut Cache::default(), &matrix, longest, rules, (Node(from), nodes as usize));
            let of_slabs: Vec<_> =
                (0..length(from, to)).map(|slab| order.turn(Node(to), slab, length(from, to)) as usize).collect();
            assert!(of_slabs.is_sorted());
            for turn in of_slabs {
                turns.resize(turns.len().max(turn + 1), Vec::new());
                turns[turn].push((from, to));
            }
        }
        turns
    }

    #[test]
    fn no_node_has_two_partners_in_a_turn_and_the_turns_cost_the_busiest_port() {
        let length = |from, to| if from == to { 0 } else { 16 * ((from * 7 + to * 3) % 4) };
        let load =
            |node, sends| (0..6).map(|other| if sends { length(node, other) } else { length(other, node) }).sum();
        let busiest: u32 = (0..6).flat_map(|node| [load(node, true), load(node, false)]).max().unwrap();
        for per_turn in [1000, 12] {
            let mut cost = 0;
            for turn in turns(6, per_turn, length) {
                assert!(turn.iter().all(|a| turn.iter().all(|b| (a.0 == b.0) == (a.1 == b.1))), "{turn:?}");
                let longest = turn.chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap_or(0);
                assert!(longest as u64 <= per_turn);
                cost += longest as u32;
            }
            assert_eq!(cost, busiest);
        }
    }
}
