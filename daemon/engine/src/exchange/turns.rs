//! What the plan of a paced operation says about its turns.

use std::rc::Rc;

use muster_api::{Kind, Node, Signature, max_slab};
use muster_schedule::{
    Choice, Order,
    exchange::{Cache, Matrix, Message},
};

use crate::{
    exchange::send_order::{MOST_MESSAGES, OrderRules, SendOrder},
    operation::plan::{Map, Plan, Planned, WINDOW, Work},
};

/// A switch's queue takes about this much from several senders at once, so it may come unpaced.
const BURST: u64 = 128 << 10;
/// Pacing a shorter message would more than double its packets.
const LEAST_ONE_SHOT: u64 = 2 << 10;
/// Every node tells every other its row, so rows are shared among at most this many.
const MOST_NODES_FOR_ROWS: usize = 256;
/// The slabs in a node's first turn with each peer, while the rows are on their way.
const OPENING: u32 = 2;

#[derive(Debug)]
pub(crate) struct Turns {
    /// The longest message that needs no grant.
    pub(crate) one_shot: u64,
    /// The order, where the signature alone gives the matrix and a rotation will not do.
    pub(crate) order: Option<Rc<SendOrder>>,
    /// How to order the exchange, if its nodes share their rows.
    pub(crate) by_rows: Option<OrderRules>,
    /// For each node of the group, its place in the schedule among the `peers` that this one sends to.
    places: Vec<u32>,
    peers: u32,
    /// The slabs of each message in a turn.
    visit: u32,
}

impl Turns {
    pub(crate) fn new(plan: &Plan, signature: &Signature, map: &Map, choice: &Choice) -> Turns {
        let nodes = map.nodes.len();
        let ranks_on = |node: u32| map.placement.ranks_of(Node(node)).len() as u64;
        let (mut places, mut peers) = (vec![u32::MAX; nodes], 0);
        for step in plan.steps.iter().filter(|step| matches!(step.work, Work::Send { .. })) {
            if places[step.peer.index()] == u32::MAX {
                (places[step.peer.index()], peers) = (peers, peers + 1);
            }
        }
        // Half a staging window, so that an input does not run dry in mid-turn.
        let mut visit = 2 * max_slab(signature.kind, map.placement.size());
        let forwards = |step: &Planned| match step.work {
            Work::Send { value, .. } => matches!(plan.steps[value as usize].work, Work::Recv { .. }),
            _ => false,
        };
        // A broadcast's root forwards nothing, but its receivers do.
        if plan.kernel.is_some() || signature.kind == Kind::Broadcast || plan.steps.iter().any(forwards) {
            // A combine needs a slab from every sender, and a later phase can start only on what has come.
            visit = visit.min(WINDOW / 2 / nodes as u64);
        }
        let fullest = (0..nodes as u32).map(ranks_on).max().unwrap_or(1);
        let one_shot = (BURST / u64::from(map.placement.size()) / fullest).max(LEAST_ONE_SHOT);

        let greedy = choice.order == Order::Greedy;
        let rules =
            (greedy || choice.order == Order::Scheduled).then_some(OrderRules { greedy, slab: plan.slab, visit });
        // Among equal nodes, a rotation is a contention-free schedule already.
        let unequal = fullest * nodes as u64 > u64::from(map.placement.size());
        let known = signature.kind == Kind::Alltoall && (greedy || unequal) && nodes * nodes <= MOST_MESSAGES;
        let order = rules.filter(|_| known).map(|rules| {
            let block = signature.bytes();
            let pairs = (0..nodes as u32).flat_map(|from| (0..nodes as u32).map(move |to| (from, to)));
            let message = |(from, to)| Message { from, to, length: block * ranks_on(from) * ranks_on(to) };
            let matrix = Matrix::new(pairs.filter(|(from, to)| from != to).map(message));
            Rc::new(SendOrder::new(&mut Cache::default(), &matrix, block, rules, (map.here, nodes)))
        });
        let by_rows = rules.filter(|_| signature.kind == Kind::Alltoallv && nodes <= MOST_NODES_FOR_ROWS);
        Turns { one_shot, order, by_rows, places, peers, visit: (visit / plan.slab).max(1) as u32 }
    }

    /// The turn of a slab for `to`, when peers are visited in the schedule's order. `expectant` is for a node
    /// that may soon know better.
    pub(crate) fn in_rotation(&self, to: Node, slab: u32, expectant: bool) -> u32 {
        let round = slab / self.visit + u32::from(expectant && slab >= OPENING);
        round.saturating_mul(self.peers).saturating_add(self.places[to.index()])
    }
}
