//! The marks, waits and brackets of a request that was posted with `delta=True`.
//!
//! Python counts a buffer's items. The client counts elements, of which a record has several.

use muster::raw::Pending;
use parking_lot::Mutex;
use pyo3::{exceptions::PyTimeoutError, prelude::*};

use crate::{
    error::{Result, whole_number},
    group::Group,
    interrupt::AbortOnInterrupt,
    release::drop_without_gil,
    request::{Request, time_limit},
};

#[pyclass(frozen, module = "muster._native")]
pub(crate) struct Delta {
    request: Py<Request>,
    /// Present until dropped.
    group: Option<muster::Group>,
    elements_per_item: u64,
    /// Present while a reading bracket is open.
    interrupt: Mutex<Option<AbortOnInterrupt>>,
}

impl Drop for Delta {
    fn drop(&mut self) {
        drop_without_gil((self.interrupt.get_mut().take(), self.group.take()));
    }
}

impl Delta {
    fn elements(&self, name: &str, items: &Bound<'_, PyAny>) -> Result<u64> {
        Ok((whole_number(name, items)? as u64).saturating_mul(self.elements_per_item))
    }

    /// Does something that never waits for another rank.
    fn with<T: Send>(&self, py: Python<'_>, act: impl Send + FnOnce(&mut Pending) -> muster::Result<T>) -> Result<T> {
        self.request.get().with_pending(py, |pending, _| act(pending))
    }
}

#[pymethods]
impl Delta {
    #[new]
    fn new(group: &Group, request: Py<Request>) -> Result<Delta> {
        let elements_per_item = request.get().elements_per_item.max(1);
        Ok(Delta { request, group: Some(group.get()?), elements_per_item, interrupt: Mutex::new(None) })
    }

    /// The items of the input that are marked, and all that it has.
    fn progress(&self, py: Python<'_>) -> Result<(u64, u64)> {
        let (marked, count) = self.with(py, |pending| Ok((pending.marked(), pending.input_count())))?;
        Ok((marked / self.elements_per_item, count / self.elements_per_item))
    }

    fn increment(&self, py: Python<'_>) -> Result<u64> {
        Ok(self.with(py, |pending| Ok(pending.increment()))?.div_ceil(self.elements_per_item))
    }

    fn set_increment(&self, py: Python<'_>, count: &Bound<'_, PyAny>) -> Result<()> {
        let count = self.elements("increment", count)?;
        self.with(py, |pending| pending.set_increment(count))
    }

    fn ready(&self, py: Python<'_>, count: &Bound<'_, PyAny>) -> Result<()> {
        let count = self.elements("count", count)?;
        self.with(py, |pending| pending.ready(count))
    }

    fn wait_for(&self, py: Python<'_>, count: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<u64> {
        let (wanted, limit) = (self.elements("count", count)?, time_limit(timeout)?);
        let arrived = self.request.get().with_pending(py, |pending, idle| {
            match pending.wait_for_with(wanted, Some(idle), limit)? {
                // A short wait never looks whether the daemon lives, but a test does.
                None => pending.test().map(|_| None),
                arrived => Ok(arrived),
            }
        })?;
        let late = || format!("{count} elements have not arrived within {:?}", limit.unwrap_or_default());
        Ok(arrived.ok_or_else(|| PyTimeoutError::new_err(late()))? / self.elements_per_item)
    }

    /// Waits for the increment that starts at item `start`, and gives its end, or `start` if there is none.
    fn next_increment(&self, py: Python<'_>, start: u64) -> Result<u64> {
        self.request.get().with_pending(py, |pending, idle| {
            let mut from = start.saturating_mul(self.elements_per_item);
            // An increment may end inside the first record.
            while from / self.elements_per_item == start {
                match pending.next_increment(from, Some(&mut *idle))? {
                    Some(end) if end > from => from = end,
                    _ => break,
                }
            }
            Ok(from / self.elements_per_item)
        })
    }

    fn cancel(&self, py: Python<'_>) -> Result<()> {
        self.with(py, |pending| {
            pending.cancel();
            Ok(())
        })
    }

    fn begin_writing(&self, py: Python<'_>) -> Result<()> {
        // SAFETY: a delta request keeps its buffers until it is dropped, which closes the bracket.
        self.with(py, |pending| unsafe { pending.begin_writing() })
    }

    fn end_writing(&self, py: Python<'_>) -> Result<()> {
        self.with(py, Pending::end_writing)
    }

    fn begin_reading(&self, py: Python<'_>) -> Result<()> {
        let interrupt = AbortOnInterrupt::start(py, self.group.clone().expect("only dropping takes it"))?;
        // SAFETY: as in `begin_writing`. Only an exception stops the wait, so the flag says nothing new.
        self.request.get().with_pending(py, |pending, idle| unsafe { pending.begin_reading(Some(idle)) }.map(drop))?;
        *self.interrupt.lock() = Some(interrupt);
        Ok(())
    }

    fn end_reading(&self, py: Python<'_>) -> Result<()> {
        let interrupt = self.interrupt.lock().take();
        py.detach(|| drop(interrupt));
        self.with(py, Pending::end_reading)
    }
}
