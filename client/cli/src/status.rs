//! `muster status`.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::Result;
use muster::status::{JobFailure, JobStatus, LinkStatus, OperationStatus, StatusReply, Traffic};
use muster_api::{Error, Kind, human::bit_rate};
use serde_json::{Value, json};

use crate::{
    admin, bottleneck,
    output::{self, plain, table},
    words,
};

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

fn kind(number: i32) -> &'static str {
    u8::try_from(number).ok().and_then(Kind::from_repr).map_or("unknown", Into::into)
}

/// Text, since many JSON readers would round a 64-bit number.
fn group(id: u64) -> String {
    format!("{id:016x}")
}

fn seconds(milliseconds: u64) -> f64 {
    milliseconds as f64 / 1e3
}

fn share(share: f32) -> f64 {
    (f64::from(share) * 1e3).round() / 1e3
}

fn error(failure: &JobFailure) -> Error {
    failure.error.clone().unwrap_or_default().into()
}

fn failure_as_json(failure: &JobFailure) -> Value {
    let last = failure.last.iter();
    let last = last.map(|past| json!({"sequence": past.sequence, "op": kind(past.kind), "signature": past.signature}));
    let error = error(failure);
    json!({
        "kind": error.kind().to_string(),
        "message": error.to_string(),
        "ranks": error.ranks(),
        "seconds_ago": seconds(failure.ago_ms),
        "group": group(failure.group),
        "last": last.collect::<Value>(),
    })
}

fn traffic_as_json(traffic: &Traffic) -> Value {
    json!({
        "node": traffic.node,
        "peer": traffic.peer,
        "local_address": Some(&traffic.local_address).filter(|address| !address.is_empty()),
        "remote_address": traffic.remote_address,
        "rate_bytes_per_second": traffic.rate,
        "busy": share(traffic.busy),
        "round_trip_seconds": traffic.round_trip_us as f64 / 1e6,
        "least_round_trip_seconds": traffic.least_round_trip_us as f64 / 1e6,
        "retransmissions": traffic.retransmissions,
    })
}

fn bottleneck_as_json(job: &JobStatus) -> Value {
    let found = bottleneck::find(job);
    json!({
        "cause": found.cause,
        "text": found.text,
        "ranks": job.late.iter().map(|late| late.rank).collect::<Value>(),
        "node": found.node,
        "links": job.slow_links.iter().map(traffic_as_json).collect::<Value>(),
    })
}

fn as_json(socket: &Path, status: &StatusReply, draining: bool) -> Value {
    let operation = |operation: &OperationStatus| {
        json!({
            "group": group(operation.group),
            "sequence": operation.sequence,
            "op": kind(operation.kind),
            "rank": operation.rank,
            "waited_seconds": seconds(operation.waited_ms),
            "absent": operation.absent,
        })
    };
    let job = |job: &JobStatus| {
        let late = job
            .late
            .iter()
            .map(|late| json!({"rank": late.rank, "seconds": seconds(late.late_ms), "share": share(late.share)}));
        let silent = job.silent.iter().map(|node| json!({"address": node.address, "ranks": node.ranks}));
        json!({
            "name": job.name,
            "uid": job.uid,
            "size": job.size,
            "nodes": Some(job.nodes).filter(|&nodes| nodes > 0),
            "local_ranks": job.local_ranks,
            "bottleneck": (job.nodes > 0).then(|| bottleneck_as_json(job)),
            "in_calls": job.in_calls.map(share),
            "pending": job.pending.iter().map(operation).collect::<Value>(),
            "late": late.collect::<Value>(),
            "silent": silent.collect::<Value>(),
            "failure": job.failure.as_ref().map(failure_as_json),
        })
    };
    let failed = |job: &JobStatus| {
        json!({
            "name": job.name,
            "uid": job.uid,
            "size": job.size,
            "nodes": job.nodes,
            "failure": job.failure.as_ref().map(failure_as_json),
        })
    };
    let link = |link: &LinkStatus| {
        json!({
            "peer": link.peer,
            "transport": link.transport,
            "lane": link.lane,
            "sent_bytes": link.sent_bytes,
            "received_bytes": link.received_bytes,
            "silent_ms": link.silent_ms,
            "host_answers": link.host_answers,
            "resumed": link.resumed,
        })
    };
    json!({
        "version": status.version,
        "socket": socket.to_string_lossy(),
        "address": Some(&status.address).filter(|address| !address.is_empty()),
        "threads": status.threads,
        "draining": draining,
        "predecessors": status.predecessors,
        "jobs": status.jobs.iter().map(job).collect::<Value>(),
        "failed": status.failed.iter().map(failed).collect::<Value>(),
        "links": status.links.iter().map(link).collect::<Value>(),
        "traffic": status.traffic.iter().map(traffic_as_json).collect::<Value>(),
    })
}

