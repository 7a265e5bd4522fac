//! A block goes down a tree of nodes, or up it.

use muster_api::Node;

use crate::algorithms::{Builder, Load, Shape};
use crate::model::{Part, Value};
use crate::topology::{
    alpha::{Alpha, Lag},
    domain::{Domain, UplinkLoad},
    double,
    nested::Nested,
    spanning::Spanning,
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

    fn within(b: &Builder, tree: &Spanning) -> TreeNeighbours {
        let (parent, children) = tree.family(b.node.0);
        TreeNeighbours { parent: parent.map(Node), children: children.into_iter().map(Node).collect() }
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

/// How a tree is laid over the nodes. Where they are in several racks, it enters each rack and each zone once.
#[derive(Clone, Copy)]
pub(crate) enum Form<'a> {
    Plain(Tree),
    Alpha(Lag),
    /// A tree for each axis, rows first. Racks are taken for rows.
    Mesh(&'a [Tree]),
}

impl Form<'_> {
    fn family(self, place: u32, places: u32) -> Family {
        match self {
            Form::Plain(tree) => tree.family(place, places),
            Form::Alpha(lag) => Alpha::new(lag, places).family(place),
            Form::Mesh(trees) => Nested::new(places, trees.iter()).family(place, places),
        }
    }

    fn spanning(self, network: &Domain, root: Node, only: Option<u32>) -> Spanning {
        match self {
            Form::Plain(Tree::Chain) => Spanning::chain(network, root.0),
            Form::Mesh(trees) => Spanning::by_levels(network, root.0, only, &|level, place, places| {
                trees[level.min(trees.len() - 1)].family(place, places)
            }),
            _ => Spanning::by_levels(network, root.0, only, &|_, place, places| self.family(place, places)),
        }
    }

    pub(crate) fn neighbours(self, b: &Builder) -> [TreeNeighbours; 1] {
        [match b.placement.network() {
            Some(network) => TreeNeighbours::within(b, &self.spanning(network, b.root_node(), Some(b.node.0))),
            None => TreeNeighbours::new(b, |place, places| self.family(place, places)),
        }]
    }

    pub(crate) fn outline(self, shape: &Shape) -> Outline {
        match (shape.network(), self) {
            (Some(network), _) => self.spanning(network, shape.root, None).outline(network),
            (None, Form::Plain(tree)) => tree.outline(shape.nodes),
            (None, Form::Alpha(lag)) => Alpha::new(lag, shape.nodes).outline(),
            (None, Form::Mesh(trees)) => Nested::new(shape.nodes, trees.iter()).outline(),
        }
    }
}

/// Every node is a child of the root's, wherever it is.
pub(crate) fn flat(b: &Builder) -> [TreeNeighbours; 1] {
    [TreeNeighbours::new(b, |place, places| Tree::Flat.family(place, places))]
}

pub(crate) fn double(b: &Builder) -> [TreeNeighbours; 2] {
    match b.placement.network() {
        Some(network) => [false, true].map(|reversed| {
            TreeNeighbours::within(b, &Spanning::double(network, b.root_node().0, Some(b.node.0), reversed))
        }),
        None => [TreeNeighbours::new(b, double::in_order), TreeNeighbours::new(b, double::rotated)],
    }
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
            uplinks: self.uplinks,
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
    let (depth, crossings) = shape.network().map_or((shape.log_ceil(), 0.0), |network| {
        let [a, b] =
            [false, true].map(|reversed| Spanning::double(network, shape.root.0, None, reversed).outline(network));
        let crossings = |outline: Outline| outline.uplinks.unwrap_or_default().crossings;
        (a.depth.max(b.depth), crossings(a).max(crossings(b)))
    });
    Load {
        rounds: depth,
        writes: shape.peers.min(4.0),
        parts: 2.0,
        wire: shape.crosses(),
        fill: 2.0 * (depth - shape.crosses()),
        contended: true,
        messages: Some(2.0 * shape.peers),
        uplinks: Some(UplinkLoad { wire: 1.0, crossings }),
        ..Load::NONE
    }
}
