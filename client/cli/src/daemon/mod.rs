//! `muster daemon`.

mod check;
mod detach;
mod notify;
mod supervise;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;
use muster_api::ErrorKind;
use muster_server::{Daemon, Settings};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tracing_subscriber::filter::LevelFilter;

use self::notify::Notifier;
use crate::{output, signals::Signals};

/// How long a daemon that starts before the network waits for it.
const NETWORK_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a daemon looks for the network.
const POLL_PERIOD: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Check the settings and the files that they name, print them, and start nothing
    #[arg(long)]
    check: bool,
    /// Replace the daemon that holds the same socket, if there is one. It serves its running jobs to their end
    #[arg(long)]
    take_over: bool,
    /// Return once the daemon is ready, and leave it running with the same stderr
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    sources: Sources,
}

/// Where a daemon's settings come from.
#[derive(clap::Args)]
pub(crate) struct Sources {
    /// A TOML file whose keys are the names of the settings [default: $MUSTER_CONFIG, else /etc/muster/muster.toml
    /// for root with no socket named]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Settings")]
    pub(crate) flags: Settings,
}

impl Sources {
    pub(crate) fn file(&self) -> Option<PathBuf> {
        self.flags.file(self.config.as_deref())
    }

    pub(crate) fn settings(&self) -> muster_api::Result<Settings> {
        self.flags.clone().layered(self.file().as_deref())
    }
}

pub(crate) fn main(args: Args) -> Result<()> {
    let settings = args.sources.settings()?;
    if args.check {
        return check::main(args.sources.file(), settings);
    }
    let waiter = args.detach.then(detach::fork).transpose()?;
    let signals = Signals::block([Signal::TERM, Signal::INT, Signal::HUP, Signal::USR1, Signal::USR2]);
    output::start_logs(LevelFilter::INFO, settings.log_format.unwrap_or_default())?;
    raise_file_limit();
    let (notifier, read) = (Notifier::new(args.detach), || args.sources.settings()?.into_config());
    let attempt = || match args.take_over {
        true => Daemon::take_over(settings.clone().into_config()?, || notifier.ready(true)),
        false => Daemon::start(settings.clone().into_config()?).inspect(|_| notifier.ready(args.detach)),
    };
    let Some(daemon) = start(attempt, &signals, &notifier)? else { return Ok(()) };
    if let Some(waiter) = waiter {
        waiter.release();
    }
    supervise::run(daemon, &signals, notifier, read)
}

/// Returns the daemon, unless it is told to stop while it waits for the network.
fn start(
    attempt: impl Fn() -> muster_api::Result<Daemon>,
    signals: &Signals,
    notifier: &Notifier,
) -> Result<Option<Daemon>> {
    let mut deadline = None;
    loop {
        let error = match attempt() {
            Ok(daemon) => return Ok(Some(daemon)),
            Err(error) => error,
        };
        // Once it waits, a network that is only half up does not end the wait.
        if deadline.map_or(error.kind() != ErrorKind::Unreachable, |deadline| Instant::now() > deadline) {
            return Err(error.into());
        }
        deadline.get_or_insert_with(|| {
            tracing::warn!("waiting up to {NETWORK_TIMEOUT:?}, since {error}");
            notifier.status("waiting for the network");
            Instant::now() + NETWORK_TIMEOUT
        });
        if signals.next(POLL_PERIOD).is_some_and(|arrival| matches!(arrival.signal, Signal::TERM | Signal::INT)) {
            return Ok(None);
        }
    }
}

/// Each rank and link costs a daemon several descriptors. Returns the limit as it was.
pub(crate) fn raise_file_limit() -> Rlimit {
    let original = getrlimit(Resource::Nofile);
    if let Err(cause) = setrlimit(Resource::Nofile, Rlimit { current: original.maximum, ..original }) {
        tracing::warn!("cannot raise the limit on open files: {cause}");
    }
    original
}
