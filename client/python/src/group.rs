//! Joining a job, and the calls on a group.
//!
//! Every call into the client is made without the GIL: a waiting thread may hold one of the
//! client's locks while it queues for the GIL to answer signals.

use std::{path::PathBuf, time::Duration};

use muster::{Kind, Options};
use muster_api::Rank;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{
    error::{Result, invalid, signed_number},
    memory::Memory,
    operands::{Argument, Arguments, Operands, small_number},
    queue::{Queue, Task},
    release::drop_without_gil,
    request::{Message, Request},
    signals::answering_signals,
};

#[pyclass(frozen, weakref, module = "muster._native")]
pub(crate) struct Group {
    /// Present until closed, so that closing the last group leaves the job.
    open: Mutex<Option<muster::Group>>,
    queue: Queue,
    #[pyo3(get)]
    rank: u32,
    #[pyo3(get)]
    size: u32,
}

/// A deadline from Python's seconds.
fn deadline(seconds: f64) -> muster::Result<Option<Duration>> {
    if seconds > 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).ok())
    } else {
        Err(muster::Error::invalid("timeout", "expected seconds above zero, or math.inf for no deadline"))
    }
}

/// Joins a job. What is `None` comes from the environment.
#[pyfunction]
#[pyo3(signature = (*, job, rank, size, socket, rendezvous, timeout, token = None, algorithm = None, reproducible = None, newcomer = false))]
#[expect(clippy::too_many_arguments)]
pub(crate) fn join(
    py: Python<'_>,
    job: Option<String>,
    rank: Argument,
    size: Argument,
    socket: Option<PathBuf>,
    rendezvous: Option<String>,
    timeout: Option<f64>,
    token: Option<String>,
    algorithm: Option<String>,
    reproducible: Option<bool>,
    newcomer: bool,
) -> Result<Group> {
    let mut options = match (&job, rank, size) {
        (_, None, None) if newcomer => Options::for_newcomer()?,
        _ if newcomer => return Err(invalid("newcomer", "it is given its rank and size by the job that grows")),
        (_, None, None) => Options::from_env()?,
        (Some(job), Some(rank), Some(size)) => {
            Options::new(job, small_number("rank", rank)? as usize, small_number("size", size)? as usize)?
        }
        _ => {
            let missing = if job.is_none() { "job" } else { rank.map_or("rank", |_| "size") };
            return Err(invalid(missing, "a rank that says who it is gives all of job, rank and size"));
        }
    };
    options.job = job.unwrap_or(options.job);
    options.socket = socket.unwrap_or(options.socket);
    options.rendezvous = rendezvous.or(options.rendezvous);
    options.token = token.unwrap_or(options.token);
    options.algorithm = algorithm.unwrap_or(options.algorithm);
    options.reproducible = reproducible.unwrap_or(options.reproducible);
    options.timeout = timeout.map_or(Ok(options.timeout), deadline)?;
    answering_signals(py, &options, |idle| options.join_with(Some(idle))).map(Group::new)
}

impl Group {
    fn new(group: muster::Group) -> Group {
        let (rank, size) = (group.rank() as u32, group.size() as u32);
        Group { rank, size, open: Mutex::new(Some(group)), queue: Queue::new() }
    }

    /// Checks a call. A collective that is refused still counts, so that no later one takes its place.
    #[inline]
    fn check(
        &self,
        py: Python<'_>,
        arguments: &Arguments,
        more: impl FnOnce(&mut Operands) -> Result<()>,
    ) -> Result<Operands> {
        let checked = Operands::new(arguments, self.rank, self.size)
            .and_then(|mut operands| more(&mut operands).map(|()| operands));
        if checked.is_err() && arguments.kind.parse().is_ok_and(Kind::is_collective) {
            self.count_refusal(py);
        }
        checked
    }

    fn start(&self, py: Python<'_>, arguments: &Arguments, timeout: Option<f64>, queued: bool) -> Result<Py<Request>> {
        let queue = &self.queue;
        if (queued || queue.is_busy()) && queue.is_ours() && arguments.kind.parse().is_ok_and(Kind::is_collective) {
            // A mistake is refused now, as it would be by a post.
            let operands = self.check(py, arguments, |operands| {
                Ok(operands.call().resolve(Rank(self.rank), self.size).map(drop)?)
            })?;
            let request = Py::new(py, Request::new(None, operands, false))?;
            queue.push(self.within(timeout)?, Task::Run(request.clone_ref(py)))?;
            return Ok(request);
        }
        let mut operands = self.check(py, arguments, |_| Ok(()))?;
        // SAFETY: the request keeps the operands until the operation ends, and moving them moves no buffer.
        let pending = answering_signals(py, self, |_| unsafe { self.within(timeout)?.post(&operands.prepare()) })?;
        Ok(Py::new(py, Request::new(Some(pending), operands, false))?)
    }

