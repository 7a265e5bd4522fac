//! Ctrl-C while a reading bracket is open.
//!
//! A read that waits does so in a fault handler, where Python cannot run its own signal handlers, and it
//! may hold the GIL. Only the operation's end can end that wait, so another thread aborts the group when
//! an interrupt stays unanswered. The read then goes on, and Python raises `KeyboardInterrupt` after it.

use std::{
    ffi::{c_int, c_void},
    mem, process, ptr,
    sync::{
        atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst},
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use libc::{SA_SIGINFO, SIG_DFL, SIG_IGN, SIGINT, sigaction};
use parking_lot::Mutex;
use pyo3::{ffi, prelude::*};

use crate::error::Result;

/// How often the thread looks for an interrupt, and how long the interpreter then has to answer it.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

static INTERRUPTS: AtomicU32 = AtomicU32::new(0);
/// How many had come when the interpreter was last seen to run.
static ANSWERED: AtomicU32 = AtomicU32::new(0);
/// The handler that `count` stands in front of.
static NEXT_HANDLER: AtomicUsize = AtomicUsize::new(0);
static OPEN_BRACKETS: Mutex<usize> = Mutex::new(0);

type Handler = extern "C" fn(c_int);

extern "C" fn count(signal: c_int) {
    INTERRUPTS.fetch_add(1, SeqCst);
    // SAFETY: it was stored before this handler was installed, and was installed itself with this type.
    unsafe { mem::transmute::<usize, Handler>(NEXT_HANDLER.load(SeqCst))(signal) }
}

extern "C" fn answer(_: *mut c_void) -> c_int {
    ANSWERED.store(INTERRUPTS.load(SeqCst), SeqCst);
    0
}

/// Replaces the plain handler of `SIGINT`, if there is one, by what `choose` makes of it.
fn replace_handler(choose: impl FnOnce(usize) -> usize) {
    // SAFETY: zeros are a valid action, the pointers are valid or null, and `choose` gives a plain handler.
    unsafe {
        let mut action: sigaction = mem::zeroed();
        sigaction(SIGINT, ptr::null(), &raw mut action);
        if action.sa_flags & SA_SIGINFO == 0 && ![SIG_DFL, SIG_IGN].contains(&action.sa_sigaction) {
            action.sa_sigaction = choose(action.sa_sigaction);
            sigaction(SIGINT, &raw const action, ptr::null_mut());
        }
    }
}

/// Until dropped, aborts a group when Ctrl-C finds the interpreter stuck.
pub(crate) struct AbortOnInterrupt {
    /// The thread ends when the sender is dropped.
    thread: Option<(Sender<()>, JoinHandle<()>)>,
    /// A forked child has no such thread.
    process: u32,
}

impl AbortOnInterrupt {
    pub(crate) fn start(py: Python<'_>, group: muster::Group) -> Result<AbortOnInterrupt> {
        // The program's own handler may mean to go on, so it takes a second Ctrl-C to overrule that.
        let signal = py.import("_signal")?;
        let is_default = signal.call_method1("getsignal", (SIGINT,))?.is(signal.getattr("default_int_handler")?);
        let fatal = if is_default { 1 } else { 2 };

        let (stop, stopped) = mpsc::channel();
        let before = INTERRUPTS.load(SeqCst);
        let watch = move || {
            let mut seen = before;
            while stopped.recv_timeout(CHECK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if seen.saturating_sub(ANSWERED.load(SeqCst).max(before)) >= fatal {
                    // It fails only if the operation has ended already.
                    return drop(group.abort());
                }
                let interrupts = INTERRUPTS.load(SeqCst);
                if mem::replace(&mut seen, interrupts) != interrupts {
                    // SAFETY: any thread may call it, without the GIL.
                    unsafe { ffi::Py_AddPendingCall(Some(answer), ptr::null_mut()) };
                }
            }
        };
        let thread = thread::Builder::new().name("muster-sigint".into()).spawn(watch);
        let thread = thread.map_err(|error| muster::Error::system("start a thread", error))?;

        let mut open = OPEN_BRACKETS.lock();
        *open += 1;
        replace_handler(|found| {
            if found != count as Handler as usize {
                NEXT_HANDLER.store(found, SeqCst);
            }
            count as Handler as usize
        });
        Ok(AbortOnInterrupt { thread: Some((stop, thread)), process: process::id() })
    }
}

impl Drop for AbortOnInterrupt {
    fn drop(&mut self) {
        let mut open = OPEN_BRACKETS.lock();
        *open -= 1;
        if *open == 0 {
            replace_handler(|found| if found == count as Handler as usize { NEXT_HANDLER.load(SeqCst) } else { found });
        }
        drop(open);
        match self.thread.take() {
            Some((stop, thread)) if self.process == process::id() => {
                drop(stop);
                let _ = thread.join();
            }
            inherited => mem::forget(inherited),
        }
    }
}
