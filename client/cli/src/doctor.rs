//! `muster doctor`.
//!
//! A running daemon is asked to examine itself, so the findings are about its key and limits, whoever asks.
//! Where none runs, this process stands in for it.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    process,
    time::Duration,
};

use anyhow::Result;
use muster::{Options, Reduction};
use muster_api::{
    Error, ErrorKind,
    v1::{Finding, ProbeReply, finding::Level},
};
use muster_server::{
    Config, MOST_PEERS,
    finding::{ok, problem, warning},
};
use rustix::process::{Resource, getrlimit};
use serde_json::json;

use crate::{
    admin,
    daemon::{Sources, raise_file_limit},
    output::{self, plain},
    probe::describe,
};

const TRIAL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Other nodes' daemons to dial and measure
    #[arg(value_name = "HOST[:PORT]")]
    peers: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sources: Sources,
}

pub(crate) fn main(args: Args) -> Result<u8> {
    let findings = examine(&args.sources, &args.peers);
    let code = findings.iter().any(|finding| finding.level() == Level::Problem).into();
    let shown = if args.json { output::print_json(&as_json(&findings)) } else { output::print(as_text(&findings)) };
    Ok(shown.map_or_else(output::fail, |()| 0).max(code))
}

fn examine(sources: &Sources, peers: &[String]) -> Vec<Finding> {
    let settings = sources.settings();
    let named: Option<PathBuf> = settings.as_ref().unwrap_or(&sources.flags).socket.clone();
    let socket = named.unwrap_or_else(muster::default_socket);
    let probed = admin::probe(&socket, admin::ANSWER_TIMEOUT);
    let config = settings.and_then(|settings| settings.into_config());

    let mut findings = vec![check_socket(&socket, &probed)];
    findings.extend(check_config(sources.file().as_deref(), &config, probed.is_ok()));
    match (&probed, &config) {
        (Ok(reply), _) => {
            findings.extend(check_daemon(&socket));
            findings.extend((!reply.draining).then(|| try_job(&socket)));
            findings.extend(in_batches(peers, |batch| admin::examine(&socket, batch)));
        }
        (Err(_), Ok(config)) => {
            raise_file_limit();
            findings.extend(config.address().ok().map(|address| check_key(address.map(|found| found.to_string()))));
            findings.extend(in_batches(peers, |batch| admin::block_on(muster_server::examine(config, batch))));
        }
        (Err(_), Err(_)) => {
            findings.extend(peers.iter().map(|peer| warning(peer, "it was not dialled", "mend the above first")));
        }
    }
    findings
}

