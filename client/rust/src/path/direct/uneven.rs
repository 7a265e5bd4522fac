//! An alltoallv or allgatherv among nodes of one rank each. No rank knows the others' counts, so it has no schedule.
//!
//! Each rank first sends every other a summary of its counts, and the start of its block. From all the summaries
//! every rank draws the same conclusion: go on, or leave the call to the daemon. The rest of the blocks then move side
//! by side, each at a rate in proportion to its length, so that no port has more to carry than its share.

use std::{
    hash::{Hash, Hasher},
    ops::Range,
};

use muster_shm::{Region, Span};
use siphasher::sip::SipHasher13;

/// A switch's queue takes about this much from several senders at once.
pub(super) const BURST: u64 = 128 << 10;
const LEAST_START: u64 = 2 << 10;
pub(super) const PIECE: u64 = 32 << 10;
const SUMMARY: u32 = 0;
const DATA: u32 = 1;

/// The length of the block that follows, what the sender sends and receives in all, and its term of the checksum.
type Summary = [u64; 4];

/// A message: its peer, its number, its piece and its data.
pub(super) type Message<'a> = (usize, u32, u32, Span<'a>);

/// One block between this rank and a peer.
struct Transfer {
    block: u32,
    len: u64,
    /// The next piece, or how many have come. The first is the start of the block.
    next: u32,
    /// The share of a piece by which its pieces are put off, so that a sender's peers take turns.
    phase: f64,
}

impl Transfer {
    fn range(&self, start: u64) -> Range<u64> {
        let end = start + u64::from(self.next) * PIECE;
        (if self.next == 0 { 0 } else { end - PIECE }).min(self.len)..end.min(self.len)
    }

    /// When the next piece is due, as a share of the whole exchange. Both ends find the same.
    fn due(&self, start: u64) -> Option<f64> {
        let range = self.range(start);
        (!range.is_empty()).then(|| (range.start as f64 + self.phase * PIECE as f64) / self.len as f64)
    }
}

struct Pair {
    outgoing: Transfer,
    incoming: Transfer,
    /// The length that the peer has given for its block.
    announced: Option<u64>,
}

/// One call's state. It is kept for the next, so that a call allocates nothing.
#[derive(Default)]
pub(super) struct Uneven {
    pairs: Vec<Pair>,
    /// The bytes in a block's first piece.
    start: u64,
    summary: Summary,
    /// How many summaries have been sent, and how many are still to come.
    told: usize,
    awaited: usize,
    /// Adds up to zero over all ranks if each pair's two ends count alike.
    checksum: u64,
    /// The least and the most that any node sends or receives.
    loads: (u64, u64),
    sent: u64,
    received: u64,
    /// This rank's input block and output block, and what is still to be copied between them.
    own: (u32, u32, Range<u64>),
}

fn hash(from: u32, to: u32, len: u64) -> u64 {
    let mut hasher = SipHasher13::new();
    (from, to, len).hash(&mut hasher);
    hasher.finish()
}

impl Uneven {
    /// `ranks` are the peers' in rotation, and last this one's.
    pub(super) fn begin(&mut self, ranks: &[u32], input: &Region, output: &Region) {
        let (peers, me) = (ranks.len() - 1, ranks[ranks.len() - 1]);
        let transfer = |side: &Region, rank: u32, place: usize| {
            let block = if side.blocks().count() > 1 { rank } else { 0 };
            Transfer { block, len: side.blocks().get(block).len, next: 0, phase: place as f64 / peers as f64 }
        };
        self.pairs.clear();
        self.checksum = 0;
        for (place, &rank) in ranks.iter().enumerate() {
            let (outgoing, incoming) =
                (transfer(input, rank, place), transfer(output, rank, peers.saturating_sub(place + 1)));
            self.checksum =
                self.checksum.wrapping_add(hash(me, rank, outgoing.len).wrapping_sub(hash(rank, me, incoming.len)));
            if rank == me {
                self.own = (outgoing.block, incoming.block, 0..outgoing.len.min(incoming.len));
            } else {
                self.pairs.push(Pair { outgoing, incoming, announced: None });
            }
        }
        let sends: u64 = self.pairs.iter().map(|pair| pair.outgoing.len).sum();
        let receives: u64 = self.pairs.iter().map(|pair| pair.incoming.len).sum();
        (self.summary, self.loads) = ([0, sends, receives, self.checksum], (sends.min(receives), sends.max(receives)));
        self.start = (BURST / ranks.len() as u64).clamp(LEAST_START, PIECE);
        (self.told, self.awaited, self.sent, self.received) = (0, peers, 0, 0);
    }

