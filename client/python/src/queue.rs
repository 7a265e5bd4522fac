//! A thread that runs a group's posted collectives as blocking calls, in order.
//!
//! A posted operation is staged whole, worked by the daemon and copied out again, while a
//! blocking one streams through the cache, often with no daemon. Each group has a thread of its own, so an
//! operation that waits for a late rank holds up no other group, no send and no receive.

use std::{
    collections::VecDeque,
    process,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

use crate::request::Request;

pub(crate) enum Task {
    /// A request that has not been posted.
    Run(Py<Request>),
    /// A call that was refused has its place in the order too.
    CountRefusal,
    /// Gives up the rank's place in the group.
    Release,
}

pub(crate) struct Queue {
    shared: Arc<Shared>,
    /// A forked child has no such thread.
    process: u32,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    /// The requests that wait, and the one that runs.
    unfinished: AtomicUsize,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<(muster::Group, Task)>,
    started: bool,
    dropped: bool,
}

impl Queue {
    pub(crate) fn new() -> Queue {
        Queue { shared: Arc::default(), process: process::id() }
    }

    pub(crate) fn is_ours(&self) -> bool {
        self.process == process::id()
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.shared.unfinished.load(SeqCst) > 0
    }

    /// Has the thread do a task, after all earlier ones.
    pub(crate) fn push(&self, group: muster::Group, task: Task) -> muster::Result<()> {
        let mut state = self.shared.state.lock();
        if !state.started {
            let shared = self.shared.clone();
            let spawned = thread::Builder::new().name("muster-queue".into()).spawn(move || shared.work());
            spawned.map_err(|error| muster::Error::system("start a thread", error))?;
            state.started = true;
        }
        state.waiting.push_back((group, task));
        self.shared.unfinished.fetch_add(1, SeqCst);
        drop(state);
        self.shared.changed.notify_all();
        Ok(())
    }

    /// Waits for at most `limit`, and says whether everything has finished.
    pub(crate) fn drain(&self, limit: Duration) -> bool {
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while_for(&mut state, |_| self.is_busy(), limit);
        !self.is_busy()
    }
}

impl Shared {
    fn work(&self) {
        while let Some((group, task)) = self.next() {
            let ended = || {
                let _state = self.state.lock();
                self.unfinished.fetch_sub(1, SeqCst);
            };
            match task {
                Task::Run(request) => request.get().run_queued(group, ended),
                Task::CountRefusal => {
                    group.count_refusal();
                    ended();
                }
                Task::Release => {
                    // A mismatch is kept for the exit, and nobody is left to hear of anything else.
                    let _ = group.release();
                    ended();
                }
            }
            self.changed.notify_all();
        }
    }

    fn next(&self) -> Option<(muster::Group, Task)> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.waiting.is_empty() && !state.dropped);
        state.waiting.pop_front()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.is_ours() {
            self.shared.state.lock().dropped = true;
            self.shared.changed.notify_all();
        }
    }
}
