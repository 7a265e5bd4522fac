//! Makes one view of a job from its nodes' reports, in which no number is trusted.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
};

use muster_api::{
    Node,
    link::{GroupReport, Report},
    v1::{JobStatus, LateRank, OperationStatus, SilentNode},
};
use muster_engine::TICK;

use crate::{lane::MOST_PENDING, net::transport::PeerId};

const MOST_LATE: usize = 16;

/// Fills in `status` for a job whose ranks are on `nodes`.
pub(super) fn merge(
    mut status: JobStatus,
    nodes: &[Node],
    addresses: &[Option<PeerId>],
    reports: Vec<(Node, Report)>,
) -> JobStatus {
    let answered: HashSet<Node> = reports.iter().map(|&(node, _)| node).collect();
    let mut silent = BTreeMap::<Node, Vec<u32>>::new();
    for (rank, node) in (0..).zip(nodes).filter(|(_, node)| !answered.contains(node)) {
        silent.entry(*node).or_default().push(rank);
    }
    let address = |node: Node| addresses[node.index()].map(|address| address.to_string()).unwrap_or_default();
    status.silent = silent.into_iter().map(|(node, ranks)| SilentNode { address: address(node), ranks }).collect();

    let mut groups = BTreeMap::<u64, GroupReport>::new();
    for part in reports.into_iter().flat_map(|(_, report)| report.groups) {
        let group = groups.entry(part.group).or_default();
        group.members = part.members;
        group.on_board = part.on_board;
        group.calls.extend(part.calls);
        group.waited_ms.extend(part.waited_ms);
        group.pending.extend(part.pending);
    }
    let mut late = BTreeMap::<u32, u64>::new();
    for group in groups.values_mut() {
        // Nothing is known of a silent node's ranks, so they are not accused.
        group.members.retain(|&rank| nodes.get(rank as usize).is_some_and(|node| answered.contains(node)));
        status.pending.extend(pending(group));
        for (rank, lag) in lags(&group.members, &group.waited_ms) {
            late.entry(rank).and_modify(|sum| *sum = sum.saturating_add(lag)).or_insert(lag);
        }
    }
    status.late = late.into_iter().map(|(rank, late_ms)| LateRank { rank, late_ms }).collect();
    status.late.sort_by_key(|rank| Reverse(rank.late_ms));
    status.late.truncate(MOST_LATE);
    status
}

/// Each of a group's operations once, however many nodes have it.
fn pending(group: &GroupReport) -> Vec<OperationStatus> {
    let mut operations = BTreeMap::new();
    for seen in &group.pending {
        let key = (seen.rank.map(|rank| (rank, seen.kind)), seen.sequence);
        let operation = operations.entry(key).or_insert_with(|| seen.clone());
        operation.waited_ms = operation.waited_ms.max(seen.waited_ms);
        // Only the receiver's node knows that a send lacks its receive.
        if operation.absent.is_empty() {
            operation.absent.clone_from(&seen.absent);
        }
    }
    let mut operations: Vec<_> = operations.into_values().take(MOST_PENDING).collect();
    for operation in &mut operations {
        if operation.rank.is_none() && !group.on_board {
            // A rank whose node has not formed the group has no count.
            let is_absent = |rank: &u32| group.calls.get(rank).is_none_or(|&calls| calls <= operation.sequence);
            operation.absent = group.members.iter().copied().filter(is_absent).collect();
        }
        operation.absent.sort_unstable();
    }
    operations
}

/// The members that wait less than the one that waits most, and by how many milliseconds.
fn lags(members: &[u32], waited_ms: &HashMap<u32, u64>) -> impl Iterator<Item = (u32, u64)> {
    let most = waited_ms.values().copied().max().unwrap_or(0);
    members.iter().filter_map(move |&rank| {
        let own = waited_ms.get(&rank).copied().unwrap_or(0);
        // Times are counts of samples, so chance alone makes them differ by about their square root.
        let chance = (TICK.as_millis() as f64 * (most as f64 + own as f64)).sqrt();
        let lag = most - own;
        (lag as f64 > 3.0 * chance && lag >= most / 10).then_some((rank, lag))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_late_only_by_more_than_chance() {
        let late = |waited: [u64; 3]| lags(&[0, 1, 2], &(0..).zip(waited).collect()).collect::<Vec<_>>();
        assert_eq!(late([0, 0, 0]), []);
        assert_eq!(late([1000, 400, 700]), []);
        assert_eq!(late([10_000, 9_000, 500]), [(2, 9_500)]);
        assert_eq!(late([u64::MAX, u64::MAX, 0]), [(2, u64::MAX)]);
    }
}
