//! The racks and zones that `muster plan` is asked about.

use anyhow::{Result, ensure};
use clap::value_parser;
use muster_api::Location;

use crate::words;

#[derive(clap::Args)]
#[group(id = "layout")]
#[command(next_help_heading = "Racks and zones")]
pub(super) struct Args {
    /// Take the nodes to be in this many racks, of sizes as equal as can be
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..), conflicts_with = "locations")]
    racks: Option<u32>,
    /// Each node's location, such as a/1,a/1,a/2,b/1; if there are fewer than nodes, each stands for a run of them
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    locations: Vec<Location>,
    /// Deal the nodes to the racks in turn, and not in runs
    #[arg(long)]
    interleave: bool,
    /// Choose as daemons that know no locations would, and simulate that on the racks
    #[arg(long)]
    pub ignore_locations: bool,
    /// The payload that an uplink carries each way [default: as a link]
    #[arg(long, value_name = "RATE", value_parser = words::parse_rate)]
    pub uplink_bandwidth: Option<f64>,
    /// How much longer a message is under way if it leaves its rack, such as 40ms
    #[arg(long, value_name = "TIME", value_parser = words::parse_time)]
    pub uplink_latency: Option<f64>,
}

impl Args {
    /// The location of each node.
    pub(super) fn locate(&self, nodes: u32) -> Result<Vec<Location>> {
        let count = self.racks.map_or(self.locations.len().max(1), |racks| racks as usize);
        let nodes = nodes as usize;
        ensure!(count <= nodes, "{count} racks or locations are more than the {}", words::counted(nodes, "node"));
        let of = |node| {
            let rack = if self.interleave { node % count } else { node * count / nodes };
            let numbered = self.racks.and_then(|_| format!("rack{rack}").parse().ok());
            numbered.or_else(|| self.locations.get(rack).cloned()).unwrap_or_default()
        };
        Ok((0..nodes).map(of).collect())
    }
}