    /// The group, with another deadline if `timeout` gives one.
    #[inline]
    fn within(&self, timeout: Option<f64>) -> muster::Result<muster::Group> {
        let Some(seconds) = timeout else { return self.get() };
        Ok(self.get()?.with_timeout(deadline(seconds)?))
    }

    #[inline]
    pub(crate) fn get(&self) -> muster::Result<muster::Group> {
        self.open.lock().clone().ok_or_else(|| muster::Error::invalid("group", "it has been closed"))
    }
}

#[pymethods]
#[expect(clippy::too_many_arguments)]
impl Group {
    /// Runs an operation to its end. In an uneven one, a list of buffers may stand for a buffer and its counts.
    #[pyo3(signature = (kind, out = None, x = None, op = None, root = None, tag = None, out_counts = None, x_counts = None, compress = None, *, timeout = None))]
    fn run<'py>(
        &self,
        py: Python<'py>,
        kind: &str,
        out: Argument<'_, 'py>,
        x: Argument<'_, 'py>,
        op: Argument<'_, 'py>,
        root: Argument<'_, 'py>,
        tag: Argument<'_, 'py>,
        out_counts: Argument<'_, 'py>,
        x_counts: Argument<'_, 'py>,
        compress: Argument<'_, 'py>,
        timeout: Option<f64>,
    ) -> Result<Message> {
        let arguments = Arguments { kind, out, x, op, root, tag, out_counts, x_counts, compress };
        if self.queue.is_busy() {
            let request = self.start(py, &arguments, timeout, true)?;
            let outcome = request.get().wait(py, None);
            if !request.get().is_finished() {
                // As in any blocking call that is interrupted, the buffers must be the caller's again.
                self.abort(py)?;
                py.detach(|| request.get().drive(&mut || true, None))?;
            }
            return outcome;
        }
        let mut operands = self.check(py, &arguments, |_| Ok(()))?;
        answering_signals(py, self, |idle| {
            // SAFETY: the operands keep their buffers, and outlive the call.
            let received = unsafe { self.within(timeout)?.run(&operands.prepare(), Some(idle)) }?;
            Ok(operands.deliver(received))
        })
    }

    /// Starts an operation, with the arguments of `run`.
    ///
    /// A `queued` collective is run by a thread of this process, which unlike the daemon reads its input after
    /// the post has returned. Only `run` and `post` keep their place in that thread's order.
    /// A `delta` call starts before its input exists, and is never queued.
    #[pyo3(signature = (kind, out = None, x = None, op = None, root = None, tag = None, out_counts = None, x_counts = None, compress = None, *, timeout = None, queued = false, delta = false))]
    fn post<'py>(
        &self,
        py: Python<'py>,
        kind: &str,
        out: Argument<'_, 'py>,
        x: Argument<'_, 'py>,
        op: Argument<'_, 'py>,
        root: Argument<'_, 'py>,
        tag: Argument<'_, 'py>,
        out_counts: Argument<'_, 'py>,
        x_counts: Argument<'_, 'py>,
        compress: Argument<'_, 'py>,
        timeout: Option<f64>,
        queued: bool,
        delta: bool,
    ) -> Result<Py<Request>> {
        let arguments = Arguments { kind, out, x, op, root, tag, out_counts, x_counts, compress };
        if !delta {
            return self.start(py, &arguments, timeout, queued);
        }
        let mut operands = self.check(py, &arguments, Operands::check_contiguous)?;
        // SAFETY: as in `start`.
        let pending =
            answering_signals(py, self, |_| unsafe { self.within(timeout)?.post_delta(&operands.prepare()) })?;
        Ok(Py::new(py, Request::new(Some(pending), operands, true))?)
    }

    /// Waits at most `seconds` for queued collectives, and says whether they have finished.
    fn drain(&self, py: Python<'_>, seconds: f64) -> bool {
        let limit = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        py.detach(|| !self.queue.is_ours() || self.queue.drain(limit))
    }

    /// Gives up the rank's place once the queued collectives have finished, without waiting for that.
    fn release_after_queue(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| if self.queue.is_ours() { self.queue.push(self.get()?, Task::Release) } else { Ok(()) })?)
    }

    /// Sets the deadline of later calls.
    fn set_timeout(&self, py: Python<'_>, seconds: f64) -> Result<()> {
        let limit = deadline(seconds)?;
        py.detach(|| {
            if let Some(group) = &mut *self.open.lock() {
                *group = group.with_timeout(limit);
            }
        });
        Ok(())
    }

    /// Counts a collective that was refused before it reached the client.
    pub(crate) fn count_refusal(&self, py: Python<'_>) {
        py.detach(|| match self.get() {
            // A queue that is busy has its thread, so this cannot fail.
            Ok(group) if self.queue.is_busy() && self.queue.is_ours() => {
                drop(self.queue.push(group, Task::CountRefusal))
            }
            Ok(group) => group.count_refusal(),
            Err(_) => {}
        });
    }

    fn world_ranks(&self, py: Python<'_>) -> Result<Vec<usize>> {
        Ok(py.detach(|| self.get().map(|group| group.world_ranks()))?)
    }

    fn nodes(&self, py: Python<'_>) -> Result<Vec<usize>> {
        Ok(py.detach(|| self.get().map(|group| group.nodes()))?)
    }

    fn alloc(&self, py: Python<'_>, len: usize) -> Result<Memory> {
        Ok(Memory::new(py.detach(|| self.get()?.alloc(len))?))
    }

    fn subgroup(&self, py: Python<'_>, ranks: &Bound<'_, PyAny>) -> Result<Group> {
        let ranks = ranks.try_iter()?.map(|rank| Ok(small_number("ranks", &rank?)? as usize));
        let ranks: Vec<usize> = ranks.collect::<Result<_>>()?;
        Ok(Group::new(py.detach(|| self.get()?.subgroup(&ranks))?))
    }

    fn split(&self, py: Python<'_>, color: Argument, key: &Bound<'_, PyAny>) -> Result<Option<Group>> {
        let read = || -> Result<_> {
            Ok((color.map(|color| small_number("color", color)).transpose()?, signed_number("key", key)? as i64))
        };
        let (color, key) = read().inspect_err(|_| self.count_refusal(py))?;
        Ok(answering_signals(py, self, |idle| self.get()?.split_with(color, key, Some(idle)))?.map(Group::new))
    }

    fn shrink(&self, py: Python<'_>) -> Result<Group> {
        Ok(Group::new(answering_signals(py, self, |idle| self.get()?.shrink_with(Some(idle)))?))
    }

    fn agree(&self, py: Python<'_>, flag: bool) -> Result<bool> {
        answering_signals(py, self, |idle| self.get()?.agree_with(flag, Some(idle)))
    }

    /// Gives nothing if nobody has come.
    fn grow(&self, py: Python<'_>, at_least: &Bound<'_, PyAny>) -> Result<Option<Group>> {
        let at_least = small_number("at_least", at_least)? as usize;
        let grow = |idle: &mut dyn FnMut() -> bool| {
            Ok(Some(self.get()?.grow_with(at_least, Some(idle))?).filter(|grown| grown.size() > self.size as usize))
        };
        Ok(answering_signals(py, self, grow)?.map(Group::new))
    }

    fn abort(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.get()?.abort())?)
    }

    /// Unless a failure `is_reported` to the program, a mismatch also makes the exit fail.
    #[pyo3(signature = (is_reported = true))]
    fn close(&self, py: Python<'_>, is_reported: bool) -> Result<()> {
        Ok(py.detach(|| {
            let Some(group) = self.open.lock().take() else { return Ok(()) };
            let closed = if is_reported { group.clone().close() } else { group.clone().release() };
            if closed.as_ref().is_err_and(|error| error.argument() == Some("group")) {
                // A refusal has no effect.
                *self.open.lock() = Some(group);
            }
            closed
        })?)
    }

    /// Leaves the job, unless this group has been closed.
    fn leave(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.get().map_or(Ok(()), |group| group.leave()))?)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(group) = self.open.get_mut().take() {
            drop_without_gil(group);
        }
    }
}
