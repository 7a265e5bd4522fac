//! `muster run`.
//!
//! A killed process cleans nothing up, so there are two. The one that the user started only passes
//! signals on to its child, the supervisor, which holds the daemons and is the ranks' parent.
//! Whichever outlives the other ends the job's processes and removes its folder.

mod children;
mod nodes;
mod supervisor;

use std::{ffi::OsString, fs, io, path::PathBuf, process, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use muster_server::Transport;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use crate::{output, signals::Signals, words::counted};

/// More processes than this on one machine are a slip.
const MAX_RANKS: i64 = 4096;

const FORWARDED: [Signal; 6] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];

#[derive(clap::Args)]
#[command(mut_arg("ranks", |ranks| ranks.required(true)))]
pub(crate) struct Args {
    #[command(flatten)]
    launch: Launch,
    /// Let the other ranks run on without limit after one has failed
    #[arg(long)]
    keep_going: bool,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

// The flags that `run`, `bench` and `tune` share.
#[derive(clap::Args)]
pub(crate) struct Launch {
    /// How many ranks to start, at most 4096
    #[arg(short = 'n', long, value_parser = value_parser!(u32).range(1..=MAX_RANKS))]
    pub(crate) ranks: Option<u32>,
    /// How many daemons to spread them over, in consecutive blocks [default: 1]
    #[arg(long, value_name = "K", requires = "ranks", value_parser = value_parser!(u32).range(1..=MAX_RANKS))]
    nodes: Option<u32>,
    /// What the daemons dial each other with [default: tcp]
    #[arg(long, requires = "ranks", ignore_case = true)]
    transport: Option<Transport>,
    /// Leave the data on TCP links unprotected
    #[arg(long, requires = "ranks")]
    plaintext: bool,
    /// Progress threads for each daemon [default: one for every 8 cores, at most 8]
    #[arg(long, value_name = "COUNT", requires = "ranks")]
    threads: Option<usize>,
    /// Choose algorithms by this profile, from `muster tune`
    #[arg(long, value_name = "FILE", requires = "ranks")]
    profile: Option<PathBuf>,
}

impl Launch {
    fn ranks(&self) -> usize {
        self.ranks.unwrap_or(1) as usize
    }

    fn nodes(&self) -> usize {
        self.nodes.unwrap_or(1) as usize
    }
}

/// Runs `command` as `muster run` does.
pub(crate) fn launch(launch: Launch, command: Vec<OsString>) -> Result<u8> {
    main(Args { launch, keep_going: false, command })
}

pub(crate) fn main(args: Args) -> Result<u8> {
    let (ranks, nodes) = (args.launch.ranks(), args.launch.nodes());
    ensure!(nodes <= ranks, "--nodes {nodes} is more than the {}: each node needs one", counted(ranks, "rank"));

    // With SIGTTOU blocked, the supervisor can write to the terminal from outside its foreground.
    let signals = Signals::block(FORWARDED.into_iter().chain([Signal::CHILD, Signal::TTOU]));
    let folder = nodes::private_folder()?;
    // A shell that replaced itself with this command may have left children of its own.
    let strangers = children::list();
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
        match signals.next(Duration::from_secs(3600)) {
            // The ranks have had a typed signal from the terminal already.
            Some(arrival) if FORWARDED.contains(&arrival.signal) && !arrival.typed => {
                kill_process(supervisor, arrival.signal).context("cannot forward a signal")?;
            }
            _ => {}
        }
        if let Some((_, status)) = waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            children::kill_all(&strangers);
            match status.exit_status() {
                Some(code) => return Ok(code as u8),
                None => bail!("the process that held the daemons {}", children::fate(status)),
            }
        }
    }
}
