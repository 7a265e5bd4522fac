//! The settings as users give them, and their order of precedence.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, error::Error as _};

use clap::{Args, Command, FromArgMatches, builder::BoolishValueParser, error::ContextKind};
use muster_api::human::{parse_duration, parse_size};
use muster_api::{Error, Location, Result};

use super::values::{parse_limit, parse_listen, path_parser, resolve_advertise, resolve_metrics};
use super::{Config, DirectLinkPolicy, LogFormat, Transport, file};
use crate::config::Key;

/// The config file of the daemon that serves all of a machine's users.
const SYSTEM_FILE: &str = "/etc/muster/muster.toml";

/// What a user asked for, as flags, as variables or as the keys of a TOML file.
#[derive(Clone, Debug, Default, clap::Args)]
#[non_exhaustive]
pub struct Settings {
    /// The Unix socket for this node's ranks [default: /run/muster/muster.sock for root, else
    /// one in the user's runtime folder]
    #[arg(long, value_name = "PATH", value_parser = path_parser())]
    pub socket: Option<PathBuf>,
    /// Where to accept other daemons, over TCP and UDP. Repeat it, or give a list with commas, to use several networks
    /// at once; the first is the one advertised [default: port 7411 of every IPv4 and IPv6 address]
    #[arg(long, value_name = "ADDR[:PORT]")]
    pub listen: Vec<String>,
    /// Where other daemons reach this one [default: --listen if that is one address, else this host's address]
    #[arg(long, value_name = "HOST[:PORT]")]
    pub advertise: Option<String>,
    /// Where this node is, from the top down, so that data crosses few uplinks [default: from Slurm's topology, as the
    /// daemon or a job's ranks see it]
    #[arg(long, value_name = "ZONE/RACK")]
    pub location: Option<Location>,
    /// The cluster key, from `muster keygen`; without it, no network port is opened
    #[arg(long, value_name = "FILE", value_parser = path_parser())]
    pub key_file: Option<PathBuf>,
    /// What to dial other daemons with [default: tcp]
    #[arg(long, ignore_case = true)]
    pub transport: Option<Transport>,
    /// Authenticate TCP links but leave their data unprotected; set it on every daemon or on none
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub plaintext: Option<bool>,
    /// Which ranks get TCP connections of their own for collectives [default: auto]
    #[arg(long, value_name = "WHO", ignore_case = true)]
    pub direct_links: Option<DirectLinkPolicy>,
    /// Progress threads, from 1 to 64 [default: one for every 8 cores, at most 8]
    #[arg(long, value_name = "COUNT")]
    pub threads: Option<usize>,
    /// The measured choices of algorithm that `muster tune` wrote [default: none]
    #[arg(long, value_name = "FILE", value_parser = path_parser())]
    pub profile: Option<PathBuf>,
    /// The most data that may wait on this node for one job's late ranks [default: 64M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub early_budget: Option<u64>,
    /// How long another host may be silent before it counts as failed [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub failure_timeout: Option<Duration>,
    /// How long running jobs may go on after SIGTERM; `none` lets them finish [default: none]
    #[arg(long, value_name = "DURATION", value_parser = parse_limit)]
    pub drain_timeout: Option<Duration>,
    /// The most data that one rank's gRPC transfers may hold in the daemon [default: 16G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub inline_limit: Option<u64>,
    /// The most ranks on this node, joining ones included [default: 4096]
    #[arg(long, value_name = "COUNT")]
    pub max_ranks: Option<u64>,
    /// The most groups that one job may hold on this node, up to 32768 [default: 16384]
    #[arg(long, value_name = "COUNT")]
    pub max_groups: Option<u64>,
    /// The most one-node groups of all jobs together [default: 32768]
    #[arg(long, value_name = "COUNT")]
    pub max_boards: Option<u64>,
    /// The most operations that one rank may have in flight, from 2048 to 8192 [default: 8192]
    #[arg(long, value_name = "COUNT")]
    pub max_in_flight: Option<u64>,
    /// The largest arena that a rank may have [default: 1T, or the machine's memory if that is more]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_arena: Option<u64>,
    /// Serve Prometheus metrics here, at /metrics, to anyone who can connect [default: none]
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics: Option<String>,
    /// How to write the log [default: text]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub log_format: Option<LogFormat>,
}

impl Settings {
    /// The file that goes with these settings: the `named` one, else `MUSTER_CONFIG`, else the system's.
    /// That one is only for root with no socket named, since any other daemon would take its port.
    pub fn file(&self, named: Option<&Path>) -> Option<PathBuf> {
        let is_system = rustix::process::geteuid().is_root() && self.socket.is_none();
        let is_system = is_system && variable("MUSTER_SOCKET").is_none();
        let system = || Some(PathBuf::from(SYSTEM_FILE)).filter(|path| is_system && path.exists());
        named.map(PathBuf::from).or_else(|| variable("MUSTER_CONFIG").map(PathBuf::from)).or_else(system)
    }

    /// Fills in what these settings leave open from the environment, and then from `file`.
    pub fn layered(self, file: Option<&Path>) -> Result<Settings> {
        let mut below = file.map(Settings::read).transpose()?.unwrap_or_default();
        below.take_variables(variable)?;
        Ok(self.over(below))
    }

    /// Reads each key as if it were that flag.
    fn read(path: &Path) -> Result<Settings> {
        let (mut settings, flags) = (Settings::default(), flags());
        let keys: Vec<&str> = flags.get_arguments().filter_map(|flag| flag.get_long()).collect();
        file::read(path, &keys, |key, value| settings.take(key, value.as_ref()))?;
        // A file means the same whichever folder the daemon starts in.
        for named in [&mut settings.socket, &mut settings.key_file, &mut settings.profile].into_iter().flatten() {
            *named = path.parent().unwrap_or(path).join(&*named);
        }
        Ok(settings)
    }

