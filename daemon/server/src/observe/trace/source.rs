//! Reads one local rank's calls: its first ones as they come, and its latest when they are asked for.

use std::time::{Duration, Instant};

use muster_api::link::TracedCalls;
use muster_shm::trace::{Call, CallLog, now};

/// A rank that has begun no call for so long may hang, and may be killed with no time left to write its last calls.
const STALL: Duration = Duration::from_secs(5);
/// How often a rank that is still running gives its latest calls.
const MOST_SKIPS: u32 = 3;

pub(super) struct Source {
    log: CallLog,
    /// Turns the rank's time into the daemon's.
    offset: u64,
    /// The serial of the last call that has been read or skipped.
    read: u64,
    /// How many more may be read before a skip.
    budget: u64,
    skips: u32,
    /// Calls that had not ended when they were read.
    open: Vec<u64>,
    /// The count of calls, and when that last changed.
    seen: (u64, Instant),
    /// When the rank ended, in the daemon's time.
    ended: Option<u64>,
}

impl Source {
    pub(super) fn new(log: CallLog, offset: u64) -> Source {
        let (budget, seen) = (log.kept() - 1, (0, Instant::now()));
        Source { log, offset, read: 0, budget, skips: MOST_SKIPS, open: Vec::new(), seen, ended: None }
    }

    pub(super) fn end(&mut self) {
        (self.ended, self.seen.0, self.skips) = (Some(now()), self.log.count(), 1);
    }

    fn convert(&self, call: Call) -> Call {
        let start = call.start.wrapping_add(self.offset);
        match self.ended {
            _ if call.end != 0 => Call { start, end: call.end.wrapping_add(self.offset), ..call },
            Some(end) => Call { start, end, flags: call.flags | Call::UNFINISHED, ..call },
            None => Call { start, ..call },
        }
    }

    /// Reads about `most` calls. One that has not ended comes a second time when it has.
    pub(super) fn read(&mut self, rank: u32, most: usize, may_skip: bool) -> TracedCalls {
        if self.ended.is_none() && self.log.count() != self.seen.0 {
            self.seen = (self.log.count(), Instant::now());
        }
        let (count, mut calls, mut skipped) = (self.seen.0, Vec::new(), 0);
        if may_skip && self.budget == 0 && self.read < count && self.skips > 0 {
            skipped = (count - self.read).saturating_sub(self.log.kept());
            (self.read, self.budget, self.skips) = (self.read + skipped, self.log.kept(), self.skips - 1);
        }
        for serial in std::mem::take(&mut self.open) {
            match self.log.read(serial).map(|call| self.convert(call)) {
                Some(call) if call.end != 0 && calls.len() < most => calls.push(call),
                Some(_) => self.open.push(serial),
                None => {}
            }
        }
        while self.read < count && self.budget > 0 && calls.len() < most {
            match self.log.read(self.read + 1).map(|call| self.convert(call)) {
                Some(call) => {
                    self.open.extend((call.end == 0).then_some(call.serial));
                    calls.push(call);
                }
                None if self.ended.is_none() && count - self.read <= self.log.kept() => break,
                None => skipped += 1,
            }
            (self.read, self.budget) = (self.read + 1, self.budget - 1);
        }
        let (has_more, is_full) = (calls.len() >= most, self.budget == 0 && self.read < count);
        let wants_skip = is_full && self.skips > 0 && (self.ended.is_some() || self.seen.1.elapsed() >= STALL);
        let has_ended = self.ended.is_some() && !has_more && !wants_skip;
        let calls = bytemuck::cast_slice(&calls).to_vec().into();
        TracedCalls { rank, calls, skipped, has_more, is_full, wants_skip, has_ended }
    }
}
