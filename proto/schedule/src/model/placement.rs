//! Which of a group's ranks share a node, and which of its nodes share an uplink.

use std::{collections::HashMap, hash::Hash};

use muster_api::{Location, Node, Rank};

use crate::topology::domain::Domain;

/// A group's ranks and nodes. Nodes are numbered in the order of their lowest ranks, except that those of one zone or
/// rack stay together. So the first rank is on node 0, and the names of locations play no part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    node_of: Vec<Node>,
    ranks_of: Vec<Vec<Rank>>,
    network: Option<Domain>,
}

impl Placement {
    /// Takes a label for each rank in turn; ranks with equal labels share a node. All nodes are in one rack.
    pub fn new<L: Eq + Hash>(labels: impl IntoIterator<Item = L>) -> Self {
        let ranks_of = grouped((0..).map(Rank).zip(labels)).into_iter().map(|(_, ranks)| ranks);
        Placement::of(ranks_of.collect(), None)
    }

    /// As [`Placement::new`], where each label has a location. Nodes whose locations end at the same place share a rack.
    pub fn located<'a, L: Eq + Hash + Copy>(
        labels: impl IntoIterator<Item = L>,
        location: impl Fn(L) -> &'a Location,
    ) -> Self {
        let nodes = grouped((0..).map(Rank).zip(labels)).into_iter().map(|(label, ranks)| (location(label), ranks));
        let mut ranks_of = Vec::new();
        let network = arrange(nodes.collect(), 0, &mut ranks_of);
        Placement::of(ranks_of, Some(network).filter(|network| !network.is_rack()))
    }

    fn of(ranks_of: Vec<Vec<Rank>>, network: Option<Domain>) -> Self {
        let mut node_of = vec![Node(0); ranks_of.iter().map(Vec::len).sum()];
        for (node, ranks) in (0..).map(Node).zip(&ranks_of) {
            ranks.iter().for_each(|rank| node_of[rank.index()] = node);
        }
        Placement { node_of, ranks_of, network }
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

    /// The nodes in the order of their ranks. One whose ranks are not consecutive comes several times.
    pub(crate) fn in_rank_order(&self) -> impl Iterator<Item = Node> {
        self.node_of.chunk_by(|a, b| a == b).map(|run| run[0])
    }

    /// The zones and racks, unless all nodes are in one.
    pub(crate) fn network(&self) -> Option<&Domain> {
        self.network.as_ref()
    }
}

/// The items that have each key, with the keys in the order in which they first come.
fn grouped<T, K: Eq + Hash>(items: impl Iterator<Item = (T, K)>) -> Vec<(K, Vec<T>)> {
    let mut groups = HashMap::new();
    for (item, key) in items {
        let place = groups.len();
        groups.entry(key).or_insert_with(|| (place, Vec::new())).1.push(item);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_unstable_by_key(|(_, (place, _))| *place);
    groups.into_iter().map(|(key, (_, items))| (key, items)).collect()
}

/// Numbers nodes whose locations agree above `level`, by adding their ranks to `ranks_of`.
fn arrange(nodes: Vec<(&Location, Vec<Rank>)>, level: usize, ranks_of: &mut Vec<Vec<Rank>>) -> Domain {
    let first = ranks_of.len() as u32;
    let mut groups = grouped(nodes.into_iter().map(|(location, ranks)| ((location, ranks), location.level(level))));
    let children = match &mut groups[..] {
        [(Some(_), all)] => return arrange(std::mem::take(all), level + 1, ranks_of),
        [(None, all)] => {
            ranks_of.extend(all.drain(..).map(|(_, ranks)| ranks));
            (first..ranks_of.len() as u32).map(|node| Domain { nodes: node..node + 1, children: Vec::new() }).collect()
        }
        _ => groups.into_iter().map(|(_, group)| arrange(group, level + 1, ranks_of)).collect(),
    };
    Domain { nodes: first..ranks_of.len() as u32, children }
}
