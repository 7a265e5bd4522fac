//! A block goes down a tree of nodes, or up it.

use muster_api::Node;

use crate::algorithms::{Builder, Load, Shape};
use crate::model::{Part, Value};
use crate::topology::{
    alpha::Alpha,
    double,
    nested::Nested,
    tree::{Family, Outline, Tree},
};

/// A node's neighbours in a tree.
pub(crate) struct TreeNeighbours {
    parent: Option<Node>,
    children: Vec<Node>,
}

impl TreeNeighbours {
    /// Lays a tree over the nodes, from the root's on. `family` takes a place and the number of places.
    fn new(b: &Builder, family: impl FnOnce(u32, u32) -> Family) -> TreeNeighbours {
        let root = b.root_node();
        let node_at = |place: u32| Node((root.0 + place) % b.nodes);
        let (parent, children) = family(b.behind(root.0).0, b.nodes);
        TreeNeighbours {
            parent: (b.node != root).then(|| node_at(parent)),
            children: children.into_iter().map(node_at).collect(),
        }
    }

    /// Combines a part on its way up, and returns the result on the root's node.
    pub(crate) fn up(&self, b: &mut Builder, part: Part) -> Option<Value> {
        let mut inputs = b.read_all(0, part);
        // The shallowest subtree is ready first, so it is granted first.
        inputs.extend(self.children.iter().rev().map(|&child| b.recv(child, part)));
        let Some(parent) = self.parent else { return Some(b.complete(inputs)) };
        let partial = b.combine(inputs);
        b.send(parent, partial);
        None
    }

    /// Passes a part down to all outputs: `result` if there is one, or else the root's input.
    pub(crate) fn down(&self, b: &mut Builder, part: Part, result: Option<Value>) {
        let value = match self.parent {
            Some(parent) => b.recv(parent, part),
            None => result.unwrap_or_else(|| b.read(b.signature.root, 0, part)),
        };
        self.children.iter().for_each(|&child| b.send(child, value));
        b.write_all(0, value);
    }
}

pub(crate) fn plain(b: &Builder, tree: Tree) -> [TreeNeighbours; 1] {
    [TreeNeighbours::new(b, |place, places| tree.family(place, places))]
}

pub(crate) fn alpha(b: &Builder) -> [TreeNeighbours; 1] {
    [TreeNeighbours::new(b, |place, places| Alpha::new(b.lag, places).family(place))]
}

pub(crate) fn nested(b: &Builder, trees: &Nested) -> [TreeNeighbours; 1] {
    [TreeNeighbours::new(b, |place, places| trees.family(place, places))]
}

pub(crate) fn double(b: &Builder) -> [TreeNeighbours; 2] {
    [TreeNeighbours::new(b, double::in_order), TreeNeighbours::new(b, double::turned)]
}

/// Each of the trees carries an equal part of the block.
fn with_parts(trees: &[TreeNeighbours]) -> impl Iterator<Item = (&TreeNeighbours, Part)> {
    trees.iter().zip((0..).map(|index| Part { index, of: trees.len() as u32 }))
}

pub(crate) fn broadcast(b: &mut Builder, trees: &[TreeNeighbours]) {
    if b.placement.size() > 1 {
        with_parts(trees).for_each(|(neighbours, part)| neighbours.down(b, part, None));
    }
}

pub(crate) fn reduce(b: &mut Builder, trees: &[TreeNeighbours]) {
    for (neighbours, part) in with_parts(trees) {
        if let Some(result) = neighbours.up(b, part) {
            b.write(b.signature.root, 0, result);
        }
    }
}

pub(crate) fn allreduce(b: &mut Builder, trees: &[TreeNeighbours]) {
    let results: Vec<_> = with_parts(trees).map(|(neighbours, part)| neighbours.up(b, part)).collect();
    with_parts(trees).zip(results).for_each(|((neighbours, part), result)| neighbours.down(b, part, result));
}

impl Outline {
    pub(crate) fn broadcast(self, shape: &Shape) -> Load {
        Load {
            rounds: self.depth,
            writes: self.neighbours,
            wire: self.children,
            fill: self.fill,
            messages: Some(shape.peers),
            ..Load::NONE
        }
    }

    pub(crate) fn reduce(self, shape: &Shape) -> Load {
        let incast = if self.children > 1.0 { self.children } else { 0.0 };
        Load { combined: self.children + shape.most, incast, ..self.broadcast(shape) }
    }
}

/// The load of one pass over the double tree, down or up.
pub(crate) fn double_load(shape: &Shape) -> Load {
    Load {
        rounds: shape.log_ceil(),
        writes: shape.peers.min(4.0),
        parts: 2.0,
        wire: shape.crosses(),
        fill: 2.0 * (shape.log_ceil() - shape.crosses()),
        contended: true,
        messages: Some(2.0 * shape.peers),
        ..Load::NONE
    }
}
