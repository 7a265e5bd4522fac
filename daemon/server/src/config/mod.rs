//! The daemon's configuration, and how flags, variables and a TOML file become one.

pub(crate) mod address;
mod file;
mod key;
mod reload;
mod settings;
#[cfg(test)]
mod tests;
mod values;

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use muster_api::{DEFAULT_PORT, Error, Location, MAX_RANKS, Result};
use muster_schedule::profile::Profile;
use muster_shm::rings::SLOTS;

pub use self::file::read_profile;
pub use self::key::Key;
pub use self::reload::Changes;
pub use self::settings::Settings;

/// A socket's path holds 107 bytes, and ours gain a suffix of four.
const LONGEST_SOCKET: usize = 103;

/// The most addresses that a daemon listens on.
pub(crate) const MOST_ADDRESSES: usize = 8;

const THREADS: RangeInclusive<u64> = 1..=64;

/// Shorter is below scheduling noise. Longer is a slip.
const FAILURE_TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_secs(24 * 3600);

/// Longer is a slip.
const DRAIN_TIMEOUTS: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_secs(28 * 24 * 3600);

/// An engine keeps twice the most, which leaves room to remember the groups that were refused.
const GROUPS: RangeInclusive<u64> = 1..=1 << 15;

/// Blocking calls leave up to 1024 operations behind, and must meet back-pressure before any refusal.
const IN_FLIGHT: RangeInclusive<u64> = 2048..=SLOTS as u64;

/// How a daemon's log should be written, by whoever installs the subscriber.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum LogFormat {
    /// Lines for people
    #[default]
    Text,
    /// One JSON object on each line
    Json,
}

/// What a daemon dials. It always listens on both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Transport {
    /// TCP with TLS 1.3
    #[default]
    Tcp,
    /// QUIC over UDP, or TCP where UDP does not get through
    Quic,
}

/// Which ranks are handed connections of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DirectLinkPolicy {
    /// Those in the daemon's own network namespace
    #[default]
    Auto,
    /// All, which lets a rank in a container use the daemon's network
    Always,
    /// None
    Never,
}

/// Everything that a daemon needs to start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The Unix socket for this node's ranks.
    pub socket: PathBuf,
    /// Where links are accepted, over both TCP and UDP. Port 0 picks a free one.
    pub listen: SocketAddr,
    /// The same on further networks, each one address. Bulk data is striped over all, and any can stand in for another.
    pub also_listen: Vec<SocketAddr>,
    /// Where other daemons reach this one, if that does not follow from `listen`.
    pub advertise: Option<SocketAddr>,
    /// Where this node is in the network. If that is empty, each job's ranks may say it.
    pub location: Location,
    /// The cluster key. Without one, no network port is opened.
    pub key: Option<Key>,
    /// What this daemon dials.
    pub transport: Transport,
    /// Authenticate TCP links, but leave their data unprotected.
    pub plaintext: bool,
    /// Which ranks get direct links, unless the transport is QUIC.
    pub direct_links: DirectLinkPolicy,
    /// The number of progress threads, from 1 to 64.
    pub threads: usize,
    /// The most bytes of early data that one job may have waiting on this node.
    pub early_budget: u64,
    /// How long another daemon may be silent before it counts as failed.
    pub failure_timeout: Duration,
    /// How long running jobs may go on after [`Daemon::drain`](crate::Daemon::drain), for whoever then stops it.
    /// [`Duration::MAX`] means until they end.
    pub drain_timeout: Duration,
    /// The measured choices that `muster tune` wrote. See [`read_profile`](crate::read_profile).
    pub profile: Option<Profile>,
    /// The most bytes that one rank's gRPC transfers may hold in the daemon.
    pub inline_limit: u64,
    /// The most ranks on this node, joining ones included.
    pub max_ranks: u64,
    /// The most groups that one job's ranks may hold on this node, its world included.
    pub max_groups: u64,
    /// The most one-node groups of all jobs together.
    pub max_boards: u64,
    /// The most operations that one rank may have in flight.
    pub max_in_flight: u64,
    /// The bytes in the largest arena that the daemon maps.
    pub max_arena: u64,
    /// Where to serve Prometheus metrics, if at all. Port 0 picks a free one.
    pub metrics: Option<SocketAddr>,
    /// How the log should be written.
    pub log_format: LogFormat,
}

