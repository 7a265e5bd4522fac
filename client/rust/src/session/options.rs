//! Who a rank is and how it reaches its job.

use std::{env, path::PathBuf, str::FromStr, time::Duration};

use muster_api::{DEFAULT_TIMEOUT, Error, Location, Result, human};
use muster_shm::trace::MOST_CALLS;

use super::{
    launcher::{self, Environment, Hosts},
    origin::Origin,
};

/// How operations reach the daemon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Way {
    /// Through shared memory alone, which is the fastest.
    #[default]
    Rings,
    /// As gRPC calls that name ranges of shared memory.
    GrpcArena,
    /// As gRPC streams that carry the bytes.
    GrpcInline,
}

impl FromStr for Way {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().replace('_', "-").as_str() {
            "rings" => Ok(Way::Rings),
            "grpc-arena" => Ok(Way::GrpcArena),
            "grpc-inline" => Ok(Way::GrpcInline),
            _ => Err("expected rings, grpc-arena or grpc-inline"),
        }
    }
}

/// What a rank needs in order to join a job. Each field starts from the variable named beside it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The job's name, the same for all its ranks (`MUSTER_JOB`).
    pub job: String,
    /// This rank's number (`MUSTER_RANK`).
    pub rank: usize,
    /// The number of ranks (`MUSTER_SIZE`).
    pub size: usize,
    /// Whether to wait until a [grow](crate::Group::grow) of the running job gives this process a rank, in place of
    /// `rank` and `size` (`MUSTER_NEWCOMER`).
    pub newcomer: bool,
    /// This node's daemon (`MUSTER_SOCKET`).
    pub socket: PathBuf,
    /// `HOST[:PORT]` of one daemon, the same for all ranks; none for a job on one node (`MUSTER_RENDEZVOUS`).
    pub rendezvous: Option<String>,
    /// Keeps apart jobs that share a uid and a name (`MUSTER_TOKEN`).
    pub token: String,
    /// The deadline of the join and of each operation: 30 minutes (`MUSTER_TIMEOUT`, such as `30s` or `none`).
    pub timeout: Option<Duration>,
    /// Forced choices, such as `allreduce=ring` (`MUSTER_ALGORITHM`).
    pub algorithm: String,
    /// A profile that overrides those of the daemons. Only rank 0 reads it (`MUSTER_JOB_PROFILE`).
    pub profile: Option<PathBuf>,
    /// Where this rank's node is, such as `zone-a/rack3`, in case its daemon has not been told (`MUSTER_LOCATION`, else
    /// from Slurm's topology).
    pub location: String,
    /// Whether reductions combine in rank order wherever the ranks are (`MUSTER_REPRODUCIBLE`).
    pub reproducible: bool,
    /// How operations reach the daemon (`MUSTER_WAY`).
    pub way: Way,
    /// The address space for shared buffers; by default the machine's memory (`MUSTER_ARENA_SIZE`).
    pub arena_size: Option<u64>,
    /// Where rank 0 writes the job's timeline, as Chrome trace JSON. Each rank that is to show in it needs this
    /// (`MUSTER_TRACE`).
    pub trace: Option<PathBuf>,
    /// How many of its first calls the timeline keeps, and as many of its last. By default the job's ranks share
    /// 65,536, with at most 16,384 each (`MUSTER_TRACE_CALLS`).
    pub trace_calls: Option<u64>,
    pub(super) origin: Origin,
}

/// The socket that a rank uses unless told otherwise: `MUSTER_SOCKET`, else that of the system's
/// daemon, else that of one which this user started.
pub fn default_socket() -> PathBuf {
    muster_shm::socket::default_path()
}

/// The variable's text, unless it is unset or blank.
fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}

fn parsed<T, E: std::fmt::Display>(name: &str, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<Option<T>> {
    let parse = |text: String| parse(&text).map_err(|cause| Error::invalid(name, cause));
    variable(name).map(parse).transpose()
}

fn timeout(text: &str) -> Result<Option<Duration>, String> {
    let limit = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) if text.eq_ignore_ascii_case("none") => Duration::ZERO,
        Err(_) => human::parse_duration(text)?,
    };
    Ok(Some(limit).filter(|limit| !limit.is_zero()))
}

fn trace_calls(text: &str) -> Result<u64, String> {
    let calls = human::parse_size(text).ok().filter(|calls| (1..=MOST_CALLS).contains(calls));
    calls.ok_or_else(|| format!("{text:?} is not a number from 1 to {MOST_CALLS}"))
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(format!("{text:?} is neither 1 nor 0")),
    }
}

impl Options {
    /// For a rank that knows who it is. The other fields come from the environment.
    pub fn new(job: impl Into<String>, rank: usize, size: usize) -> Result<Options> {
        Ok(Options {
            job: job.into(),
            rank,
            size,
            newcomer: false,
            socket: default_socket(),
            rendezvous: variable("MUSTER_RENDEZVOUS"),
            token: variable("MUSTER_TOKEN").unwrap_or_default(),
            timeout: parsed("MUSTER_TIMEOUT", timeout)?.unwrap_or(Some(DEFAULT_TIMEOUT)),
            algorithm: variable("MUSTER_ALGORITHM").unwrap_or_default(),
            profile: parsed("MUSTER_JOB_PROFILE", |text| human::parse_path(text.as_ref()))?,
            location: parsed("MUSTER_LOCATION", str::parse)?.unwrap_or_else(Location::from_slurm).to_string(),
            reproducible: parsed("MUSTER_REPRODUCIBLE", switch)?.unwrap_or_default(),
            way: parsed("MUSTER_WAY", |text| text.parse().map_err(|cause| format!("{text:?}: {cause}")))?
                .unwrap_or_default(),
            arena_size: parsed("MUSTER_ARENA_SIZE", human::parse_size)?,
            trace: parsed("MUSTER_TRACE", |text| human::parse_path(text.as_ref()))?,
            trace_calls: parsed("MUSTER_TRACE_CALLS", trace_calls)?,
            origin: Origin::default(),
        })
    }

    /// For a process that joins a running job. All fields come from their variables, and `job` may have to be set.
    pub fn for_newcomer() -> Result<Options> {
        let mut options = Options::new(variable("MUSTER_JOB").unwrap_or_default(), 0, 0)?;
        (options.newcomer, options.origin.variables) = (true, Some("MUSTER_NEWCOMER=1".to_owned()));
        Ok(options)
    }

    /// Takes the job, rank, size and rendezvous from their variables, or else from those of torchrun, mpirun or
    /// Slurm, whichever is innermost. A process that no launcher started is a job of one. An empty
    /// `MUSTER_RENDEZVOUS` means this node's daemon. If nothing names the job, `job` is empty and must be set.
    ///
    /// With `MUSTER_NEWCOMER=1` no launcher counts: `MUSTER_JOB` and `MUSTER_RENDEZVOUS` alone name the job.
    pub fn from_env() -> Result<Options> {
        if parsed("MUSTER_NEWCOMER", switch)? == Some(true) {
            return Options::for_newcomer();
        }
        let identity = launcher::identify(&Environment::current())?;
        let mut options = Options::new(identity.job.unwrap_or_default(), identity.rank, identity.size)?;
        options.origin.variables = Some(identity.source);
        if env::var_os("MUSTER_RENDEZVOUS").is_none() {
            if let Hosts::From(host) = &identity.hosts {
                options.rendezvous = Some(host.clone());
            }
            options.origin.hosts = identity.hosts;
        }
        Ok(options)
    }
}
