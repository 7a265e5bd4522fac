//! One operation at one size, as one rank sees it: its buffers, its call and its right result.

use std::ops::Range;

use anyhow::{Result, bail};
use muster::{
    Group,
    Kind::{self, *},
    Reduction::Sum,
};

use super::pattern::Pattern;
use crate::words;

pub(super) const ROOT: usize = 0;
pub(super) const ELEMENT: usize = size_of::<f32>();

pub(crate) struct Case {
    pub(super) kind: Kind,
    /// The bytes that were asked for.
    pub(super) size: u64,
    /// The bytes in the largest buffer: `size`, rounded so that blocks have whole elements and at least one.
    pub(crate) bytes: u64,
    /// The elements in this rank's input.
    pub(crate) input: usize,
    /// The elements in this rank's output.
    pub(crate) output: usize,
    /// The elements in each block of a buffer that has one for each rank.
    counts: Vec<usize>,
    /// The output's contents, in order.
    pieces: Vec<Piece>,
    rank: usize,
}

/// The sum of `len` elements of some ranks' inputs, from `start` on.
struct Piece {
    ranks: Range<usize>,
    start: usize,
    len: usize,
}

/// How many buffers of the full size a machine with `here` of the ranks needs at least.
pub(super) fn least_buffers(kind: Kind, here: usize) -> usize {
    match kind {
        Barrier => 0,
        Send | Gather | Gatherv | Scatter | Scatterv => 2.min(here),
        Allreduce | Alltoall | Alltoallv | Scan | Exscan => 2 * here - 1,
        _ => here,
    }
}

impl Case {
    pub(crate) fn new(kind: Kind, size: u64, rank: usize, ranks: usize) -> Case {
        // Uneven blocks have 1, 2 or 3 units. In an alltoallv that depends on both of their ends alike.
        let units = |owner: usize, block: usize| match kind {
            Alltoallv => 1 + (owner + block) % 3,
            _ if kind.is_uneven() => 1 + block % 3,
            _ => 1,
        };
        let units_before = |owner, block| (0..block).map(|block| units(owner, block)).sum::<usize>();
        let split = kind.splits_input() || kind.splits_output();
        let most = (0..ranks.min(3)).map(|owner| units_before(owner, ranks)).max().filter(|_| split).unwrap_or(1);
        let unit = (size as usize / ELEMENT / most).max(size.min(1) as usize);

        let counts: Vec<usize> = (0..ranks).map(|block| unit * units(rank, block)).collect();
        let (own, last) = (counts[rank], ranks - 1);
        let input = match kind {
            Broadcast | Scatter | Scatterv if rank != ROOT => 0,
            Send if rank != 0 && rank != last => 0,
            _ if kind.splits_input() => counts.iter().sum(),
            _ => own,
        };
        let start = |owner| if kind.splits_input() { unit * units_before(owner, rank) } else { 0 };
        let sum_of = |ranks: Range<usize>| vec![Piece { start: start(ranks.start), len: own, ranks }];
        let pieces = match kind {
            Barrier | Recv => vec![],
            Broadcast if rank == ROOT => vec![],
            Reduce | Gather | Gatherv if rank != ROOT => vec![],
            Exscan if rank == 0 => vec![],
            Send if rank == 0 => sum_of(last..ranks),
            Send if rank == last => sum_of(0..1),
            Send => vec![],
            Broadcast | Scatter | Scatterv => sum_of(ROOT..ROOT + 1),
            Reduce | Allreduce | ReduceScatter | ReduceScatterv => sum_of(0..ranks),
            Scan => sum_of(0..rank + 1),
            Exscan => sum_of(0..rank),
            Gather | Gatherv | Allgather | Allgatherv | Alltoall | Alltoallv => {
                (0..ranks).map(|from| Piece { ranks: from..from + 1, start: start(from), len: counts[from] }).collect()
            }
        };
        let output = pieces.iter().map(|piece| piece.len).sum();
        Case { kind, size, bytes: (unit * most * ELEMENT) as u64, input, output, counts, pieces, rank }
    }

    /// How many operations follow one another in a [`Case::call`]: a message goes there and back.
    pub(super) fn legs(&self) -> usize {
        if self.kind == Send { 2 } else { 1 }
    }

    pub(crate) fn call(&self, world: &Group, output: &mut [f32], input: &mut [f32]) -> muster::Result<()> {
        let (counts, last) = (&self.counts[..], self.counts.len() - 1);
        match self.kind {
            Barrier => world.barrier(),
            Broadcast => world.broadcast(if self.rank == ROOT { input } else { output }, ROOT),
            Reduce => world.reduce_into(output, input, Sum, ROOT),
            Allreduce => world.allreduce_into(output, input, Sum),
            Gather => world.gather(output, input, ROOT),
            Gatherv => world.gatherv(output, input, counts, ROOT),
            Scatter => world.scatter(output, input, ROOT),
            Scatterv => world.scatterv(output, input, counts, ROOT),
            Allgather => world.allgather(output, input),
            Allgatherv => world.allgatherv(output, input, counts),
            ReduceScatter => world.reduce_scatter(output, input, Sum),
            ReduceScatterv => world.reduce_scatterv(output, input, counts, Sum),
            Alltoall => world.alltoall(output, input),
            Alltoallv => world.alltoallv(output, input, counts, counts),
            Scan => world.scan_into(output, input, Sum),
            Exscan => world.exscan_into(output, input, Sum),
            Send if self.rank == 0 => {
                world.send(input, last, 0)?;
                world.recv(output, Some(last), Some(0)).map(drop)
            }
            Send if self.rank == last => {
                world.recv(output, Some(0), Some(0))?;
                world.send(input, 0, 0)
            }
            Send | Recv => Ok(()),
        }
    }

    pub(super) fn check(&self, pattern: Pattern, output: &[f32]) -> Result<()> {
        let mut at = 0;
        for Piece { ranks, start, len } in &self.pieces {
            if let Some((index, right)) = pattern.first_wrong(&output[at..at + len], ranks.clone(), *start) {
                let (kind, size, rank, index) = (self.kind, words::size(self.bytes), self.rank, at + index);
                bail!(
                    "wrong result: {kind} of {size} left {} in element {index} of rank {rank}, not {right}",
                    output[index]
                );
            }
            at += len;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_is_that_of_the_largest_buffer() {
        for kind in super::super::args::operations().filter(|&kind| kind != Barrier) {
            for ranks in 2..8 {
                let cases: Vec<Case> = (0..ranks).map(|rank| Case::new(kind, 4096, rank, ranks)).collect();
                let largest = cases.iter().map(|case| case.input.max(case.output) * ELEMENT).max().unwrap();
                assert!(cases.iter().all(|case| case.bytes == largest as u64), "{kind}");
                assert!((4000..=4096).contains(&largest), "{kind}");
            }
        }
    }

    #[test]
    fn an_operation_that_writes_nothing_is_caught_and_named() {
        for kind in super::super::args::operations().filter(|&kind| kind != Barrier) {
            let check = |rank| {
                let case = Case::new(kind, 8, rank, 3);
                case.check(Pattern::new(3, 1, 0), &vec![0.0; case.output])
            };
            let message = (0..3).try_for_each(check).unwrap_err().to_string();
            assert!(message.starts_with(&format!("wrong result: {kind} of")), "{message}");
        }
    }
}
