//! A posted operation, which any thread may test or wait for.

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

use muster::{Received, raw::Pending};
use parking_lot::{Condvar, Mutex};
use pyo3::{exceptions::PyTimeoutError, prelude::*};

use crate::{
    error::{Result, invalid},
    operands::Operands,
    release::without_gil,
    signals::{WAIT_SLICE, answering_signals, lock_interruptibly},
};

/// The source, tag and count of the message that a receive took.
pub(crate) type Message = Option<(u32, u32, u64)>;

/// The limit of a wait, from Python's `timeout`.
pub(crate) fn time_limit(timeout: Option<f64>) -> Result<Option<Duration>> {
    if timeout.is_some_and(|seconds| seconds.is_nan() || seconds < 0.0) {
        return Err(invalid("timeout", "expected seconds, not below zero"));
    }
    Ok(timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
}

#[pyclass(frozen, module = "muster._native")]
pub(crate) struct Request {
    /// Locked by the one thread that is moving the operation along.
    parts: Mutex<Parts>,
    outcome: OnceLock<muster::Result<Message>>,
    /// Notified when a queue's thread has set the outcome.
    ran: Condvar,
    pub(crate) is_collective: bool,
    pub(crate) elements_per_item: u64,
    /// Marks and brackets outlast the operation, so such a request keeps its parts until it is dropped.
    is_delta: bool,
}

struct Parts {
    /// Present until the operation has finished, unless it is queued.
    pending: Option<Pending>,
    /// Present until a thread that holds the GIL has seen it finish, except while a queue's thread has them.
    operands: Option<Operands>,
}

impl Request {
    /// Without `pending`, it starts only with [`Request::run_queued`].
    pub(crate) fn new(pending: Option<Pending>, operands: Operands, is_delta: bool) -> Request {
        let (is_collective, elements_per_item) = (operands.call().kind.is_collective(), operands.elements_per_item);
        let parts = Mutex::new(Parts { pending, operands: Some(operands) });
        Request { parts, outcome: OnceLock::new(), ran: Condvar::new(), is_collective, elements_per_item, is_delta }
    }

    /// Lends out the operation of a delta request, without the GIL.
    pub(crate) fn with_pending<T: Send>(
        &self,
        py: Python<'_>,
        act: impl Send + FnOnce(&mut Pending, &mut dyn FnMut() -> bool) -> muster::Result<T>,
    ) -> Result<T> {
        answering_signals(py, self, |idle| {
            let mut parts = lock_interruptibly(&self.parts, idle)?;
            act(parts.pending.as_mut().expect("a delta request keeps its operation"), idle)
        })
    }

    /// Runs it as a blocking call, and calls `ended` before any waiter can know. Call it without the GIL.
    pub(crate) fn run_queued(&self, group: muster::Group, ended: impl FnOnce()) {
        let mut operands = self.parts.lock().operands.take().expect("a request is queued once");
        // SAFETY: the operands keep their buffers, and outlive the call.
        let outcome = unsafe { group.run(&operands.prepare(), None) }.map(|received| operands.deliver(received));
        drop(group);
        let mut parts = self.parts.lock();
        parts.operands = Some(operands);
        ended();
        self.outcome.get_or_init(|| outcome);
        drop(parts);
        self.ran.notify_all();
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Fails only with a refusal, after which the operation goes on.
    fn advance(
        &self,
        parts: &mut Parts,
        how: impl FnOnce(&mut Pending) -> muster::Result<Option<Received>>,
    ) -> muster::Result<()> {
        let Parts { pending: Some(pending), operands: Some(operands) } = parts else { return Ok(()) };
        match how(pending).transpose() {
            Some(Err(refusal)) if !pending.is_finished() => return Err(refusal),
            Some(outcome) => {
                self.outcome.get_or_init(|| outcome.map(|received| operands.deliver(received)));
                parts.pending.take_if(|_| !self.is_delta);
            }
            None => {}
        }
        Ok(())
    }

    /// Whether a wait would end at once. Call it without the GIL.
    pub(crate) fn poll(&self) -> bool {
        let refused = self.parts.try_lock().is_some_and(|mut parts| self.advance(&mut parts, Pending::test).is_err());
        refused || self.is_finished()
    }

    /// Waits until it has finished, `idle` says to stop or `limit` has passed. Call it without the GIL.
    pub(crate) fn drive(&self, idle: &mut dyn FnMut() -> bool, limit: Option<Duration>) -> muster::Result<()> {
        let start = Instant::now();
        let left = || limit.map(|limit| limit.saturating_sub(start.elapsed()));
        while !self.is_finished() {
            let slice = left().map_or(WAIT_SLICE, |left| left.min(WAIT_SLICE));
            match self.parts.try_lock_for(slice) {
                Some(mut parts) if parts.pending.is_none() => {
                    self.ran.wait_while_for(&mut parts, |_| !self.is_finished(), slice);
                }
                Some(mut parts) => {
                    return self.advance(&mut parts, |pending| match limit {
                        // A short wait never looks whether the daemon lives, but a test does.
                        Some(_) => {
                            pending.wait_with(Some(idle), left())?.map_or_else(|| pending.test(), |it| Ok(Some(it)))
                        }
                        None => pending.wait_with(Some(idle), None),
                    });
                }
                None => {}
            }
            if self.is_finished() || left() == Some(Duration::ZERO) || !idle() {
                break;
            }
        }
        Ok(())
    }

    /// The outcome, if there is one. The buffers are then let go, so that a bytearray can be resized again.
    fn collect(&self) -> Result<Option<Message>> {
        let Some(outcome) = self.outcome.get() else { return Ok(None) };
        if !self.is_delta {
            let operands = self.parts.lock().operands.take();
            if let Some(operands) = operands {
                operands.release();
            }
        }
        Ok(Some(outcome.clone()?))
    }
}

#[pymethods]
impl Request {
    fn test(&self, py: Python<'_>) -> Result<bool> {
        if !self.is_finished() {
            py.detach(|| self.poll());
        }
        Ok(self.collect()?.is_some())
    }

    #[pyo3(signature = (timeout = None))]
    pub(crate) fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Message> {
        let limit = time_limit(timeout)?;
        if !self.is_finished() {
            answering_signals(py, self, |idle| self.drive(idle, limit))?;
        }
        let unfinished = || format!("the operation has not finished within {:?}", limit.unwrap_or_default());
        self.collect()?.ok_or_else(|| PyTimeoutError::new_err(unfinished()).into())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let Parts { pending, operands } = self.parts.get_mut();
        let (Some(pending), Some(mut operands)) = (pending.take(), operands.take()) else { return };
        let is_delivered = self.outcome.get().is_some();
        // A failure is raised by the group's next call.
        let finish = move |outcome: muster::Result<Received>| {
            if let Some(received) = outcome.ok().filter(|_| !is_delivered) {
                operands.deliver(received);
            }
        };
        // SAFETY: `finish` keeps the operands, and so their buffers, until the operation has ended.
        without_gil(|| unsafe { pending.detach(finish) });
    }
}
