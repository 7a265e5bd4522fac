//! What happens to operations that wait: probes and deadlines.

use std::time::{Duration, Instant};

use muster_api::{
    ANY, Error, GroupId, Node, Rank,
    link::{Absent, notice::News},
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    Engine, FrameKind,
    engine::{calls::deadline, state::find},
    fault::shrink::Agreement,
    operation::state::{Handle, Key, Operation},
};

/// How often [`Engine::tick`] must be called.
pub const TICK: Duration = Duration::from_millis(100);

/// After this wait, and again this often, a node shows its signature to the nodes that it waits for.
/// That finds a mismatch in which no data moves, and a dead node to which there was no link yet.
const PROBE: Duration = Duration::from_millis(300);

/// How long a node whose deadline has passed waits to hear who is missing.
const ROLL_CALL: Duration = Duration::from_secs(1);

pub(crate) struct RollCall {
    until: Instant,
    /// The absent ranks of each node that has answered.
    answers: FxHashMap<Node, Vec<u32>>,
}

impl Operation {
    /// A deadline counts from the last slab that moved, so that a slow producer is not taken for a missing one.
    fn renew_deadline(&mut self, now: Instant) {
        let Some((_, limit)) = self.deadline.filter(|_| self.roll_call.is_none()) else { return };
        let long = self.streams.iter().filter(|stream| stream.slabs > 1);
        let moved = long.map(|stream| u64::from(stream.next)).sum();
        if std::mem::replace(&mut self.slabs_moved, moved) != moved {
            self.deadline = deadline(now, Some(limit));
        }
    }
}

impl Engine {
    /// Looks after whatever has waited too long.
    pub fn tick(&mut self, now: Instant) {
        self.operations.iter_mut().for_each(|(_, operation)| operation.renew_deadline(now));
        let overdue =
            self.operations.iter().filter(|(_, operation)| operation.deadline.is_some_and(|(at, _)| now >= at));
        let mut overdue: Vec<_> = overdue.map(|(_, operation)| (operation.key.sequence, operation.handle)).collect();
        overdue.sort_unstable();
        overdue.into_iter().for_each(|(_, handle)| self.expire(handle, Some(now)));

        let receiving =
            self.groups.iter().filter(|(_, group)| group.locals.iter().any(|local| !local.receives.is_empty()));
        for id in receiving.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.fail_receives(id, |_, _, receive| match receive.deadline {
                Some((at, limit)) if now >= at => Err(Error::timeout(
                    Some(receive.request.signature.root.0).filter(|&source| source != ANY).into_iter().collect(),
                    limit,
                )),
                _ => Ok(()),
            });
        }
        if self.next_probe.is_none_or(|at| now >= at) {
            self.next_probe = Some(now + PROBE);
            self.probe(now);
        }
        // Another of the job's engines may have repaid some of the early budget.
        self.feed_starved(usize::MAX);
        self.advance_agreements(now);
        self.operations.iter_mut().for_each(|(_, operation)| operation.skip_silent_receivers(&mut self.flow));
    }

    fn probe(&mut self, now: Instant) {
        let has_waited = |since| now.saturating_duration_since(since) >= PROBE;
        let mut awaited = FxHashSet::default();
        for (id, group) in &self.groups {
            // One probe for each node and group will do: that of the earliest operation.
            let operations = group.operations.values().map(|handle| &self.operations[handle.index]);
            let mut waiting: Vec<_> = operations.filter(|operation| has_waited(operation.started)).collect();
            waiting.sort_unstable_by_key(|operation| (operation.key.source, operation.key.sequence));
            let mut probed = FxHashSet::default();
            for operation in waiting {
                for node in operation.partners().filter(|&node| probed.insert(node)) {
                    let header = operation.header(&self.flow, node.0);
                    self.flow.signal(node, FrameKind::Probe, header);
                }
            }
            let receives = group.locals.iter().flat_map(|local| &local.receives);
            for receive in receives.filter(|receive| has_waited(receive.since)) {
                match receive.request.signature.root {
                    Rank(ANY) => awaited.extend(group.map.others()),
                    source => awaited.extend([group.map.node_of(source)]),
                }
            }
            if self.agreements.get(id).is_some_and(Agreement::is_awaited) {
                awaited.extend(group.map.others());
            }
        }
        // A node whose own ranks have all gone only waits for the job to end, and one origin of that is enough.
        if self.inhabited_nodes().all(|node| node != self.flow.here) {
            awaited.extend(self.inhabited_nodes().next());
        }
        for node in awaited {
            if node != self.flow.here && self.lost[node.index()].is_none() {
                let mut header = self.flow.header();
                header.message = node.0;
                self.flow.signal(node, FrameKind::Probe, header);
            }
        }
    }

    /// Asks the group who is missing, and fails the operation once all have answered or should have.
    fn expire(&mut self, handle: Handle, now: Option<Instant>) {
        let Some(operation) = find(&mut self.operations, handle) else { return };
        let (Some(group), Some((_, limit))) = (self.groups.get(&operation.group), operation.deadline) else { return };
        let (id, Key { sequence, source }) = (operation.group, operation.key);
        if let Some(source) = source {
            let peer = if group.map.local(source).is_some() { operation.signature.root } else { source };
            return self.fail_operation(handle, Error::timeout(vec![peer.0], limit));
        }
        let Some(roll_call) = &operation.roll_call else {
            operation.roll_call =
                now.map(|now| Box::new(RollCall { until: now + ROLL_CALL, answers: FxHashMap::default() }));
            return self.tell_group(id, News::RollCall(sequence));
        };
        if roll_call.answers.len() + 1 >= group.map.nodes.len() || now.is_some_and(|now| now >= roll_call.until) {
            // A node that is silent has not formed the group, or is stuck: none of its ranks count as there.
            let absent_on = |node| {
                roll_call
                    .answers
                    .get(&node)
                    .cloned()
                    .unwrap_or_else(|| group.map.ranks_on(node).iter().map(|rank| rank.0).collect())
            };
            let missing = group.map.others().flat_map(absent_on).chain(group.absent(sequence).map(|rank| rank.0));
            let error = Error::timeout(missing.collect(), limit);
            self.fail_operation(handle, error);
        }
    }

    pub(crate) fn hear_absent(&mut self, id: GroupId, from: Node, absent: Absent) {
        let key = Key { sequence: absent.sequence, source: None };
        let Some(&handle) = self.groups.get(&id).and_then(|group| group.operations.get(&key)) else { return };
        if let Some(roll_call) = find(&mut self.operations, handle).and_then(|operation| operation.roll_call.as_mut()) {
            roll_call.answers.insert(from, absent.ranks);
            self.expire(handle, None);
        }
    }
}
