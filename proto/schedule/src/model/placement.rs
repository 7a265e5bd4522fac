//! Which of a group's ranks share a node.

use std::{collections::HashMap, hash::Hash};

use muster_api::{Node, Rank};

/// A group's ranks and nodes. Nodes are numbered in the order of their lowest ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    node_of: Vec<Node>,
    ranks_of: Vec<Vec<Rank>>,
}

impl Placement {
    /// Takes a label for each rank in turn; ranks with equal labels share a node.
    pub fn new<L: Eq + Hash>(labels: impl IntoIterator<Item = L>) -> Self {
        let mut placement = Placement { node_of: Vec::new(), ranks_of: Vec::new() };
        let mut nodes = HashMap::new();
        for (rank, label) in (0..).zip(labels) {
            let node = *nodes.entry(label).or_insert_with(|| {
                placement.ranks_of.push(Vec::new());
                Node(placement.nodes() - 1)
            });
            placement.node_of.push(node);
            placement.ranks_of[node.index()].push(Rank(rank));
        }
        placement
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.node_of.len() as u32
    }

    /// The number of nodes.
    pub fn nodes(&self) -> u32 {
        self.ranks_of.len() as u32
    }

    /// Where `rank` is.
    pub fn node_of(&self, rank: Rank) -> Node {
        self.node_of[rank.index()]
    }

    /// The ranks on `node`, in order.
    pub fn ranks_of(&self, node: Node) -> &[Rank] {
        &self.ranks_of[node.index()]
    }
}
