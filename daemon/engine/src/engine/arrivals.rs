//! What links bring. Nothing in a frame or a notice is trusted.

use std::time::Instant;

use muster_api::{
    GroupId, Node, Rank,
    link::{Notice, notice::News},
};

use super::state::Engine;
use crate::{
    fault::Presence,
    flow::FRAME_COST,
    frame::{FrameKind, Header},
    group::Arrival,
    piece::Scratch,
};

impl Engine {
    /// Whether some rank here may still form a group.
    #[inline]
    fn is_unformed(&self, id: GroupId) -> bool {
        !self.groups.contains_key(&id) && !self.closed_groups.contains(&id)
    }

    /// A frame other than a control message has arrived. Only data frames have a payload.
    pub fn handle_frame(&mut self, now: Instant, header: &Header, mut payload: Option<Scratch>) {
        let (flow, from, id) = (&mut self.operations.flow, Node(header.node), GroupId(header.group));
        let Some(kind) = header.kind().filter(|_| flow.outbox.is_peer(from)) else {
            if header.kind() == Some(FrameKind::Probe) {
                flow.outbox.tell_lost(from);
            }
            return;
        };
        match kind {
            FrameKind::Credit => flow.credit.refunded(from, header.length),
            FrameKind::Ping => {
                let mut answer = flow.outbox.header();
                answer.sequence = header.sequence;
                flow.outbox.signal(from, FrameKind::Pong, answer);
            }
            FrameKind::Pong => {
                self.pings.answered(from, header.sequence);
                self.pings.finish(&mut flow.outbox, None);
            }
            FrameKind::Eager if !flow.credit.hold(from, header.payload_len() as u64 + FRAME_COST) => {
                self.node_lost(from, "it sent more than its credit");
            }
            _ => {
                let taken = self.with_group(id, |group, operations| {
                    group.handle_frame(operations, now, (kind, header, payload.take()), false);
                });
                match (taken, kind) {
                    (Some(()), _) => {}
                    (None, FrameKind::Eager | FrameKind::Offer | FrameKind::Cancel) if self.is_unformed(id) => {
                        self.unformed.entry(id).or_default().push(Arrival::Frame(kind, *header, payload));
                    }
                    (None, _) => self.operations.flow.drop_frame(kind, header),
                }
            }
        }
    }

    /// A notice has arrived.
    pub fn handle_notice(&mut self, notice: Notice) {
        let (id, from) = (GroupId(notice.group), Node(notice.node));
        let Some(news) = notice.news.filter(|_| self.operations.flow.outbox.is_peer(from)) else { return };
        // A node that only answers with its row may be done with this one, whose group may then have ended.
        let keeps =
            matches!(news, News::Failed(_) | News::Left(_)) || matches!(&news, News::Row(row) if !row.is_answer);
        match news {
            News::Unknown(unknown) if unknown.is_lost => self.node_lost(from, "its daemon has given up on this one"),
            News::Unknown(_) => self.node_lost(from, "its daemon no longer knows the job"),
            News::Gone(gone) if self.node_of.get(gone.rank as usize) == Some(&from) => {
                self.note_gone(Rank(gone.rank), Presence::gone(gone.crashed));
            }
            News::Paxos(message) => self.hear_paxos(from, id, message),
            News::Retired(retired) => self.hear_retired(from, retired),
            _ if keeps && self.is_unformed(id) => {
                self.unformed.entry(id).or_default().push(Arrival::Notice(from, news))
            }
            _ => _ = self.with_group(id, |group, operations| group.handle_notice(operations, from, news)),
        }
    }

    /// Gives a group that has just been formed what came for it before.
    pub(super) fn replay(&mut self, now: Instant, id: GroupId) {
        let early = self.unformed.remove(&id).unwrap_or_default();
        self.with_group(id, |group, operations| {
            for arrival in early {
                match arrival {
                    Arrival::Frame(kind, header, payload) => {
                        group.handle_frame(operations, now, (kind, &header, payload), true);
                    }
                    Arrival::Notice(from, news) => group.handle_notice(operations, from, news),
                }
            }
        });
    }

    /// Nothing more will pass between this node and `node`. Data that has arrived from it still counts.
    pub fn node_lost(&mut self, node: Node, why: &str) {
        let outbox = &mut self.operations.flow.outbox;
        if outbox.is_peer(node) {
            outbox.lose(node, why);
            self.apply_absences(self.groups_that(|_| true));
            self.pings.finish(&mut self.operations.flow.outbox, None);
        }
    }
}
