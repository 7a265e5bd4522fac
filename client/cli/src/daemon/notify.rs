//! Tells systemd how the daemon stands. With no `NOTIFY_SOCKET` it does nothing.

use std::{
    env,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
    time::{Duration, Instant},
};

use muster_server::Daemon;
use sd_notify::NotifyState;

use crate::probe::describe;

/// How old the status may get.
const STATUS_PERIOD: Duration = Duration::from_secs(5);
/// systemd tells the watchdog's period only to the process that it started, so a detached one reports this often.
const DETACHED_PERIOD: Duration = Duration::from_secs(1);
/// What stopping may take once the drain is over.
const LAST_STEPS: Duration = Duration::from_secs(10);

pub(super) struct Notifier {
    /// Between reports, and the time that the daemon's threads have to answer. Absent if nobody listens.
    period: Option<Duration>,
    due: Instant,
}

fn send(states: &[NotifyState]) {
    let Some(name) = env::var_os("NOTIFY_SOCKET") else { return };
    // The crate's own sender takes an abstract socket for a file.
    let address = match name.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(name),
    };
    let message: String = states.iter().map(|state| format!("{state}\n")).collect();
    if let Err(cause) = address.and_then(|to| UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &to)) {
        tracing::warn!("cannot notify the service manager: {cause}");
    }
}

impl Notifier {
    pub(super) fn new(is_detached: bool) -> Notifier {
        let mut microseconds = 0;
        let watchdog = sd_notify::watchdog_enabled(false, &mut microseconds) && microseconds > 0;
        let longest = if is_detached { DETACHED_PERIOD } else { STATUS_PERIOD };
        let period = if watchdog { longest.min(Duration::from_micros(microseconds) / 4) } else { longest };
        Notifier { period: env::var_os("NOTIFY_SOCKET").map(|_| period), due: Instant::now() }
    }

    pub(super) fn status(&self, text: &str) {
        send(&[NotifyState::Status(text)]);
    }

    /// The daemon `is_new_main` process of the service if it may not be the one that systemd started.
    pub(super) fn ready(&self, is_new_main: bool) {
        let states = [NotifyState::MainPid(std::process::id()), NotifyState::Ready];
        send(&states[usize::from(!is_new_main)..]);
    }

    pub(super) fn stopping(&mut self) {
        self.due = Instant::now();
        send(&[NotifyState::Stopping]);
    }

    /// Feeds the watchdog, if that is due and every thread answers. Returns the time until the next report.
    /// A daemon that drains has so much time `left`.
    pub(super) fn report(&mut self, daemon: &Daemon, left: Option<Duration>) -> Duration {
        let Some(period) = self.period else { return Duration::MAX };
        if Instant::now() >= self.due {
            self.due = Instant::now() + period;
            match daemon.probe(period) {
                Some(reply) => send(&[NotifyState::Watchdog, NotifyState::Status(&describe(&reply))]),
                None => {
                    tracing::warn!("a thread has not answered for {period:?}");
                    self.status("a thread does not answer");
                }
            }
            // Each time, since one request holds only 71 minutes.
            if let Some(left) = left {
                let left = left.saturating_add(LAST_STEPS).as_micros();
                send(&[NotifyState::ExtendTimeoutUsec(left.try_into().unwrap_or(u32::MAX))]);
            }
        }
        self.due.saturating_duration_since(Instant::now())
    }
}
