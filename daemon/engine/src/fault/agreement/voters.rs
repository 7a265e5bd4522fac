//! Whom an agreement is among, and how many of them it takes.

use muster_api::{GroupId, Node, Rank};

use crate::{
    fault::members::{Members, Presence},
    flow::Outbox,
    layout::Layout,
};

/// Ranks are numbered in the job, here and in all of an agreement.
pub(crate) struct Voters<'a> {
    pub(crate) id: GroupId,
    /// A node votes even on a group that it has not formed.
    pub(crate) group: Option<(&'a Layout, &'a Members)>,
    /// Of each of the job's ranks.
    pub(crate) presence: &'a [Presence],
    /// For each of the job's nodes, whether it has said that it takes no more part, and has handed over what it knew.
    pub(crate) retired: &'a [bool],
    pub(crate) outbox: &'a mut Outbox,
}

impl Voters<'_> {
    /// The group's nodes that have not retired.
    pub(super) fn nodes(&self, layout: &Layout) -> impl Iterator<Item = Node> {
        layout.nodes.iter().copied().filter(|node| !self.retired[node.index()])
    }

    pub(super) fn is_lost(&self, node: Node) -> bool {
        self.outbox.why_lost(node).is_some()
    }

    pub(super) fn reachable(&self, layout: &Layout) -> Vec<Node> {
        self.nodes(layout).filter(|&node| !self.is_lost(node)).collect()
    }

    /// The job's nodes that this one has lost.
    pub(super) fn lost(&self) -> Vec<u32> {
        self.outbox.nodes().filter(|&node| self.is_lost(node)).map(|node| node.0).collect()
    }

    /// Whether `some` are a majority of the nodes that have not retired, or exactly half with the first among them.
    ///
    /// Nodes may differ in whom they know to have retired. Two of their quorums still overlap, unless one holds a node
    /// that has handed its promise and its accepted value to the other's proposer.
    pub(super) fn is_quorum(&self, layout: &Layout, some: &[Node]) -> bool {
        let twice = 2 * some.iter().filter(|node| !self.retired[node.index()]).count();
        let all = self.nodes(layout).count();
        twice > all || twice == all && self.nodes(layout).next().is_some_and(|first| some.contains(&first))
    }

    pub(super) fn is_in_job(&self, rank: u32) -> bool {
        self.presence.get(rank as usize) == Some(&Presence::Here)
    }

    /// Whether a rank of this node may still vote.
    pub(super) fn may_vote(&self, rank: u32) -> bool {
        let is_member = |(layout, members): (&Layout, &Members)| {
            let local = layout.local_members.get(&Rank(rank));
            local.is_some_and(|&local| members.presence(layout.local_ranks()[local]) == Presence::Here)
        };
        self.is_in_job(rank) && self.group.is_none_or(is_member)
    }
}
