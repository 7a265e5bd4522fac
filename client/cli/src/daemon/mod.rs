//! `muster daemon`.

mod check;
mod notify;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use muster_api::ErrorKind;
use muster_server::{Daemon, Settings};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tracing_subscriber::filter::LevelFilter;

use self::notify::Notifier;
use crate::{output, signals::Signals, words::counted};

pub(crate) const MORE_HELP: &str = "\
Each setting is also a key of the config file, such as key-file, and a variable, such as MUSTER_KEY_FILE. \
Flags override variables, which override the file.

SIGTERM drains the daemon: it refuses new jobs, and stops when the running ones have ended or --drain-timeout has \
passed. SIGINT, or a second SIGTERM, stops it at once.";

/// How long a daemon that has lost a thread may go unnoticed.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// How long a daemon that starts before the network waits for it.
const NETWORK_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a daemon looks for the network, or for the end of its last job.
const POLL_PERIOD: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Check the settings and the files that they name, print them, and start nothing
    #[arg(long)]
    check: bool,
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
    output::start_logs(LevelFilter::INFO, settings.log_format.unwrap_or_default())?;
    raise_file_limit();
    let (signals, mut notifier) = (Signals::block([Signal::TERM, Signal::INT]), Notifier::new());
    let Some((daemon, grace)) = start(&settings, &signals, &notifier)? else { return Ok(()) };
    notifier.ready();
    let signal = loop {
        if let Some(signal) = check_and_wait(&daemon, &signals, &mut notifier, CHECK_PERIOD)? {
            break signal;
        }
    };
    notifier.stopping(grace);
    if signal == Signal::TERM {
        drain(&daemon, grace, &signals, &mut notifier)?;
    }
    tracing::info!("stopping");
    Ok(())
}

/// Returns the daemon and its drain timeout, unless a signal comes while it waits for the network.
fn start(settings: &Settings, signals: &Signals, notifier: &Notifier) -> Result<Option<(Daemon, Duration)>> {
    let mut deadline = None;
    loop {
        let config = settings.clone().into_config();
        let error = match config.and_then(|config| Ok((Daemon::start(config.clone())?, config.drain_timeout))) {
            Ok(started) => return Ok(Some(started)),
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
        if signals.next(POLL_PERIOD).is_some() {
            return Ok(None);
        }
    }
}

/// Checks on the daemon, and then waits for a signal for at most `limit`.
fn check_and_wait(
    daemon: &Daemon,
    signals: &Signals,
    notifier: &mut Notifier,
    limit: Duration,
) -> Result<Option<Signal>> {
    if !daemon.is_running() {
        bail!("the daemon has lost one of its threads: see the log above");
    }
    let until_next = notifier.report(daemon);
    Ok(signals.next(limit.min(until_next)).map(|arrival| arrival.signal))
}

/// Returns when the last job has ended, `grace` has passed, or another signal has come.
fn drain(daemon: &Daemon, grace: Duration, signals: &Signals, notifier: &mut Notifier) -> Result<()> {
    let count = || daemon.probe(CHECK_PERIOD).map(|reply| reply.jobs);
    let (deadline, before) = (Instant::now() + grace, count());
    daemon.drain();
    let mut jobs = count();
    if (before, jobs) == (Some(0), Some(0)) {
        return Ok(());
    }
    tracing::info!(jobs, seconds = grace.as_secs_f64(), "draining");
    // There is one more pause after the last job, in which the last answers reach ranks and other daemons.
    loop {
        let pause = POLL_PERIOD.min(deadline.saturating_duration_since(Instant::now()));
        let signal = check_and_wait(daemon, signals, notifier, pause)?;
        if jobs == Some(0) {
            return Ok(());
        }
        jobs = count();
        if jobs != Some(0) && (signal.is_some() || Instant::now() >= deadline) {
            let jobs = jobs.map_or_else(|| "its jobs".to_owned(), |jobs| counted(jobs as usize, "job"));
            let why = if signal.is_some() { "on a second signal" } else { "since drain-timeout has passed" };
            tracing::warn!("abandoning {jobs} {why}");
            return Ok(());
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
