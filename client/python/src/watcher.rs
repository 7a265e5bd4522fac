//! Waits for many requests at once, on behalf of one background thread.

use std::{ptr, sync::Arc};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

use crate::request::Request;

#[pyclass(frozen, module = "muster._native")]
#[derive(Default)]
pub(crate) struct Watcher {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Oldest first, each with its ticket. An `Arc` can be cloned without the GIL.
    watched: Vec<(u64, Arc<Py<Request>>)>,
    /// Counts the changes that should make a waiter choose again.
    version: u64,
    stopped: bool,
}

impl Watcher {
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        state.version += 1;
        self.changed.notify_one();
        change(&mut state)
    }

    fn wait(&self) -> Option<Vec<u64>> {
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.watched.is_empty() && !state.stopped);
            if state.stopped {
                // Those that have finished still get their turn. Nothing is dropped under the lock.
                let finished: Vec<_> = state.watched.extract_if(.., |entry| entry.1.get().is_finished()).collect();
                drop(state);
                return (!finished.is_empty()).then(|| finished.iter().map(|entry| entry.0).collect());
            }
            let (watched, version) = (state.watched.clone(), state.version);
            drop(state);

            let requests = || watched.iter().map(|(_, request)| request.get());
            let mut refused = None;
            if !requests().any(Request::is_finished) {
                // A thread can sleep on one request only, and polls the others whenever it wakes.
                // Collectives mostly finish in order, while a receive may wait for ever.
                let likeliest = requests().find(|request| request.is_collective).or_else(|| requests().next_back())?;
                let mut idle = || !requests().any(Request::poll) && self.state.lock().version == version;
                // Whoever is called back waits in turn, and so hears the reason.
                refused = likeliest.drive(&mut idle, None).is_err().then_some(likeliest);
            }
            let is_over = |request: &Request| request.poll() || refused.is_some_and(|it| ptr::eq(it, request));
            let finished = watched.iter().filter(|(_, request)| is_over(request.get()));
            let mut tickets: Vec<u64> = finished.map(|&(ticket, _)| ticket).collect();
            if !tickets.is_empty() {
                tickets.sort_unstable();
                self.state.lock().watched.retain(|(ticket, _)| tickets.binary_search(ticket).is_err());
                return Some(tickets);
            }
        }
    }
}

#[pymethods]
impl Watcher {
    #[new]
    fn new() -> Self {
        Watcher::default()
    }

    fn add(&self, ticket: u64, request: Py<Request>) {
        self.change(|state| state.watched.push((ticket, Arc::new(request))));
    }

    fn remove(&self, ticket: u64) {
        // Dropped after the lock, since that may run Python code.
        let removed: Vec<_> = self.change(|state| state.watched.extract_if(.., |entry| entry.0 == ticket).collect());
        drop(removed);
    }

    fn stop(&self) {
        self.change(|state| state.stopped = true);
    }

    /// Waits until some requests have finished, and gives their tickets. Once stopped, it gives `None` in place of waiting.
    fn finished(&self, py: Python<'_>) -> Option<Vec<u64>> {
        py.detach(|| self.wait())
    }
}
