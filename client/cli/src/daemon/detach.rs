//! `muster daemon --detach`: the command returns once the daemon is ready, or has failed to start.

use std::{
    io::{self, PipeWriter, Read, Write},
    mem::ManuallyDrop,
    process, thread,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{Pid, WaitOptions, getpid, getppid, setsid, waitpid};

/// The process that waits for this one. Unless it is released, it waits until this one has said why and exited.
pub(super) struct Waiter(ManuallyDrop<PipeWriter>);

impl Waiter {
    pub(super) fn release(self) {
        // One that has been killed waits no longer.
        let _ = ManuallyDrop::into_inner(self.0).write_all(&[0]);
    }
}

/// Gives the child in the parent, and `None` in the child.
fn fork_once() -> Result<Option<Pid>> {
    // SAFETY: the process has one thread, so the child inherits no lock that is held.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()).context("cannot detach"),
        child => Ok(Pid::from_raw(child)),
    }
}

/// Returns only in a grandchild, once that is an orphan: systemd lets a main process drain only if it was that
/// process's parent when it heard of it. No thread may have been started.
pub(super) fn fork() -> Result<Waiter> {
    let (mut reader, writer) = io::pipe().context("cannot detach")?;
    if let Some(child) = fork_once()? {
        drop(writer);
        // It exits at once, and only the pipe tells how the daemon has fared.
        let _ = waitpid(Some(child), WaitOptions::empty());
        process::exit(reader.read_exact(&mut [0]).is_err().into());
    }
    let (waiter, parent) = (Waiter(ManuallyDrop::new(writer)), getpid());
    setsid().context("cannot detach")?;
    if fork_once()?.is_some() {
        process::exit(0);
    }
    while getppid() == Some(parent) {
        thread::sleep(Duration::from_millis(1));
    }
    Ok(waiter)
}
