//! Measures latency, gap and bandwidth.
//!
//! Each is a difference between two broadcasts, which cancels the way from a rank to its daemon and back.

use anyhow::{Context, Result};
use muster::{Group, Kind};
use muster_schedule::{CostModel, algorithm, profile::Costs};

use super::{
    race::compare,
    stopwatch::{Run, Stopwatch},
    subgroup::Subgroup,
};

/// More nodes would only take longer.
const MOST_NODES: u32 = 16;
/// Noise may make a difference vanish, but nothing takes fewer seconds than this.
const LEAST: f64 = 0.5e-6;
/// A stream grows fourfold from the first size to the last, or until it takes so many seconds.
const FIRST_STREAM: u64 = 16 << 10;
const LAST_STREAM: u64 = 16 << 20;
const LONG_STREAM: f64 = 0.04;

fn run<'a>(subgroup: &'a Subgroup, kind: Kind, name: &str, size: u64) -> Result<Run<'a>> {
    let algorithm = algorithm(kind, name).with_context(|| format!("{kind} has no {name} to measure with"))?;
    Ok(Run { subgroup, kind, size, algorithm: Some(algorithm), expected: 0.0 })
}

pub(super) fn measure(watch: &mut Stopwatch, world: &Group, nodes: u32, until: f64) -> Result<Costs> {
    let nodes = nodes.min(MOST_NODES);
    let (pair, all) = (Subgroup::new(world, 2, 1)?, Subgroup::new(world, nodes, 1)?);
    let halfway = watch.now().midpoint(until);

    let one_hop = run(&pair, Kind::Broadcast, "flat", 8)?;
    let (hop, gap) = if nodes > 2 {
        // Each further node is one more hop in a chain, and one more message for the root of a flat tree.
        let runs = [one_hop, run(&all, Kind::Broadcast, "chain", 8)?, run(&all, Kind::Broadcast, "flat", 8)?];
        let times = compare(watch, &runs, halfway)?;
        let per_node = |seconds: f64| (seconds - times[0]) / f64::from(nodes - 2);
        (per_node(times[1]), per_node(times[2]))
    } else {
        // No node of two ever has two messages to send, so the gap can neither be seen nor matter.
        let times = compare(watch, &[one_hop, run(&pair, Kind::Allreduce, "flat", 8)?], halfway)?;
        (times[1] - times[0], CostModel::default().gap)
    };
    let gap = gap.min(hop / 2.0).max(LEAST);
    let latency = (hop - 2.0 * gap).max(LEAST);

    let bandwidth = bandwidth(watch, &pair, hop, until)?;
    let [latency_us, gap_us, bandwidth_mb_per_s] = [latency * 1e6, gap * 1e6, bandwidth / 1e6].map(three_digits);
    Ok(Costs { latency_us, gap_us, bandwidth_mb_per_s })
}

/// Comparing two long streams also cancels what a shaper lets through at once.
fn bandwidth(watch: &mut Stopwatch, pair: &Subgroup, hop: f64, until: f64) -> Result<f64> {
    let stream = |size| run(pair, Kind::Broadcast, "flat", size);
    let mut size = FIRST_STREAM;
    // Twice, so that one stall cannot leave the stream short.
    let mut is_long = |size| Ok::<_, anyhow::Error>(watch.time(&[stream(size)?])?[0] > LONG_STREAM + 16.0 * hop);
    while size < LAST_STREAM && !(is_long(size)? && is_long(size)?) {
        size *= 4;
    }
    let times = compare(watch, &[stream(size / 2)?, stream(size)?], until)?;
    Ok((size / 2) as f64 / (times[1] - times[0]).clamp(times[1] / 3.0, times[1]))
}

fn three_digits(value: f64) -> Option<f64> {
    format!("{value:.2e}").parse().ok()
}
