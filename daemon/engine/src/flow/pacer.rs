//! Meters the operations in which many nodes send to one, at both ends of this node's link.
//!
//! What has been granted and has not arrived may be standing in a switch's queue, and what has been
//! offered and has not arrived claims this node's way out. Each is kept to what the link carries in a
//! millisecond or two, so a node serves about one peer at a time in each direction. Only offered slabs
//! are granted, so every grant is soon answered and none can block another for long.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    time::{Duration, Instant},
};

use muster_api::Node;

use crate::action::Handle;

/// What may be granted is what the link carries in this time and two round trips. More is slower even where
/// queues are deep, since a node's grants then wait behind the data that it sends.
const HORIZON: Duration = Duration::from_micros(1500);
/// Three frames, so that some arrive while others are granted.
const LEAST_ALLOWANCE: u64 = 48 << 10;
const MOST_ALLOWANCE: u64 = 8 << 20;
/// The bytes a second that the link is taken to carry until it has been timed.
const FIRST_RATE: f64 = 24e6;
/// A rate is timed over this many allowances, so that a burst from a shaper's bucket counts for little.
const SAMPLE: u64 = 12;

/// One direction of the link.
#[derive(Default)]
pub(crate) struct Gate {
    /// Messages that wait to pass, by their turns.
    waiting: BinaryHeap<Reverse<(u32, Handle, u32)>>,
    outstanding: u64,
    /// The node of the last message that passed.
    latest: Node,
    /// Since when something has been outstanding, and what has arrived since.
    sample: Option<(Instant, u64)>,
}

impl Gate {
    pub(crate) fn enqueue(&mut self, turn: u32, operation: Handle, message: u32) {
        self.waiting.push(Reverse((turn, operation, message)));
    }

    /// Takes out the messages of an operation.
    pub(crate) fn forget(&mut self, operation: Handle) {
        self.waiting.retain(|&Reverse((_, handle, ..))| handle != operation);
    }

    pub(crate) fn is_busy_with_other_than(&self, peer: Node) -> bool {
        self.outstanding > 0 && self.latest != peer
    }

    fn pop(&mut self) -> Option<(Handle, u32)> {
        self.waiting.pop().map(|Reverse((_, operation, message))| (operation, message))
    }

    pub(crate) fn passed(&mut self, now: Instant, peer: Node, bytes: u64) {
        if self.outstanding == 0 {
            self.sample = Some((now, 0));
        }
        self.outstanding += bytes;
        self.latest = peer;
    }

    pub(crate) fn cancelled(&mut self, bytes: u64) {
        self.outstanding = self.outstanding.saturating_sub(bytes);
    }

    /// Returns the link's rate, each time that `span` bytes have arrived with no pause.
    fn arrived(&mut self, now: Instant, bytes: u64, span: u64) -> Option<f64> {
        self.cancelled(bytes);
        let (since, seen) = self.sample.as_mut()?;
        *seen += bytes;
        let rate = (*seen >= span).then(|| *seen as f64 / now.saturating_duration_since(*since).as_secs_f64())?;
        self.sample = Some((now, 0));
        Some(rate)
    }
}

pub(crate) struct Pacer {
    /// Receives that could be granted.
    pub(crate) intake: Gate,
    /// Sends that could be offered.
    pub(crate) outlet: Gate,
    rate: f64,
    allowance: u64,
    /// The longest round trip to a node of the job, on an idle link.
    round_trip: Duration,
}

impl Default for Pacer {
    fn default() -> Self {
        let (intake, outlet, round_trip) = Default::default();
        let mut pacer = Pacer { intake, outlet, rate: FIRST_RATE, allowance: 0, round_trip };
        pacer.fit();
        pacer
    }
}

impl Pacer {
    /// The send whose turn it is, if the last turn is nearly over.
    pub(crate) fn next_offer(&mut self) -> Option<(Handle, u32)> {
        self.may_offer().then(|| self.outlet.pop())?
    }

    /// The receive whose turn it is, and the bytes that it may grant, if they are worth a frame.
    pub(crate) fn next_grant(&mut self) -> Option<(Handle, u32, u64)> {
        let room = self.room()?;
        self.intake.pop().map(|(operation, message)| (operation, message, room))
    }

    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.may_offer() || self.room().is_some()
    }

    #[inline]
    fn may_offer(&self) -> bool {
        !self.outlet.waiting.is_empty() && self.outlet.outstanding < self.allowance * 3 / 2
    }

    #[inline]
    fn room(&self) -> Option<u64> {
        let room = self.allowance.saturating_sub(self.intake.outstanding);
        (!self.intake.waiting.is_empty() && room >= self.allowance / 4).then_some(room)
    }

    pub(crate) fn note_round_trip(&mut self, round_trip: Duration) {
        self.round_trip = self.round_trip.max(round_trip);
        self.fit();
    }

    /// Granted bytes have arrived here.
    pub(crate) fn arrived(&mut self, now: Instant, bytes: u64) {
        let rate = self.intake.arrived(now, bytes, SAMPLE * self.allowance);
        self.learn(rate);
    }

    /// Offered bytes have arrived at their receiver.
    pub(crate) fn delivered(&mut self, now: Instant, bytes: u64) {
        let rate = self.outlet.arrived(now, bytes, SAMPLE * self.allowance);
        self.learn(rate);
    }

    /// A slow sample is more often a peer's or a processor's doing than the link's, so it counts for little.
    fn learn(&mut self, sample: Option<f64>) {
        let Some(sample) = sample else { return };
        self.rate =
            if sample > self.rate { sample.min(4.0 * self.rate) } else { self.rate + (sample - self.rate) / 8.0 };
        self.fit();
    }

    fn fit(&mut self) {
        let fitting = self.rate * (HORIZON + 2 * self.round_trip).as_secs_f64();
        self.allowance = (fitting as u64).clamp(LEAST_ALLOWANCE, MOST_ALLOWANCE);
    }
}
