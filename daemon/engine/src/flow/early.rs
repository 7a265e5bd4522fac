//! The bytes that may wait on this node for a job's late ranks.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::action::Handle;

pub(crate) struct EarlyBudget {
    /// Shared with the job's other engines on this node.
    left: Arc<AtomicU64>,
    /// The operations that wait for more, oldest first.
    pub(crate) starved: VecDeque<Handle>,
}

impl EarlyBudget {
    pub(crate) fn new(left: Arc<AtomicU64>) -> Self {
        EarlyBudget { left, starved: VecDeque::new() }
    }

    /// Takes `bytes`, if there are that many.
    pub(crate) fn take(&self, bytes: u64) -> bool {
        self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    pub(crate) fn repay(&self, bytes: u64) {
        if bytes > 0 {
            self.left.fetch_add(bytes, Relaxed);
        }
    }
}
