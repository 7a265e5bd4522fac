//! The status as tables.

use std::path::Path;

use muster::status::{JobStatus, StatusReply};
use muster_api::human::bit_rate;

use super::{
    bottleneck,
    fields::{error, group, kind, seconds},
};
use crate::{
    output::{plain, table},
    words,
};

pub(super) fn as_text(socket: &Path, status: &StatusReply, draining: bool) -> String {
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
