//! The `muster` command, as a function that other programs can embed.

mod admin;
mod bench;
mod children;
mod daemon;
mod doctor;
mod keygen;
mod manual;
mod mpi;
mod output;
mod plan;
mod private;
mod probe;
mod run;
mod signals;
mod status;
mod tune;
mod words;

use std::{ffi::OsString, iter};

use clap::{CommandFactory, Parser, error::ErrorKind};

/// The exit code for a command line that makes no sense.
const USAGE: u8 = 2;

/// Collective operations for the processes of a cluster, through one daemon on each node
#[derive(Parser)]
#[command(name = "muster", version)]
enum Command {
    /// Serve this node's ranks
    #[command(after_long_help = include_str!("../help/daemon.txt"))]
    Daemon(daemon::Args),
    /// Write a new cluster key
    Keygen(keygen::Args),
    /// Start the ranks of a job on this machine, with daemons of their own
    #[command(after_long_help = include_str!("../help/run.txt"))]
    Run(run::Args),
    /// Run an unchanged MPI program with Muster, on one host or several
    #[command(after_long_help = include_str!("../help/mpi.txt"))]
    Mpi(mpi::Args),
    /// Time the operations and check their results
    #[command(after_long_help = include_str!("../help/bench.txt"))]
    Bench(bench::Args),
    /// Measure which algorithms are fastest here, and write a profile
    #[command(after_long_help = include_str!("../help/tune.txt"))]
    Tune(tune::Args),
    /// Show a daemon's jobs and links
    #[command(after_long_help = include_str!("../help/status.txt"))]
    Status(status::Args),
    /// Check this node's socket, key and limits and its links with some peers, and say how to fix what is wrong
    #[command(after_long_help = include_str!("../help/doctor.txt"))]
    Doctor(doctor::Args),
    /// Ask whether a daemon is live, ready or idle, and answer with the exit code
    #[command(after_long_help = probe::MORE_HELP)]
    Probe(probe::Args),
    /// Show which algorithm an operation would use, and why
    Plan(plan::Args),
    /// Print a shell's completions
    Completions(manual::Completions),
    /// Write the man pages and every shell's completions
    Manual(manual::Args),
}

/// Runs the command and returns its exit code. `itself` is the command that starts this program
/// again, and `args` excludes the program's name.
///
/// It takes the process over: it blocks signals and may fork. Call it once, before any other thread
/// has started, and exit afterwards.
pub fn main(itself: Vec<OsString>, args: Vec<OsString>) -> u8 {
    let outcome = match Command::try_parse_from(iter::once("muster".into()).chain(args)) {
        Ok(Command::Daemon(args)) => daemon::main(args).map(|()| 0),
        Ok(Command::Keygen(args)) => keygen::main(args).map(|()| 0),
        Ok(Command::Run(args)) => run::main(args),
        Ok(Command::Mpi(args)) => mpi::main(args, itself),
        Ok(Command::Bench(args)) => bench::main(args, itself),
        Ok(Command::Tune(args)) => tune::main(args, itself),
        Ok(Command::Status(args)) => status::main(args).map(|()| 0),
        Ok(Command::Plan(args)) => plan::main(args).map(|()| 0),
        Ok(Command::Doctor(args)) => doctor::main(args),
        Ok(Command::Probe(args)) => probe::main(args),
        Ok(Command::Completions(args)) => manual::completions(args, Command::command()).map(|()| 0),
        Ok(Command::Manual(args)) => manual::main(args, &Command::command()).map(|()| 0),
        Err(error) => Ok(explain_usage(&error)),
    };
    outcome.unwrap_or_else(output::fail)
}

fn explain_usage(error: &clap::Error) -> u8 {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        // Help that nobody reads is no failure.
        let _ = error.print();
        return if error.use_stderr() { USAGE } else { 0 };
    }
    let text = error.to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let causes = paragraphs.filter(|text| !text.starts_with("Usage:") && !text.starts_with("For more information"));
    let causes: Vec<String> = causes.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    output::complain(format_args!("{} (see --help)", causes.join("; ")));
    USAGE
}
