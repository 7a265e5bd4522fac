//! What an engine tells a person who asks. No operation passes through here. Ranks are numbered in the job.

use std::time::Instant;

use muster_api::{ANY, Error, GroupId, Kind, Node, Rank, Signature, link::GroupReport, v1::OperationStatus};

use crate::{Engine, group::state::Group};

impl Engine {
    /// Whether some rank of this node has its place in the group still.
    pub fn is_held(&self, id: GroupId) -> bool {
        self.groups.get(&id).is_some_and(|group| group.locals.iter().any(|local| !local.freed))
    }

    /// Whether `node` is within reach, and has a rank that has not gone.
    pub fn is_inhabited(&self, node: Node) -> bool {
        self.inhabited_nodes().any(|inhabited| inhabited == node)
    }

    /// The bytes that came on credit and are still here, beside what the early budget has paid for.
    pub fn credit_in_use(&self) -> u64 {
        self.flow.credit_in_use()
    }

    /// This node's ranks that have called a collective and have no answer yet, once for each such call.
    pub fn waiters(&self) -> impl Iterator<Item = (GroupId, Rank)> {
        let collectives = self.operations.iter().filter(|(_, operation)| operation.key.source.is_none());
        collectives.flat_map(|(_, operation)| {
            let group = self.groups.get(&operation.group);
            operation.plan.shares.iter().zip(&operation.callers).filter_map(move |(share, caller)| {
                caller.as_ref()?.ticket?;
                Some((operation.group, group?.members[share.rank.index()]))
            })
        })
    }

    /// What has not finished on this node. Of a collective's absent ranks it knows only this node's.
    pub fn pending(&self, now: Instant) -> Vec<OperationStatus> {
        let describe = |group: GroupId, sequence, kind: Kind, since, rank: Option<u32>, absent| OperationStatus {
            group: group.0,
            sequence,
            kind: kind as i32,
            waited_ms: now.saturating_duration_since(since).as_millis() as u64,
            absent,
            rank,
        };
        let mut list = Vec::new();
        for (&id, group) in &self.groups {
            let in_job = |member: Rank| group.members[member.index()].0;
            for operation in group.operations.values().map(|handle| &self.operations[handle.index]) {
                let (key, kind) = (operation.key, operation.signature.kind);
                let late = operation.plan.shares.iter().zip(&operation.callers).filter(|(_, caller)| caller.is_none());
                let absent = late.map(|(share, _)| in_job(share.rank)).collect();
                list.push(describe(id, key.sequence, kind, operation.started, key.source.map(in_job), absent));
            }
            for (&member, local) in group.map.local_ranks().iter().zip(&group.locals) {
                for (place, receive) in (0..).zip(&local.receives) {
                    let source = Some(receive.request.signature.root).filter(|source| source.0 != ANY);
                    let absent = source.map(in_job).into_iter().collect();
                    list.push(describe(id, place, Kind::Recv, receive.since, Some(in_job(member)), absent));
                }
            }
        }
        list
    }

    /// A group's members, and how many collectives each of this node's has called.
    pub fn report(&self, id: GroupId) -> Option<GroupReport> {
        let group = self.groups.get(&id)?;
        let calls = group.local_members.iter().map(|(rank, &local)| (rank.0, group.locals[local].collectives));
        let members = group.members.iter().map(|rank| rank.0).collect();
        Some(GroupReport { group: id.0, members, calls: calls.collect(), ..GroupReport::default() })
    }

    /// A group that has failed with `error`, and which of its `most` last collectives have ended, oldest first.
    pub fn trace(&self, error: &Error, most: u64) -> Option<(GroupId, Vec<(u64, Signature)>)> {
        let has_met = |group: &Group| {
            group.total.as_ref() == Some(error) || group.failure.as_ref().is_some_and(|known| known.error == *error)
        };
        // A death fails all of a rank's groups alike. The busiest tells the most.
        let failed = self.groups.iter().filter(|(_, group)| has_met(group));
        let called = |group: &Group| group.locals.iter().map(|local| local.collectives).max().unwrap_or(0);
        let (&id, group) = failed.max_by_key(|(_, group)| called(group))?;
        let recent = called(group).saturating_sub(most)..=called(group);
        Some((id, recent.filter_map(|sequence| Some((sequence, group.recall(sequence)?.0))).collect()))
    }
}
