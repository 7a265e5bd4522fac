//! Whether the system lets a daemon go as far as its settings do.

use muster_api::v1::Finding;
use rustix::process::{Resource, getrlimit};

use super::finding::{ok, problem, warning};
use crate::{
    Config, Transport,
    job::limits::{Claim, file_limit, sysctl},
};

/// Socket buffers below this drop datagrams in a burst.
const QUIC_BUFFER: u64 = 4 << 20;

pub(super) fn examine(config: &Config) -> Vec<Finding> {
    let mut findings = vec![open_files(config)];
    findings.extend(mappings(config));
    findings.extend(getrlimit(Resource::As).current.map(|limit| {
        let message =
            format!("the daemon is limited to {limit} bytes, and its ranks' shared memory counts against that");
        warning("address space", message, "start it with `ulimit -v unlimited`, or LimitAS=infinity")
    }));
    if config.key.is_some() && config.transport == Transport::Quic {
        findings.extend(datagram_buffers());
    }
    findings
}

fn open_files(config: &Config) -> Finding {
    let limit = file_limit();
    let for_rank = 3 + config.threads as u64;
    let ranks = Claim::Newcomer.ceiling() / for_rank;
    let enough = (2 * config.max_ranks * for_rank).max(2 * limit.min(1 << 20)).next_power_of_two();
    let fix = format!("raise the daemon's hard `ulimit -n`, or its LimitNOFILE, to {enough}");
    if Claim::Newcomer.check().is_err() {
        problem("open files", format!("the daemon is near its limit of {limit}, and refuses new ranks"), fix)
    } else if ranks < config.max_ranks {
        let message = format!("a limit of {limit} allows about {ranks} ranks, and max-ranks is {}", config.max_ranks);
        warning("open files", message, fix)
    } else {
        ok("open files", format!("a limit of {limit} is enough for max-ranks, {}", config.max_ranks))
    }
}

fn mappings(config: &Config) -> Option<Finding> {
    let limit = sysctl("vm.max_map_count")?;
    // A rank has its arena and its rings.
    let needed = config.max_boards + 2 * config.max_ranks;
    Some(if limit < needed {
        let message = format!("vm.max_map_count is {limit}, and max-boards and max-ranks allow {needed}");
        warning("mappings", message, format!("run `sysctl vm.max_map_count={}`, or lower them", 2 * needed))
    } else {
        ok("mappings", format!("vm.max_map_count, {limit}, is enough for max-boards and max-ranks"))
    })
}

fn datagram_buffers() -> Option<Finding> {
    let least = sysctl("net.core.rmem_max")?.min(sysctl("net.core.wmem_max")?);
    Some(if least < QUIC_BUFFER {
        let fix = format!("run `sysctl net.core.rmem_max={0} net.core.wmem_max={0}`, and restart it", 4 * QUIC_BUFFER);
        warning("UDP buffers", format!("the daemon gets only {least} bytes, which slows QUIC down"), fix)
    } else {
        ok("UDP buffers", format!("the daemon may have {least} bytes"))
    })
}
