//! A call as its caller words it, and the checks that turn it into a signature and blocks.

use crate::{Blocks, Compression, Count, Dtype, Error, Extent, Kind, Rank, Reduction, Result, Signature};

/// A call's input or output buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Side<'a> {
    /// Where it starts: an address, or an offset in an arena.
    pub address: u64,
    /// Its length in bytes, which may be more than the call needs.
    pub len: u64,
    /// The elements in each rank's block, where an uneven kind has one for each rank.
    pub counts: &'a [u64],
    /// Where each counted block starts, in elements. Empty: back to back.
    pub displacements: &'a [u64],
}

impl Side<'_> {
    /// The `len` bytes at `pointer`.
    #[inline]
    pub fn new(pointer: *const u8, len: usize) -> Self {
        Side { address: pointer.expose_provenance() as u64, len: len as u64, counts: &[], displacements: &[] }
    }
}

/// One rank's call. A side that the rank does not have, such as a broadcast's input away from the
/// root, is ignored.
///
/// A call is in place when an output block starts exactly where an input block does: the same
/// buffer twice in a reduction or an alltoall, or the rank's own block of the larger buffer in a
/// gather, scatter, allgather or reduce-scatter. Any other overlap is refused.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// What it does.
    pub kind: Kind,
    /// The type of an element.
    pub dtype: Dtype,
    /// Present if the kind reduces.
    pub reduction: Option<Reduction>,
    /// Present if the data may lose precision on its way between nodes.
    pub compression: Option<Compression>,
    /// The root, a send's destination, or a receive's source, which may be [`ANY`](crate::ANY).
    pub root: u32,
    /// The tag of a send or a receive, which may be [`ANY`](crate::ANY) in a receive.
    pub tag: u32,
    /// The elements in each block that `counts` does not describe. For a receive, the most to take.
    pub count: u64,
    /// What the rank gives.
    pub input: Side<'a>,
    /// What the rank gets.
    pub output: Side<'a>,
}

/// The message that a receive took. All zero for any other kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Received {
    /// The rank that sent it.
    pub source: u32,
    /// Its tag.
    pub tag: u32,
    /// The elements in it.
    pub count: u64,
}

/// A call that has passed its checks.
#[derive(Clone, Debug)]
pub struct Resolved {
    /// What the other ranks must agree on.
    pub signature: Signature,
    /// The input's blocks, by address.
    pub input: Blocks,
    /// The output's blocks, by address.
    pub output: Blocks,
    /// Whether the output overwrites some of the input.
    pub in_place: bool,
}

impl Call<'_> {
    /// A call with root 0, tag 0, no reduction and no buffers.
    #[inline]
    pub fn new(kind: Kind, dtype: Dtype, count: u64) -> Self {
        let (input, output) = Default::default();
        Call { kind, dtype, reduction: None, compression: None, root: 0, tag: 0, count, input, output }
    }

    /// Checks the call of `rank` in a group of `size`, and finds its blocks.
    #[inline]
    pub fn resolve(&self, rank: Rank, size: u32) -> Result<Resolved> {
        let mut resolved = self.resolve_apart(rank, size)?;
        resolved.in_place = in_place(self.kind, &resolved.input, &resolved.output)?;
        Ok(resolved)
    }

    /// As [`Call::resolve`], for sides that lie in different memories and so cannot overlap.
    #[inline]
    pub fn resolve_apart(&self, rank: Rank, size: u32) -> Result<Resolved> {
        let kind = self.kind;
        let mut signature = Signature::new(kind, Dtype::U8, Count(0));
        if kind != Kind::Barrier {
            (signature.dtype, signature.count, signature.reduction) = (self.dtype, Count(self.count), self.reduction);
        }
        if kind.has_root() || !kind.is_collective() {
            signature.root = Rank(self.root);
        }
        if !kind.is_collective() {
            signature.tag = self.tag;
        }
        signature.compression = self.compression;
        signature.check(size)?;

        let inputs = kind.input_blocks(rank, signature.root, size);
        let outputs = kind.output_blocks(rank, signature.root, size);
        let input = self.input.blocks("input", &signature, inputs, kind.splits_input())?;
        let output = self.output.blocks("output", &signature, outputs, kind.splits_output())?;
        if kind.is_uneven() {
            check_disjoint(&output)?;
            let (own_input, own_output) = (own(&input, rank), own(&output, rank));
            if inputs > 0 && outputs > 0 && own_input.len != own_output.len {
                let (given, taken) =
                    (own_input.len / signature.element_size(), own_output.len / signature.element_size());
                return Err(Error::invalid("counts", format!("rank {rank} gives itself {given} but takes {taken}")));
            }
            let shared = match kind {
                Kind::Allgatherv => output.total(),
                Kind::ReduceScatterv => input.total(),
                _ => 0,
            };
            signature.count = Count(shared / signature.element_size());
        }
        Ok(Resolved { signature, input, output, in_place: false })
    }
}

fn own(blocks: &Blocks, rank: Rank) -> Extent {
    blocks.get(if blocks.count() == 1 { 0 } else { rank.0 })
}

