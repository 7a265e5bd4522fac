//! A call's checked buffers, and the one decision of whether and how they are staged in the arena.

use muster_api::{Dtype, Kind, Rank, Resolved, Signature, staging_window};
use muster_shm::{
    Arena, Region, WHOLE,
    board::{may_share, own_blocks_coincide},
};

/// A board's members read an input soon after it is staged, so a window that stays in a core's cache does.
const BOARD_WINDOW: u64 = 512 << 10;

/// The memory of a call that has passed its checks. Making one is where a caller's promise is taken, so all that
/// follows is safe code.
pub(crate) struct Buffers {
    pub(crate) signature: Signature,
    pub(crate) input: Region,
    pub(crate) output: Region,
    /// Whether the output overwrites some of the input.
    pub(crate) in_place: bool,
}

/// How a call gives its input, and who moves its data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallMode {
    /// The rank works at the board itself.
    Board,
    /// The rank feeds the daemon while it waits for the end.
    Blocking,
    /// The daemon has the whole input before the call returns.
    Posted,
    /// The daemon gets the input later, as the program marks it.
    Delta,
}

/// Where a rank stands in a group.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub(crate) rank: Rank,
    pub(crate) size: u32,
    /// Whether all the group's ranks are on this node.
    pub(crate) one_node: bool,
}

/// How other processes get at a call's buffers.
pub(crate) struct Staging {
    /// The call needs no result, so it returns as soon as its input is staged.
    pub(crate) returns_early: bool,
    /// How much of each staged block is in the arena at a time.
    pub(crate) window: u64,
    /// Whether the input, and the output, lie in the arena and are used there.
    pub(crate) input_direct: bool,
    pub(crate) output_direct: bool,
}

impl Buffers {
    /// # Safety
    /// The input is readable and the output writable for as long as these regions, or copies of them, are used.
    #[inline]
    pub(crate) unsafe fn new(Resolved { signature, input, output, in_place }: Resolved) -> Buffers {
        // SAFETY: the caller's promise.
        let (input, output) = unsafe { (Region::private(input), Region::private(output)) };
        Buffers { signature, input, output, in_place }
    }

    /// The output, if it is bools, into which a peer in another language may have put any byte.
    #[inline]
    pub(crate) fn bools(&self) -> Option<Region> {
        (self.signature.dtype == Dtype::Bool && self.signature.reduction.is_none()).then(|| self.output.clone())
    }

    /// Direct links use buffers where they lie, unless the output would overwrite input that is still needed: by the
    /// operation, or by the daemon after a redirect. `on_stage` says whether the node has other ranks in the group.
    #[inline]
    pub(crate) fn needs_copy_for_direct_links(&self, position: Position, on_stage: bool) -> bool {
        let (input, output) = (self.input.blocks(), self.output.blocks());
        match self.signature.kind {
            _ if !self.in_place => false,
            Kind::Alltoall | Kind::Alltoallv => !on_stage || input != output,
            _ => !own_blocks_coincide(input, output, position.rank),
        }
    }

    /// Decides the staging. `may_return` says whether a call may return while so many bytes of it are still in use.
    #[inline]
    pub(crate) fn staging(
        &self,
        arena: &Arena,
        Position { rank, size, one_node }: Position,
        mode: CallMode,
        may_return: impl FnOnce(u64) -> bool,
    ) -> Staging {
        let (signature, input, output) = (&self.signature, self.input.blocks(), self.output.blocks());
        let returns_early = output.count() == 0 && mode != CallMode::Delta && may_return(input.total());
        let window = match mode {
            _ if returns_early => WHOLE,
            // With many members a whole round of an allreduce's chunks must fit the window.
            CallMode::Board => {
                BOARD_WINDOW.max(u64::from(size).next_power_of_two() << 14).min(staging_window(signature.kind, size))
            }
            CallMode::Blocking => staging_window(signature.kind, size),
            CallMode::Posted | CallMode::Delta => WHOLE,
        };
        let input_lasts = !returns_early
            && (!self.input.overlaps(&self.output) || may_share(signature, input, output, rank, size, one_node));
        let input_direct = input_lasts && arena.holds(input);
        // Nobody else could see that an output in the arena covers input which is still to be staged.
        let output_direct = (input_direct || !self.in_place) && arena.holds(output);
        Staging { returns_early, window, input_direct, output_direct }
    }
}
