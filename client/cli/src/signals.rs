//! Signals, taken one at a time with no handler, so that children inherit the dispositions we were given.

use std::{mem, ptr, time::Duration};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

/// The signals that are passed on to a job.
pub(crate) const FORWARDED: [Signal; 6] =
    [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];

/// A set of blocked signals. Threads that start later block them too.
#[derive(Clone, Copy)]
pub(crate) struct Signals {
    blocked: libc::sigset_t,
    original_mask: libc::sigset_t,
    original_on_child: libc::sighandler_t,
}

/// One signal that arrived.
pub(crate) struct Arrival {
    pub(crate) signal: Signal,
    /// Whether a key sent it, and so to the terminal's whole foreground process group.
    typed: bool,
    /// For SIGCHLD, the first child to have changed since the last one.
    pub(crate) child: Option<Pid>,
}

impl Signals {
    pub(crate) fn block(signals: impl IntoIterator<Item = Signal>) -> Signals {
        // SAFETY: all zeros is a signal set, each pointer is to a local, and no handler is installed.
        unsafe {
            let (mut blocked, mut original_mask) = (mem::zeroed(), mem::zeroed());
            libc::sigemptyset(&mut blocked);
            for signal in signals {
                libc::sigaddset(&mut blocked, signal.as_raw());
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut original_mask);
            // While SIGCHLD is ignored, the kernel throws exit codes away.
            Signals { blocked, original_mask, original_on_child: libc::signal(libc::SIGCHLD, libc::SIG_DFL) }
        }
    }

    /// Undoes [`Signals::block`]. It is safe between fork and exec.
    pub(crate) fn restore(&self) {
        // SAFETY: both values are what the system gave us.
        unsafe {
            libc::signal(libc::SIGCHLD, self.original_on_child);
            libc::pthread_sigmask(libc::SIG_SETMASK, &self.original_mask, ptr::null_mut());
        }
    }

    /// Waits for the next signal, and passes it on if it is for the job. That has had a typed one from the terminal.
    pub(crate) fn forward_next(&self, to: Pid) -> Result<()> {
        match self.next(Duration::from_secs(3600)) {
            Some(Arrival { signal, typed: false, .. }) if FORWARDED.contains(&signal) => {
                kill_process(to, signal).context("cannot forward a signal")
            }
            _ => Ok(()),
        }
    }

    /// Waits for the next signal, for at most `limit`. It may give up sooner.
    pub(crate) fn next(&self, limit: Duration) -> Option<Arrival> {
        let limit = libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ };
        // SAFETY: all zeros is a `siginfo_t`, and the pointers outlive the call.
        let (number, info) = unsafe {
            let mut info = mem::zeroed();
            (libc::sigtimedwait(&self.blocked, &mut info, &limit), info)
        };
        let signal = Signal::from_named_raw(number)?;
        Some(Arrival {
            signal,
            typed: info.si_code == libc::SI_KERNEL && matches!(signal, Signal::INT | Signal::QUIT),
            // SAFETY: a SIGCHLD's details hold a process id.
            child: (signal == Signal::CHILD).then(|| unsafe { info.si_pid() }).and_then(Pid::from_raw),
        })
    }
}
