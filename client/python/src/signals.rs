//! Waiting without the GIL, while signal handlers still run.

use std::{cell::Cell, ptr, time::Duration};

use muster::{Error, ErrorKind};
use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;

use crate::error::{Result, invalid};

/// How long a thread queues behind another, before it looks around.
pub(crate) const WAIT_SLICE: Duration = Duration::from_millis(5);

thread_local! {
    /// The address of the group or request whose wait is running a signal handler.
    static INTERRUPTED: Cell<usize> = const { Cell::new(0) };
}

/// Takes a lock that another thread may hold for a whole wait, unless `idle` says to stop.
#[inline]
pub(crate) fn lock_interruptibly<'a, T>(
    mutex: &'a Mutex<T>,
    idle: &mut dyn FnMut() -> bool,
) -> muster::Result<MutexGuard<'a, T>> {
    loop {
        if let Some(guard) = mutex.try_lock_for(WAIT_SLICE) {
            return Ok(guard);
        }
        if !idle() {
            return Err(Error::new(ErrorKind::Aborted, "the wait was interrupted"));
        }
    }
}

/// Runs `wait` without the GIL. Its argument runs signal handlers, and returns false once one has raised.
#[inline]
pub(crate) fn answering_signals<S, T: Send>(
    py: Python<'_>,
    subject: &S,
    wait: impl Send + FnOnce(&mut dyn FnMut() -> bool) -> muster::Result<T>,
) -> Result<T> {
    let subject = ptr::from_ref(subject).addr();
    if INTERRUPTED.get() == subject {
        // The wait that is further up this stack holds a lock that the call needs.
        return Err(invalid("call", "a signal handler cannot use the group or request whose wait it interrupted"));
    }
    let mut raised = None;
    let outcome = py.detach(|| {
        wait(&mut || {
            // Handlers run on the main thread alone, so no other need queue for the GIL.
            if rustix::thread::gettid() == rustix::process::getpid() {
                let outer = INTERRUPTED.replace(subject);
                raised = Python::attach(|py| py.check_signals()).err();
                INTERRUPTED.set(outer);
            }
            raised.is_none()
        })
    });
    match raised {
        Some(error) => Err(error.into()),
        None => Ok(outcome?),
    }
}
