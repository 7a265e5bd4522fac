//! Puts one operation's messages into records, each on the subflow that should carry it.

use muster_api::Kind;
use muster_shm::Span;

use super::{
    executor::Outbox,
    link::{Link, Subflow},
    record::{Head, Label},
    uneven,
};

const HEAD_LEN: usize = size_of::<Head>();
const LABEL_LEN: usize = size_of::<Label>();
/// A call with blocks of this size is long: it is striped over all of a link's subflows.
const STRIPED: u64 = 64 << 10;
/// A message of this size has a record to itself, so that it is sealed from where it lies.
const LONG: usize = 4 << 10;

pub(super) struct Sender<'a> {
    pub(super) outgoing: &'a mut [Link],
    /// The link to each of the program's peers.
    pub(super) route: &'a [usize],
    pub(super) head: Head,
    pub(super) is_long: bool,
    first_striped: u32,
    /// Whether the network alone sets the pace: all ranks have come, and few links share the wire.
    pub(super) is_timed: bool,
    /// Whether one of the links lacked a connection when it was last used.
    pub(super) is_interrupted: bool,
    /// Whether a message has been sent since the last flush.
    pub(super) has_sent: bool,
}

impl<'a> Sender<'a> {
    #[inline]
    pub(super) fn new(
        outgoing: &'a mut [Link],
        route: &'a [usize],
        head: Head,
        kind: Kind,
        longest_block: u64,
    ) -> Self {
        let is_long = longest_block >= STRIPED && kind.waits_for_all();
        // Where blocks differ, only a piece that is so far in tells that the call is long for its receiver too.
        let first_striped = if kind.is_uneven() { (STRIPED / uneven::PIECE) as u32 + 1 } else { 0 };
        Sender {
            outgoing,
            route,
            head,
            is_long,
            first_striped,
            is_timed: false,
            is_interrupted: false,
            has_sent: false,
        }
    }

    /// Whether a piece may take any subflow. If not, its receiver may read only the first, so it must wait for no other.
    #[inline]
    fn is_striped(&self, piece: u32) -> bool {
        self.is_long && piece >= self.first_striped
    }

    /// The subflows of a link that the operation uses.
    #[inline]
    pub(super) fn subflows(&self, link: usize) -> &[Subflow] {
        let all = &self.outgoing[link].subflows;
        if self.is_long { all } else { &all[..1] }
    }

    /// Passes a flag on in all that is sent from now on, so that it reaches every rank before its result does.
    #[cold]
    pub(super) fn adopt(&mut self, flag: u64) {
        self.head = self.head.with(flag);
        for &link in self.route {
            self.outgoing[link].subflows.iter_mut().for_each(|subflow| subflow.sealer.seal());
        }
    }

    /// Whether a subflow has some of the operation's messages still to write. The peer need not read anything else, such
    /// as what an earlier operation has left, or an acknowledgement that waits behind a replay.
    #[inline]
    pub(super) fn owes(&self, subflow: &Subflow) -> bool {
        subflow
            .used_by
            .is_some_and(|(sequence, end)| sequence == self.head.sequence() && subflow.sealer.written() < end)
    }
}

impl Outbox for Sender<'_> {
    #[inline]
    fn send(&mut self, peer: usize, message: u32, piece: u32, data: Span<'_>) {
        let (is_striped, link) = (self.is_striped(piece), &mut self.outgoing[self.route[peer]]);
        let number = if is_striped { link.choose(data.size() as u64) } else { 0 };
        let Subflow { sealer, used_by, .. } = &mut link.subflows[number];
        if data.size() >= LONG || sealer.room() < LABEL_LEN + data.size() {
            sealer.begin(HEAD_LEN + LABEL_LEN + data.size());
            sealer.push(bytemuck::bytes_of(&self.head));
        }
        sealer.push(bytemuck::bytes_of(&[message, piece]));
        if data.size() >= LONG {
            sealer.push_last(data.as_payload())
        } else {
            sealer.push(data.as_payload())
        }
        (*used_by, self.has_sent) = (Some((self.head.sequence(), sealer.written() + sealer.backlog())), true);
    }

    #[inline]
    fn is_backlogged(&self, peer: usize, piece: u32) -> bool {
        let link = &self.outgoing[self.route[peer]];
        if self.is_striped(piece) { link.is_backlogged() } else { link.subflows[0].is_full }
    }
}
