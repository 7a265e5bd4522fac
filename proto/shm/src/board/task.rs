//! What one member gives and gets in an operation, and whose inputs it reads.

use std::ops::Range;

use muster_api::{Blocks, Kind, Rank, Signature};

use crate::{Memory, Region};

/// Below this many bytes over all members, one more hand-over costs more than combining everything.
const SHARE_WORK_FROM: u64 = 16 << 10;

/// How the other members get at a task's input.
#[derive(Debug)]
pub enum SharedInput {
    /// They read it where it lies, unless it [fits its entry](super::Board::fits_entry).
    Direct(Memory),
    /// The member copies it to this region of the rank's arena. The input is whole from the start.
    Staged(Region),
}

/// One member's share of one operation.
#[derive(Debug)]
pub struct Task {
    /// What all members must agree on.
    pub signature: Signature,
    /// What the member gives.
    pub input: Region,
    /// What it gets.
    pub output: Region,
    /// Whether the two overlap.
    pub in_place: bool,
    /// How the others get at the input.
    pub shared: SharedInput,
}

#[inline]
pub(super) fn shares_work(signature: &Signature, size: u32) -> bool {
    signature.kind == Kind::Allreduce && size > 1 && signature.bytes().saturating_mul(size.into()) >= SHARE_WORK_FROM
}

#[inline]
pub(super) fn own(blocks: &Blocks, me: Rank) -> u32 {
    if blocks.count() > 1 { me.0 } else { 0 }
}

/// Whether the member's own block of its input is its own block of its output.
#[inline]
pub fn own_blocks_coincide(input: &Blocks, output: &Blocks, me: Rank) -> bool {
    input.get(own(input, me)) == output.get(own(output, me))
}

/// Whether an input that the output overlaps can be used where it lies, and need not be staged: that
/// is, whether nobody reads a byte after it has been overwritten.
pub fn may_share(signature: &Signature, input: &Blocks, output: &Blocks, me: Rank, size: u32, one_node: bool) -> bool {
    match signature.kind {
        // An engine holds a result back until the input beneath it has been combined or sent.
        kind if kind.reduces() && !one_node => true,
        Kind::Alltoall | Kind::Alltoallv | Kind::Scan | Kind::Exscan => false,
        Kind::Allreduce if !shares_work(signature, size) => false,
        _ => own_blocks_coincide(input, output, me),
    }
}

/// The members whose inputs `member` reads.
#[inline]
pub(super) fn sources_of(signature: &Signature, member: Rank, size: u32) -> Range<u32> {
    match signature.kind {
        kind if kind.output_blocks(member, signature.root, size) == 0 => 0..0,
        Kind::Broadcast | Kind::Scatter | Kind::Scatterv => signature.root.0..signature.root.0 + 1,
        Kind::Scan => 0..member.0 + 1,
        Kind::Exscan => 0..member.0,
        _ => 0..size,
    }
}
