//! The status as JSON.

use std::path::Path;

use muster::status::{JobFailure, JobStatus, LinkStatus, OperationStatus, StatusReply, Traffic};
use serde_json::{Value, json};

use super::{
    bottleneck,
    fields::{error, group, kind, seconds},
};

fn share(share: f32) -> f64 {
    (f64::from(share) * 1e3).round() / 1e3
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

pub(super) fn as_json(socket: &Path, status: &StatusReply, draining: bool) -> Value {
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
