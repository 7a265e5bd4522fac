//! A leader's direct links, and how an operation writes and reads them.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use muster_api::{Error, Kind, Node, Signature};
use muster_shm::tcp::min_rtt;
use muster_wire::{Flows, Opener};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{RecvFlags, recv},
};
use smallvec::{SmallVec, smallvec};

use super::{
    connection::{Delivery, Fetch, Held},
    executor::Run,
    inbox::Inbox,
    link::{Link, is_transient},
    record::{Head, Record},
    sender::Sender,
    settling::Settling,
};
use crate::wait::Poll;

/// A link that brings no messages is read only for acknowledgements, once the peer should have sent one.
const READ_ACKNOWLEDGEMENTS_AFTER: u64 = 384 << 10;
/// A write costs a packet and an acknowledgement beside its bytes, but the wire waits for the first to be sealed. So
/// bursts begin short, and grow while the sockets take them whole.
const FIRST_BURST: u64 = 128 << 10;
const MOST_BURST: u64 = 1 << 20;

/// What has gone wrong with a peer, which is named by its place in the program.
#[derive(Debug)]
pub(super) enum Fault {
    /// It called the operation differently.
    Mismatch(usize, Option<Signature>),
    /// It does not block, so it may need this rank's daemon. Or it called some earlier operation differently, which
    /// only the daemons can name.
    ForDaemons,
    /// Its link can be used no further, for this reason.
    Broken(usize, String),
}

/// The receiving side of a subflow.
struct Incoming {
    opener: Opener,
    /// Whether its next record belongs to a later operation.
    is_ahead: bool,
}

/// The two halves are apart, so that a message can be sent on while it is borrowed from the link that brought it.
#[derive(Default)]
pub(super) struct Links {
    nodes: Vec<Node>,
    outgoing: Vec<Link>,
    incoming: Vec<SmallVec<[Incoming; 1]>>,
    round_trip: Duration,
    pub(super) inbox: Inbox,
    pub(super) settling: Settling,
}

/// The links as one operation uses them.
pub(super) struct Exchange<'a> {
    sender: Sender<'a>,
    nodes: &'a [Node],
    incoming: &'a mut [SmallVec<[Incoming; 1]>],
    inbox: &'a mut Inbox,
    settling: &'a mut Settling,
    /// Whether the peers should have sent reports, for which links are read even if they bring no messages.
    awaits_reports: bool,
    /// The bytes that are sealed before they are written, and what has arrived gets its turn.
    burst: u64,
}

impl Links {
    /// Where the link to `node` is.
    pub(super) fn find(&self, node: Node) -> Option<usize> {
        self.nodes.iter().position(|&other| other == node)
    }

    /// How many subflows they have in all.
    pub(super) fn count(&self) -> usize {
        self.incoming.iter().map(SmallVec::len).sum()
    }

    /// That of the farthest, when it was new.
    #[inline]
    pub(super) fn round_trip(&self) -> Duration {
        self.round_trip
    }

    pub(super) fn add(&mut self, node: Node, delivery: Delivery) -> Result<(), Error> {
        let (link, opener) = Link::new(delivery)?;
        self.round_trip = self.round_trip.max(min_rtt(&link.subflows[0].connection.socket).unwrap_or_default());
        self.nodes.push(node);
        self.settling.add_link();
        self.outgoing.push(link);
        self.incoming.push(smallvec![Incoming { opener, is_ahead: false }]);
        Ok(())
    }

    #[inline]
    pub(super) fn exchange<'a>(
        &'a mut self,
        route: &'a [usize],
        head: Head,
        kind: Kind,
        longest_block: u64,
    ) -> Exchange<'a> {
        Exchange {
            sender: Sender::new(&mut self.outgoing, route, head, kind, longest_block),
            nodes: &self.nodes,
            incoming: &mut self.incoming,
            inbox: &mut self.inbox,
            settling: &mut self.settling,
            awaits_reports: false,
            burst: FIRST_BURST,
        }
    }

    /// Reads into the inbox what non-blocking call number `sequence` lacks. Gives nothing if some of that may never come.
    #[inline]
    pub(super) fn collect(&mut self, route: &[usize], sequence: u64) -> Option<Poll<()>> {
        let mut exchange = self.exchange(route, Head::of_number(sequence), Kind::Barrier, 0);
        let (mut moved, mut is_whole) = (false, true);
        for (peer, &link) in route.iter().enumerate() {
            if exchange.inbox.lacks(sequence, peer) {
                moved |= exchange.receive(None, peer, 0).ok()?;
            }
            if exchange.inbox.lacks(sequence, peer) {
                let may_read = exchange.sender.outgoing[link].subflows[0].connection.may_read();
                (may_read && !exchange.incoming[link][0].is_ahead).then_some(())?;
                is_whole = false;
            }
        }
        Some(if is_whole {
            Poll::Done(())
        } else if moved {
            Poll::Moved
        } else {
            Poll::Stalled
        })
    }
}

