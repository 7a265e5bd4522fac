//! `muster probe`.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use muster_api::v1::ProbeReply;

use crate::{admin, output, words::counted};

pub(crate) const MORE_HELP: &str = "The exit code is 0 for yes, 1 for no, and 3 if no daemon answers.";

const NO_ANSWER: u8 = 3;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Question {
    /// Each of its threads answers
    Live,
    /// It is live, and takes new jobs
    Ready,
    /// It is live, and no job of any user needs it
    Idle,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to ask
    question: Question,
    /// The daemon's socket [default: the one that a rank would use]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// How long the daemon has to answer [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = muster_api::human::parse_duration)]
    timeout: Option<Duration>,
}

pub(crate) fn main(args: Args) -> Result<u8> {
    let socket = args.socket.unwrap_or_else(muster::default_socket);
    let reply = match admin::probe(&socket, args.timeout.unwrap_or(admin::ANSWER_TIMEOUT)) {
        Ok(reply) => reply,
        Err(error) => {
            output::complain(error);
            return Ok(NO_ANSWER);
        }
    };
    // The exit code is the answer, whether or not anybody reads this.
    let _ = output::print(describe(&reply));
    let yes = match args.question {
        Question::Live => true,
        Question::Ready => !reply.draining,
        Question::Idle => reply.jobs == 0,
    };
    Ok(u8::from(!yes))
}

/// Such as "ready, 2 jobs".
pub(crate) fn describe(reply: &ProbeReply) -> String {
    format!("{}, {}", if reply.draining { "draining" } else { "ready" }, counted(reply.jobs as usize, "job"))
}
