//! An operation as one rank sees it: what each rank gives, and the plain sequential result.

use muster_api::{Dtype, Kind, Reduction};

/// Ranks are numbered in the group. Elements are 32 bits wide.
#[derive(Clone, Debug)]
pub struct Operation {
    /// Tells its data from that of every other operation.
    pub salt: u32,
    pub group: usize,
    pub size: u32,
    pub kind: Kind,
    pub dtype: Dtype,
    pub reduction: Reduction,
    /// For a send, the destination.
    pub root: u32,
    pub source: u32,
    pub tag: u32,
    pub count: u64,
    /// For an uneven kind: a count for each rank, or in an alltoallv for each pair.
    pub counts: Vec<u64>,
    pub forced: u8,
    pub reproducible: bool,
}

impl Operation {
    /// The elements that pass from one rank to another.
    pub fn count_between(&self, from: u32, to: u32) -> u64 {
        match self.kind {
            Kind::Barrier => 0,
            Kind::Gatherv | Kind::Allgatherv => self.counts[from as usize],
            Kind::Scatterv | Kind::ReduceScatterv => self.counts[to as usize],
            Kind::Alltoallv => self.counts[(from * self.size + to) as usize],
            _ => self.count,
        }
    }

    fn given(&self, from: u32, to: u32) -> impl Iterator<Item = u32> + use<> {
        let block = if self.kind.splits_input() { to } else { 0 };
        let start = (self.salt << 12 | from << 6 | block).wrapping_mul(0x9e37_79b1);
        (0..self.count_between(from, to) as u32).map(move |index| (start ^ index).wrapping_mul(0x85eb_ca6b))
    }

    pub fn input(&self, rank: u32, block: u32) -> Vec<u32> {
        self.given(rank, block).collect()
    }

    pub fn output(&self, rank: u32, block: u32) -> Vec<u32> {
        let sources = match self.kind {
            Kind::Send | Kind::Recv => self.source..self.source + 1,
            Kind::Broadcast | Kind::Scatter | Kind::Scatterv => self.root..self.root + 1,
            Kind::Scan => 0..rank + 1,
            Kind::Exscan => 0..rank,
            kind if kind.splits_output() => block..block + 1,
            _ => 0..self.size,
        };
        let mut result: Vec<u32> = self.given(sources.start, rank).collect();
        for source in sources.skip(1) {
            for (held, term) in result.iter_mut().zip(self.given(source, rank)) {
                *held = match self.reduction {
                    Reduction::Sum => held.wrapping_add(term),
                    _ => *held ^ term,
                };
            }
        }
        result
    }
}
