//! Pieces go round a ring of racks and round a ring in each rack, at as many levels as the network has.
//!
//! In each domain one node, its agent, stands for a piece's owner. Only agents pass the piece between domains, so it
//! crosses no uplink twice, and the nodes of a domain share that work evenly.

use std::mem;

use muster_api::Node;

use super::{Held, Owners, Piece};
use crate::algorithms::{Builder, Load, Shape};
use crate::model::Value;
use crate::topology::domain::{Domain, UplinkLoad};

/// The pieces of each owner, with the values that are left to combine for them.
type Partials = Vec<Vec<(Piece, Vec<Value>)>>;

/// The ring among the children of one of this node's domains.
struct Ring<'a> {
    domain: &'a Domain,
    /// From this node's on.
    children: Vec<&'a Domain>,
    /// For each child, the owners whose agent in the domain is there, and whose agent in this node's child is this node.
    /// Each comes with the former.
    owners: Vec<Vec<(u32, Node)>>,
}

impl Ring<'_> {
    /// The node that stands for `agent` in the child so many places ahead.
    fn agent(&self, ahead: usize, agent: u32) -> Node {
        let (child, size) = (self.children[ahead], self.domain.size());
        let past_child = (agent + size - child.nodes.end) % size;
        Node(if child.nodes.contains(&agent) { agent } else { child.nodes.start + past_child % child.size() })
    }

    /// Sends the partial results for the child `ahead` to the next child.
    fn send_partials(&self, b: &mut Builder, ahead: usize, partials: &mut Partials) {
        for &(agent, owner) in &self.owners[ahead] {
            for (_, inputs) in &mut partials[owner.index()] {
                *inputs = vec![b.combine(mem::take(inputs))];
                b.send(self.agent(1, agent), inputs[0]);
            }
        }
    }

    fn receive_partials(&self, b: &mut Builder, ahead: usize, partials: &mut Partials) {
        for &(agent, owner) in &self.owners[ahead] {
            for (piece, inputs) in &mut partials[owner.index()] {
                inputs.push(b.recv(self.agent(self.children.len() - 1, agent), piece.part));
            }
        }
    }
}

/// This node's rings, from the top down.
pub(crate) struct Hierarchy<'a> {
    rings: Vec<Ring<'a>>,
    owners: Owners,
}

impl<'a> Hierarchy<'a> {
    pub(crate) fn new(network: &'a Domain, node: Node, owners: Owners) -> Self {
        // The owners that each node stands for, in the domain that has been reached.
        let mut stands_for: Vec<Vec<Node>> = network.nodes.clone().map(|owner| vec![Node(owner)]).collect();
        let rings = network.path(node.0).map(|domain| {
            let mut ring = Ring { domain, children: domain.children_from(node.0), owners: Vec::new() };
            let mut inner = vec![Vec::new(); stands_for.len()];
            for child in ring.children.clone() {
                let mut ours = Vec::new();
                for agent in child.nodes.clone() {
                    let (owners, deputy) = (&stands_for[agent as usize], ring.agent(0, agent));
                    inner[deputy.index()].extend(owners);
                    ours.extend(owners.iter().filter(|_| deputy == node).map(|&owner| (agent, owner)));
                }
                ring.owners.push(ours);
            }
            stands_for = inner;
            ring
        });
        Hierarchy { rings: rings.collect(), owners }
    }

    /// Each piece starts on its owner and reaches every node. Returns all pieces.
    pub(crate) fn spread(&self, b: &mut Builder, own: Held) -> Held {
        let mut held = vec![Held::new(); b.nodes as usize];
        held[b.node.index()] = own;
        self.spread_below(b, 0, held)
    }

    /// Completes each piece on its owner.
    pub(crate) fn reduce(&self, b: &mut Builder) -> Held {
        let own = self.collect_below(b, 0).swap_remove(b.node.index());
        own.into_iter().map(|(piece, inputs)| (piece, b.complete(inputs))).collect()
    }

