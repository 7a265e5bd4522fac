//! One member's memory for one operation, laid out as a rank or its daemon would.

use std::sync::Arc;

use muster_api::{Blocks, Call, Extent, Kind, Rank, Side};
use muster_shm::{
    Arena, Lease, Memory, Region, WHOLE,
    board::{Board, MemberState, SharedInput, Task, may_share},
};
use rand::{Rng, rngs::StdRng, seq::IndexedRandom};

use super::Case;

/// The smallest window that a client uses, in bytes.
pub const WINDOW: u64 = 64 << 10;
/// Bytes on either side of the buffers, which nothing may write.
const GUARD: u64 = 64;
/// Fills memory that holds nothing. As an `f32` it is a NaN, which spoils any sum.
const POISON: u8 = 0xff;

/// How a member's input reaches the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// They read the caller's buffer, unless the output overwrites what they need.
    Shared,
    /// The member copies it through this window.
    Staged(u64),
    /// The daemon works the member, while the rank moves both sides through this window with marks.
    Streamed(u64),
}

impl Way {
    pub const ALL: [Way; 5] =
        [Way::Shared, Way::Staged(WINDOW), Way::Staged(WHOLE), Way::Streamed(WINDOW), Way::Streamed(2 * WINDOW)];
}

pub struct LocalCall {
    pub task: Task,
    /// The caller's buffers.
    input: Region,
    output: Region,
    buffers: Lease,
    staging: Vec<Lease>,
    /// The rank's marks: input ready and output taken.
    pub marks: (u64, u64),
    streamed: bool,
}

fn bytes(values: Vec<f32>) -> Vec<u8> {
    bytemuck::cast_slice(&values).to_vec()
}

fn poison(lease: &Lease) {
    let extent = lease.extent();
    lease.mapping().span_mut(extent).unwrap().copy_from(vec![POISON; extent.len as usize][..].into());
}

/// Where the input and the output start, in bytes, if the call can be in place as MPI has it.
fn in_place_starts(case: &Case, me: u32, inputs: &[u64], outputs: &[u64]) -> Option<(u64, u64)> {
    let own = |counts: &[u64]| 4 * counts[..me as usize].iter().sum::<u64>();
    match case.kind {
        _ if inputs.is_empty() || outputs.is_empty() => None,
        Kind::Alltoall | Kind::Alltoallv => (inputs == outputs).then_some((0, 0)),
        Kind::Scatter | Kind::Scatterv => Some((0, own(inputs))),
        kind if kind.splits_output() => Some((own(outputs), 0)),
        _ => Some((0, 0)),
    }
}

impl LocalCall {
    pub fn new(arena: &Arc<Arena>, board: &Board, case: &Case, me: u32, way: Way, in_place: bool) -> LocalCall {
        let (inputs, outputs) = (case.input_counts(me), case.output_counts(me));
        let [input_len, output_len] = [&inputs, &outputs].map(|counts| 4 * counts.iter().sum::<u64>());
        let starts = in_place_starts(case, me, &inputs, &outputs).filter(|_| in_place).unwrap_or((0, input_len));
        let buffers = arena.lease(input_len + output_len + 2 * GUARD).unwrap();
        poison(&buffers);
        let base = buffers.extent().offset + GUARD;
        let input = Side { address: base + starts.0, len: input_len, counts: &inputs, displacements: &[] };
        let output = Side { address: base + starts.1, len: output_len, counts: &outputs, displacements: &[] };
        let call = Call { input, output, ..case.call(me) }.resolve(Rank(me), case.size).unwrap();
        let region = |blocks: &Blocks| Region::new("buffer", buffers.mapping(), blocks.clone(), WHOLE).unwrap();
        let (input, output) = (region(&call.input), region(&call.output));
        for block in 0..call.input.count() {
            input.span_mut(block, 0..u64::MAX).copy_from(bytes(case.gift(me, block))[..].into());
        }

        let mut staging = Vec::new();
        let mut stage = |blocks: &Blocks, window| {
            let staged = arena.stage(blocks, window).unwrap();
            staging.extend(staged.lease.inspect(poison));
            staged.region
        };
        let held = board.fits_entry(&call.input) && call.input.count() == 1 && call.input == call.output;
        let shareable =
            !call.in_place || held || may_share(&call.signature, &call.input, &call.output, Rank(me), case.size, true);
        let (signature, deposit) = (call.signature, SharedInput::Direct(Memory::Arena));
        let mut task =
            Task { signature, input: input.clone(), output: output.clone(), in_place: call.in_place, shared: deposit };
        let mut marks = (u64::MAX, u64::MAX);
        match way {
            Way::Shared if shareable => {}
            Way::Shared => task.shared = SharedInput::Staged(stage(&call.input, WINDOW)),
            Way::Staged(window) => task.shared = SharedInput::Staged(stage(&call.input, window)),
            Way::Streamed(window) => {
                (task.input, task.output) = (stage(&call.input, window), stage(&call.output, window));
                (task.in_place, marks) = (false, (0, 0));
            }
        }
        LocalCall { task, input, output, buffers, staging, marks, streamed: marks.0 == 0 }
    }

    /// The rank's part in streaming: copies some of what the member's marks allow. Returns whether there was any.
    pub fn stream(&mut self, state: &MemberState, random: &mut StdRng) -> bool {
        if !self.streamed {
            return false;
        }
        let ((taken, ready), before) = (state.marks(&self.task), self.marks);
        let most = *[999, WINDOW, 4 * WINDOW].choose(random).unwrap();
        let mut step = || random.random_range(1..=most);
        let len = self.input.blocks().longest();
        self.marks.0 = (before.0 + step()).min(taken.saturating_add(self.task.input.window())).min(len).max(before.0);
        self.task.input.copy_from(&self.input, before.0..self.marks.0);
        // In place, output must not land on input that is still to be staged.
        let staged = if self.marks.0 < len { self.marks.0 } else { u64::MAX };
        self.marks.1 = (before.1 + step()).min(ready).min(staged).max(before.1);
        self.output.copy_from(&self.task.output, before.1..self.marks.1);
        self.marks != before
    }

    /// Whether the caller's output is right, once the member is done.
    pub fn is_right(&self, case: &Case, me: u32) -> bool {
        if self.streamed {
            self.output.copy_from(&self.task.output, self.marks.1..u64::MAX);
        }
        (0..self.output.blocks().count())
            .all(|block| self.output.span(block, 0..u64::MAX).to_vec() == bytes(case.expected(me, block)))
    }

    /// The call returns, and its caller reuses all memory but a deposit that is still needed.
    pub fn give_back(&self, input_needed: bool) {
        let Extent { offset, len } = self.buffers.extent();
        for offset in [offset, offset + len - GUARD] {
            let guard = self.buffers.mapping().span(Extent { offset, len: GUARD }).unwrap().to_vec();
            assert_eq!(guard, [POISON; GUARD as usize], "something wrote outside the buffers");
        }
        if !input_needed || self.streamed || matches!(self.task.shared, SharedInput::Staged(_)) {
            poison(&self.buffers);
        }
        if !input_needed {
            self.staging.iter().for_each(poison);
        }
    }
}
