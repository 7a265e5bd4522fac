//! What the two sides tell each other about one request: its words, watermarks, and the answer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use muster_api::Received;

use crate::{event_count::EventCount, ring::Line, sync::AtomicU64};

/// One request and its watermarks. Watermarks count the bytes of each block.
#[derive(Default)]
#[repr(C)]
pub struct Slot {
    pub(crate) words: Line<[AtomicU64; 15]>,
    rank: Line<RankMarks>,
    daemon: Line<DaemonMarks>,
}

#[derive(Default)]
#[repr(C)]
struct RankMarks {
    input_ready: AtomicU64,
    output_taken: AtomicU64,
    /// A sleeping rank wants to be woken only when one of the daemon's marks reaches its value here.
    wake_input_taken: AtomicU64,
    wake_output_ready: AtomicU64,
}

#[derive(Default)]
#[repr(C)]
struct DaemonMarks {
    state: AtomicU64,
    input_taken: AtomicU64,
    output_ready: AtomicU64,
    envelope: AtomicU64,
    count: AtomicU64,
}

const PENDING: u64 = 0;
const DONE: u64 = 1;
const FAILED: u64 = 2;

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Done(Received),
    /// The reason was stored before, in the slot's error cell.
    Failed,
}

impl Slot {
    /// Rank: starts a request, which its entry on the ring then publishes.
    #[inline]
    pub(crate) fn reset(&self, input_ready: u64) {
        self.mark(input_ready, 0);
        self.wake_at(u64::MAX, u64::MAX);
        for word in [&self.daemon.0.state, &self.daemon.0.input_taken, &self.daemon.0.output_ready] {
            word.store(0, Relaxed);
        }
    }

    /// Rank: raises its watermarks.
    #[inline]
    pub fn mark(&self, input_ready: u64, output_taken: u64) {
        self.rank.0.input_ready.store(input_ready, Release); // rank marks
        self.rank.0.output_taken.store(output_taken, Release); // rank marks
    }

    /// Daemon: how much input the rank has written, and how much output it has taken.
    #[inline]
    pub fn rank_marks(&self) -> (u64, u64) {
        (self.rank.0.input_ready.load(Acquire), self.rank.0.output_taken.load(Acquire)) // rank marks
    }

    /// Rank: says, before it arms its event, which progress is worth waking it for.
    #[inline]
    pub fn wake_at(&self, input_taken: u64, output_ready: u64) {
        self.rank.0.wake_input_taken.store(input_taken, Relaxed);
        self.rank.0.wake_output_ready.store(output_ready, Relaxed);
    }

    #[inline]
    pub(crate) fn report(&self, input_taken: u64, output_ready: u64, event: &EventCount) {
        let Slot { rank: Line(rank), daemon: Line(daemon), .. } = self;
        daemon.input_taken.store(input_taken, Release); // daemon marks
        daemon.output_ready.store(output_ready, Release); // daemon marks
        event.notify_if(|| {
            input_taken >= rank.wake_input_taken.load(Relaxed) || output_ready >= rank.wake_output_ready.load(Relaxed)
        });
    }

    /// Rank: how much input the daemon has taken, and how much output it has written.
    #[inline]
    pub fn daemon_marks(&self) -> (u64, u64) {
        (self.daemon.0.input_taken.load(Acquire), self.daemon.0.output_ready.load(Acquire)) // daemon marks
    }

    #[inline]
    pub(crate) fn complete(&self, answer: Answer, event: &EventCount) {
        let marks = &self.daemon.0;
        if let Answer::Done(received) = answer {
            marks.envelope.store(u64::from(received.source) | u64::from(received.tag) << 32, Relaxed);
            marks.count.store(received.count, Relaxed);
        }
        marks.state.store(if answer == Answer::Failed { FAILED } else { DONE }, Release); // outcome
        event.notify();
    }

    /// Rank: whether the request has succeeded, once it is answered. A signal handler may ask.
    #[inline]
    pub fn has_succeeded(&self) -> Option<bool> {
        self.answer().map(|answer| answer != Answer::Failed)
    }

    #[inline]
    pub(crate) fn answer(&self) -> Option<Answer> {
        let marks = &self.daemon.0;
        let state = marks.state.load(Acquire); // outcome
        match state {
            PENDING => None,
            DONE => {
                let (envelope, count) = (marks.envelope.load(Relaxed), marks.count.load(Relaxed));
                Some(Answer::Done(Received { source: envelope as u32, tag: (envelope >> 32) as u32, count }))
            }
            _ => Some(Answer::Failed),
        }
    }
}
