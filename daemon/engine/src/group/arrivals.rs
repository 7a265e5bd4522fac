//! What links bring. Nothing in a frame or a notice is trusted.

use std::{mem, time::Instant};

use muster_api::{
    Error, ErrorKind, GroupId, Kind, Node, Rank, Signature,
    link::{Absent, Notice, notice::News},
};

use crate::{
    Engine, FrameKind, Header, Scratch,
    engine::state::find,
    flow::credit::FRAME_COST,
    group::{
        ending::departure,
        state::{Failure, Presence},
    },
    operation::state::{Handle, Identity, Key},
};

/// Something that came before its group was formed.
pub(crate) enum Arrival {
    Frame(FrameKind, Header, Option<Scratch>),
    Notice(Notice),
}

impl Engine {
    fn is_peer(&self, node: u32) -> bool {
        node != self.flow.here.0 && self.lost.get(node as usize).is_some_and(Option::is_none)
    }

    /// A frame other than a control message has arrived. Only data frames have a payload.
    pub fn handle_frame(&mut self, now: Instant, header: &Header, payload: Option<Scratch>) {
        let (Some(kind), from) = (header.kind().filter(|_| self.is_peer(header.node)), Node(header.node)) else {
            return;
        };
        match kind {
            FrameKind::Credit => self.flow.refunded(from, header.length),
            FrameKind::Eager if !self.flow.hold(from, header.payload_len() as u64 + FRAME_COST) => {
                self.node_lost(from, "it sent more than its credit");
            }
            _ => self.route(now, kind, header, payload),
        }
    }

    /// Takes what came for a group before it was formed.
    pub(crate) fn replay(&mut self, now: Instant, id: GroupId) {
        // What a lost node had sent still counts, so partners are checked only once it is all in.
        let any_lost = mem::take(&mut self.any_lost);
        for arrival in self.unformed.remove(&id).unwrap_or_default() {
            match arrival {
                Arrival::Frame(kind, header, payload) => self.route(now, kind, &header, payload),
                Arrival::Notice(notice) => self.apply_notice(notice),
            }
        }
        self.any_lost = any_lost;
        if any_lost {
            self.operations_of(id, |_| true).into_iter().for_each(|handle| _ = self.check_partners(handle));
        }
    }

    /// Whether some rank here may still form a group.
    fn is_unformed(&self, id: GroupId) -> bool {
        !self.groups.contains_key(&id) && !self.closed_groups.contains(&id)
    }

    fn route(&mut self, now: Instant, kind: FrameKind, header: &Header, payload: Option<Scratch>) {
        let id = GroupId(header.group);
        if self.is_unformed(id) && matches!(kind, FrameKind::Eager | FrameKind::Offer | FrameKind::Cancel) {
            return self.unformed.entry(id).or_default().push(Arrival::Frame(kind, *header, payload));
        }
        let Some((handle, operation)) =
            self.locate(now, kind, header).and_then(|handle| Some((handle, find(&mut self.operations, handle)?)))
        else {
            if kind == FrameKind::Eager {
                self.flow.refund(Node(header.node), header.payload_len() as u64 + FRAME_COST);
            }
            return;
        };
        let handled = match kind {
            FrameKind::Data | FrameKind::Eager | FrameKind::Offer => {
                operation.handle_data(&mut self.flow, now, header, payload)
            }
            FrameKind::Grant => {
                operation.handle_grant(&mut self.flow, now, header);
                Ok(())
            }
            FrameKind::Cancel => departure(operation.origin, Presence::Crashed).map_or(Ok(()), Err),
            _ => Ok(()),
        };
        match handled {
            Ok(()) => self.schedule(handle),
            Err(error) => self.fail_operation(handle, error),
        }
    }

