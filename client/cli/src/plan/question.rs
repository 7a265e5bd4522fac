//! The operation and the cluster that `muster plan` is asked about.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;
use muster_api::{Count, Dtype, Kind, Location, MAX_RANKS, Reduction, Signature, link::Facts};
use muster_schedule::{Basis, Forced, Placement, Table, profile::Profile};

use super::racks;
use crate::words;

/// Far past any cluster that the cost model describes.
const MAX_NODES: i64 = 65536;
/// No address space holds more.
const MAX_BYTES: u64 = 1 << 57;

#[derive(clap::Args)]
#[group(id = "collective")]
pub(super) struct Args {
    /// A collective operation, such as allreduce
    #[arg(value_parser = |text: &str| words::parse_name(text, words::collectives()))]
    pub op: Kind,
    /// How many nodes take part, at most 65536
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_NODES))]
    pub nodes: u32,
    /// The larger of one rank's two buffers, such as 8M; a barrier needs none
    #[arg(long, value_name = "SIZE", value_parser = muster_api::human::parse_size)]
    bytes: Option<u64>,
    /// How many consecutive ranks each node has
    #[arg(long, value_name = "R", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub ranks_per_node: u32,
    /// The type of an element
    #[arg(long, value_name = "T", default_value = "f32")]
    #[arg(value_parser = |text: &str| words::parse_name(text, (1..).map_while(Dtype::from_repr)))]
    pub dtype: Dtype,
    /// Force this algorithm, as MUSTER_ALGORITHM would, to see its messages
    #[arg(long, value_name = "NAME")]
    pub algorithm: Option<String>,
    /// Choose as daemons with this profile from `muster tune` would
    #[arg(long, value_name = "FILE")]
    pub profile: Option<PathBuf>,
    /// The time that a message is under way, such as 25us or 2ms
    #[arg(long, value_name = "TIME", value_parser = words::parse_time)]
    latency: Option<f64>,
    /// The time for which a node is busy with a short message, such as 3us
    #[arg(long, value_name = "TIME", value_parser = words::parse_time)]
    gap: Option<f64>,
    /// The payload that a link carries each way, such as 10Gbit/s or 60MB/s
    #[arg(long, value_name = "RATE", value_parser = words::parse_rate)]
    bandwidth: Option<f64>,
    /// Take all nodes to be on one machine with this many cores
    #[arg(long, value_name = "C", value_parser = value_parser!(u32).range(1..=1 << 20))]
    shared_cores: Option<u32>,
    /// Also draw the tree or the schedule in this file
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

pub(super) struct Question {
    pub signature: Signature,
    /// What a rank's larger buffer holds.
    pub bytes: u64,
    /// As the daemons know it, and as it is.
    pub placement: Placement,
    pub real: Placement,
    /// Each node's, in the order of their ranks.
    pub locations: Vec<Location>,
    pub table: Table,
}

impl Question {
    pub(super) fn new(args: &Args, racks: &racks::Args) -> Result<Question> {
        let ranks = args.nodes.saturating_mul(args.ranks_per_node);
        ensure!(ranks <= MAX_RANKS, "--nodes times --ranks-per-node may be at most {MAX_RANKS}, the limit of a job");
        let (signature, bytes) = signature(args, ranks)?;
        let (nodes, locations) = ((0..ranks).map(|rank| rank / args.ranks_per_node), racks.locate(args.nodes)?);
        let real = Placement::located(nodes.clone(), |node| &locations[node as usize]);
        let placement = if racks.ignore_locations { Placement::new(nodes) } else { real.clone() };
        let profile = args.profile.as_deref().map(muster_server::read_profile).transpose()?;
        let mut table = new_table(profile.as_ref(), args, racks)?;
        let is_left_to_model = signature.forced == 0 && table.basis(&signature, &placement) == Basis::Model;
        // The costs of such a profile then play no part.
        if is_left_to_model && profile.is_some_and(|profile| profile.rules_only) {
            table = new_table(None, args, racks)?;
        }
        Ok(Question { signature, bytes, placement, real, locations, table })
    }
}

fn new_table(profile: Option<&Profile>, args: &Args, racks: &racks::Args) -> Result<Table> {
    let mut table = Table::new(profile, &Facts::default());
    let model = &mut table.model;
    (model.latency, model.gap) = (args.latency.unwrap_or(model.latency), args.gap.unwrap_or(model.gap));
    if let Some(bandwidth) = args.bandwidth {
        (model.bandwidth, model.caution) = (bandwidth, 1.0);
    }
    model.uplink_latency = racks.uplink_latency.unwrap_or(model.uplink_latency);
    model.uplink_width = racks.uplink_bandwidth.map_or(model.uplink_width, |rate| rate / model.bandwidth);
    if let Some(cores) = args.shared_cores {
        (model.sharers, model.cores) = (args.nodes, cores);
    }
    model.check().map_err(|why| anyhow!("no cluster has such costs, in seconds and bytes: {why}"))?;
    Ok(table)
}

/// The signature that a rank's call would have, and the bytes in its larger buffer.
fn signature(args: &Args, ranks: u32) -> Result<(Signature, u64)> {
    let kind = args.op;
    let bytes = match kind {
        Kind::Barrier => 0,
        _ => args.bytes.with_context(|| format!("{kind} needs --bytes SIZE"))?,
    };
    ensure!(bytes <= MAX_BYTES, "--bytes may be at most {}", words::size(MAX_BYTES));
    let blocks = if (kind.splits_input() || kind.splits_output()) && !kind.is_uneven() { ranks.into() } else { 1 };
    let element = args.dtype.size();
    let count = (bytes / element / blocks).max(bytes.min(1));

    let options = muster::Options::new("plan", 0, 1)?;
    let mut signature = Signature::new(kind, args.dtype, Count(if is_guessed(kind) { 0 } else { count }));
    signature.reduction = kind.reduces().then_some(Reduction::Sum);
    signature.reproducible = options.reproducible && kind.reduces();
    let forced = match &args.algorithm {
        Some(name) => Forced::parse(&format!("{kind}={name}"))?,
        None => Forced::parse(&options.algorithm).context("MUSTER_ALGORITHM")?,
    };
    signature.forced = forced.get(kind);
    Ok((signature, count * blocks * element))
}

/// Whether no rank knows all the lengths, so that they play no part in the choice.
pub(super) fn is_guessed(kind: Kind) -> bool {
    matches!(kind, Kind::Gatherv | Kind::Scatterv | Kind::Alltoallv)
}