/// Each batch brings the findings about limits again, which are kept once.
fn in_batches(peers: &[String], examine: impl Fn(&[String]) -> muster_api::Result<Vec<Finding>>) -> Vec<Finding> {
    let (mut findings, mut named) = (Vec::new(), HashSet::new());
    let peers: &[String] = &Vec::from_iter(peers.iter().filter(|&peer| named.insert(peer)).cloned());
    for batch in peers.chunks(MOST_PEERS).chain(peers.is_empty().then_some(peers)) {
        let failed = |error| vec![problem("examination", error, "mend that, and try again")];
        for finding in examine(batch).unwrap_or_else(failed) {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
    }
    findings
}

fn check_socket(socket: &Path, probed: &muster_api::Result<ProbeReply>) -> Finding {
    let error = match probed {
        Ok(reply) if reply.draining => {
            let message = format!("the daemon at {} takes no new jobs: {}", socket.display(), describe(reply));
            return problem("socket", message, "start it again when it has stopped");
        }
        Ok(reply) => return ok("socket", format!("the daemon at {} is {}", socket.display(), describe(reply))),
        Err(error) => error,
    };
    let fix = match error.kind() {
        ErrorKind::NoDaemon if socket.exists() => "the daemon that made it has died: read its log, and start it again",
        ErrorKind::NoDaemon => "start `muster daemon` or its service, or set MUSTER_SOCKET to a daemon's socket",
        ErrorKind::System => "let this user enter the socket's folder and those above it",
        ErrorKind::Timeout => "it is stopped or stuck: read its log, and restart it",
        _ => "restart the daemon, or set MUSTER_SOCKET to another",
    };
    problem("socket", error, fix)
}

fn check_config(file: Option<&Path>, config: &muster_api::Result<Config>, is_running: bool) -> Option<Finding> {
    let subject = |error: &Error| if error.argument() == Some("key-file") { "key" } else { "config" };
    match config.as_ref().map_err(Error::clone).and_then(Config::address) {
        Ok(_) => file.map(|file| ok("config", format!("{} and the files that it names are valid", file.display()))),
        Err(error) if error.kind() == ErrorKind::System => {
            let level = if is_running { warning } else { problem };
            Some(level("config", error, "check the path, or run this as the daemon's user"))
        }
        Err(error) => Some(problem(subject(&error), &error, "correct that; `muster daemon --check` tries it again")),
    }
}

fn check_key(address: Option<String>) -> Finding {
    match address {
        Some(address) => ok("key", format!("with its key, this node is at {address}")),
        None => warning(
            "key",
            "there is none, so jobs cannot span nodes",
            "run `muster keygen FILE`, copy FILE to each node, and set `key-file`",
        ),
    }
}

fn check_daemon(socket: &Path) -> Vec<Finding> {
    let status = match muster::daemon_status(socket) {
        Ok(status) => status,
        Err(error) => return vec![problem("socket", error, "read the daemon's log")],
    };
    let release = env!("CARGO_PKG_VERSION");
    let stale = (status.version != release).then(|| {
        let message = format!("the daemon runs {}, and this command is {release}", status.version);
        warning("release", message, "restart the daemon when `muster probe idle` says that it is")
    });
    stale.into_iter().chain([check_key(Some(status.address).filter(|address| !address.is_empty()))]).collect()
}

/// A job of one rank crosses both sockets and maps all that a real one does, under this user's limits.
fn try_job(socket: &Path) -> Finding {
    let trial = || {
        let mut options = Options::new(format!("muster-doctor-{}", process::id()), 0, 1)?;
        (options.socket, options.rendezvous, options.timeout) = (socket.to_owned(), None, Some(TRIAL_TIMEOUT));
        options.algorithm.clear();
        options.trace = None;
        let world = options.join()?;
        world.allreduce(&mut [1_u32], Reduction::Sum)?;
        world.leave()
    };
    let Err(error) = trial() else { return ok("trial job", "a rank of this user joins, and shares memory") };
    let fix = match error.kind() {
        ErrorKind::NoDaemon => "a second socket lies beside the first: give a container their whole folder",
        ErrorKind::System | ErrorKind::Limit if getrlimit(Resource::As).current.is_some() => "raise `ulimit -v`",
        ErrorKind::Limit => "raise that limit, or wait for other jobs to end",
        ErrorKind::InvalidArgument => "correct that variable",
        _ => "read the daemon's log",
    };
    problem("trial job", error, fix)
}

fn level(finding: &Finding) -> &'static str {
    match finding.level() {
        Level::Ok => "ok",
        Level::Problem => "problem",
        Level::Warning | Level::Unspecified => "warning",
    }
}

fn as_json(findings: &[Finding]) -> serde_json::Value {
    let one = |finding: &Finding| {
        let fix = Some(&finding.fix).filter(|fix| !fix.is_empty());
        json!({"level": level(finding), "subject": finding.subject, "message": finding.message, "fix": fix})
    };
    json!({"findings": findings.iter().map(one).collect::<Vec<_>>()})
}

fn as_text(findings: &[Finding]) -> String {
    let mut lines = Vec::new();
    for finding in findings {
        lines.push(plain(&format!("{:9}{}: {}", level(finding), finding.subject, finding.message)));
        lines.extend((!finding.fix.is_empty()).then(|| plain(&format!("{:9}fix: {}", "", finding.fix))));
    }
    lines.join("\n")
}
