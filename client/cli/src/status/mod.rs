//! `muster status`.

mod bottleneck;
mod fields;
mod json;
mod text;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    thread,
    time::Duration,
};

use anyhow::Result;

use self::{json::as_json, text::as_text};
use crate::{admin, output};

const WATCH_PERIOD: Duration = Duration::from_secs(1);
/// Moves a terminal's cursor home and clears its screen.
const CLEAR: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The daemon's socket [default: the one that a rank would use, or that `muster mpi` or `muster run` has started]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Show it again every second; with --json, as one line each time
    #[arg(long)]
    watch: bool,
}

pub(crate) fn main(args: Args) -> Result<()> {
    let socket = args.socket.unwrap_or_else(crate::private::socket_to_show);
    loop {
        let status = muster::daemon_status(&socket)?;
        // A daemon of an earlier release has no such call, and never drains.
        let draining = admin::probe(&socket, admin::ANSWER_TIMEOUT).is_ok_and(|reply| reply.draining);
        match (args.json, args.watch) {
            (true, false) => return output::print_json(&as_json(&socket, &status, draining)),
            (false, false) => return output::print(as_text(&socket, &status, draining)),
            (true, true) => output::print(as_json(&socket, &status, draining))?,
            (false, true) => {
                let clear = if io::stdout().is_terminal() { CLEAR } else { "" };
                output::print(format_args!("{clear}{}\n", as_text(&socket, &status, draining)))?;
            }
        }
        thread::sleep(WATCH_PERIOD);
    }
}
