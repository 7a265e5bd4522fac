//! `muster run`.
//!
//! A killed process cleans nothing up, so there are two. The one that the user started only passes
//! signals on to its child, the supervisor, which holds the daemons and is the ranks' parent.
//! Whichever outlives the other ends the job's processes and removes its folder.

mod args;
mod lines;
mod nodes;
mod relay;
mod supervisor;

use std::{ffi::OsString, fs, io, process};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, WaitOptions, getpid, waitpid};

pub(crate) use self::args::{Args, Launch};
use crate::{
    children, output, private,
    signals::{FORWARDED, Signals},
    words::counted,
};

/// Runs `command` as `muster run` does. Only its rank 0 may write results.
pub(crate) fn launch(launch: Launch, command: Vec<OsString>) -> Result<u8> {
    main(Args { launch, keep_going: false, label: false, has_one_writer: true, command })
}

pub(crate) fn main(args: Args) -> Result<u8> {
    let (ranks, nodes) = (args.launch.ranks(), args.launch.nodes());
    ensure!(nodes <= ranks, "--nodes {nodes} is more than the {}: each node needs one", counted(ranks, "rank"));

    // With SIGTTOU blocked, the supervisor can write to the terminal from outside its foreground.
    let signals = Signals::block(FORWARDED.into_iter().chain([Signal::CHILD, Signal::TTOU]));
    let folder = private::folder()?;
    // A shell that replaced itself with this command may have left children of its own.
    let inherited = children::list();
    children::adopt_orphans()?;
    let parent = getpid();
    // SAFETY: this process has one thread, so the child may do whatever it could.
    let supervisor = match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()).context("cannot start a process"),
        id => Pid::from_raw(id),
    };
    let Some(supervisor) = supervisor else {
        let code = supervisor::main(&args, folder.path(), signals, parent).unwrap_or_else(output::fail);
        // The parent tries again, if it is still there.
        let _ = fs::remove_dir_all(folder.path());
        process::exit(code.into());
    };

    loop {
        signals.forward_next(supervisor)?;
        if let Some((_, status)) = waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            children::kill_all(&inherited);
            match status.exit_status() {
                Some(code) => return Ok(code as u8),
                None => bail!("the process that held the daemons {}", children::describe_end(status)),
            }
        }
    }
}
