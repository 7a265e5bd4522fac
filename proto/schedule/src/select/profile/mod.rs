//! A profile: what `muster tune` has measured on a cluster, as a text that people can read and edit.
//!
//! Every later release must read version 1, so a key or an algorithm's name never changes its meaning.

mod read;
mod write;

use muster_api::{Count, Dtype, Kind, Reduction, Signature};

pub use self::read::Refusal;
use super::cost::CostModel;
use crate::algorithms::Algorithm;

/// The newest version of the format. It has added `rules-only` and the rule `use = "default"`.
pub const VERSION: i64 = 2;

/// What a rule uses to leave its sizes as they would be without it.
const DEFAULT: &str = "default";

/// The most bytes in a profile's text, which is sent to all of a job's nodes.
pub const MAX_BYTES: usize = 256 << 10;

/// The operations that have rules. The others follow these, or have no size that all ranks know.
pub const KINDS: [Kind; 10] = {
    use Kind::*;
    [Barrier, Broadcast, Reduce, Allreduce, Gather, Scatter, Allgather, ReduceScatter, Alltoall, Scan]
};

/// A cluster's costs and best algorithms. [`str::parse`] reads one, and [`ToString`] writes it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// What the cost model is given.
    pub costs: Costs,
    /// What overrides the cost model.
    pub tuned: Vec<Tuned>,
    /// Whether the costs only shape the algorithms that are forced or that rules name, and all else runs as with no profile.
    pub rules_only: bool,
}

/// The links' costs, in the units of the text. One that is absent is left to what the links have measured.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Costs {
    /// The microseconds that a short message is under way.
    pub latency_us: Option<f64>,
    /// The microseconds for which a node is busy with one.
    pub gap_us: Option<f64>,
    /// The millions of bytes that a link carries each way in a second.
    pub bandwidth_mb_per_s: Option<f64>,
}

/// The best algorithms for one operation in groups of one shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Tuned {
    /// One of [`KINDS`].
    pub kind: Kind,
    /// The group's nodes.
    pub nodes: u32,
    /// The group's ranks, on all its nodes together.
    pub ranks: u32,
    /// By rising size.
    pub rules: Vec<Rule>,
}

/// The best algorithm for the sizes past those of the rule before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    /// The most bytes in a rank's larger buffer.
    pub up_to: u64,
    /// What to use, unless it is the default.
    pub algorithm: Option<&'static Algorithm>,
}

impl Costs {
    /// Lays these costs over a model's.
    pub(crate) fn apply(&self, model: &mut CostModel) {
        model.latency = self.latency_us.map_or(model.latency, |latency| latency / 1e6);
        model.gap = self.gap_us.map_or(model.gap, |gap| gap / 1e6);
        if let Some(bandwidth) = self.bandwidth_mb_per_s {
            (model.bandwidth, model.caution) = (bandwidth * 1e6, 1.0);
        }
    }
}

/// The call that rules are measured with: a sum of f32, with about `bytes` in a rank's larger buffer.
pub fn measured_call(kind: Kind, ranks: u32, bytes: u64) -> Signature {
    if kind == Kind::Barrier {
        return Signature::new(kind, Dtype::U8, Count(0));
    }
    let count = (bytes / Dtype::F32.size() / blocks(kind, ranks)).max(1);
    Signature { reduction: kind.reduces().then_some(Reduction::Sum), ..Signature::new(kind, Dtype::F32, Count(count)) }
}

/// The blocks in a rank's larger buffer.
#[inline]
pub(crate) fn blocks(kind: Kind, ranks: u32) -> u64 {
    if kind.splits_input() || kind.splits_output() { ranks.into() } else { 1 }
}
