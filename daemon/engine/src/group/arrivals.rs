//! What links bring for a group. Nothing in a frame or a notice is trusted.

use std::time::Instant;

use muster_api::{
    Error, ErrorKind, Kind, Node, Rank, Signature,
    link::{Absent, notice::News},
};

use super::state::Group;
use crate::{
    action::Handle,
    fault::{Failure, Presence, departed},
    frame::{FrameKind, Header},
    operation::{Identity, Key, Operations},
    piece::Scratch,
};

/// Something that came before its group was formed.
pub(crate) enum Arrival {
    Frame(FrameKind, Header, Option<Scratch>),
    Notice(Node, News),
}

impl Group {
    /// Takes a frame. One that `was_early` may be from a node that has been lost since, and still counts.
    #[inline]
    pub(crate) fn handle_frame(
        &mut self,
        operations: &mut Operations,
        now: Instant,
        (kind, header, payload): (FrameKind, &Header, Option<Scratch>),
        was_early: bool,
    ) {
        let Some(handle) = self.locate(operations, now, kind, header, was_early) else {
            return operations.flow.drop_frame(kind, header);
        };
        let handled = operations.update(handle, |operation, flow| match kind {
            FrameKind::Data | FrameKind::Eager | FrameKind::Offer => operation.handle_data(flow, now, header, payload),
            FrameKind::Grant => {
                operation.handle_grant(flow, now, header);
                Ok(())
            }
            FrameKind::Cancel => Err(departed(operation.identity.origin, true)),
            _ => Ok(()),
        });
        if let Some(Err(error)) = handled {
            self.fail_operation(operations, handle, error);
        }
    }

    /// Finds the operation that a frame agrees with, or begins it: this is application bypass.
    #[inline]
    fn locate(
        &mut self,
        operations: &mut Operations,
        now: Instant,
        kind: FrameKind,
        header: &Header,
        was_early: bool,
    ) -> Option<Handle> {
        let (signature, origin) = (header.signature()?, Rank(header.origin));
        let key = Key { sequence: header.sequence, source: (signature.kind == Kind::Send).then_some(origin) };
        let identity = Identity { group: self.id, key, signature, origin };
        let handle = match self.open.get(&key) {
            Some(&handle) => Some(self.compare(operations, handle, &identity).ok().map(|()| handle)?),
            None => {
                let begun = self.admit(operations, now, kind, header, &identity);
                begun.filter(|&handle| was_early || self.check_partners(operations, handle).is_ok())
            }
        };
        if key.source.is_none() && !(kind == FrameKind::Probe && header.is_marked_direct()) {
            self.redirect(operations, key.sequence);
        }
        handle
    }

    /// Begins the operation of a frame, unless that is over, is not begun by such a frame, or makes no sense.
    fn admit(
        &mut self,
        operations: &mut Operations,
        now: Instant,
        kind: FrameKind,
        header: &Header,
        identity: &Identity,
    ) -> Option<Handle> {
        let (&Identity { key, signature, origin, .. }, size) = (identity, self.layout.size());
        // An offer of later slabs may overtake the first, except in a send, whose first frame is urgent.
        let first = header.slab == 0 || kind == FrameKind::Offer && key.source.is_none();
        let opens = matches!(kind, FrameKind::Eager | FrameKind::Offer) && first;
        if signature.kind == Kind::Recv || origin.0 >= size || signature.check(size).and(self.check(key)).is_err() {
            return None;
        }
        if self.is_settled(key, &signature) {
            self.tell_settled(operations, Node(header.node));
            return None;
        }
        if key.source.is_none() && self.called_by_all() > key.sequence {
            let error = match self.history.get(key.sequence) {
                Some((ours, rank)) if ours != signature => {
                    Signature::mismatch(key.sequence, (origin, &signature), (rank, &ours))
                }
                None if opens => {
                    let message =
                        format!("operation #{}: rank {origin} called {signature}, unlike the others", key.sequence);
                    Error::new(ErrorKind::Mismatch, message)
                }
                _ => return None,
            };
            self.fail_everywhere(operations, Failure::total(key.sequence, error));
            return None;
        }
        if !opens || key.source.is_some_and(|source| self.layout.node_of(source).0 != header.node) {
            return None;
        }
        let Some(source) = key.source else { return self.begin(operations, now, *identity).ok() };
        // The first slab may come after a cancel that overtook it, and must not begin the send again.
        let heard = self.sends_heard.entry(source).or_default();
        if key.sequence < *heard {
            return None;
        }
        *heard = key.sequence.saturating_add(1);
        self.layout.local(signature.root).filter(|_| !self.members.presence(signature.root).is_gone())?;
        self.begin(operations, now, *identity).ok().inspect(|&send| self.deliver(operations, now, send, identity))
    }

    pub(crate) fn handle_notice(&mut self, operations: &mut Operations, from: Node, news: News) {
        match news {
            News::Failed(failure) => self.fail(operations, failure.into()),
            News::Left(left) if left.rank < self.layout.size() && self.layout.node_of(Rank(left.rank)) == from => {
                self.settle_below(operations, left.settled);
                let presence = if left.receiving { Presence::Closed } else { Presence::gone(left.crashed) };
                self.note_left(operations, Rank(left.rank), presence, Some(left.failure.unwrap_or_default().into()));
            }
            News::Row(row) => {
                let sequence = row.sequence;
                let is_over = self.called_by_all() > sequence && !self.open.contains_key(&Key::collective(sequence));
                let fits = !is_over && row.lengths.len() == self.layout.nodes.len();
                if fits && self.layout.place_of(from).is_some_and(|place| self.counts.add(place, row)) {
                    self.order_exchange(operations, sequence);
                }
            }
            News::RollCall(sequence) => {
                let ranks = self.absent(sequence).collect();
                operations.flow.outbox.tell([from], self.id, News::Absent(Absent { sequence, ranks }));
            }
            News::Settled(below) => self.settle_below(operations, below),
            News::Absent(absent) => self.hear_absent(operations, from, absent),
            _ => {}
        }
    }
}
