//! Where a group's ranks are.

use std::sync::Arc;

use muster_api::{Node, Rank};
use muster_schedule::{Placement, Table};
use rustc_hash::FxHashMap;

/// What never changes in a group. Ranks are numbered in the group, and nodes in the job, unless it says otherwise.
#[derive(Debug)]
pub(crate) struct Layout {
    /// The members, numbered in the job.
    pub(crate) members: Vec<Rank>,
    pub(crate) placement: Placement,
    /// The job's number for each of the group's nodes.
    pub(crate) nodes: Vec<Node>,
    /// This node, numbered in the group.
    pub(crate) here: Node,
    /// What the group chooses algorithms by.
    pub(crate) table: Arc<Table>,
    /// For each of this node's members, by its number in the job, its place among them.
    pub(crate) local_members: FxHashMap<Rank, usize>,
}

impl Layout {
    /// `node_of` is the node of each of the job's ranks. Some member is on `here`.
    pub(crate) fn new(members: Vec<Rank>, node_of: &[Node], here: Node, table: Arc<Table>) -> Self {
        let placement = table.place(members.iter().map(|member| node_of[member.index()]));
        let node = |node| node_of[members[placement.ranks_of(Node(node))[0].index()].index()];
        let nodes: Vec<Node> = (0..placement.nodes()).map(node).collect();
        let here = Node(nodes.iter().position(|&node| node == here).unwrap_or_default() as u32);
        let local_members = placement.ranks_of(here).iter().map(|rank| members[rank.index()]).zip(0..).collect();
        Layout { members, placement, nodes, here, table, local_members }
    }

    pub(crate) fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// Where `rank` is.
    pub(crate) fn node_of(&self, rank: Rank) -> Node {
        self.nodes[self.placement.node_of(rank).index()]
    }

    pub(crate) fn local_ranks(&self) -> &[Rank] {
        self.placement.ranks_of(self.here)
    }

    /// The place of `rank` among this node's ranks, if it is here.
    pub(crate) fn local(&self, rank: Rank) -> Option<usize> {
        self.local_ranks().binary_search(&rank).ok()
    }

    /// The group's ranks on a node.
    pub(crate) fn ranks_on(&self, node: Node) -> &[Rank] {
        self.place_of(node).map_or(&[], |place| self.placement.ranks_of(place))
    }

    /// The group's number for a node.
    pub(crate) fn place_of(&self, node: Node) -> Option<Node> {
        self.nodes.iter().position(|&other| other == node).map(|place| Node(place as u32))
    }

    /// The group's other nodes.
    pub(crate) fn others(&self) -> impl Iterator<Item = Node> {
        self.nodes.iter().copied().filter(|&node| node != self.nodes[self.here.index()])
    }
}
