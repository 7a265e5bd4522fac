//! The line in which `muster status` says what holds a job back.

use std::collections::BTreeSet;

use muster::status::{JobStatus, Traffic};
use muster_api::{human::bit_rate, name_ranks};

use crate::words;

pub(super) struct Bottleneck {
    /// "silent_node", "slow_link", "late_rank", "neither", or "unknown" in a job's first second or two.
    pub(super) cause: &'static str,
    /// The one node that all slow links have in common, if they single it out.
    pub(super) node: Option<String>,
    pub(super) text: String,
}

fn common_node(links: &[Traffic]) -> Option<String> {
    let first = links.first()?;
    let is_common = |node: &&String| links.iter().all(|link| [&link.node, &link.peer].contains(node));
    let common: Vec<_> = [&first.node, &first.peer].into_iter().filter(is_common).collect();
    if let [node] = common[..] { Some(node.clone()) } else { None }
}

fn describe_links(links: &[Traffic], node: Option<&str>) -> Option<String> {
    let link = links.first()?;
    let pairs: BTreeSet<_> = links.iter().map(|link| BTreeSet::from([&link.node, &link.peer])).collect();
    let place = match (node, pairs.len()) {
        (Some(node), _) => format!("at {node}"),
        (None, 1) if links.len() == 1 => format!("from {} to {}", link.node, link.peer),
        (None, 1) => format!("between {} and {}", link.node, link.peer),
        (None, pairs) => format!("from {} to {}, and {} more", link.node, link.peer, pairs - 1),
    };
    // A node's links share its interface.
    let total =
        |end: fn(&Traffic) -> &String| links.iter().filter(|it| end(it) == end(link)).map(|it| it.rate as f32).sum();
    let carried = f32::max(total(|it| &it.node), total(|it| &it.peer));
    let busy = links.iter().map(|link| link.busy).fold(0.0, f32::max);
    let round_trip = words::time(link.round_trip_us as f64 / 1e6);
    let load = (busy > 0.1)
        .then(|| format!("full {} of the time at {}, ", words::percent(busy), bit_rate((carried / busy) as u64)));
    Some(format!("a slow link {place}: {}round trip {round_trip}", load.unwrap_or_default()))
}

pub(super) fn find(job: &JobStatus) -> Bottleneck {
    let node = common_node(&job.slow_links);
    let silent = job.silent.first().map(|node| format!("a node that does not answer: {}", node.address));
    let late = job.late.first().map(|latest| {
        let ranks = BTreeSet::from_iter(job.late.iter().map(|late| late.rank));
        let (ranks, share) = (name_ranks(&Vec::from_iter(ranks)), words::percent(latest.share));
        format!("a late rank: the others wait for {ranks}, {share} of the time")
    });
    let found =
        [("silent_node", silent), ("slow_link", describe_links(&job.slow_links, node.as_deref())), ("late_rank", late)];
    let (causes, texts): (Vec<_>, Vec<_>) = found.into_iter().filter_map(|(cause, text)| Some((cause, text?))).unzip();
    let (cause, text) = match (causes.first(), job.in_calls) {
        (Some(&cause), _) => (cause, format!("is held back by {}", texts.join("; and by "))),
        (None, Some(share)) => (
            "neither",
            format!("is held back by neither a rank nor a link: {} of its time is in calls", words::percent(share)),
        ),
        (None, None) => ("unknown", "has not run long enough to tell what holds it back".to_owned()),
    };
    Bottleneck { cause, node, text: format!("job {:?} {text}", job.name) }
}
