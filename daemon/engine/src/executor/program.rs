//! A schedule with the indexes that running it needs.

use std::ops::Range;

use muster_api::{Compression, Kind, Node, Rank, Result, Signature};
use muster_reduce::{Codec, Kernel};
use muster_schedule::{Part, Schedule, Step, Value};
use smallvec::SmallVec;

/// A step, with ranks numbered by their place among the callers, and messages by theirs in [`Program::messages`].
#[derive(Debug)]
pub(crate) enum Work {
    Read { caller: u32, block: u32 },
    Recv { message: u32 },
    Combine { inputs: Box<[u32]>, terms: Option<u32> },
    Send { message: u32, value: u32 },
    Write { caller: u32, block: u32, value: u32 },
}

#[derive(Debug)]
pub(crate) struct Instruction {
    pub(crate) work: Work,
    pub(crate) part: Part,
    /// Whether what it yields or sends is compressed.
    pub(super) is_compressed: bool,
    /// The steps that use its value.
    pub(super) users: SmallVec<[u32; 4]>,
}

/// A step that sends or receives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Message {
    pub(crate) step: u32,
    /// The other end, numbered in the group.
    pub(crate) peer: Node,
    /// Its number among the messages of this pair of nodes, in this direction.
    pub(crate) number: u32,
    /// What a send takes its slabs from. A receive has none.
    pub(crate) value: Option<u32>,
}

/// The steps that touch one local rank's buffers.
#[derive(Debug)]
pub(crate) struct Share {
    pub(crate) rank: Rank,
    pub(super) reads: Vec<u32>,
    pub(crate) writes: Vec<u32>,
}

#[derive(Debug)]
pub(crate) struct Program {
    pub(crate) steps: Vec<Instruction>,
    pub(crate) messages: Vec<Message>,
    pub(crate) shares: Vec<Share>,
    pub(crate) kernel: Option<Kernel>,
    pub(super) codec: Option<Codec>,
    pub(crate) slab: u64,
    pub(crate) element: u64,
    /// A slab is cut into parts at multiples of this.
    grain: u64,
    /// How many slabs a step may be ahead of the slowest step that uses its value.
    pub(crate) depth: u32,
    /// Whether that many slabs of every receive are more than the window. An alltoall has a receive for each pair
    /// of ranks, so then a receive that is only written out takes no more than its output has room for.
    pub(crate) crowded: bool,
    /// Whether an output block may be longer than its value, as that of a point-to-point receive may.
    pub(super) allows_spare_room: bool,
}

impl Program {
    /// `callers` are this node's ranks. A rank that sends to itself is two: the first reads and the last writes.
    /// `window` is about the most bytes of received slabs that it should hold.
    pub(crate) fn new(
        mut schedule: Schedule,
        signature: &Signature,
        callers: &[Rank],
        slab: u64,
        window: u64,
    ) -> Result<Self> {
        let codec = Codec::of(signature);
        let compressed = if codec.is_some() { schedule.compress() } else { Vec::new() };
        let mut steps = Vec::<Instruction>::with_capacity(schedule.steps.len());
        let mut shares: Vec<_> =
            callers.iter().map(|&rank| Share { rank, reads: Vec::new(), writes: Vec::new() }).collect();
        let (mut messages, mut incoming) = (Vec::new(), 0);
        for (index, step) in (0..).zip(schedule.steps) {
            let mut take = |value: Value| {
                steps[value.0 as usize].users.push(index);
                steps[value.0 as usize].part
            };
            let message = messages.len() as u32;
            let (work, part) = match step {
                Step::Read { rank, block, part } => {
                    let caller = callers.iter().position(|&caller| caller == rank).unwrap_or_default();
                    shares[caller].reads.push(index);
                    (Work::Read { caller: caller as u32, block }, part)
                }
                Step::Recv { from, message: number, part } => {
                    messages.push(Message { step: index, peer: from, number, value: None });
                    incoming += slab / u64::from(part.of);
                    (Work::Recv { message }, part)
                }
                Step::Combine { inputs, terms } => {
                    let part = inputs.iter().fold(Part::WHOLE, |_, &input| take(input));
                    (Work::Combine { inputs: inputs.iter().map(|input| input.0).collect(), terms }, part)
                }
                Step::Send { to, message: number, value } => {
                    messages.push(Message { step: index, peer: to, number, value: Some(value.0) });
                    (Work::Send { message, value: value.0 }, take(value))
                }
                Step::Write { rank, block, value } => {
                    let caller = callers.iter().rposition(|&caller| caller == rank).unwrap_or_default();
                    shares[caller].writes.push(index);
                    (Work::Write { caller: caller as u32, block, value: value.0 }, take(value))
                }
            };
            let is_compressed = compressed.get(index as usize) == Some(&true);
            steps.push(Instruction { work, part, is_compressed, users: SmallVec::new() });
        }
        let depth = window * signature.compression.map_or(1, Compression::ratio) / incoming.max(slab);
        Ok(Program {
            steps,
            messages,
            shares,
            kernel: signature.reduction.map(|reduction| Kernel::new(signature.dtype, reduction)).transpose()?,
            codec,
            slab,
            element: signature.element_size(),
            grain: codec.map_or(signature.element_size(), |_| Codec::BLOCK_BYTES),
            depth: depth.clamp(2, 64) as u32,
            crowded: depth < 2,
            allows_spare_room: signature.kind == Kind::Send,
        })
    }

    /// The same with its window doubled so many times.
    pub(crate) fn widened(self, widening: u32) -> Program {
        Program { depth: self.depth << widening, ..self }
    }

    /// In a crowded program: the step, the caller and the block of a write that is all that uses a receive.
    #[inline]
    pub(super) fn sole_write(&self, receive: u32) -> Option<(u32, u32, u32)> {
        let [user] = self.steps[receive as usize].users[..] else { return None };
        let Work::Write { caller, block, .. } = self.steps[user as usize].work else { return None };
        self.crowded.then_some((user, caller, block))
    }

    /// The slabs in a block of `length` bytes. An empty block has one, so that its ends compare counts.
    #[inline]
    pub(crate) fn slabs(&self, length: u64) -> u32 {
        ((length + self.slab - 1) >> self.slab.trailing_zeros()).max(1) as u32
    }

    /// The bytes of a block of `length` that a step handles in one slab.
    #[inline]
    pub(crate) fn range(&self, step: u32, slab: u32, length: u64) -> Range<u64> {
        let start = u64::from(slab) * self.slab;
        let part = self.steps[step as usize].part.range(length.saturating_sub(start).min(self.slab), self.grain);
        start + part.start..start + part.end
    }

    /// The bytes in one slab of a step, as it is held and sent.
    #[inline]
    pub(crate) fn piece_len(&self, step: u32, slab: u32, length: u64) -> u64 {
        let range = self.range(step, slab, length);
        let form = self.codec.and_then(|codec| codec.form(self.steps[step as usize].is_compressed));
        Codec::size(form, range.end - range.start)
    }

    /// The bytes in some slabs of a step.
    pub(crate) fn bytes(&self, step: u32, slabs: Range<u32>, length: u64) -> u64 {
        slabs.map(|slab| self.piece_len(step, slab, length)).sum()
    }
}
