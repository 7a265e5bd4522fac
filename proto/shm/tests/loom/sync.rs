//! Loom's atomics, and a futex that never times out, so that a lost wake-up is a deadlock.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use loom::sync::{Condvar, Mutex};

loom::lazy_static! {
    /// The kernel's queue of sleepers and its lock. No model has more than one event.
    static ref QUEUE: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());
}

/// Makes the queue before any thread starts, since making it later would order the threads.
pub(crate) fn boot() {
    let _ = &*QUEUE;
}

pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, _limit: Duration) {
    let guard = QUEUE.0.lock().unwrap();
    if word.load(Relaxed) == expected {
        drop(QUEUE.1.wait(guard).unwrap());
    }
}

pub(crate) fn futex_wake(_word: &AtomicU32) {
    let _guard = QUEUE.0.lock().unwrap();
    QUEUE.1.notify_all();
}

/// An eventfd under edge-triggered epoll.
#[derive(Default)]
pub(crate) struct Doorbell(Mutex<bool>, Condvar);

impl Doorbell {
    pub(crate) fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    pub(crate) fn wait(&self) {
        let mut rung = self.0.lock().unwrap();
        while !*rung {
            rung = self.1.wait(rung).unwrap();
        }
        *rung = false;
    }
}
