//! A call under way: its buffers in an arena, and what a client does with them.

use std::{ops::Range, time::Duration};

use bytemuck::{cast_slice, cast_slice_mut};
use muster_api::{Call, GroupId, Kind, Rank, Received, Resolved, Result, Side, Signature, max_slab};
use muster_schedule::Placement;
use muster_shm::{Region, SpanMut, WHOLE, board::may_share, broadcast_cache::BroadcastCache, rings::Command};

use super::{
    node::Arena,
    script::{Layout, Posting},
};

const SCRIBBLE: u8 = 0xee;

pub struct Flight {
    /// Numbered in the job, and in the group.
    pub rank: u32,
    pub member: u32,
    pub posting: Posting,
    pub signature: Signature,
    input: Region,
    output: Region,
    given: Vec<Vec<u32>>,
    got: Vec<Vec<u32>>,
    pub input_ready: u64,
    input_taken: u64,
    output_ready: u64,
    pub output_taken: u64,
    pub answer: Option<(Duration, Result<Received>)>,
}

/// Calls `visit` with each run of `range` that lies in one piece in a block.
fn runs(region: &Region, block: u32, range: Range<u64>, mut visit: impl FnMut(Range<u64>, Range<usize>)) {
    let (mut start, end) = (range.start, range.end.min(region.blocks().get(block).len));
    while start < end {
        let stop = start + region.span(block, start..end).size() as u64;
        visit(start..stop, start as usize..stop as usize);
        start = stop;
    }
}

fn scribble(region: &Region) {
    for block in 0..region.blocks().count() {
        let len = region.span(block, 0..u64::MAX).size();
        region.span_mut(block, 0..u64::MAX).copy_from(vec![SCRIBBLE; len][..].into());
    }
}

impl Flight {
    pub fn new(arena: &Arena, placement: &Placement, rank: u32, member: u32, posting: Posting) -> Flight {
        let operation = &posting.operation;
        let (kind, size, (root, tag)) = (operation.kind, operation.size, posting.peer_and_tag());
        let inputs = 0..kind.input_blocks(Rank(member), Rank(root), size);
        let outputs = 0..kind.output_blocks(Rank(member), Rank(root), size);
        let given: Vec<_> = inputs.map(|block| operation.input(member, block)).collect();
        let gives: Vec<u64> = given.iter().map(|block| block.len() as u64).collect();
        // A receive has room to spare.
        let spare = if kind == Kind::Recv { 5 } else { 0 };
        let takes: Vec<u64> = outputs.map(|block| operation.count_between(block, member) + spare).collect();
        let bytes = |counts: &[u64]| 4 * counts.iter().sum::<u64>();

        let (mut from, mut to) = (arena.take(bytes(&gives)), arena.take(bytes(&takes)));
        if posting.layout == Layout::InPlace && !gives.is_empty() && !takes.is_empty() {
            match kind {
                // A client stages these, since their outputs overwrite what is still to be sent.
                Kind::Alltoall | Kind::Alltoallv => {}
                Kind::Scatter | Kind::Scatterv => to = from + bytes(&gives[..member as usize]),
                _ if kind.splits_output() => from = to + bytes(&takes[..member as usize]),
                _ => to = from,
            }
        }
        let call = Call {
            reduction: kind.reduces().then_some(operation.reduction),
            root,
            tag,
            input: Side { address: from, len: bytes(&gives), counts: &gives, displacements: &[] },
            output: Side { address: to, len: bytes(&takes), counts: &takes, displacements: &[] },
            ..Call::new(kind, operation.dtype, operation.count_between(member, member) + spare)
        };
        // An uneven reduce-scatter's result may end inside an input block, which is refused in place.
        let apart = || Call { output: Side { address: arena.take(bytes(&takes)), ..call.output }, ..call };
        let one_node = placement.nodes() == 1;
        let may_stay = |it: &Resolved| {
            !it.in_place || may_share(&it.signature, &it.input, &it.output, Rank(member), size, one_node)
        };
        let resolved = call.resolve(Rank(member), size).ok().filter(may_stay);
        let resolved = resolved.unwrap_or_else(|| apart().resolve(Rank(member), size).unwrap());
        let signature =
            Signature { forced: operation.forced, reproducible: operation.reproducible, ..resolved.signature };
        let [input, output] = [resolved.input, resolved.output].map(|blocks| {
            let Layout::Windows(slabs) = posting.layout else { return arena.region(blocks, WHOLE) };
            let slab = max_slab(kind, size);
            arena.region(blocks.packed(arena.take(blocks.packed_len(slabs * slab)), slabs * slab), slabs * slab)
        });
        scribble(&input);
        scribble(&output);
        let got = takes.iter().map(|&count| vec![0; count as usize]).collect();
        let (input_ready, input_taken, output_ready, output_taken, answer) = Default::default();
        let mut flight = Flight {
            rank,
            member,
            posting,
            signature,
            input,
            output,
            given,
            got,
            input_ready,
            input_taken,
            output_ready,
            output_taken,
            answer,
        };
        flight.stage(if flight.posting.gradual { 0 } else { u64::MAX });
        flight
    }

