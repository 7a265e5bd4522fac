//! Makes one view of a job from its nodes' reports, in which no number is trusted.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use muster_api::{
    Kind, Node,
    link::{GroupReport, RankReport, Report},
    v1::{JobStatus, LateRank, OperationStatus, SilentNode, Traffic},
};

use super::{late, slow};
use crate::{lane::MOST_PENDING, net::transport::PeerId};

/// A rank is late if a collective has lacked it for so long, however few wait in that.
const LONG_ABSENCE_MS: u64 = 3000;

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

    let (mut groups, mut ranks, mut links) = (BTreeMap::<u64, GroupReport>::new(), HashMap::new(), Vec::new());
    for (_, report) in reports {
        ranks.extend(report.ranks.into_iter().map(|report| (report.rank, report)));
        links.extend(report.traffic);
        for part in report.groups {
            let group = groups.entry(part.group).or_default();
            (group.group, group.members, group.on_board) = (part.group, part.members, part.on_board);
            group.calls.extend(part.calls);
            group.pending.extend(part.pending);
        }
    }
    for group in groups.values_mut() {
        // Nothing is known of a silent node's ranks, so they are not accused.
        group.members.retain(|&rank| nodes.get(rank as usize).is_some_and(|node| answered.contains(node)));
        status.pending.extend(pending(group));
    }
    status.late = late::find(&ranks, &groups);
    find_bottleneck(&mut status, &ranks, &links);
    status
}

/// Weighs the late ranks against the links, and leaves as awaited only ranks that are not held up themselves.
fn find_bottleneck(status: &mut JobStatus, ranks: &HashMap<u32, RankReport>, links: &[Traffic]) {
    let in_calls = |rank: &u32| match ranks.get(rank)?.periods[..] {
        [ref earlier, ref later, ..] => Some(earlier.in_calls.midpoint(later.in_calls)),
        _ => None,
    };
    let mut shares: Vec<f32> = ranks.keys().filter_map(in_calls).collect();
    shares.sort_unstable_by(f32::total_cmp);
    status.in_calls = shares.get(shares.len() / 2).copied();
    if shares.last().is_some_and(|&most| most >= slow::LEAST_SHARE) {
        status.slow_links = slow::full(links);
    }
    if status.slow_links.is_empty() && shares.first().is_some_and(|&least| least >= slow::LEAST_SHARE) {
        status.slow_links = slow::far(links);
    }
    let busy = status.slow_links.first().map(|link| link.busy);
    // A sender that has left its data to a slow link waits for nothing, and is not late for that.
    status.late.retain(|late| busy.is_none_or(|busy| in_calls(&late.rank) >= Some(busy / 2.0)));

    let late: HashSet<u32> = status.late.iter().map(|late| late.rank).collect();
    let mut long_absent = BTreeSet::new();
    for operation in status.pending.iter_mut().filter(|operation| operation.rank.is_none()) {
        let is_held_up = |rank: &u32| {
            let is_behind = ranks.get(rank).is_some_and(|report| report.collective == operation.group);
            !late.contains(rank) && (is_behind || (busy.is_some() || !late.is_empty()) && in_calls(rank) > Some(0.5))
        };
        operation.absent.retain(|rank| !is_held_up(rank));
        let kind = u8::try_from(operation.kind).ok().and_then(Kind::from_repr);
        if operation.waited_ms >= LONG_ABSENCE_MS && kind.is_some_and(Kind::waits_for_all) {
            let absent = operation.absent.iter().filter(|&rank| in_calls(rank).is_some_and(|share| share < 0.5));
            long_absent.extend(absent.copied());
        }
    }
    if late.is_empty() && busy.is_none() {
        let late = |rank| LateRank { rank, late_ms: LONG_ABSENCE_MS, share: 1.0 };
        status.late = long_absent.into_iter().take(late::MOST_LATE).map(late).collect();
    }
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
