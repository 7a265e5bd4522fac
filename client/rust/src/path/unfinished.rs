//! The short calls whose results a rank still lacks. Until it has them, their daemons must not skip them.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

/// Their numbers in one group, in rising order.
pub(super) struct Unfinished {
    sequences: Mutex<VecDeque<u64>>,
    first: AtomicU64,
}

/// Keeps a call among them, until dropped.
pub(crate) struct Mark(Arc<Unfinished>, u64);

impl Default for Unfinished {
    fn default() -> Self {
        Unfinished { sequences: Mutex::default(), first: AtomicU64::new(u64::MAX) }
    }
}

impl Unfinished {
    /// Adds the rank's latest call.
    #[inline]
    pub(super) fn mark(self: &Arc<Self>, sequence: u64) -> Mark {
        let mut sequences = self.sequences.lock();
        sequences.push_back(sequence);
        self.first.store(sequences[0], Relaxed);
        Mark(self.clone(), sequence)
    }

    /// The number below which the rank has all results, if its next call is number `next`.
    #[inline]
    pub(super) fn finished_below(&self, next: u64) -> u64 {
        self.first.load(Relaxed).min(next)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        let mut sequences = self.0.sequences.lock();
        if let Ok(place) = sequences.binary_search(&self.1) {
            sequences.remove(place);
        }
        self.0.first.store(sequences.front().copied().unwrap_or(u64::MAX), Relaxed);
    }
}