    pub fn command(&self, arena: &Arena, group: GroupId, sequence: u64, timeout: Option<Duration>) -> Command {
        let (input, output) = (arena.describe(&self.input), arena.describe(&self.output));
        Command::Post { group, sequence, signature: self.signature, timeout, input, output }
    }

    pub fn is_staged(&self) -> bool {
        self.input_ready >= self.input.blocks().longest()
    }

    /// Copies up to `most` more bytes of each block in and out, and returns whether there were any.
    pub fn stage(&mut self, most: u64) -> bool {
        let room = self.input_taken.saturating_add(self.input.window());
        let ready = self.input.blocks().longest().min(room).min(self.input_ready.saturating_add(most));
        for (block, data) in (0..).zip(&self.given) {
            runs(&self.input, block, self.input_ready..ready, |there, here| {
                self.input.span_mut(block, there).copy_from(cast_slice::<_, u8>(data)[here].into())
            });
        }
        let taken = self.output.blocks().longest().min(self.output_ready).min(self.output_taken.saturating_add(most));
        for (block, data) in (0..).zip(&mut self.got) {
            runs(&self.output, block, self.output_taken..taken, |there, here| {
                SpanMut::from(&mut cast_slice_mut::<_, u8>(data)[here]).copy_from(self.output.span(block, there))
            });
        }
        let moved = (ready, taken) != (self.input_ready, self.output_taken);
        (self.input_ready, self.output_taken) = (ready, taken);
        moved
    }

    /// Returns whether the daemon's watermarks have risen.
    pub fn hear(&mut self, (input_taken, output_ready): (u64, u64)) -> bool {
        assert!(input_taken >= self.input_taken && output_ready >= self.output_ready, "a watermark fell");
        let before = (self.input_taken, self.output_ready);
        (self.input_taken, self.output_ready) = (input_taken, output_ready);
        before != (input_taken, output_ready)
    }

    pub fn take_from_cache(&mut self, cache: &BroadcastCache, group: GroupId, sequence: u64) -> bool {
        let [got] = &mut self.got[..] else { return false };
        let taken = cache.take(group, sequence, &self.signature, cast_slice_mut::<_, u8>(got).into());
        if taken {
            self.output_taken = self.output.blocks().longest();
        }
        taken
    }

    /// Checks a result against the reference, and at once puts the buffers to another use.
    pub fn finish(&mut self, now: Duration, outcome: Result<Received>) {
        assert!(self.answer.is_none(), "a second answer");
        if let Ok(received) = outcome {
            // Nobody needs the last rank's input to an exclusive scan, or that of a broadcast to no one.
            let (kind, size) = (self.signature.kind, self.posting.operation.size);
            let unread = kind == Kind::Exscan && self.member + 1 == size || kind == Kind::Broadcast && size == 1;
            assert!(self.is_staged() || unread, "{} ended before its input was there", self.signature);
            self.output_ready = u64::MAX;
            self.stage(u64::MAX);
            let operation = &self.posting.operation;
            if operation.kind == Kind::Recv {
                assert_eq!(received, Received { source: operation.source, tag: operation.tag, count: operation.count });
                self.got[0].truncate(operation.count as usize);
            }
            for (block, got) in (0..).zip(&self.got) {
                let right = *got == operation.output(self.member, block);
                assert!(right, "rank {} has a wrong number in block {block} of {:?}", self.rank, self.posting);
            }
        }
        scribble(&self.input);
        scribble(&self.output);
        (self.given, self.got, self.answer) = (Vec::new(), Vec::new(), Some((now, outcome)));
    }

    pub fn assert_untouched_since_answer(&self) {
        for region in [&self.input, &self.output].into_iter().filter(|_| self.answer.is_some()) {
            for block in 0..region.blocks().count() {
                let span = region.span(block, 0..u64::MAX);
                assert!(span.to_vec() == vec![SCRIBBLE; span.size()], "written after the answer: {:?}", self.posting);
            }
        }
    }
}
