//! Which collectives of a group with direct links must go through the engine.

use std::collections::BTreeSet;

/// Only the lowest numbers matter, and probes bring the others again.
const MOST: usize = 1 << 14;

/// The collectives that some rank has given to an engine, and that some local rank has not called yet.
#[derive(Default)]
pub(super) struct Redirects {
    sequences: BTreeSet<u64>,
    announced: Option<u64>,
}

impl Redirects {
    pub(super) fn add(&mut self, sequence: u64) {
        if self.sequences.insert(sequence) && self.sequences.len() > MOST {
            self.sequences.pop_last();
        }
    }

    pub(super) fn has_any_below(&self, sequence: u64) -> bool {
        self.sequences.first().is_some_and(|&first| first < sequence)
    }

    /// Drops the numbers below `called_by_all`, and returns the lowest that is left if it is another than last time.
    pub(super) fn next(&mut self, called_by_all: u64) -> Option<u64> {
        while self.sequences.first().is_some_and(|&first| first < called_by_all) {
            self.sequences.pop_first();
        }
        let lowest = *self.sequences.first()?;
        (self.announced.replace(lowest) != Some(lowest)).then_some(lowest)
    }
}
