//! A leader's direct links, and the form of messages on them.
//!
//! A record's payload is an operation's number and signature, the digest of the calls before it, and then any number of
//! its messages: each one's number, its piece, and its data, whose length both ends know.

use std::{
    io::IoSlice,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use muster_api::{Error, Node, Signature};
use muster_shm::Span;
use muster_wire::{Opener, Sealer};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, send, sendmsg},
};
use smallvec::{SmallVec, smallvec};

use super::{
    connection::{Connection, Delivery, Held},
    executor::{Outbox, Run, Unexpected},
};

type Head = [u64; 5];

const HEAD_LEN: usize = size_of::<Head>();
const LABEL_LEN: usize = 8;
/// A link that brings no messages is read only for acknowledgements, once the peer should have sent one.
const READ_ACKNOWLEDGEMENTS_AFTER: u64 = 384 << 10;
/// The most chunks of the replay ring in one write.
const SLICES: usize = 8;
/// A message of this size has a record to itself, so that it is sealed from where it lies.
const LONG: usize = 4 << 10;

/// What has gone wrong with a peer, which is named by its place in the program.
#[derive(Debug)]
pub(super) enum Fault {
    /// It called the operation differently.
    Mismatch(usize, Option<Signature>),
    /// It called some earlier one differently, which only the daemons can name.
    EarlierMismatch,
    /// Its link can be used no further, for this reason.
    Broken(usize, String),
}

struct Outgoing {
    connection: Connection,
    sealer: Sealer,
    /// Whether the socket has refused bytes that are sealed.
    is_full: bool,
}

struct Incoming {
    node: Node,
    opener: Opener,
    /// Whether its next record belongs to a later operation.
    is_ahead: bool,
}

/// The two halves are apart, so that a message can be sent on while it is borrowed from the link that brought it.
#[derive(Default)]
pub(super) struct Links {
    outgoing: Vec<Outgoing>,
    incoming: Vec<Incoming>,
}

/// The links as one operation uses them.
pub(super) struct Exchange<'a> {
    sender: Sender<'a>,
    incoming: &'a mut [Incoming],
    sequence: u64,
}

struct Sender<'a> {
    outgoing: &'a mut [Outgoing],
    /// The link to each of the program's peers.
    route: &'a [usize],
    head: Head,
    /// Whether one of those was between connections when it was last used.
    is_interrupted: bool,
}

impl Links {
    /// Where the link to `node` is.
    pub(super) fn find(&self, node: Node) -> Option<usize> {
        self.incoming.iter().position(|link| link.node == node)
    }

    pub(super) fn count(&self) -> usize {
        self.incoming.len()
    }

    pub(super) fn add(&mut self, node: Node, delivery: Delivery) -> Result<(), Error> {
        let (connection, sealer, opener) = Connection::first(delivery)?;
        self.outgoing.push(Outgoing { connection, sealer, is_full: false });
        self.incoming.push(Incoming { node, opener, is_ahead: false });
        Ok(())
    }

    #[inline]
    pub(super) fn exchange<'a>(
        &'a mut self,
        route: &'a [usize],
        (sequence, digest): (u64, u64),
        signature: &Signature,
    ) -> Exchange<'a> {
        let [kind, root, count] = signature.to_words();
        let head = [sequence, kind, root, count, digest];
        Exchange {
            sender: Sender { outgoing: &mut self.outgoing, route, head, is_interrupted: false },
            incoming: &mut self.incoming,
            sequence,
        }
    }
}

impl Outbox for Sender<'_> {
    #[inline]
    fn send(&mut self, peer: usize, message: u32, piece: u32, data: Span<'_>) {
        let sealer = &mut self.outgoing[self.route[peer]].sealer;
        if data.size() >= LONG || sealer.room() < LABEL_LEN + data.size() {
            sealer.begin(HEAD_LEN + LABEL_LEN + data.size());
            sealer.push(bytemuck::bytes_of(&self.head));
        }
        sealer.push(bytemuck::bytes_of(&[message, piece]));
        if data.size() >= LONG { sealer.push_last(data.as_payload()) } else { sealer.push(data.as_payload()) }
    }

    #[inline]
    fn is_backlogged(&self, peer: usize) -> bool {
        self.outgoing[self.route[peer]].is_full
    }
}

