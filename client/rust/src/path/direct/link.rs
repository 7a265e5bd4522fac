//! The sending side of one direct link: its subflows, how many it should have, and which takes the next message.
//!
//! A link begins with one, and short calls use no other. Messages carry their numbers, so they may arrive in any order.
//! A daemon opens a further subflow only when both leaders ask. So each tells the other how many it wants and how many
//! it has, and sends only on those that both have.

use std::{
    io::IoSlice,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use muster_api::Result;
use muster_shm::tcp::undelivered;
use muster_wire::{Flows, MOST_SUBFLOWS, Opener, Sealer, Striper};
use rustix::{
    io::Errno,
    net::{SendAncillaryBuffer, SendFlags, send, sendmsg},
};
use smallvec::SmallVec;

use super::connection::{Connection, Delivery, Fetch, Held, has_room_for_another};

/// The most chunks of the replay ring in one write.
const SLICES: usize = 16;
/// Enough that a subflow of a sixteenth the rate gets its turn, and little enough to stay in cache.
const MOST_BACKLOG: u64 = 1 << 20;
/// A leader asks again for a further subflow after these pauses, each twice the last.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// The payload of a record that says how many subflows a leader wants, and how many it has.
pub(super) type Counts = [u8; 2];

pub(super) struct Subflow {
    pub(super) connection: Connection,
    pub(super) sealer: Sealer,
    /// Whether the socket has refused bytes that are sealed.
    pub(super) is_full: bool,
    /// The last operation that sent a message on it, and where in the stream that message ends.
    pub(super) used_by: Option<(u64, u64)>,
}

pub(super) struct Link {
    pub(super) subflows: SmallVec<[Subflow; 1]>,
    flows: Flows,
    striper: Striper,
    is_timed: bool,
    /// The subflow that messages go to, and for how many more bytes.
    turn: (usize, u64),
    /// What the peer has said last, and has been told.
    heard: Counts,
    told: Counts,
    /// When to ask the daemon for the next subflow, and the pause after that.
    retry: (Instant, Duration),
}

pub(super) fn is_transient(cause: Errno) -> bool {
    matches!(cause, Errno::AGAIN | Errno::INTR)
}

impl Subflow {
    /// As [`Connection::mend`]. A daemon that is still replaying will send all that is sealed, so no operation stays for
    /// that: the peer may have it already, and not read again for long.
    #[cold]
    pub(super) fn mend(
        &mut self,
        opener: &mut Opener,
        ask: impl FnOnce(Held<'_>) -> Result<Option<Delivery>>,
    ) -> Result<bool> {
        let mut is_replaying = false;
        let mended = self.connection.mend((&mut self.sealer, opener), |held| {
            ask(held).inspect(|answer| is_replaying = answer.as_ref().is_some_and(|it| it.state.written.is_none()))
        })?;
        Ok(mended | (is_replaying && self.used_by.take().is_some()))
    }

    /// Seals what is gathered, and writes as much as the socket takes. Returns how much that is.
    #[inline]
    pub(super) fn flush(&mut self) -> u64 {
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
        before - self.sealer.backlog()
    }
}

impl Link {
    /// Also gives the receiving side of its first subflow.
    pub(super) fn new(delivery: Delivery) -> Result<(Link, Opener)> {
        let routes = delivery.state.routes as usize;
        let mut link = Link {
            subflows: SmallVec::new(),
            flows: Flows::new(routes, Duration::ZERO),
            striper: Striper::new(routes, Duration::ZERO),
            is_timed: false,
            turn: (0, 0),
            heard: [1, 1],
            told: [1, 1],
            retry: (Instant::now(), FIRST_PAUSE),
        };
        link.add(delivery).map(|opener| (link, opener))
    }

    fn add(&mut self, delivery: Delivery) -> Result<Opener> {
        let (connection, sealer, opener) = Connection::first(delivery)?;
        self.subflows.push(Subflow { connection, sealer, is_full: false, used_by: None });
        Ok(opener)
    }

    /// How many subflows it sends on.
    #[inline]
    fn usable(&self) -> usize {
        self.flows.wanted().min(self.subflows.len()).min(self.heard[1].into())
    }

    /// Whether the peer has yet to say that it has all the subflows that this end wants.
    #[inline]
    pub(super) fn awaits_counts(&self) -> bool {
        usize::from(self.heard[1]) < self.flows.wanted()
    }

    /// Seals a record that belongs to no operation.
    pub(super) fn tell(&mut self, payload: &[u8]) {
        let sealer = &mut self.subflows[0].sealer;
        sealer.begin(payload.len());
        sealer.push_last(payload);
    }

    pub(super) fn hear(&mut self, counts: Counts) {
        self.heard = counts.map(|count| count.clamp(1, MOST_SUBFLOWS as u8));
    }

    /// When to [grow](Link::grow), if either end wants more subflows than this one has.
    #[inline]
    pub(super) fn next_growth(&self) -> Option<Instant> {
        (self.subflows.len() < self.flows.wanted().max(self.heard[0].into())).then_some(self.retry.0)
    }

    /// Asks the daemon for the next subflow, if it is time to. The leader has `held` in all. Gives the new one's
    /// receiving side. A link that gets none is only slower.
    #[cold]
    pub(super) fn grow(
        &mut self,
        held: usize,
        ask: impl FnOnce(Fetch<'_>) -> Result<Option<Delivery>>,
    ) -> Option<Opener> {
        let now = Instant::now();
        self.next_growth().filter(|&at| now >= at)?;
        self.retry = (now + self.retry.1, LONGEST_PAUSE.min(2 * self.retry.1));
        has_room_for_another(&self.subflows[0].connection.socket, held).then_some(())?;
        let delivery = ask(Fetch { subflow: self.subflows.len() as u32, held: None }).ok()??;
        self.add(delivery).ok().inspect(|_| self.retry = (now, FIRST_PAUSE))
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        self.subflows.iter().any(|subflow| subflow.is_full)
    }

    fn observe(&mut self, now: Instant) {
        let served = self.striper.observe(now, self.usable(), |number| {
            let Subflow { connection, sealer, .. } = &self.subflows[number];
            connection.may_write().then(|| sealer.load(undelivered(connection.socket.as_fd())))
        });
        if let Some(served) = served.filter(|_| self.is_timed && self.usable() == self.flows.wanted()) {
            self.flows.note(served, self.is_waiting());
        }
    }

    /// The subflow for a message of a long call.
    #[inline]
    pub(super) fn choose(&mut self, len: u64) -> usize {
        if self.usable() == 1 {
            return 0;
        }
        let now = Instant::now();
        if self.turn.1 < len || self.turn.0 >= self.usable() {
            self.observe(now);
            self.turn = self.striper.pick(now, len, |number| self.subflows[number].is_full);
        }
        self.striper.gave(now, self.turn.0, len);
        self.turn.1 = self.turn.1.saturating_sub(len);
        self.turn.0
    }

    /// Whether a long call's messages would have to wait, whichever subflow they took, or have piled up on one.
    #[inline]
    pub(super) fn is_backlogged(&self) -> bool {
        let usable = || self.subflows[..self.usable()].iter();
        usable().all(|it| it.is_full) || usable().any(|it| it.is_full && it.sealer.backlog() >= MOST_BACKLOG)
    }

    /// Flushes all subflows for a long call, and returns how much they took. The link's rate `is_timed` if nothing but
    /// the network can be holding it up.
    pub(super) fn flush(&mut self, is_timed: bool) -> u64 {
        let counts = [self.flows.wanted() as u8, self.subflows.len() as u8];
        if std::mem::replace(&mut self.told, counts) != counts {
            self.tell(&counts);
        }
        let bytes = self.subflows.iter_mut().map(Subflow::flush).sum();
        self.is_timed = is_timed;
        if self.is_waiting() || self.usable() > 1 && self.striper.is_busy() {
            self.observe(Instant::now());
        }
        bytes
    }
}
