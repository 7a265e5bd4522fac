//! A rank's stay in a job, from joining to leaving, and what it reports when the process exits.

use std::{
    mem, process,
    sync::{Arc, Once, Weak},
    time::Duration,
};

use muster_api::{Error, GroupId, Result};
use parking_lot::Mutex;

use super::unwaited::Unwaited;
use crate::{
    errors::tell_user,
    path::Path,
    session::{Session, join::Joined, options::Options},
    trace::Recorder,
};

pub(crate) struct Job {
    pub(crate) session: Arc<Session>,
    pub(crate) path: Path,
    pub(crate) unwaited: Unwaited,
    pub(crate) trace: Option<Recorder>,
    /// All of the job's generations that the rank is in. Each grow adds one.
    generations: Arc<Mutex<Vec<Weak<Job>>>>,
}

/// What the exit handler looks at. Each entry has the id of its process, since a forked child inherits them.
struct AtExit {
    jobs: Vec<(u32, Weak<Job>)>,
    mismatches: Vec<(u32, Error)>,
}

static AT_EXIT: Mutex<AtExit> = Mutex::new(AtExit { jobs: Vec::new(), mismatches: Vec::new() });

/// A forked child may have inherited the lock from a thread that it lacks.
fn take_own<T>(list: impl FnOnce(&mut AtExit) -> &mut Vec<(u32, T)>) -> impl Iterator<Item = T> {
    let entries = AT_EXIT.try_lock_for(Duration::from_secs(1)).map(|mut state| mem::take(list(&mut state)));
    entries.into_iter().flatten().filter(|(owner, _)| *owner == process::id()).map(|(_, entry)| entry)
}

/// For bindings: has the process's exit print a mismatch that a call returned, but that never reached the program.
pub fn fail_at_exit(mismatch: Error) {
    AT_EXIT.lock().mismatches.push((process::id(), mismatch));
}

/// Prints each mismatch that no call has returned, and makes the process fail.
extern "C" fn report_at_exit() {
    for job in take_own(|state| &mut state.jobs).filter_map(|job| job.upgrade()) {
        let _reported_below = job.end(Path::abandon);
    }
    let mut has_failed = false;
    for error in take_own(|state| &mut state.mismatches) {
        tell_user(&error);
        // One that names a rank follows from a call of that rank's which was refused, so that rank has been told.
        has_failed |= error.ranks().is_empty();
    }
    if has_failed {
        // SAFETY: glibc lets a handler call `exit`, and then runs the remaining handlers and flushes the streams.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::exit(1)
        };
        // SAFETY: neither has preconditions.
        #[cfg(not(target_env = "gnu"))]
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1)
        };
    }
}

impl Job {
    /// Enters a job, or the generation after an `earlier` one.
    pub(crate) fn open(options: &Options, earlier: Option<&Job>, joined: Joined) -> Result<Arc<Job>> {
        static HANDLER: Once = Once::new();
        let session = Session::new(options, &joined.reply)?;
        let trace = options.trace.as_ref().map(|file| Recorder::start(options, file, &joined.reply)).transpose()?;
        let path = Path::open(&session, joined)?;
        let generations = earlier.map(|job| job.generations.clone()).unwrap_or_default();
        let job = Arc::new(Job { session, path, unwaited: Unwaited::default(), trace, generations });
        job.generations.lock().retain(|job| job.strong_count() > 0);
        job.generations.lock().push(Arc::downgrade(&job));
        // SAFETY: the handler never unwinds, and the C library runs it before unloading this code.
        HANDLER.call_once(|| _ = unsafe { libc::atexit(report_at_exit) });
        let jobs = &mut AT_EXIT.lock().jobs;
        jobs.retain(|(_, job)| job.strong_count() > 0);
        jobs.push((process::id(), Arc::downgrade(&job)));
        Ok(job)
    }

    pub(crate) fn leave_all(&self) -> Result<()> {
        if self.session.is_forked() {
            return self.leave();
        }
        let generations: Vec<_> = self.generations.lock().iter().filter_map(Weak::upgrade).collect();
        let outcomes: Vec<_> = generations.iter().map(|job| job.leave()).collect();
        outcomes.into_iter().collect()
    }

    fn leave(&self) -> Result<()> {
        let left = self.end(Path::leave);
        if !self.session.is_forked() {
            self.unwaited.clear();
        }
        left
    }

    /// Takes the rank out of the job, the first time, and keeps what it has not been told for the exit.
    fn end(&self, how: fn(&Path, &[GroupId]) -> Result<()>) -> Result<()> {
        let Session { options: Options { job, .. }, mismatches, .. } = &*self.session;
        if !self.session.begin_leaving() {
            return Ok(());
        }
        let outcome = how(&self.path, &mismatches.told_groups());
        if let Some(trace) = &self.trace {
            trace.finish();
        }
        if let Err(error) = &outcome {
            mismatches.found(GroupId::default(), error);
        }
        let mut untold = mismatches.untold();
        untold.sort_by_key(Error::to_string);
        untold.dedup();
        let context = format!("ranks of job {job:?} disagreed about a call that had already returned");
        AT_EXIT.lock().mismatches.extend(untold.into_iter().map(|error| (process::id(), error.context(&context))));
        outcome
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.session.arena.freeze();
        if self.session.is_forked() {
            self.path.disown();
            mem::forget(mem::take(&mut self.unwaited));
        } else if !std::thread::panicking() {
            // A panic is no good order: peers should hear of a crash. A mismatch is reported at exit.
            let _ = self.leave();
        }
    }
}