impl Outgoing {
    /// Seals what is gathered, and writes as much as the socket takes. Returns whether it took anything.
    #[inline]
    fn flush(&mut self) -> bool {
        self.sealer.seal();
        let (before, flags) = (self.sealer.backlog(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        while self.sealer.backlog() > 0 && self.connection.may_write() {
            let (mut slices, mut count) = ([IoSlice::new(&[]); SLICES], 0);
            for (slice, bytes) in slices.iter_mut().zip(self.sealer.unwritten()) {
                (*slice, count) = (IoSlice::new(bytes), count + 1);
            }
            let offered: usize = slices[..count].iter().map(|slice| slice.len()).sum();
            let taken = match &slices[..count] {
                [only] => send(&self.connection.socket, only, flags),
                several => sendmsg(&self.connection.socket, several, &mut SendAncillaryBuffer::default(), flags),
            };
            let taken = taken.unwrap_or_else(|cause| {
                if !is_transient(cause) {
                    self.connection.break_off(cause);
                }
                0
            });
            self.sealer.wrote(taken);
            if taken < offered {
                break;
            }
        }
        self.is_full = self.sealer.backlog() > 0;
        self.sealer.backlog() < before
    }
}

fn is_transient(cause: Errno) -> bool {
    matches!(cause, Errno::AGAIN | Errno::INTR)
}

impl Exchange<'_> {
    /// Sends what the pieces below `ready` allow, and takes what has arrived. Returns whether anything moved.
    #[inline]
    pub(super) fn advance(&mut self, run: &mut Run<'_>, ready: u32) -> Result<bool, Fault> {
        let unexpected = |Unexpected| Fault::Broken(0, "a message came twice".into());
        let mut moved = run.advance(ready, &mut self.sender).map_err(unexpected)?;
        moved |= self.flush();
        for (peer, &link) in self.sender.route.iter().enumerate() {
            let received = if run.state.expects(peer) {
                self.receive(run, peer)?
            } else {
                // The peer may be gone by now, with all that it needed.
                self.sender.outgoing[link].sealer.unacknowledged() > READ_ACKNOWLEDGEMENTS_AFTER
                    && self.receive(run, peer).unwrap_or(false)
            };
            if received {
                moved = true;
                self.flush();
            }
        }
        Ok(moved)
    }

    /// Whether the kernel has all that the operation has sent.
    #[inline]
    pub(super) fn is_flushed(&self, run: &Run<'_>) -> bool {
        let links = run.program.peers.iter().zip(self.sender.route);
        links.filter(|(peer, _)| peer.is_sent_to).all(|(_, &link)| !self.sender.outgoing[link].is_full)
    }

    #[inline]
    fn flush(&mut self) -> bool {
        let (mut moved, mut is_interrupted) = (false, false);
        for &link in self.sender.route {
            let outgoing = &mut self.sender.outgoing[link];
            moved |= outgoing.flush();
            is_interrupted |= !outgoing.connection.may_write();
        }
        self.sender.is_interrupted = is_interrupted;
        moved
    }

    /// Whether there is something to [mend](Exchange::mend).
    #[inline]
    pub(super) fn is_interrupted(&self) -> bool {
        self.sender.is_interrupted
    }

    /// Gets the links that are between connections their next. Returns whether that has got anywhere, or else the peer
    /// that the operation needs and will not get.
    #[cold]
    pub(super) fn mend(
        &mut self,
        run: &Run<'_>,
        ask: impl Fn(Node, Held<'_>) -> Result<Option<Delivery>, Error>,
    ) -> Result<bool, (usize, Error)> {
        let mut moved = false;
        for (peer, &link) in self.sender.route.iter().enumerate() {
            let Outgoing { connection, sealer, is_full } = &mut self.sender.outgoing[link];
            let Incoming { node, opener, .. } = &mut self.incoming[link];
            match connection.mend((sealer, opener), |held| ask(*node, held)) {
                Ok(mended) => moved |= mended,
                Err(error) if run.state.expects(peer) || *is_full && run.program.peers[peer].is_sent_to => {
                    return Err((peer, error));
                }
                // Only acknowledgements are lost.
                Err(_) => {}
            }
        }
        Ok(moved)
    }

    /// Takes the records that are there already or, if there are none, those that one read brings.
    #[inline]
    fn receive(&mut self, run: &mut Run<'_>, peer: usize) -> Result<bool, Fault> {
        let link = self.sender.route[peer];
        let took = self.take_records(run, peer)?;
        if took || self.incoming[link].is_ahead {
            return Ok(took);
        }
        let (opener, connection) = (&mut self.incoming[link].opener, &mut self.sender.outgoing[link].connection);
        if !connection.may_read() {
            return Ok(false);
        }
        match recv(&connection.socket, opener.space(), RecvFlags::DONTWAIT) {
            Ok((0, _)) => connection.break_off("it was closed"),
            Ok((count, _)) => opener.filled(count),
            Err(cause) if is_transient(cause) => return Ok(false),
            Err(cause) => connection.break_off(cause),
        }
        self.take_records(run, peer).map(|_| true)
    }

    #[inline]
    fn take_records(&mut self, run: &mut Run<'_>, peer: usize) -> Result<bool, Fault> {
        let (link, mut took) = (self.sender.route[peer], false);
        let Incoming { opener, is_ahead, .. } = &mut self.incoming[link];
        let senseless = || Fault::Broken(peer, "it sent a message that fits no step".into());
        *is_ahead = false;
        while let Some(payload) = (opener.peek(&mut self.sender.outgoing[link].sealer))
            .map_err(|cause| Fault::Broken(peer, cause.to_string()))?
        {
            let (head, mut messages) = payload.split_first_chunk::<HEAD_LEN>().ok_or_else(senseless)?;
            let head: Head = bytemuck::pod_read_unaligned(head);
            if head != self.sender.head {
                let ([sequence, signature @ .., digest], [.., our_digest]) = (head, self.sender.head);
                *is_ahead = sequence > self.sequence;
                if *is_ahead {
                    break;
                }
                if sequence == self.sequence {
                    let mismatch = Fault::Mismatch(peer, Signature::from_words(signature));
                    return Err(if digest == our_digest { mismatch } else { Fault::EarlierMismatch });
                }
                // It is left over from an operation that went to the daemon after all.
                messages = &[];
            }
            while !messages.is_empty() {
                let (&label, rest) = messages.split_first_chunk::<LABEL_LEN>().ok_or_else(senseless)?;
                let [message, piece] = bytemuck::cast(label);
                messages =
                    &rest[run.receive(peer, message, piece, rest, &mut self.sender).map_err(|_| senseless())?..];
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
            let (outgoing, mut events) = (&self.sender.outgoing[link], PollFlags::empty());
            let (connection, is_sent_to) = (&outgoing.connection, run.program.peers[peer].is_sent_to);
            events
                .set(PollFlags::IN, run.state.expects(peer) && !self.incoming[link].is_ahead && connection.may_read());
            events.set(PollFlags::OUT, outgoing.is_full && is_sent_to && connection.may_write());
            limit = limit.min(connection.longest_sleep());
            if !events.is_empty() {
                fds.push(PollFd::from_borrowed_fd(connection.socket.as_fd(), events));
            }
        }
        // Every failure means "look again", which the caller does anyway.
        let _ = poll(&mut fds, Timespec::try_from(limit).ok().as_ref());
        if !fds[0].revents().is_empty() {
            let _ = recv(doorbell, &mut [0; 64], RecvFlags::DONTWAIT);
        }
    }
}
