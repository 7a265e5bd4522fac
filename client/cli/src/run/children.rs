//! Finds and ends a process's descendants, wherever they have moved: an orphan becomes our child.

use std::fs;

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};

pub(super) fn adopt_orphans() -> Result<()> {
    process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphans")
}

/// This process's children. Their ids cannot pass to other processes until it has waited for them.
pub(super) fn list() -> Vec<Pid> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let everyone = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    everyone.filter(|&pid| process::waitid(WaitId::Pid(pid), peek).is_ok()).collect()
}

/// Kills each generation in turn, apart from the `spared` children and any that we may not signal.
pub(super) fn kill_all(spared: &[Pid]) {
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
pub(super) fn code(status: WaitStatus) -> u8 {
    status.terminating_signal().map(|signal| 128 + signal).or(status.exit_status()).unwrap_or(1) as u8
}

/// Completes "rank 3 ...".
pub(super) fn describe_end(status: WaitStatus) -> String {
    match status.terminating_signal() {
        Some(signal) => format!("was killed by signal {signal}"),
        None => format!("exited with code {}", code(status)),
    }
}