impl Side<'_> {
    #[inline]
    fn blocks(&self, name: &str, signature: &Signature, count: u32, split: bool) -> Result<Blocks> {
        if count == 0 {
            return Ok(Blocks::NONE);
        }
        let (blocks, needed) = if split && signature.kind.is_uneven() {
            self.listed(name, signature.element_size(), count)?
        } else {
            let first = Extent { offset: self.address, len: signature.bytes() };
            (Blocks::Even { first, count, stride: first.len }, first.len.saturating_mul(count.into()))
        };
        // Lengths saturate, so one that overflowed is refused here too.
        if needed > self.len.min(i64::MAX as u64) || self.address.checked_add(needed).is_none() {
            let (kind, len) = (signature.kind, self.len);
            return Err(Error::invalid(
                name,
                format!("the buffer is too short: {len} bytes where {kind} needs {needed}"),
            ));
        }
        Ok(blocks)
    }

    fn listed(&self, name: &str, element: u64, count: u32) -> Result<(Blocks, u64)> {
        let wrong = |list: &str, found: usize| {
            Error::invalid(&format!("{name} {list}"), format!("{found} are given for a group of {count}"))
        };
        if self.counts.len() != count as usize {
            return Err(wrong("counts", self.counts.len()));
        }
        if !self.displacements.is_empty() && self.displacements.len() != count as usize {
            return Err(wrong("displacements", self.displacements.len()));
        }
        let (mut next, mut needed) = (0, 0);
        let place = |(index, count): (usize, &u64)| {
            let offset = self.displacements.get(index).map_or(next, |start| start.saturating_mul(element));
            let len = count.saturating_mul(element);
            next = offset.saturating_add(len);
            needed = if len > 0 { needed.max(next) } else { needed };
            Extent { offset: self.address.saturating_add(offset), len }
        };
        let list = self.counts.iter().enumerate().map(place).collect();
        Ok((Blocks::Listed(list), needed))
    }
}

fn sorted(blocks: &Blocks) -> Vec<Extent> {
    let mut list: Vec<Extent> = blocks.iter().filter(|block| block.len > 0).collect();
    list.sort_unstable();
    list
}

fn check_disjoint(output: &Blocks) -> Result<()> {
    let in_order = (1..output.count()).all(|index| output.get(index - 1).end() <= output.get(index).offset);
    if in_order || sorted(output).windows(2).all(|pair| !pair[0].overlaps(pair[1])) {
        return Ok(());
    }
    Err(Error::invalid("output displacements", "two blocks overlap"))
}

/// Slabs advance through all blocks together, so a byte of output never lands on input of a later
/// slab as long as no output block starts inside an input block.
#[inline]
fn in_place(kind: Kind, input: &Blocks, output: &Blocks) -> Result<bool> {
    if !input.hull(u64::MAX).overlaps(output.hull(u64::MAX)) {
        return Ok(false);
    }
    let partial =
        || Error::invalid("output", "it partly overlaps the input; use one buffer for both, or separate ones");
    if let (Blocks::Even { first: a, count: inputs, .. }, Blocks::Even { first: b, count: outputs, .. }) =
        (input, output)
    {
        let aligned = a.offset == b.offset || inputs != outputs && a.offset.abs_diff(b.offset) % a.len == 0;
        return if aligned { Ok(true) } else { Err(partial()) };
    }
    let (inputs, mut found) = (sorted(input), false);
    for block in output.iter() {
        let mut under = inputs.iter().filter(|input| input.overlaps(block));
        // An uneven reduce-scatter's result may be longer than the block on which it starts.
        let fits = |input: &Extent| *input == block || kind == Kind::ReduceScatterv && input.offset >= block.offset;
        if !under.all(|input| {
            found = true;
            fits(input)
        }) {
            return Err(partial());
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(address: u64, len: u64) -> Side<'static> {
        Side { address, len, ..Side::default() }
    }

    fn call(kind: Kind, input: Side<'static>, output: Side<'static>) -> Call<'static> {
        Call { reduction: kind.reduces().then_some(Reduction::Sum), input, output, ..Call::new(kind, Dtype::F32, 4) }
    }

    fn refused(call: Call) -> String {
        call.resolve(Rank(1), 3).unwrap_err().argument().unwrap().to_owned()
    }

    #[test]
    fn each_mistake_names_its_argument() {
        let good = call(Kind::Reduce, at(0, 16), at(64, 16));
        assert_eq!(refused(Call { root: 3, ..good }), "root");
        assert_eq!(refused(Call { reduction: Some(Reduction::Band), ..good }), "reduction");
        assert_eq!(refused(Call { count: u64::MAX / 2, ..good }), "input");
        assert_eq!(refused(call(Kind::Allgather, at(0, 16), at(64, 47))), "output");
        assert_eq!(refused(call(Kind::Allreduce, at(0, 16), at(4, 16))), "output");
        assert_eq!(refused(call(Kind::Alltoall, at(0, 48), at(16, 48))), "output");
        assert_eq!(refused(call(Kind::Allgatherv, at(0, 16), at(64, 99))), "output counts");
        let clash = Side { counts: &[4, 4, 4], displacements: &[0, 8, 3], ..at(64, 99) };
        assert_eq!(refused(call(Kind::Allgatherv, at(0, 16), clash)), "output displacements");
        assert_eq!(refused(call(Kind::Allgatherv, at(0, 16), Side { counts: &[4, 5, 4], ..at(64, 99) })), "counts");
    }

    #[test]
    fn the_overlaps_that_mpi_allows_are_in_place() {
        for call in [
            call(Kind::Allreduce, at(8, 16), at(8, 16)),
            call(Kind::Allgather, at(16, 16), at(0, 48)),
            call(Kind::ReduceScatter, at(0, 48), at(0, 16)),
            call(Kind::ReduceScatterv, Side { counts: &[1, 4, 2], ..at(0, 28) }, at(0, 16)),
        ] {
            assert!(call.resolve(Rank(1), 3).unwrap().in_place, "{call:?}");
        }
    }
}
