//! What happens to a group's calls that wait: probes and deadlines.

use std::time::{Duration, Instant};

use muster_api::{
    Node,
    link::{Absent, notice::News},
};
use rustc_hash::FxHashSet;

use super::state::Group;
use crate::{
    action::Handle,
    fault::RollCall,
    frame::FrameKind,
    operation::{Identity, Key, Operation, Operations},
};

impl Group {
    /// Fails what has passed its deadline.
    pub(crate) fn expire(&mut self, operations: &mut Operations, now: Instant) {
        let is_overdue =
            |operation: &Operation| operation.timer.deadline.is_some_and(|deadline| deadline.has_passed(now));
        for handle in self.select(operations, is_overdue) {
            self.call_roll(operations, handle, Some(now));
        }
        self.fail_receives(operations, |_, _, receive| {
            let source = receive.request.signature.source().map(|source| source.0);
            receive
                .deadline
                .filter(|deadline| deadline.has_passed(now))
                .map_or(Ok(()), |deadline| Err(deadline.error(source)))
        });
    }

    /// Asks the group who is missing, and fails the operation once all have answered or should have.
    fn call_roll(&mut self, operations: &mut Operations, handle: Handle, now: Option<Instant>) {
        let Some((Operation { identity, timer, .. }, _)) = operations.get_mut(handle) else { return };
        let (Identity { key: Key { sequence, source }, signature, .. }, Some(deadline)) = (*identity, timer.deadline)
        else {
            return;
        };
        let missing = match (source, &timer.roll_call) {
            (Some(source), _) => vec![if self.layout.local(source).is_some() { signature.root.0 } else { source.0 }],
            (None, None) => {
                timer.roll_call = now.map(|now| Box::new(RollCall::new(now)));
                return self.tell_others(operations, News::RollCall(sequence));
            }
            (None, Some(roll_call)) => {
                let Some(elsewhere) = roll_call.result(&self.layout, now) else { return };
                elsewhere.into_iter().chain(self.absent(sequence)).collect()
            }
        };
        self.fail_operation(operations, handle, deadline.error(missing));
    }

    pub(super) fn hear_absent(&mut self, operations: &mut Operations, from: Node, absent: Absent) {
        let Some(&handle) = self.open.get(&Key::collective(absent.sequence)) else { return };
        if let Some(roll_call) =
            operations.get_mut(handle).and_then(|(operation, _)| operation.timer.roll_call.as_mut())
        {
            roll_call.answers.insert(from, absent.ranks);
            self.call_roll(operations, handle, None);
        }
    }

    /// Shows the signature of each operation that has waited for `long` to the nodes that it waits for. Adds to
    /// `awaited` the nodes that a receive has waited for as long.
    pub(crate) fn probe(
        &self,
        operations: &mut Operations,
        now: Instant,
        long: Duration,
        awaited: &mut FxHashSet<Node>,
    ) {
        let has_waited = |since| now.saturating_duration_since(since) >= long;
        // One probe for each node will do: that of the earliest operation.
        let mut probed = FxHashSet::default();
        for handle in self.select(operations, |operation| has_waited(operation.timer.started)) {
            let Some((operation, flow)) = operations.get_mut(handle) else { continue };
            for (node, _) in operation.partners().filter(|&(node, _)| probed.insert(node)) {
                let header = operation.header(&flow.outbox, node.0).marked_direct(operation.is_direct);
                flow.outbox.signal(node, FrameKind::Probe, header);
            }
        }
        let receives = self.locals.iter().flat_map(|local| &local.mailbox.receives);
        for receive in receives.filter(|receive| has_waited(receive.since)) {
            match receive.request.signature.source() {
                Some(source) => _ = awaited.insert(self.layout.node_of(source)),
                None => awaited.extend(self.layout.others()),
            }
        }
    }
}
