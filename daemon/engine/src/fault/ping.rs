//! Round trips to other nodes, after which any failure that they have found in this node's frames is known here.

use std::time::{Duration, Instant};

use muster_api::{Node, Received};

use crate::{action::Action, flow::Outbox, frame::FrameKind, request::Ticket};

/// How long a node is waited for that neither answers nor is lost.
const LONGEST: Duration = Duration::from_secs(5);

struct Ping {
    number: u64,
    ticket: Ticket,
    since: Instant,
    awaited: Vec<Node>,
}

#[derive(Default)]
pub(crate) struct Pings {
    /// Oldest first. The last `unsent` have not left yet.
    open: Vec<Ping>,
    unsent: usize,
    count: u64,
}

impl Pings {
    pub(crate) fn add(&mut self, now: Instant, ticket: Ticket, awaited: Vec<Node>) {
        (self.count, self.unsent) = (self.count + 1, self.unsent + 1);
        self.open.push(Ping { number: self.count, ticket, since: now, awaited });
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    #[inline]
    pub(crate) fn any_unsent(&self) -> bool {
        self.unsent > 0
    }

    /// Sends the new ones, behind all frames that are on their way.
    pub(crate) fn send(&mut self, outbox: &mut Outbox) {
        for ping in &self.open[self.open.len() - std::mem::take(&mut self.unsent)..] {
            let mut header = outbox.header().with(FrameKind::Ping, 0);
            header.sequence = ping.number;
            for &to in &ping.awaited {
                if outbox.is_peer(to) {
                    outbox.actions.push_back(Action::Send { to, header, payload: None, urgent: false });
                }
            }
        }
    }

    pub(crate) fn answered(&mut self, from: Node, number: u64) {
        if let Some(ping) = self.open.iter_mut().find(|ping| ping.number == number) {
            ping.awaited.retain(|&node| node != from);
        }
    }

    /// Ends those that wait for no peer any more, or have by `now` waited long enough.
    pub(crate) fn finish(&mut self, outbox: &mut Outbox, now: Option<Instant>) {
        let (sent, mut place) = (self.open.len() - self.unsent, 0);
        self.open.retain(|ping| {
            place += 1;
            let is_late = now.is_some_and(|now| now.saturating_duration_since(ping.since) >= LONGEST);
            let waits = place > sent || !is_late && ping.awaited.iter().any(|&node| outbox.is_peer(node));
            if !waits {
                outbox.answer(ping.ticket, Ok(Received::default()));
            }
            waits
        });
    }
}