    /// Finds the operation that a frame agrees with, or begins it: this is application bypass.
    fn locate(&mut self, now: Instant, kind: FrameKind, header: &Header) -> Option<Handle> {
        let (id, signature, origin) = (GroupId(header.group), header.signature()?, Rank(header.origin));
        let group = self.groups.get_mut(&id)?;
        let key = Key { sequence: header.sequence, source: (signature.kind == Kind::Send).then_some(origin) };
        if let Some(&handle) = group.operations.get(&key) {
            return self.compare(handle, origin, &signature).ok().map(|()| handle);
        }
        // An offer of later slabs may overtake the first, except in a send, whose first frame is urgent.
        let first = header.slab == 0 || kind == FrameKind::Offer && key.source.is_none();
        let opens = matches!(kind, FrameKind::Eager | FrameKind::Offer) && first;
        if signature.kind == Kind::Recv
            || origin.0 >= group.size()
            || signature.check(group.size()).and(group.check(key)).is_err()
        {
            return None;
        }
        if key.source.is_none() && group.all_called(key.sequence) {
            let error = match group.recall(key.sequence) {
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
            self.fail_everywhere(id, Failure { from: key.sequence, error, total: true });
            return None;
        }
        if !opens || key.source.is_some_and(|source| group.map.node_of(source).0 != header.node) {
            return None;
        }
        if let Some(source) = key.source {
            // The first slab may come after a cancel that overtook it, and must not begin the send again.
            let heard = group.sends_heard.entry(source).or_default();
            if key.sequence < *heard {
                return None;
            }
            *heard = key.sequence.saturating_add(1);
            group.map.local(signature.root).filter(|_| !group.presence[signature.root.index()].is_gone())?;
        }
        let handle = self.begin(now, Identity { group: id, key, signature, origin }).ok()?;
        if key.source.is_some() {
            self.deliver(now, handle);
        }
        self.check_partners(handle).ok().map(|()| handle)
    }

    /// A notice has arrived.
    pub fn handle_notice(&mut self, notice: Notice) {
        if self.is_peer(notice.node) {
            self.apply_notice(notice);
        }
    }

    fn apply_notice(&mut self, notice: Notice) {
        let (id, from) = (GroupId(notice.group), Node(notice.node));
        let presence = |crashed| if crashed { Presence::Crashed } else { Presence::Left };
        match (notice.news, self.groups.get(&id)) {
            (Some(News::Unknown(_)), _) => self.node_lost(from, "its daemon no longer knows the job"),
            (Some(News::Gone(gone)), _) if self.node_of.get(gone.rank as usize) == Some(&from) => {
                self.note_gone(Rank(gone.rank), presence(gone.crashed));
            }
            (news @ Some(News::Failed(_) | News::Left(_)), None) if self.is_unformed(id) => {
                self.unformed.entry(id).or_default().push(Arrival::Notice(Notice { news, ..notice }));
            }
            // A node that answers may be done with this one, whose group may then have ended.
            (Some(News::Row(row)), None) if !row.is_answer && self.is_unformed(id) => {
                self.unformed
                    .entry(id)
                    .or_default()
                    .push(Arrival::Notice(Notice { news: Some(News::Row(row)), ..notice }));
            }
            (Some(News::Row(row)), Some(_)) => self.hear_row(id, from, row),
            (Some(News::Failed(failure)), Some(_)) => self.fail(id, failure.into()),
            (Some(News::Left(left)), Some(group))
                if left.rank < group.size() && group.map.node_of(Rank(left.rank)) == from =>
            {
                self.note_left(
                    id,
                    Rank(left.rank),
                    if left.receiving { Presence::Closed } else { presence(left.crashed) },
                    Some(left.failure.unwrap_or_default().into()),
                );
            }
            (Some(News::RollCall(sequence)), Some(group)) => {
                let ranks = group.absent(sequence).map(|rank| rank.0).collect();
                self.flow.tell(from, id, News::Absent(Absent { sequence, ranks }));
            }
            (Some(News::Shrink(message)), _) => {
                self.hear_shrink(id, from, message);
                self.agreements_due = true;
            }
            (Some(News::Absent(absent)), Some(_)) => self.hear_absent(id, from, absent),
            _ => {}
        }
    }
}
