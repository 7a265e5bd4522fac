//! `muster mpi`.
//!
//! It builds the preload, has the launcher give it to the ranks, and waits for the launcher. Only MPI knows the hosts,
//! so it is the ranks that start the daemons, in `MPI_Init`: see `client/mpi/src/daemons.c`.

mod daemon;
mod launcher;
mod preload;
mod programs;

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{self, Signal, WaitOptions};

use self::launcher::Launcher;
use crate::{
    children, output,
    signals::{FORWARDED, Signals},
};

/// How long the daemon of a job that has failed may take to go.
const DAEMON_GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The C compiler of the program's MPI [default: the one beside mpirun, else mpicc]
    #[arg(long, value_name = "PROGRAM", env = "MUSTER_MPICC")]
    mpicc: Option<PathBuf>,
    /// Only build the preload, and print its path
    #[arg(long)]
    build: bool,
    /// Serve the job of the rank at the other end of stdin
    #[arg(long, hide = true)]
    as_daemon: bool,
    /// Become the rank that Open MPI is starting
    #[arg(long, hide = true, requires = "command")]
    as_rank: bool,
    /// What starts the job, such as mpirun, mpiexec, srun or a script, and its arguments
    #[arg(required_unless_present_any = ["build", "as_daemon"], trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn main(args: Args, itself: Vec<OsString>) -> Result<u8> {
    if args.as_rank {
        let mut rank = launcher::rank(&args.command)?;
        return Ok(cannot_run(&args.command[0], &rank.exec()));
    }
    if args.as_daemon {
        return daemon::main().map(|()| 0);
    }
    let launcher = Launcher::among(&args.command);
    let mpicc = match args.mpicc.filter(|named| !named.as_os_str().is_empty()) {
        Some(named) => programs::find(&named).with_context(|| format!("there is no program {}", named.display()))?,
        None => launcher.mpicc()?,
    };
    let preload = preload::build(&mpicc)?;
    if args.build {
        return output::print(preload.display()).map(|()| 0);
    }

    let signals = Signals::block(FORWARDED.into_iter().chain([Signal::CHILD]));
    let cache = preload.parent().unwrap_or(Path::new("/"));
    // The ranks remove it. A cache that somebody else has filled may be read-only.
    let unused = tempfile::Builder::new().prefix("unused-").tempfile_in(cache).ok().map(|file| file.into_temp_path());
    let command = launcher.command(&args.command, &itself, &mpicc, &preload, unused.as_deref())?;
    let code = supervise(command, signals)?;
    if code == 0 && unused.is_some_and(|unused| unused.close().is_ok()) {
        output::complain(format_args!(
            "warning: no rank has reported that it used Muster. The program must call MPI_Init in a shared MPI library, \
             with {} in LD_PRELOAD. Ranks on hosts that do not share that folder cannot report",
            preload.display()
        ));
    }
    Ok(code)
}

fn cannot_run(program: &OsStr, cause: &io::Error) -> u8 {
    output::complain(format_args!("cannot run {program:?}: {cause}"));
    children::code_of_failed_start(cause)
}

/// Runs the launcher, passes signals on to it, and returns its exit code.
fn supervise(mut command: Command, signals: Signals) -> Result<u8> {
    children::adopt_orphans()?;
    // A launcher takes a second signal as an order to give up its ranks, so one sent to our group must not reach it
    // twice. At a terminal it has to stay, to read it.
    if File::open("/dev/tty").is_err() {
        command.process_group(0);
    }
    let launcher = match children::spawn(&mut command, signals, Signal::TERM) {
        Ok(launcher) => launcher,
        Err(cause) => return Ok(cannot_run(command.get_program(), &cause)),
    };
    let code = loop {
        // Orphans that have ended are reaped on the way.
        match process::wait(WaitOptions::NOHANG)? {
            Some((pid, status)) if pid == launcher => break children::code(status),
            Some(_) => {}
            None => signals.forward_next(launcher)?,
        }
    };
    // Ranks that reach MPI_Finalize wait for their daemons themselves.
    if code != 0 {
        children::await_all(&signals, DAEMON_GRACE);
    }
    Ok(code)
}