impl Exchange<'_> {
    /// Sends the reports that are due before a call whose copy has this `weight`.
    #[inline]
    pub(super) fn report(&mut self, weight: u64, finished: u64) {
        self.settling.count_copy(weight);
        for &link in self.sender.route {
            if let Some(report) = self.settling.report(link, finished) {
                self.sender.outgoing[link].tell(bytemuck::bytes_of(&report));
                self.awaits_reports = true;
            }
        }
    }

    /// The operation has finished, and all ranks have entered it.
    #[inline]
    pub(super) fn settle(&mut self) {
        if !self.sender.head.has(Head::UNFINISHED) {
            self.settling.settle(self.sender.head.sequence());
        }
    }

    /// Runs the sources of a non-blocking call. Returns whether the kernel has all its messages.
    #[inline]
    pub(super) fn send_all(&mut self, run: &mut Run<'_>) -> bool {
        let is_sealed = run.advance(u32::MAX, Run::WHOLE, &mut self.sender).is_ok() && run.has_run_sources();
        self.flush();
        for (peer, &link) in self.sender.route.iter().enumerate() {
            if self.is_read_due(link, 0) {
                // A fault is final, so the call that needs the link will meet it.
                let _ = self.receive(None, peer, 0);
            }
        }
        is_sealed && self.is_flushed()
    }

    /// Whether a subflow should have brought something other than messages.
    #[inline]
    fn is_read_due(&self, link: usize, number: usize) -> bool {
        let outgoing = &self.sender.outgoing[link];
        outgoing.subflows[number].sealer.unacknowledged() > READ_ACKNOWLEDGEMENTS_AFTER
            || number == 0 && (self.awaits_reports || self.sender.is_long && outgoing.awaits_counts())
    }

    /// Sends what the pieces below `ready` allow, and takes what has arrived. Returns whether anything moved.
    #[inline]
    pub(super) fn advance(&mut self, run: &mut Run<'_>, ready: u32) -> Result<bool, Fault> {
        let unexpected = |peer| Fault::Broken(peer, "a message came twice".into());
        let mut moved = run.advance(ready, self.burst, &mut self.sender).map_err(unexpected)?;
        if self.sender.is_long && !self.sender.is_timed && run.state.completed() > 0 {
            self.sender.is_timed = run.program.peers.iter().filter(|it| it.is_sent_to).count() <= Flows::MOST_RIVALS;
        }
        let has_sent = self.sender.has_sent;
        moved |= self.flush();
        if has_sent && self.sender.is_long {
            self.burst = if self.is_flushed() { MOST_BURST.min(4 * self.burst) } else { FIRST_BURST };
        }
        for (peer, &link) in self.sender.route.iter().enumerate() {
            for number in 0..self.sender.subflows(link).len() {
                let received = if run.state.expects(peer) {
                    self.receive(Some(run), peer, number)?
                } else {
                    // The peer may be gone by now, with all that it needed.
                    self.is_read_due(link, number) && self.receive(Some(run), peer, number).unwrap_or(false)
                };
                moved |= received;
                // An acknowledgement alone can wait for the next turn, in which it may leave with data.
                if self.sender.has_sent {
                    self.flush();
                }
            }
        }
        self.awaits_reports = false;
        Ok(moved)
    }

    /// Whether the kernel has all that the operation has sent.
    #[inline]
    pub(super) fn is_flushed(&self) -> bool {
        !self.sender.route.iter().flat_map(|&link| self.sender.subflows(link)).any(|subflow| self.sender.owes(subflow))
    }

    #[inline]
    fn flush(&mut self) -> bool {
        let (mut moved, mut is_interrupted) = (false, false);
        for &link in self.sender.route {
            let outgoing = &mut self.sender.outgoing[link];
            if self.sender.is_long {
                moved |= outgoing.flush(self.sender.is_timed) > 0;
                is_interrupted |= outgoing.next_growth().is_some_and(|at| Instant::now() >= at);
            } else {
                moved |= outgoing.subflows[0].flush() > 0;
            }
            is_interrupted |= self.sender.subflows(link).iter().any(|subflow| !subflow.connection.may_write());
        }
        (self.sender.is_interrupted, self.sender.has_sent) = (is_interrupted, false);
        moved
    }

    /// Whether there is something to [mend](Exchange::mend).
    #[inline]
    pub(super) fn is_interrupted(&self) -> bool {
        self.sender.is_interrupted
    }

    /// Gets the subflows that are between connections their next, and links the subflows that they want. Returns whether
    /// that has got anywhere, or else the peer that the operation needs and will not get.
    #[cold]
    pub(super) fn mend(
        &mut self,
        run: &Run<'_>,
        ask: impl Fn(Node, Fetch<'_>) -> Result<Option<Delivery>, Error>,
    ) -> Result<bool, (usize, Error)> {
        let mut moved = false;
        for (peer, &link) in self.sender.route.iter().enumerate() {
            let node = self.nodes[link];
            for number in 0..self.sender.subflows(link).len() {
                let is_needed = run.state.expects(peer) || self.sender.owes(&self.sender.subflows(link)[number]);
                let subflow = &mut self.sender.outgoing[link].subflows[number];
                let ask = |held: Held<'_>| ask(node, Fetch { subflow: number as u32, held: Some(held) });
                match subflow.mend(&mut self.incoming[link][number].opener, ask) {
                    Ok(mended) => moved |= mended,
                    Err(error) if is_needed => return Err((peer, error)),
                    // Only acknowledgements are lost.
                    Err(_) => {}
                }
            }
            let held = self.incoming.iter().map(SmallVec::len).sum();
            if self.sender.is_long
                && let Some(opener) = self.sender.outgoing[link].grow(held, |fetch| ask(node, fetch))
            {
                self.incoming[link].push(Incoming { opener, is_ahead: false });
                moved = true;
            }
        }
        Ok(moved)
    }

    /// Takes the records that a subflow has already or, if there are none, those that one read brings. With no `run`,
    /// the operation's own go to the inbox.
    #[inline]
    fn receive(&mut self, mut run: Option<&mut Run<'_>>, peer: usize, number: usize) -> Result<bool, Fault> {
        let link = self.sender.route[peer];
        let took = self.take_records(run.as_deref_mut(), peer, number)?;
        let Incoming { opener, is_ahead } = &mut self.incoming[link][number];
        if took || *is_ahead {
            return Ok(took);
        }
        let connection = &mut self.sender.outgoing[link].subflows[number].connection;
        if !connection.may_read() {
            return Ok(false);
        }
        match recv(&connection.socket, opener.space(), RecvFlags::DONTWAIT) {
            Ok((0, _)) => connection.break_off("it was closed"),
            Ok((count, _)) => opener.filled(count),
            Err(cause) if is_transient(cause) => return Ok(false),
            Err(cause) => connection.break_off(cause),
        }
        self.take_records(run, peer, number).map(|_| true)
    }

    #[inline]
    fn take_records(&mut self, mut run: Option<&mut Run<'_>>, peer: usize, number: usize) -> Result<bool, Fault> {
        let (link, mut took) = (self.sender.route[peer], false);
        let Incoming { opener, is_ahead } = &mut self.incoming[link][number];
        let senseless = || Fault::Broken(peer, "it sent a message that fits no step".into());
        *is_ahead = false;
        while let Some(payload) = (opener.peek(&mut self.sender.outgoing[link].subflows[number].sealer))
            .map_err(|cause| Fault::Broken(peer, cause.to_string()))?
        {
            let ours = self.sender.head;
            match (Record::parse(payload).ok_or_else(senseless)?, &mut run) {
                (Record::Messages(head, messages), Some(run)) if head.sequence() == ours.sequence() => {
                    if !head.agrees_with(&ours) && head.digest == ours.digest {
                        return Err(Fault::Mismatch(peer, head.signature()));
                    }
                    if head.digest != ours.digest || head.has(Head::POSTED) {
                        return Err(Fault::ForDaemons);
                    }
                    if head.has(Head::UNFINISHED) && !ours.has(Head::UNFINISHED) {
                        self.sender.adopt(Head::UNFINISHED);
                    }
                    self.settling.agree(link, head.sequence());
                    run.receive_all(peer, messages, &mut self.sender).map_err(|_| senseless())?;
                }
                (Record::Messages(head, _), _) if head.sequence() > ours.sequence() => {
                    *is_ahead = true;
                    break;
                }
                // What nobody awaits is left over from an operation that went to the daemon after all.
                (Record::Messages(head, messages), _) => {
                    if self.inbox.offer(link, &head, messages) {
                        self.settling.agree(link, head.sequence());
                    }
                }
                (Record::Counts(counts), _) => self.sender.outgoing[link].hear(counts),
                (Record::Report(report), _) => self.settling.hear(link, report),
            }
            opener.consume();
            took = true;
        }
        Ok(took)
    }

    /// Returns when a link that the operation waits for is ready, `doorbell` is rung, `limit` has passed or a
    /// signal has come.
    pub(super) fn sleep(&self, run: &Run<'_>, doorbell: BorrowedFd<'_>, mut limit: Duration) {
        let mut fds: SmallVec<[_; 16]> = smallvec![PollFd::from_borrowed_fd(doorbell, PollFlags::IN)];
        for (peer, &link) in self.sender.route.iter().enumerate() {
            for (subflow, incoming) in self.sender.subflows(link).iter().zip(&self.incoming[link]) {
                let (connection, mut events) = (&subflow.connection, PollFlags::empty());
                events.set(PollFlags::IN, run.state.expects(peer) && !incoming.is_ahead && connection.may_read());
                let is_sent_to = run.program.peers[peer].is_sent_to;
                events.set(PollFlags::OUT, subflow.is_full && is_sent_to && connection.may_write());
                limit = limit.min(connection.longest_sleep());
                if !events.is_empty() {
                    fds.push(PollFd::from_borrowed_fd(connection.socket.as_fd(), events));
                }
            }
            if let Some(at) = self.sender.outgoing[link].next_growth().filter(|_| self.sender.is_long) {
                limit = limit.min(at.saturating_duration_since(Instant::now()));
            }
        }
        // Every failure means "look again", which the caller does anyway.
        let _ = poll(&mut fds, Timespec::try_from(limit).ok().as_ref());
        if !fds[0].revents().is_empty() {
            let _ = recv(doorbell, &mut [0; 64], RecvFlags::DONTWAIT);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use muster_api::v1::LinkState;

    use super::{
        super::{executor::Outbox, link::Subflow},
        *,
    };

    fn delivery(socket: UnixStream) -> Delivery {
        Delivery {
            state: LinkState { routes: 2, ..LinkState::default() },
            fds: vec![socket.into(), muster_shm::replay::create().unwrap()],
            keys: None,
        }
    }

    #[test]
    fn between_connections_an_operation_waits_only_for_messages_that_nobody_else_will_send() {
        let ((socket, _peer), mut links) = (UnixStream::pair().unwrap(), Links::default());
        links.add(Node(1), delivery(socket)).unwrap();
        let mut exchange = links.exchange(&[0], Head::of_number(0), Kind::Allreduce, 1);
        exchange.sender.send(0, 0, 0, [7][..].into());
        exchange.flush();

        let Subflow { connection, sealer, .. } = &mut exchange.sender.outgoing[0].subflows[0];
        connection.break_off("it was reset");
        sealer.acknowledge_after(0);
        exchange.flush();
        assert!(exchange.sender.subflows(0)[0].is_full && exchange.is_flushed());
        exchange.sender.send(0, 1, 0, [7][..].into());
        exchange.flush();
        assert!(!exchange.is_flushed());

        let (state, next) = (LinkState { generation: 1, ..LinkState::default() }, UnixStream::pair().unwrap());
        let replaying = |_: Held<'_>| Ok(Some(Delivery { state, fds: vec![next.0.into()], keys: None }));
        exchange.sender.outgoing[0].subflows[0].mend(&mut exchange.incoming[0][0].opener, replaying).unwrap();
        assert!(exchange.is_flushed() && !exchange.sender.subflows(0)[0].connection.may_write());
    }

    #[test]
    fn a_piece_that_a_short_receiver_awaits_does_not_wait_for_a_second_subflow() {
        let ([first, second], mut links) = ([(); 2].map(|()| UnixStream::pair().unwrap()), Links::default());
        links.add(Node(1), delivery(first.0)).unwrap();
        let link = &mut links.outgoing[0];
        link.grow(1, |_| Ok(Some(delivery(second.0)))).unwrap();
        link.hear([2, 2]);
        link.subflows[1].sealer.push(&vec![0; 16 << 20]);
        link.subflows[1].flush();
        let exchange = links.exchange(&[0], Head::of_number(0), Kind::Alltoallv, 1 << 20);
        assert_eq!([1, 2, 3].map(|piece| exchange.sender.is_backlogged(0, piece)), [false, false, true]);
    }
}
