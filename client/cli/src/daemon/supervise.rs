//! A running daemon's main thread: takes signals, reports to systemd, and decides when to stop.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use muster_server::{Config, Daemon, Role};
use rustix::process::Signal;

use super::notify::Notifier;
use crate::{signals::Signals, words::counted};

/// How long a daemon that has lost a thread, or has been replaced, may go unnoticed.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// How often a daemon looks for the end of its last job. In one more such pause the last answers reach ranks and
/// other daemons.
const POLL_PERIOD: Duration = Duration::from_millis(200);
/// How long a daemon that has been replaced stays without a job, for callers that connected just before.
const LINGER: Duration = Duration::from_secs(1);

fn jobs(daemon: &Daemon) -> Option<u32> {
    daemon.probe(CHECK_PERIOD).map(|reply| reply.jobs)
}

fn reload(daemon: &Daemon, config: muster_api::Result<Config>) {
    let keys = config.as_ref().ok().and_then(|config| config.key.as_ref()).map_or(0, |key| key.count());
    let changes = match config.and_then(|config| daemon.reload(config)) {
        Ok(changes) => changes,
        Err(error) => return tracing::error!(error = error.to_string(), "cannot reload, so nothing has changed"),
    };
    for (names, how) in [
        (changes.need_take_over, "a restart, or `muster daemon --take-over`, which loses no job"),
        (changes.need_restart, "a restart"),
    ] {
        if !names.is_empty() {
            tracing::warn!(settings = names.join(", "), "some changes need {how}");
        }
    }
    tracing::info!(changed = changes.applied.join(", "), keys, "reloaded");
}

/// Returns when the daemon has stopped. `read` reads its configuration again.
pub(super) fn run(
    daemon: Daemon,
    signals: &Signals,
    mut notifier: Notifier,
    read: impl Fn() -> muster_api::Result<Config>,
) -> Result<()> {
    let (mut draining_since, mut idle_since) = (None::<Instant>, None::<Instant>);
    let abandon = |jobs: Option<u32>, why: &str| {
        let jobs = jobs.map_or_else(|| "its jobs".to_owned(), |jobs| counted(jobs as usize, "job"));
        tracing::warn!("abandoning {jobs} {why}");
    };
    loop {
        if !daemon.is_running() {
            bail!("the daemon has lost one of its threads: see the log above");
        }
        let (role, mut pause) = (daemon.role(), CHECK_PERIOD);
        let left = draining_since.map(|since| daemon.drain_timeout().saturating_sub(since.elapsed()));
        if role == Role::Dismissed {
            break;
        }
        if role == Role::Replaced || left.is_some() {
            let jobs = jobs(&daemon);
            idle_since = idle_since.or_else(|| Some(Instant::now())).filter(|_| jobs == Some(0));
            let idle_for = idle_since.map_or(Duration::ZERO, |since| since.elapsed());
            if role == Role::Replaced && idle_for >= LINGER {
                tracing::info!("stopping, since the last job from before the take-over has ended");
                daemon.retire();
                return Ok(());
            }
            if role == Role::Holding && idle_for >= POLL_PERIOD {
                break;
            }
            if jobs != Some(0) && left.is_some_and(|left| left.is_zero()) {
                abandon(jobs, "since drain-timeout has passed");
                break;
            }
            pause = left.filter(|left| !left.is_zero()).map_or(POLL_PERIOD, |left| left.min(POLL_PERIOD));
        } else {
            idle_since = None;
        }
        // The service manager must hear only the daemon that holds the sockets.
        if role == Role::Holding {
            pause = pause.min(notifier.report(&daemon, left));
        }
        let Some(signal) = signals.next(pause).map(|arrival| arrival.signal) else { continue };
        let is_holding = daemon.role() == Role::Holding;
        match signal {
            Signal::HUP => reload(&daemon, read()),
            Signal::TERM | Signal::INT if draining_since.is_some() => {
                if let jobs @ (None | Some(1..)) = jobs(&daemon) {
                    abandon(jobs, "on a second signal");
                }
                break;
            }
            Signal::TERM | Signal::INT => {
                if is_holding {
                    notifier.stopping();
                }
                if signal == Signal::INT {
                    break;
                }
                let before = jobs(&daemon);
                daemon.drain();
                let jobs = jobs(&daemon);
                if is_holding && (before, jobs) == (Some(0), Some(0)) {
                    break;
                }
                let limit = Some(daemon.drain_timeout()).filter(|&limit| limit != Duration::MAX);
                tracing::info!(jobs, seconds = limit.map(|limit| limit.as_secs_f64()), "draining");
                draining_since = Some(Instant::now());
            }
            _ => tracing::info!(signal = signal.as_raw(), "ignoring a signal"),
        }
    }
    tracing::info!("stopping");
    Ok(())
}