    fn is_paced(&self) -> bool {
        self.pairs.len() > 1 && self.loads.1 > BURST
    }

    /// Whether the call is the daemon's: to name counts that differ, or because only its grants can pace an exchange
    /// in which some nodes carry much more than others.
    pub(super) fn is_declined(&self) -> bool {
        let (least, most) = self.loads;
        self.awaited == 0 && (self.checksum != 0 || self.is_paced() && most - least > least / 2)
    }

    fn is_agreed(&self) -> bool {
        self.awaited == 0 && !self.is_declined()
    }

    pub(super) fn expects(&self, peer: usize) -> bool {
        let Pair { incoming, announced, .. } = &self.pairs[peer];
        announced.is_none() || !incoming.range(self.start).is_empty()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.is_agreed() && [self.sent, self.received] == self.summary[1..3] && self.own.2.is_empty()
    }

    /// The next summary, if any is left to send. All go before any data.
    pub(super) fn next_summary(&mut self) -> Option<Message<'_>> {
        self.summary[0] = self.pairs.get(self.told)?.outgoing.len;
        self.told += 1;
        Some((self.told - 1, SUMMARY, 0, bytemuck::bytes_of(&self.summary).into()))
    }

    /// The next piece, if it may go now. A node keeps within `max_lead` bytes of the share that it has received.
    pub(super) fn next_piece<'a>(
        &mut self,
        input: &'a Region,
        max_lead: i64,
        is_backlogged: impl Fn(usize, u32) -> bool,
    ) -> Option<Message<'a>> {
        let start = self.start;
        let unstarted = self.pairs.iter().position(|pair| pair.outgoing.next == 0 && pair.outgoing.len > 0);
        let peer = unstarted.or_else(|| {
            let dues = self.pairs.iter().enumerate().filter_map(|(peer, pair)| Some((peer, pair.outgoing.due(start)?)));
            let (peer, due) = dues.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| self.is_agreed())?;
            let [_, sends, receives, _] = self.summary.map(|it| it as f64);
            let may_go = !self.is_paced()
                || (self.sent as f64) < self.received as f64 * sends / receives + max_lead as f64
                // The earliest piece of all passes this test, so some node can always go on.
                || self.pairs.iter().filter_map(|pair| pair.incoming.due(start)).all(|awaited| due <= awaited);
            (may_go && !is_backlogged(peer, self.pairs[peer].outgoing.next)).then_some(peer)
        })?;
        let outgoing = &mut self.pairs[peer].outgoing;
        let data = input.span(outgoing.block, outgoing.range(start));
        outgoing.next += 1;
        self.sent += data.size() as u64;
        Some((peer, DATA, outgoing.next - 1, data))
    }

    /// Copies some of the rank's block for itself. Returns whether any was left.
    pub(super) fn copy_own(&mut self, input: &Region, output: &Region) -> bool {
        let (from, to, left) = &mut self.own;
        let range = left.start..left.end.min(left.start + BURST);
        left.start = range.end;
        output.span_mut(*to, range.clone()).copy_from(input.span(*from, range.clone()));
        !range.is_empty()
    }

    /// Takes the message that `bytes` begin with, and returns its length, or nothing if it is unexpected.
    pub(super) fn receive(&mut self, peer: usize, label: (u32, u32), bytes: &[u8], output: &Region) -> Option<usize> {
        let Pair { incoming, announced, .. } = &mut self.pairs[peer];
        match (label, *announced) {
            ((SUMMARY, 0), None) => {
                let [len, sends, receives, term]: Summary =
                    bytemuck::pod_read_unaligned(bytes.get(..size_of::<Summary>())?);
                (*announced, self.awaited) = (Some(len), self.awaited - 1);
                self.checksum = self.checksum.wrapping_add(term);
                self.loads = (self.loads.0.min(sends).min(receives), self.loads.1.max(sends).max(receives));
                Some(size_of::<Summary>())
            }
            ((DATA, 0), Some(len)) if len != incoming.len => Some(bytes.get(..len.min(self.start) as usize)?.len()),
            // A later piece may pass the summary, by another subflow. Its sender has seen that the counts agree.
            ((DATA, piece), announced) if announced.map_or(piece > 0, |len| len == incoming.len) => {
                let range = Transfer { next: piece, ..*incoming }.range(self.start);
                let data = bytes.get(..(range.end - range.start) as usize).filter(|data| !data.is_empty())?;
                output.span_mut(incoming.block, range).copy_from(data.into());
                incoming.next += 1;
                self.received += data.len() as u64;
                Some(data.len())
            }
            _ => None,
        }
    }
}