impl Config {
    /// The defaults, for a daemon at `socket`.
    pub fn new(socket: impl Into<PathBuf>) -> Config {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let machine = rustix::system::sysinfo();
        Config {
            socket: socket.into(),
            listen: (address::any(), DEFAULT_PORT).into(),
            also_listen: Vec::new(),
            advertise: None,
            location: Location::default(),
            key: None,
            transport: Transport::Tcp,
            plaintext: false,
            direct_links: DirectLinkPolicy::Auto,
            // Most cores belong to the ranks.
            threads: (cores / 8).clamp(1, 8),
            early_budget: 64 << 20,
            failure_timeout: Duration::from_secs(30),
            drain_timeout: Duration::MAX,
            profile: None,
            inline_limit: 16 << 30,
            max_ranks: 4096,
            max_groups: 1 << 14,
            // Each is a mapping, of which Linux allows a process 65530.
            max_boards: 1 << 15,
            max_in_flight: SLOTS as u64,
            // A client asks for as much as the machine has, unless told otherwise.
            max_arena: (machine.totalram as u64 * u64::from(machine.mem_unit)).max(1 << 40),
            metrics: None,
            log_format: LogFormat::Text,
        }
    }

    /// Where a daemon with this configuration would tell others to reach it, if it has a key. An error of
    /// the kind `Unreachable` means that the network is not up yet.
    pub fn address(&self) -> Result<Option<SocketAddr>> {
        self.key.as_ref().map(|_| self.advertise.map_or_else(|| address::advertised(self.listen), Ok)).transpose()
    }

    /// All that it listens on, in order.
    pub fn listens(&self) -> Vec<SocketAddr> {
        [&[self.listen], &self.also_listen[..]].concat()
    }

    fn check_listens(&self) -> Result<()> {
        let all = self.listens();
        if all.len() > MOST_ADDRESSES {
            return Err(Error::invalid("listen", format!("{} addresses are more than {MOST_ADDRESSES}", all.len())));
        }
        for (place, address) in all.iter().enumerate().skip(1) {
            let is_covered = |earlier: &SocketAddr| earlier.ip().is_unspecified() && earlier.port() == address.port();
            let reason = if address.port() != 0 && all[..place].contains(address) {
                format!("{address} is given twice")
            } else if address.ip().is_unspecified() || address.port() != 0 && is_covered(&all[0]) {
                format!("{} and {address} overlap: name this host's own address on each network", all[0])
            } else {
                continue;
            };
            return Err(Error::invalid("listen", reason));
        }
        Ok(())
    }

    /// Refuses values that are out of range or contradict each other.
    pub(crate) fn check(&self) -> Result<()> {
        for (name, value, range) in [
            ("threads", self.threads as u64, THREADS),
            ("max-ranks", self.max_ranks, 1..=MAX_RANKS.into()),
            ("max-groups", self.max_groups, GROUPS),
            ("max-boards", self.max_boards, 1..=u32::MAX.into()),
            ("max-in-flight", self.max_in_flight, IN_FLIGHT),
            ("max-arena", self.max_arena, 1..=u64::MAX),
        ] {
            if !range.contains(&value) {
                let reason = format!("{value} is not between {} and {}", range.start(), range.end());
                return Err(Error::invalid(name, reason));
            }
        }
        for (name, value, range) in [
            ("failure-timeout", self.failure_timeout, FAILURE_TIMEOUTS),
            ("drain-timeout", self.drain_timeout, DRAIN_TIMEOUTS),
        ] {
            if !range.contains(&value) && (name, value) != ("drain-timeout", Duration::MAX) {
                let [given, least, most] = [value, *range.start(), *range.end()].map(humantime::format_duration);
                return Err(Error::invalid(name, format!("{given} is not between {least} and {most}")));
            }
        }
        if self.socket.as_os_str().len() > LONGEST_SOCKET {
            let reason = format!("{} is longer than {LONGEST_SOCKET} bytes", self.socket.display());
            return Err(Error::invalid("socket", reason));
        }
        if self.plaintext && self.transport == Transport::Quic {
            return Err(Error::invalid("plaintext", "QUIC always encrypts: drop --plaintext, or use --transport tcp"));
        }
        self.check_listens()?;
        match self.advertise {
            Some(address) if address.ip().is_unspecified() || address.port() == 0 => {
                Err(Error::invalid("advertise", format!("nobody can dial {address}: give one address and its port")))
            }
            _ => Ok(()),
        }
    }
}
