//! The command line of `muster bench`.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use clap::value_parser;
use muster::Kind;

use super::case;
use crate::{run::Launch, words};

const DELTA_KINDS: [Kind; 4] = [Kind::Broadcast, Kind::Reduce, Kind::Allreduce, Kind::Send];

#[derive(clap::Args)]
#[command(after_help = "Without -n this is one rank of a job that another launcher starts, and rank 0 prints.")]
pub(crate) struct Args {
    #[command(flatten)]
    pub(super) launch: Launch,
    /// The operations to time, such as broadcast,allreduce,send [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(value_parser = |text: &str| words::parse_name(text, operations()))]
    ops: Vec<Kind>,
    /// The larger of one rank's two buffers; K, M and G are binary. With --delta the default is 8M
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "8,4K,256K,8M")]
    #[arg(default_value_if("delta", "true", "8M"), value_parser = muster_api::human::parse_size)]
    pub(super) sizes: Vec<u64>,
    /// Timed rounds for each operation and size [default: as many as fit in 0.2 s, from 3 to 100]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(super) rounds: Option<u32>,
    /// Use buffers in shared memory, which are not copied
    #[arg(long)]
    pub(super) arena: bool,
    /// Time delta calls at several increments, with computing that takes as long as the operation
    #[arg(long)]
    pub(super) delta: bool,
    /// The increments to try beside the cost model's
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "4K,16K,64K,256K,1M", requires = "delta")]
    #[arg(value_parser = muster_api::human::parse_size)]
    pub(super) increments: Vec<u64>,
    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
}

/// A send stands for its receive too.
pub(super) fn operations() -> impl Iterator<Item = Kind> + Clone {
    words::collectives().chain([Kind::Send])
}

impl Args {
    /// The operations to time among `ranks`, of which `here` share this machine.
    pub(super) fn operations(&self, ranks: usize, here: usize) -> Result<Vec<Kind>> {
        ensure!(ranks > 1 || !self.ops.contains(&Kind::Send), "send needs at least 2 ranks");
        let is_offered = |kind: &Kind| !self.delta || DELTA_KINDS.contains(kind);
        ensure!(self.ops.iter().all(is_offered), "--delta times only send, broadcast, reduce and allreduce");
        ensure!(self.increments.iter().all(|&bytes| bytes > 0), "--increments cannot hold 0");
        let all = || operations().filter(is_offered).filter(|&kind| ranks > 1 || kind != Kind::Send).collect();
        let kinds: Vec<Kind> = if self.ops.is_empty() { all() } else { self.ops.clone() };

        // A lower bound, so that nothing that could run is refused.
        let buffers = kinds.iter().map(|&kind| case::least_buffers(kind, here)).max().unwrap_or(0);
        let size = self.sizes.iter().copied().max().unwrap_or(0);
        let machine = rustix::system::sysinfo();
        let memory = machine.totalram as u128 * u128::from(machine.mem_unit);
        ensure!(
            u128::from(size) * buffers as u128 <= memory,
            "--sizes {} needs {} of that size, and this machine has {} of memory",
            words::size(size),
            words::counted(buffers, "buffer"),
            words::size(memory as u64),
        );
        Ok(kinds)
    }

    /// The same request, for one rank.
    pub(super) fn for_rank(&self) -> impl Iterator<Item = OsString> {
        let mut words = vec!["bench".to_owned()];
        words.extend(self.ops.iter().map(|kind| format!("--ops={kind}")));
        words.extend(self.sizes.iter().map(|size| format!("--sizes={size}")));
        words.extend(self.rounds.map(|rounds| format!("--rounds={rounds}")));
        words.extend(self.arena.then(|| "--arena".to_owned()));
        if self.delta {
            words.push("--delta".to_owned());
            words.extend(self.increments.iter().map(|bytes| format!("--increments={bytes}")));
        }
        words.extend(self.json.then(|| "--json".to_owned()));
        words.into_iter().map(Into::into)
    }
}
