//! Collectives that ranks run by themselves, on the board or on direct links.
//!
//! The engine only hears how far they have got, and where they have stalled. It holds an operation for a stalled
//! rank, in which no step runs, so that the rank has the deadline, the probes and the failures of any other.

use std::time::{Duration, Instant};

use muster_api::{Error, Node, Result, Signature, link::notice::News};
use muster_schedule::is_short;
use rustc_hash::FxHashSet;

use super::{redirects::Redirects, state::Group};
use crate::{
    action::Action,
    fault::Deadline,
    frame::FrameKind,
    operation::{Identity, Key, Operation, Operations},
};

/// No group calls this many collectives, so a higher number cannot make a count overflow.
const MOST_COLLECTIVES: u64 = 1 << 62;

impl Group {
    pub(crate) fn has_direct_links(&self) -> bool {
        self.redirects.is_some()
    }

    pub(crate) fn open_direct(&mut self, operations: &mut Operations) {
        let redirects = self.redirects.get_or_insert_with(Redirects::default);
        for (key, &handle) in self.open.iter().filter(|(key, _)| key.source.is_none()) {
            if operations.get(handle).is_some_and(|operation| !operation.is_direct) {
                redirects.add(key.sequence);
            }
        }
        self.announce_redirect(operations);
    }

    /// Some rank has given collective number `sequence` to an engine, so all must.
    #[inline]
    pub(super) fn redirect(&mut self, operations: &mut Operations, sequence: u64) {
        let Some(redirects) = &mut self.redirects else { return };
        redirects.add(sequence);
        self.announce_redirect(operations);
        let handle = self.open.get(&Key::collective(sequence));
        let Some((operation, flow)) = handle.and_then(|&handle| operations.get_mut(handle)) else { return };
        if std::mem::take(&mut operation.is_direct) && operation.plan.may_be_direct {
            // The ranks whose data it waits for may be waiting on their direct links, and no frame may be due to them.
            let sources: FxHashSet<_> =
                operation.partners().filter_map(|(node, receives)| receives.then_some(node)).collect();
            for node in sources {
                if flow.outbox.is_peer(node) {
                    flow.outbox.signal(node, FrameKind::Probe, operation.header(&flow.outbox, node.0));
                }
            }
        }
    }

    fn announce_redirect(&mut self, operations: &mut Operations) {
        let called = self.called_by_all();
        if let Some(sequence) = self.redirects.as_mut().and_then(|redirects| redirects.next(called)) {
            operations.flow.outbox.actions.push_back(Action::Redirect { group: self.id, sequence });
        }
    }

    /// A local rank has finished the collectives below `next` by itself.
    pub(crate) fn advance_to(&mut self, operations: &mut Operations, local: usize, next: u64) {
        let (caller, next) = (&mut self.locals[local], next.min(MOST_COLLECTIVES));
        if next <= caller.collectives {
            return;
        }
        (caller.collectives, caller.stalled_in) = (next, caller.stalled_in.filter(|&sequence| sequence >= next));
        let called = self.called_by_all();
        let is_passed = |operation: &Operation| {
            let key = operation.identity.key;
            key.source.is_none() && key.sequence < called && operation.ranks().all(|(_, has_called)| !has_called)
        };
        for handle in self.select(operations, is_passed) {
            self.end(operations, handle, None);
        }
        self.end_unwatched(operations);
        self.announce_redirect(operations);
    }

    /// Whether every rank has the result of an operation, which some nodes may therefore skip.
    #[inline]
    pub(crate) fn is_settled(&self, key: Key, signature: &Signature) -> bool {
        let size = self.layout.size();
        key.sequence < self.settled && size as usize == self.layout.nodes.len() && is_short(signature, size)
    }

    pub(crate) fn settle_below(&mut self, operations: &mut Operations, below: u64) {
        if below <= self.settled {
            return;
        }
        self.settled = below;
        let begun = self.select(operations, |it| self.is_settled(it.identity.key, &it.identity.signature));
        if !begun.is_empty() || self.redirects.as_ref().is_some_and(|redirects| redirects.has_any_below(below)) {
            self.layout.clone().others().for_each(|node| self.tell_settled(operations, node));
        }
        begun.into_iter().for_each(|handle| self.end(operations, handle, None));
    }

    /// A node may be running an operation that is settled, and must not wait for this one.
    #[cold]
    pub(super) fn tell_settled(&mut self, operations: &mut Operations, node: Node) {
        if self.told_settled.insert(node, self.settled) != Some(self.settled) {
            operations.flow.outbox.tell([node], self.id, News::Settled(self.settled));
        }
    }

    /// A local rank has stalled in a collective on its direct links.
    pub(crate) fn watch(
        &mut self,
        operations: &mut Operations,
        now: Instant,
        (local, sequence): (usize, u64),
        signature: &Signature,
        timeout: Option<Duration>,
    ) -> Result<()> {
        signature.check(self.layout.size())?;
        if !signature.kind.is_collective() || self.redirects.is_none() {
            return Err(Error::invalid("kind", "only a collective of a group with direct links can be watched"));
        }
        self.advance_to(operations, local, sequence);
        // The rank may have gone on since it stalled.
        if self.locals[local].collectives != sequence {
            return Ok(());
        }
        self.check_next(local)?;
        let (key, origin) = (Key::collective(sequence), self.locals[local].rank);
        let found =
            self.find_or_begin(operations, now, Identity { group: self.id, key, signature: *signature, origin });
        let handle = found.inspect_err(|error| self.locals[local].hear(error))?;
        self.locals[local].stalled_in = Some(sequence);
        if let Some((operation, _)) = operations.get_mut(handle) {
            operation.timer.shorten(Deadline::new(now, timeout));
        }
        Ok(())
    }

    /// A local rank that had stalled has moved again.
    pub(crate) fn unwatch(&mut self, operations: &mut Operations, local: usize) {
        let Some(sequence) = self.locals[local].stalled_in.take() else { return };
        // The node's other ranks may watch on, but the time counts again from the next stall.
        let watched = self.open.get(&Key::collective(sequence)).and_then(|&handle| operations.get_mut(handle));
        if let Some((operation, _)) = watched.filter(|(operation, _)| operation.is_direct) {
            (operation.timer.deadline, operation.timer.roll_call) = (None, None);
        }
        self.end_unwatched(operations);
    }

    fn end_unwatched(&mut self, operations: &mut Operations) {
        let is_watched = |sequence| self.locals.iter().any(|local| local.stalled_in == Some(sequence));
        let is_unwatched = |operation: &Operation| operation.is_direct && !is_watched(operation.identity.key.sequence);
        for handle in self.select(operations, is_unwatched) {
            self.end(operations, handle, None);
        }
    }
}