fn as_text(socket: &Path, status: &StatusReply, draining: bool) -> String {
    let address = if status.address.is_empty() { "no network port" } else { &status.address };
    let threads = words::counted(status.threads as usize, "progress thread");
    let mut parts = vec![plain(&format!("muster {} at {}: {address}, {threads}", status.version, socket.display()))];
    parts.extend(draining.then(|| "draining: it takes no new jobs, and stops when these have ended".to_owned()));
    if status.predecessors > 0 {
        let earlier = words::counted(status.predecessors as usize, "earlier daemon");
        parts.push(format!("taken over: jobs from before that go on in {earlier}, and are listed here too"));
    }

    let jobs = status.jobs.iter().map(|job| {
        let nodes = if job.nodes == 0 { "joining".to_owned() } else { job.nodes.to_string() };
        [job.name.clone(), job.uid.to_string(), job.size.to_string(), nodes, ranks(&job.local_ranks)]
    });
    parts.push(match jobs.len() {
        0 => "no jobs".to_owned(),
        _ => table(["job", "uid", "size", "nodes", "ranks here"], jobs),
    });

    let running = status.jobs.iter().filter(|job| job.nodes > 0);
    let verdicts: Vec<_> = running.map(|job| plain(&bottleneck::find(job).text)).collect();
    parts.extend((!verdicts.is_empty()).then(|| verdicts.join("\n")));

    let pending = status.jobs.iter().flat_map(|job| {
        job.pending.iter().map(|operation| {
            let name = match operation.rank {
                Some(rank) => format!("{} by rank {rank}", kind(operation.kind)),
                None => format!("{} #{}", kind(operation.kind), operation.sequence),
            };
            let waited = words::time(seconds(operation.waited_ms));
            [job.name.clone(), group(operation.group), name, waited, ranks(&operation.absent)]
        })
    });
    parts.extend(section(["job", "group", "pending", "waited", "for ranks"], pending));
    let late = status.jobs.iter().flat_map(|job| {
        job.late.iter().map(|late| [job.name.clone(), late.rank.to_string(), words::time(seconds(late.late_ms))])
    });
    parts.extend(section(["job", "usually late rank", "lately by"], late));
    let silent = status
        .jobs
        .iter()
        .flat_map(|job| job.silent.iter().map(|node| [job.name.clone(), node.address.clone(), ranks(&node.ranks)]));
    parts.extend(section(["job", "no answer from", "with ranks"], silent));

    parts.extend(status.jobs.iter().filter_map(|job| failure_as_text(job, "still running")));
    parts.extend(status.failed.iter().filter_map(|job| failure_as_text(job, "ended")));
    let links = status.links.iter().map(|link| {
        let (sent, received) = (words::size(link.sent_bytes), words::size(link.received_bytes));
        [link.peer.clone(), link.transport.clone(), link.lane.to_string(), sent, received]
    });
    parts.extend(section(["link to", "transport", "lane", "sent", "received"], links));
    let traffic = status.traffic.iter().map(|it| {
        let (path, round_trip) =
            (format!("{} > {}", it.local_address, it.remote_address), it.round_trip_us as f64 / 1e6);
        let (rate, busy) = (bit_rate(it.rate), words::percent(it.busy));
        [it.peer.clone(), path, rate, busy, words::time(round_trip), it.retransmissions.to_string()]
    });
    parts.extend(section(["sending to", "addresses", "rate", "busy", "round trip", "retransmissions"], traffic));
    let silent = status.links.iter().filter(|link| link.silent_ms > 0).map(|link| {
        let host = if link.host_answers { "answers, so its daemon is stopped or slow" } else { "does not answer" };
        [link.peer.clone(), link.lane.to_string(), format!("{} s", link.silent_ms / 1000), host.to_owned()]
    });
    parts.extend(section(["silent daemon", "lane", "for", "host"], silent));
    parts.join("\n\n")
}

/// A table, unless it has no rows.
fn section<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Option<String> {
    let mut rows = rows.peekable();
    rows.peek().is_some().then(|| table(header, rows))
}

fn failure_as_text(job: &JobStatus, state: &str) -> Option<String> {
    let failure = job.failure.as_ref()?;
    let (ago, group) = (words::time(seconds(failure.ago_ms)), group(failure.group));
    let mut lines = vec![
        format!("job {:?} (uid {}, {state}) failed {ago} ago in group {group}", job.name, job.uid),
        format!("  {}", error(failure)),
    ];
    lines.extend(failure.last.iter().map(|past| format!("  #{} {}", past.sequence, past.signature)));
    Some(lines.iter().map(|line| plain(line)).collect::<Vec<_>>().join("\n"))
}

/// Such as "0-3,8".
fn ranks(ranks: &[u32]) -> String {
    let runs = ranks.chunk_by(|&a, &b| a.checked_add(1) == Some(b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    if ranks.is_empty() { "none".to_owned() } else { runs.collect::<Vec<_>>().join(",") }
}
