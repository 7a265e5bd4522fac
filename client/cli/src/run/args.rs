//! The command line of `muster run`.

use std::{ffi::OsString, path::PathBuf};

use clap::value_parser;
use muster_server::Transport;

/// More processes than this on one machine are a slip.
const MAX_RANKS: i64 = 4096;

#[derive(clap::Args)]
#[command(mut_arg("ranks", |ranks| ranks.required(true)))]
pub(crate) struct Args {
    #[command(flatten)]
    pub(super) launch: Launch,
    /// Let the other ranks run on without limit after one has failed
    #[arg(long)]
    pub(super) keep_going: bool,
    /// Begin each line of output with its rank
    #[arg(short, long)]
    pub(super) label: bool,
    /// Whether only one rank writes, which may then do so directly.
    #[arg(skip)]
    pub(super) has_one_writer: bool,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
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
    pub(super) transport: Option<Transport>,
    /// Leave the data on TCP links unprotected
    #[arg(long, requires = "ranks")]
    pub(super) plaintext: bool,
    /// Progress threads for each daemon [default: one for every 8 cores, at most 8]
    #[arg(long, value_name = "COUNT", requires = "ranks")]
    pub(super) threads: Option<usize>,
    /// Choose algorithms by this profile, from `muster tune`
    #[arg(long, value_name = "FILE", requires = "ranks")]
    pub(super) profile: Option<PathBuf>,
}

impl Launch {
    pub(super) fn ranks(&self) -> usize {
        self.ranks.unwrap_or(1) as usize
    }

    pub(super) fn nodes(&self) -> usize {
        self.nodes.unwrap_or(1) as usize
    }
}