    /// Completes each piece on all nodes.
    pub(crate) fn allreduce(&self, b: &mut Builder) -> Held {
        let top = &self.rings[0];
        let [ours, theirs] = top.children[..] else {
            let own = self.reduce(b);
            return self.spread(b, own);
        };
        // Two domains swap their partial results and both complete them, which saves the way back.
        let order = if ours.nodes.start < theirs.nodes.start { [0, 1] } else { [1, 0] };
        let (mut partials, mut held) = (self.collect_below(b, 1), vec![Held::new(); b.nodes as usize]);
        order.into_iter().for_each(|ahead| top.send_partials(b, ahead, &mut partials));
        order.into_iter().for_each(|ahead| top.receive_partials(b, ahead, &mut partials));
        for &(_, owner) in top.owners.iter().flatten() {
            for (piece, inputs) in &partials[owner.index()] {
                // Both take the same order, to get the same bits.
                held[owner.index()].push((*piece, b.complete(order.map(|ahead| inputs[ahead]).into())));
            }
        }
        self.spread_below(b, 1, held)
    }

    fn spread_below(&self, b: &mut Builder, level: usize, mut held: Vec<Held>) -> Held {
        for ring in &self.rings[level..] {
            let count = ring.children.len();
            for ahead in (1..count).rev() {
                for &(agent, owner) in &ring.owners[(ahead + 1) % count] {
                    held[owner.index()].iter().for_each(|&(_, value)| b.send(ring.agent(1, agent), value));
                }
                for &(agent, owner) in &ring.owners[ahead] {
                    let (pieces, from) = (self.owners.pieces(b.placement, owner), ring.agent(count - 1, agent));
                    held[owner.index()] = pieces.map(|piece| (piece, b.recv(from, piece.part))).collect();
                }
            }
        }
        held.concat()
    }

    fn collect_below(&self, b: &mut Builder, level: usize) -> Partials {
        let read = |owner| {
            let pieces = self.owners.pieces(b.placement, Node(owner));
            pieces.map(|piece| (piece, b.read_all(piece.block, piece.part))).collect()
        };
        let mut partials: Partials = (0..self.rings[0].domain.size()).map(read).collect();
        for ring in self.rings[level..].iter().rev() {
            for ahead in (1..ring.children.len()).rev() {
                ring.send_partials(b, ahead, &mut partials);
                ring.receive_partials(b, ahead - 1, &mut partials);
            }
        }
        partials
    }
}

/// The load of one pass, in which a node owns `owned` blocks at most, in `frames` frames for each block.
pub(crate) fn load(shape: &Shape, network: &Domain, owned: f64, frames: f64) -> Load {
    let [sent, rounds, crossings] = longest(network, [1, 1], shape.nodes).map(f64::from);
    let smallest = network.parts().into_iter().map(Domain::size).min().unwrap_or(0);
    let uplinks = UplinkLoad { wire: owned * f64::from(shape.nodes - smallest), crossings };
    let (wire, writes) = (owned * sent, 2.0 * rounds);
    Load { rounds, writes, frames: 2.0 * wire * frames, wire, uplinks: Some(uplinks), ..Load::NONE }
}

/// From a domain down: the most owners whose pieces a node sends or receives, the rounds, and those between racks. Each
/// of the domain's nodes stands for `fewest` to `most` of all `nodes`.
fn longest(domain: &Domain, [fewest, most]: [u32; 2], nodes: u32) -> [u32; 3] {
    let (size, rounds) = (domain.size(), domain.children.len() as u32 - 1);
    if domain.is_rack() {
        return [(most * rounds).min(nodes - fewest), rounds, 0];
    }
    let passed = size - domain.children.iter().map(Domain::size).min().unwrap_or(0);
    let each = domain.children.iter().map(|child| {
        let shares = [fewest * (size / child.size()), nodes.min(most * size.div_ceil(child.size()))];
        let [sent, below, crossings] = longest(child, shares, nodes);
        [sent + most * passed.div_ceil(child.size()), below + rounds, crossings + rounds]
    });
    each.fold([0; 3], |a, b| [0, 1, 2].map(|figure| a[figure].max(b[figure])))
}
