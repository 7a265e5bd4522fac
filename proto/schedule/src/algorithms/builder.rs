//! Writes one node's schedule, step by step.

use muster_api::{Kind, Node, Rank, Signature};
use rustc_hash::FxHashMap;

use super::shape::Phases;
use crate::model::{Arithmetic, Part, Placement, Schedule, Step, Value};
use crate::topology::alpha::Lag;

/// A schedule under construction. Messages are numbered as they are added, so the two ends of a link
/// must add theirs in the same order.
pub(crate) struct Builder<'a> {
    pub signature: &'a Signature,
    pub placement: &'a Placement,
    pub arithmetic: Arithmetic,
    pub phases: Phases,
    pub lag: Lag,
    pub node: Node,
    pub nodes: u32,
    /// This node's ranks, in order.
    pub ranks: &'a [Rank],
    steps: Vec<Step>,
    sent: FxHashMap<Node, u32>,
    received: FxHashMap<Node, u32>,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(
        phases: Phases,
        lag: Lag,
        signature: &'a Signature,
        placement: &'a Placement,
        node: Node,
    ) -> Self {
        Builder {
            signature,
            placement,
            arithmetic: Arithmetic::of(signature),
            phases,
            lag,
            node,
            nodes: placement.nodes(),
            ranks: placement.ranks_of(node),
            steps: Vec::new(),
            sent: FxHashMap::default(),
            received: FxHashMap::default(),
        }
    }

    pub(crate) fn into_schedule(self) -> Schedule {
        Schedule { steps: self.steps }
    }

    pub(crate) fn root_node(&self) -> Node {
        self.placement.node_of(self.signature.root)
    }

    /// The node `distance` places after this one, round the ring.
    pub(crate) fn ahead(&self, distance: u32) -> Node {
        Node((self.node.0 + distance) % self.nodes)
    }

    /// The node `distance` places before this one, at most once round the ring.
    pub(crate) fn behind(&self, distance: u32) -> Node {
        self.ahead(self.nodes - distance)
    }

    /// The other nodes in the order in which to send to them. While all nodes keep this order and
    /// that of [`Builder::sources`], no two send to the same node at once.
    pub(crate) fn destinations(&self) -> impl Iterator<Item = Node> + use<> {
        let (node, nodes) = (self.node.0, self.nodes);
        (1..nodes).map(move |distance| Node((node + distance) % nodes))
    }

    /// The other nodes in the order in which to receive from them.
    pub(crate) fn sources(&self) -> impl Iterator<Item = Node> + use<> {
        let (node, nodes) = (self.node.0, self.nodes);
        (1..nodes).map(move |distance| Node((node + nodes - distance) % nodes))
    }

    fn push(&mut self, step: Step) -> Value {
        self.steps.push(step);
        Value(self.steps.len() as u32 - 1)
    }

    pub(crate) fn read(&mut self, rank: Rank, block: u32, part: Part) -> Value {
        self.push(Step::Read { rank, block, part })
    }

    /// Reads the same part from each of this node's ranks. In the kinds that ranks may run by themselves, it folds
    /// those first if the arithmetic allows, as the ranks would, so that both get the same bits.
    pub(crate) fn read_all(&mut self, block: u32, part: Part) -> Vec<Value> {
        let inputs = self.ranks.iter().map(|&rank| self.read(rank, block, part)).collect();
        let is_symmetric = matches!(self.signature.kind, Kind::Barrier | Kind::Allreduce | Kind::ReduceScatter);
        if is_symmetric && self.nodes > 1 && self.arithmetic.combines_locally() {
            vec![self.combine(inputs)]
        } else {
            inputs
        }
    }

    pub(crate) fn write(&mut self, rank: Rank, block: u32, value: Value) {
        self.push(Step::Write { rank, block, value });
    }

    /// Writes a value to each of this node's ranks that has an output.
    pub(crate) fn write_all(&mut self, block: u32, value: Value) {
        for &rank in self.ranks {
            if self.signature.kind.output_blocks(rank, self.signature.root, self.placement.size()) > 0 {
                self.write(rank, block, value);
            }
        }
    }

    pub(crate) fn send(&mut self, to: Node, value: Value) {
        let message = next_message(&mut self.sent, to);
        self.push(Step::Send { to, message, value });
    }

    pub(crate) fn recv(&mut self, from: Node, part: Part) -> Value {
        let message = next_message(&mut self.received, from);
        self.push(Step::Recv { from, message, part })
    }

    /// A partial result, which takes no step if there is one input.
    pub(crate) fn combine(&mut self, inputs: Vec<Value>) -> Value {
        match inputs[..] {
            [only] => only,
            _ => self.push(Step::Combine { inputs, terms: None }),
        }
    }

    /// A result to which `terms` ranks contributed.
    pub(crate) fn complete_with(&mut self, inputs: Vec<Value>, terms: u32) -> Value {
        self.push(Step::Combine { inputs, terms: Some(terms) })
    }

    /// A result to which all ranks contributed.
    pub(crate) fn complete(&mut self, inputs: Vec<Value>) -> Value {
        match self.signature.kind {
            Kind::Barrier => self.combine(inputs),
            _ => self.complete_with(inputs, self.placement.size()),
        }
    }
}

fn next_message(counts: &mut FxHashMap<Node, u32>, peer: Node) -> u32 {
    let count = counts.entry(peer).or_default();
    *count += 1;
    *count - 1
}
