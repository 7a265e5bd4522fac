//! A non-blocking call in which each byte goes straight from one rank to another.
//!
//! The rank sends all its messages when it posts the call, so the others need nothing more from it. It runs the rest of
//! its program once all of theirs are in its inbox.

use muster_api::{Node, Result};
use muster_shm::{Region, Span};

use super::{
    call::{Endpoint, Operation},
    connection::{Delivery, Fetch},
    executor::{Outbox, Run},
    plan::{Layout, Plan},
    program::Program,
    record::{Head, Label},
};
use crate::wait::Poll;

/// Stands for the links when the messages have been sent already.
struct Sent;

impl Outbox for Sent {
    fn send(&mut self, _: usize, _: u32, _: u32, _: Span<'_>) {}

    fn is_backlogged(&self, _: usize, _: u32) -> bool {
        false
    }
}

/// The bytes of a peer's messages, with their labels.
#[inline]
fn length(program: &Program, peer: usize) -> usize {
    let of_piece = |step, piece| size_of::<Label>() + program.size(step, &program.range(step, piece));
    program.peers[peer]
        .receives
        .iter()
        .flat_map(|&step| (0..program.pieces).map(move |piece| of_piece(step, piece)))
        .sum()
}

impl Endpoint {
    /// Whether there is room for a non-blocking call, if the rank has `finished` those below this number.
    #[inline]
    pub(crate) fn may_post(&mut self, finished: u64) -> bool {
        self.links.inbox.make_room(finished)
    }

    /// Sends a call's messages, and returns whether the sockets have taken them all. `ask` fetches the next connection
    /// of a link that has lost one.
    #[inline]
    pub(crate) fn post(
        &mut self,
        (plan, route): (&Plan, &[usize]),
        operation: &Operation<'_>,
        ask: impl Fn(&Layout, Node, Fetch<'_>) -> Result<Option<Delivery>>,
    ) -> bool {
        let (Endpoint { layout, links, state, .. }, &Operation { input, output, .. }) = (self, operation);
        let (Some(program), head) = (plan.posted(), operation.head()) else { return false };
        if output.blocks().count() > 0 {
            links.inbox.expect(head, route.iter().enumerate().map(|(peer, &link)| (link, length(program, peer))));
        }
        let kind = operation.signature.kind;
        let mut exchange =
            links.exchange(route, if kind.waits_for_all() { head.with(Head::POSTED) } else { head }, kind, 0);
        operation.report_on(&mut exchange);
        state.reset(program);
        let mut run = Run { program, state, input, output, in_place: false, max_lead: i64::MAX };
        let is_sent = exchange.send_all(&mut run);
        if exchange.is_interrupted() {
            // If the link is past mending, the daemons run the call.
            let _ = exchange.mend(&run, |node, fetch| ask(layout, node, fetch));
        }
        is_sent
    }

    /// Reads the links, and writes the output of call number `sequence` if all its messages are there. Gives nothing if
    /// they may never be.
    #[inline]
    pub(crate) fn collect(
        &mut self,
        (plan, route): (&Plan, &[usize]),
        sequence: u64,
        [input, output]: [&Region; 2],
    ) -> Option<Poll<()>> {
        let (Endpoint { links, state, .. }, program) = (self, plan.posted()?);
        let collected = links.collect(route, sequence)?;
        if !matches!(collected, Poll::Done(())) {
            return Some(collected);
        }
        state.reset(program);
        let mut run = Run { program, state, input, output, in_place: false, max_lead: i64::MAX };
        run.advance(u32::MAX, Run::WHOLE, &mut Sent).ok()?;
        for (peer, (_, _, messages)) in links.inbox.take(sequence)?.peers.iter().enumerate() {
            run.receive_all(peer, messages, &mut Sent).ok()?;
        }
        (run.state.completed() == program.pieces).then_some(collected)
    }
}
