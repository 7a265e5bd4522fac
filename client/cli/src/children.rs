//! Starts, finds and ends a process's descendants, wherever they have moved: an orphan becomes our child.

use std::{
    fs, io,
    os::unix::process::CommandExt,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};

use crate::signals::Signals;

/// Starts a child with the signals that we were given. It gets `on_our_death` if this thread ends before it.
pub(crate) fn spawn(command: &mut Command, signals: Signals, on_our_death: Signal) -> io::Result<Pid> {
    let parent = process::getpid();
    let prepare = move || {
        process::set_parent_process_death_signal(Some(on_our_death))?;
        if process::getppid() != Some(parent) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        signals.restore();
        Ok(())
    };
    // SAFETY: `prepare` only makes system calls, and neither locks nor allocates.
    unsafe { command.pre_exec(prepare) }.spawn().map(|child| Pid::from_child(&child))
}

/// Reaps children until none is left, for at most `limit`. SIGCHLD must be among the `signals`.
pub(crate) fn await_all(signals: &Signals, limit: Duration) {
    let deadline = Instant::now() + limit;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => _ = signals.next(left),
            Err(_) => return,
        }
    }
}

pub(crate) fn adopt_orphans() -> Result<()> {
    process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphans")
}

/// This process's children. Their ids cannot pass to other processes until it has waited for them.
pub(crate) fn list() -> Vec<Pid> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let everyone = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    everyone.filter(|&pid| process::waitid(WaitId::Pid(pid), peek).is_ok()).collect()
}

/// Kills each generation in turn, apart from the `spared` children and any that we may not signal.
pub(crate) fn kill_all(spared: &[Pid]) {
    loop {
        let mut killed = list();
        killed.retain(|pid| !spared.contains(pid) && process::kill_process(*pid, Signal::KILL).is_ok());
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            // One that was not reaped is listed again.
            let _ = process::waitpid(Some(pid), WaitOptions::empty());
        }
    }
}

/// The exit code that a shell would report.
pub(crate) fn code(status: WaitStatus) -> u8 {
    status.terminating_signal().map(|signal| 128 + signal).or(status.exit_status()).unwrap_or(1) as u8
}

/// The same, for a program that could not be started.
pub(crate) fn code_of_failed_start(cause: &io::Error) -> u8 {
    if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
}

/// Completes "rank 3 ...".
pub(crate) fn describe_end(status: WaitStatus) -> String {
    match status.terminating_signal() {
        Some(signal) => format!("was killed by signal {signal}"),
        None => format!("exited with code {}", code(status)),
    }
}
