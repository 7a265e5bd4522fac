//! What an engine tells whoever asks. No operation passes through here. Ranks are numbered in the job.

use std::time::Instant;

use muster_api::{Error, GroupId, Node, Rank, Signature, link::GroupReport, v1::OperationStatus};

use super::state::Engine;
use crate::group::Group;

impl Engine {
    /// Whether every rank of the job has gone or is out of reach. Until then this node may be
    /// needed, even with no rank of its own: it has a vote in a `shrink`.
    pub fn is_deserted(&self) -> bool {
        self.inhabited_nodes().next().is_none()
    }

    /// Whether `node` is within reach, and has a rank that has not gone.
    pub fn is_inhabited(&self, node: Node) -> bool {
        self.inhabited_nodes().any(|inhabited| inhabited == node)
    }

    /// Whether some rank of this node has its place in the group still.
    pub fn is_held(&self, id: GroupId) -> bool {
        self.groups
            .get(&id)
            .is_some_and(|group| group.layout.local_members.keys().any(|&rank| group.local(rank).is_some()))
    }

    /// How many groups it keeps state for.
    pub fn group_count(&self) -> usize {
        self.groups.len() + self.unformed.len()
    }

    /// The bytes that came on credit and are still here, beside what the early budget has paid for.
    pub fn credit_in_use(&self) -> u64 {
        self.operations.flow.credit.in_use()
    }

    /// This node's ranks that have called a collective and have no answer yet, once for each such call.
    pub fn waiters(&self) -> impl Iterator<Item = (GroupId, Rank)> {
        self.groups.iter().flat_map(|(&id, group)| group.waiters(&self.operations).map(move |rank| (id, rank)))
    }

    /// What has not finished on this node. Of a collective's absent ranks it knows only this node's.
    pub fn pending(&self, now: Instant) -> Vec<OperationStatus> {
        self.groups.values().flat_map(|group| group.pending(&self.operations, now)).collect()
    }

    /// A group's members, and how many collectives each of this node's has called.
    pub fn report(&self, id: GroupId) -> Option<GroupReport> {
        self.groups.get(&id).map(Group::report)
    }

    /// A group that has failed with `error`, and which of its `most` last collectives have ended, oldest first.
    pub fn trace(&self, error: &Error, most: u64) -> Option<(GroupId, Vec<(u64, Signature)>)> {
        // A death fails all of a rank's groups alike. The busiest tells the most.
        let failed = self.groups.iter().filter(|(_, group)| group.failures.include(error));
        failed.max_by_key(|(_, group)| group.called_by_any()).map(|(&id, group)| (id, group.trace(most)))
    }
}