    /// Reads each flag's variable as if it were that flag.
    pub(super) fn take_variables(&mut self, variable: impl Fn(&str) -> Option<OsString>) -> Result<()> {
        for flag in flags().get_arguments().filter_map(|flag| flag.get_long()) {
            let name = format!("MUSTER_{}", flag.to_uppercase().replace('-', "_"));
            let Some(value) = variable(&name) else { continue };
            let value = value.to_str().map_or(value.as_os_str(), |text| text.trim().as_ref());
            self.take(flag, value).map_err(|cause| Error::invalid(&name, cause))?;
        }
        Ok(())
    }

    fn take(&mut self, flag: &str, value: &OsStr) -> Result<(), String> {
        let mut word = OsString::from(format!("--{flag}="));
        word.push(value);
        let taken = flags().try_get_matches_from([word]).and_then(|matches| self.update_from_arg_matches(&matches));
        taken.map_err(|error| {
            let choices = error.get(ContextKind::ValidValue).map(|choices| format!("use one of: {choices}"));
            let cause = error.source().map(ToString::to_string).or(choices);
            let (value, cause) = (format!("{value:?}"), cause.unwrap_or_else(|| format!("see --{flag} in --help")));
            if cause.starts_with(&value) { cause } else { format!("{value}: {cause}") }
        })
    }

    pub(super) fn over(self, below: Settings) -> Settings {
        Settings {
            socket: self.socket.or(below.socket),
            listen: if self.listen.is_empty() { below.listen } else { self.listen },
            advertise: self.advertise.or(below.advertise),
            location: self.location.or(below.location),
            key_file: self.key_file.or(below.key_file),
            transport: self.transport.or(below.transport),
            plaintext: self.plaintext.or(below.plaintext),
            direct_links: self.direct_links.or(below.direct_links),
            threads: self.threads.or(below.threads),
            profile: self.profile.or(below.profile),
            early_budget: self.early_budget.or(below.early_budget),
            failure_timeout: self.failure_timeout.or(below.failure_timeout),
            drain_timeout: self.drain_timeout.or(below.drain_timeout),
            inline_limit: self.inline_limit.or(below.inline_limit),
            max_ranks: self.max_ranks.or(below.max_ranks),
            max_groups: self.max_groups.or(below.max_groups),
            max_boards: self.max_boards.or(below.max_boards),
            max_in_flight: self.max_in_flight.or(below.max_in_flight),
            max_arena: self.max_arena.or(below.max_arena),
            metrics: self.metrics.or(below.metrics),
            log_format: self.log_format.or(below.log_format),
        }
    }

    /// Fills in the defaults and reads the key. An error of the kind `Unreachable` means that the network is
    /// not up yet.
    pub fn into_config(self) -> Result<Config> {
        if self.key_file.is_none() && (!self.listen.is_empty() || self.advertise.is_some()) {
            return Err(Error::invalid(
                if self.listen.is_empty() { "advertise" } else { "listen" },
                "a network port needs a key: run `muster keygen FILE`, copy FILE to each node, and add --key-file FILE",
            ));
        }
        let defaults = Config::new(self.socket.unwrap_or_else(default_socket));
        let mut listens = parse_listen(&self.listen)?.into_iter();
        let listen = listens.next().unwrap_or(defaults.listen);
        let config = Config {
            socket: defaults.socket,
            listen,
            also_listen: listens.collect(),
            key: self.key_file.map(Key::read).transpose()?,
            advertise: self.advertise.map(|text| resolve_advertise(&text, listen)).transpose()?,
            location: self.location.unwrap_or_else(Location::from_slurm),
            profile: self.profile.as_deref().map(super::read_profile).transpose()?,
            metrics: self.metrics.as_deref().map(resolve_metrics).transpose()?,
            transport: self.transport.unwrap_or(defaults.transport),
            plaintext: self.plaintext.unwrap_or(defaults.plaintext),
            direct_links: self.direct_links.unwrap_or(defaults.direct_links),
            threads: self.threads.unwrap_or(defaults.threads),
            early_budget: self.early_budget.unwrap_or(defaults.early_budget),
            failure_timeout: self.failure_timeout.unwrap_or(defaults.failure_timeout),
            drain_timeout: self.drain_timeout.unwrap_or(defaults.drain_timeout),
            inline_limit: self.inline_limit.unwrap_or(defaults.inline_limit),
            max_ranks: self.max_ranks.unwrap_or(defaults.max_ranks),
            max_groups: self.max_groups.unwrap_or(defaults.max_groups),
            max_boards: self.max_boards.unwrap_or(defaults.max_boards),
            max_in_flight: self.max_in_flight.unwrap_or(defaults.max_in_flight),
            max_arena: self.max_arena.unwrap_or(defaults.max_arena),
            log_format: self.log_format.unwrap_or(defaults.log_format),
        };
        config.check()?;
        Ok(config)
    }
}

fn flags() -> Command {
    Settings::augment_args(Command::new("muster")).no_binary_name(true).disable_help_flag(true)
}

/// A variable's value, unless it is unset or blank.
fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.as_encoded_bytes().trim_ascii().is_empty())
}

fn default_socket() -> PathBuf {
    if rustix::process::geteuid().is_root() {
        muster_shm::socket::SYSTEM_PATH.into()
    } else {
        muster_shm::socket::user_path()
    }
}
