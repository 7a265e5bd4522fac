//! Shows the daemon that the rank's process is not stopped, whatever the program is doing, and where its time goes.

use std::{
    mem::{self, MaybeUninit},
    process, ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

use muster_shm::rings::{PULSE, Rings};

use crate::session::call_timer::CallTimer;

const STACK: usize = 64 << 10;

/// A thread that does nothing else, until this is dropped.
pub(super) struct Pulse {
    /// Absent if none could be started. The daemon then takes the rank to be running all the time.
    thread: Option<JoinHandle<()>>,
    is_over: Arc<AtomicBool>,
    process: u32,
}

/// A thread that `spawn` starts takes none of the program's signals.
fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled by one call before the next reads it, and only this thread's mask changes.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned
    }
}

impl Pulse {
    pub(super) fn start(rings: Arc<Rings>, timer: Arc<CallTimer>) -> Pulse {
        let is_over = Arc::new(AtomicBool::new(false));
        let (builder, ends) = (thread::Builder::new().name("muster-pulse".into()).stack_size(STACK), is_over.clone());
        let beat = move || {
            while !ends.load(Relaxed) {
                rings.raise_pulse(timer.read());
                thread::park_timeout(PULSE);
            }
        };
        Pulse { thread: with_signals_blocked(|| builder.spawn(beat).ok()), is_over, process: process::id() }
    }
}

impl Drop for Pulse {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        // A forked child has the handle and not the thread.
        if self.process != process::id() {
            return mem::forget(thread);
        }
        self.is_over.store(true, Relaxed);
        thread.thread().unpark();
        // It is waited for, since the library may be unloaded next. It cannot panic.
        let _ = thread.join();
    }
}
