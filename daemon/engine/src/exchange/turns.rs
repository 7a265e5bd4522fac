//! What the plan of a paced operation says about its turns.

use std::rc::Rc;

use muster_api::{Kind, Node, Signature, max_slab};
use muster_schedule::{
    Choice, Order,
    exchange::{Cache, Matrix, Message},
};

use super::send_order::{MOST_MESSAGES, OrderRules, SendOrder};
use crate::{
    executor::{Program, Work},
    layout::Layout,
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
    per_turn: u32,
}

impl Turns {
    /// `window` is what an operation may have on its way to a node.
    pub(crate) fn new(
        program: &Program,
        signature: &Signature,
        layout: &Layout,
        choice: &Choice,
        window: u64,
    ) -> Turns {
        let nodes = layout.nodes.len();
        let ranks_on = |node: u32| layout.placement.ranks_of(Node(node)).len() as u64;
        let (mut places, mut peers) = (vec![u32::MAX; nodes], 0);
        for send in program.messages.iter().filter(|message| message.value.is_some()) {
            if places[send.peer.index()] == u32::MAX {
                (places[send.peer.index()], peers) = (peers, peers + 1);
            }
        }
        // Half a staging window, so that an input does not run dry in mid-turn.
        let mut per_turn = 2 * max_slab(signature.kind, layout.placement.size());
        let mut sent = program.messages.iter().filter_map(|message| message.value);
        let forwards = sent.any(|value| matches!(program.steps[value as usize].work, Work::Recv { .. }));
        // A broadcast's root forwards nothing, but its receivers do.
        if program.kernel.is_some() || signature.kind == Kind::Broadcast || forwards {
            // A combine needs a slab from every sender, and a later phase can start only on what has come.
            per_turn = per_turn.min(window / 2 / nodes as u64);
        }
        let fullest = (0..nodes as u32).map(ranks_on).max().unwrap_or(1);
        let one_shot = (BURST / u64::from(layout.placement.size()) / fullest).max(LEAST_ONE_SHOT);

        let greedy = choice.order == Order::Greedy;
        let rules =
            (greedy || choice.order == Order::Scheduled).then_some(OrderRules { greedy, slab: program.slab, per_turn });
        // Among equal nodes, a rotation is a contention-free schedule already.
        let unequal = fullest * nodes as u64 > u64::from(layout.placement.size());
        let known = signature.kind == Kind::Alltoall && (greedy || unequal) && nodes * nodes <= MOST_MESSAGES;
        let order = rules.filter(|_| known).map(|rules| {
            let block = signature.bytes();
            let pairs = (0..nodes as u32).flat_map(|from| (0..nodes as u32).map(move |to| (from, to)));
            let message = |(from, to)| Message { from, to, length: block * ranks_on(from) * ranks_on(to) };
            let matrix = Matrix::new(pairs.filter(|(from, to)| from != to).map(message));
            Rc::new(SendOrder::new(&mut Cache::default(), &matrix, block, rules, (layout.here, nodes)))
        });
        let by_rows = rules.filter(|_| signature.kind == Kind::Alltoallv && nodes <= MOST_NODES_FOR_ROWS);
        Turns { one_shot, order, by_rows, places, peers, per_turn: (per_turn / program.slab).max(1) as u32 }
    }

    /// The turn of a slab for `to`, when peers are visited in the schedule's order. `expectant` is for a node
    /// that may soon know better.
    pub(crate) fn in_rotation(&self, to: Node, slab: u32, expectant: bool) -> u32 {
        let round = slab / self.per_turn + u32::from(expectant && slab >= OPENING);
        round.saturating_mul(self.peers).saturating_add(self.places[to.index()])
    }
}
