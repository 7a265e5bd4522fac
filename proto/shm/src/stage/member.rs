//! One member's work on a stage, in one operation.

use std::{
    ops::Range,
    sync::atomic::{
        AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use muster_api::Signature;
use muster_reduce::Kernel;

use super::{KINDS, Marks, Plan, Stage, plan::Folders};
use crate::Region;

/// A member has called the operation differently from the leader.
#[derive(Debug, PartialEq)]
pub struct Disagreement {
    /// Its place among the node's ranks.
    pub member: u32,
    /// What it called, unless it wrote garbage.
    pub signature: Option<Signature>,
}

/// The least of some members' marks. It remembers whom it has seen, so a wait reads only the line of the member
/// that it waits for.
#[derive(Default)]
struct Least {
    reached: u32,
    passed: u32,
}

/// A member in an operation.
pub struct Member<'a> {
    stage: &'a Stage,
    marks: &'a Marks,
    me: u32,
    stamp: u64,
    staged: u32,
    folded: u32,
    copied: u32,
    published: u32,
    /// How many members the leader has found to agree with it.
    compared: u32,
    least: [Least; 3],
}

/// Which of [`Member::least`] follows which mark.
#[derive(Clone, Copy)]
enum Mark {
    Staged,
    Folded,
    Copied,
}

impl Mark {
    #[inline]
    fn of(self, marks: &Marks) -> &AtomicU32 {
        [&marks.staged, &marks.folded, &marks.copied][self as usize]
    }
}

/// Adds one to a counter that has a single writer.
#[inline]
fn increment(counter: &AtomicU64) {
    counter.store(counter.load(Relaxed).wrapping_add(1), Relaxed);
}

impl<'a> Member<'a> {
    /// Member `me` enters operation `sequence`.
    #[inline]
    pub fn enter(stage: &'a Stage, me: u32, sequence: u64, signature: &Signature) -> Self {
        let (marks, stamp, least) = (stage.marks(me), sequence + 1, Default::default());
        for (word, value) in marks.signature.iter().zip(signature.to_words()) {
            word.store(value, Relaxed);
        }
        for mark in [Mark::Staged, Mark::Folded, Mark::Copied] {
            mark.of(marks).store(0, Relaxed);
        }
        marks.stamp.store(stamp, Release); // entered
        Member { stage, marks, me, stamp, staged: 0, folded: 0, copied: 0, published: 0, compared: 1, least }
    }

    /// Leader: the operation is moving.
    #[inline]
    pub fn note_progress(&self) {
        increment(&self.stage.published().progress);
    }

    /// Counts the operation as finished.
    #[inline]
    pub fn finish(&self, signature: &Signature) {
        if let Some(index) = KINDS.iter().position(|&kind| kind == signature.kind) {
            increment(&self.marks.counts[index]);
        }
    }

    /// Whether its output is whole.
    #[inline]
    pub fn is_served(&self, plan: &Plan) -> bool {
        self.copied == plan.slab_count
    }

    /// Whether the least `mark` of `members` is past `slab`.
    #[inline]
    fn all_past(&mut self, mark: Mark, members: Range<u32>, slab: u32) -> bool {
        let least = &mut self.least[mark as usize];
        while least.reached <= slab {
            let marks = self.stage.marks(members.start + least.passed);
            // entered, slabs
            if marks.stamp.load(Acquire) != self.stamp || mark.of(marks).load(Acquire) <= least.reached {
                return false;
            }
            least.passed += 1;
            if members.start + least.passed == members.end {
                *least = Least { reached: least.reached + 1, passed: 0 };
            }
        }
        true
    }

    #[inline]
    fn is_published(&mut self, slab: u32) -> bool {
        let published = self.stage.published();
        if slab >= self.published && published.stamp.load(Acquire) == self.stamp {
            self.published = published.slabs.load(Acquire); // published
        }
        slab < self.published
    }

    /// Stages, folds and copies out a slab each, as far as the others allow. Returns whether it did any of that,
    /// and whether members other than the leader may be waiting for it.
    #[inline]
    pub fn advance(&mut self, plan: &Plan, input: &Region, output: &Region) -> (bool, bool) {
        if let Some((kernel, sum, Folders::Chain)) = &plan.fold {
            let added = self.add_in_turn(plan, (*kernel, sum), input);
            return (added | self.copy(plan, output), added && self.me + 1 < self.stage.members);
        }
        let (staged, folded, copied) = (self.stage_slab(plan, input), self.fold(plan, input), self.copy(plan, output));
        let others_fold = plan.sharers().is_some_and(|folders| folders.start > 0);
        let frees_input = folded && plan.slab_count > plan.input_window;
        (staged | folded | copied, staged && others_fold || frees_input)
    }

    /// Stages a slab of a [chain](Folders::Chain).
    fn add_in_turn(&mut self, plan: &Plan, (kernel, sum): (Kernel, &Region), input: &Region) -> bool {
        let (slab, me) = (self.staged, self.me);
        let is_turn = slab < plan.slab_count
            && match me {
                0 => slab.checked_sub(plan.slabs.window).is_none_or(|overwritten| self.is_published(overwritten)),
                _ => self.all_past(Mark::Staged, me - 1..me, slab),
            };
        if !is_turn {
            return false;
        }
        let range = plan.range(slab);
        for block in 0..plan.input_blocks {
            let (target, own) = (sum.span_mut(block, range.clone()), input.span(block, range.clone()));
            match me {
                0 => target.copy_from(own),
                _ => target.fold(kernel, [sum.span(block, range.clone()), own].into_iter(), None),
            }
        }
        self.staged += 1;
        self.marks.staged.store(self.staged, Release); // slabs
        true
    }

    #[inline]
    fn stage_slab(&mut self, plan: &Plan, input: &Region) -> bool {
        let slab = self.staged;
        let has_room = slab < plan.slab_count
            && slab.checked_sub(plan.input_window).is_none_or(|overwritten| match plan.sharers() {
                Some(folders) => self.all_past(Mark::Folded, folders, overwritten),
                None => self.is_published(overwritten),
            });
        if !has_room {
            return false;
        }
        // What it folds itself it reads where it lies.
        let (range, (own_blocks, own)) = (plan.range(slab), plan.share(self.me, slab).unwrap_or_default());
        for block in 0..plan.input_blocks {
            let copy = |range: Range<u64>| {
                let target = plan.inputs.span_mut(self.me * plan.input_blocks + block, range.clone());
                target.copy_from(input.span(block, range));
            };
            if own_blocks.contains(&block) {
                copy(range.start..own.start);
                copy(own.end..range.end);
            } else {
                copy(range.clone());
            }
        }
        self.staged += 1;
        self.marks.staged.store(self.staged, Release); // slabs
        true
    }

    #[inline]
    fn fold(&mut self, plan: &Plan, input: &Region) -> bool {
        let (slab, members, me) = (self.folded, 0..self.stage.members, self.me);
        let Some(((kernel, folded, _), (blocks, range))) =
            plan.fold.as_ref().filter(|_| slab < self.staged).and_then(|fold| Some((fold, plan.share(me, slab)?)))
        else {
            return false;
        };
        if !self.all_past(Mark::Staged, members.clone(), slab)
            || slab.checked_sub(plan.slabs.window).is_some_and(|overwritten| !self.is_published(overwritten))
        {
            return false;
        }
        for block in blocks {
            let span = |member: u32| match member {
                _ if member == me => input.span(block, range.clone()),
                _ => plan.inputs.span(member * plan.input_blocks + block, range.clone()),
            };
            folded.span_mut(block, range.clone()).fold(*kernel, members.clone().map(span), None);
        }
        self.folded += 1;
        self.marks.folded.store(self.folded, Release); // slabs
        true
    }

    #[inline]
    fn copy(&mut self, plan: &Plan, output: &Region) -> bool {
        if self.copied >= self.staged || !self.is_published(self.copied) {
            return false;
        }
        let range = plan.range(self.copied);
        for block in 0..output.blocks().count() {
            let result = plan.outputs.span(self.me * plan.own_outputs + block, range.clone());
            output.span_mut(block, range.clone()).past_cache(plan.is_beyond_cache).copy_from(result);
        }
        self.copied += 1;
        // Nobody waits for the last, and the leader may already be watching this line for the next operation.
        if self.copied < plan.slab_count {
            self.marks.copied.store(self.copied, Release); // slabs
        }
        true
    }

    /// Leader: how many slabs have their input there and room for their output. `known` is the last answer.
    #[inline]
    pub fn ready(&mut self, plan: &Plan, mut known: u32) -> Result<u32, Disagreement> {
        let members = 0..self.stage.members;
        while self.compared < members.end {
            let (member, marks) = (self.compared, self.stage.marks(self.compared));
            if marks.stamp.load(Acquire) != self.stamp {
                return Ok(0);
            }
            let theirs = marks.signature.each_ref().map(|word| word.load(Relaxed)); // entered
            if theirs != plan.signature.to_words() {
                return Err(Disagreement { member, signature: Signature::from_words(theirs) });
            }
            self.compared += 1;
        }
        let (mark, givers) = match &plan.fold {
            None => (Mark::Staged, members.clone()),
            Some((_, _, Folders::Shares(folders))) => (Mark::Folded, folders.clone()),
            Some((_, _, Folders::Chain)) => (Mark::Staged, members.end - 1..members.end),
        };
        while known < plan.slab_count
            && self.all_past(mark, givers.clone(), known)
            && known.checked_sub(plan.slabs.window).is_none_or(|old| self.all_past(Mark::Copied, members.clone(), old))
        {
            known += 1;
        }
        Ok(known)
    }

    /// Leader: the node's output is whole below `slabs`, and its input there is no longer needed. Returns whether
    /// that is news.
    #[inline]
    pub fn publish(&mut self, slabs: u32) -> bool {
        if slabs <= self.published {
            return false;
        }
        self.published = slabs;
        self.stage.published().slabs.store(slabs, Release); // published
        self.stage.published().stamp.store(self.stamp, Release); // published
        true
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use muster_api::{Blocks, Count, Dtype, Extent, Kind, Reduction};
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::{
        Mapping, WHOLE,
        stage::{Machine, Slabs},
    };

    #[test]
    fn a_chain_and_shares_both_give_the_bits_of_one_fold_in_rank_order() {
        const MEMBERS: u32 = 5;
        const LEN: u64 = 70_000;
        let mut random = StdRng::seed_from_u64(1);
        let mut buffer = || {
            let mapping = Arc::new(Mapping::create("test", LEN).unwrap().0);
            let blocks = Blocks::Even { first: Extent { offset: 0, len: LEN }, count: 1, stride: LEN };
            let region = Region::new("test", &mapping, blocks, WHOLE).unwrap();
            // Of either sign and alike in size, as any of these types, so that the order of a sum shows.
            let mut half = || (random.random::<u16>() & 0x81ff | 0x3e00).to_le_bytes();
            region.span_mut(0, 0..LEN).copy_from((0..LEN / 2).flat_map(|_| half()).collect::<Vec<_>>()[..].into());
            region
        };
        let buffers: Vec<_> = (0..MEMBERS).map(|_| (buffer(), buffer())).collect();
        for (dtype, cores, is_chain) in
            [(Dtype::F32, Some(1), true), (Dtype::F32, None, false), (Dtype::Bf16, Some(1), false)]
        {
            let count = Count(LEN / dtype.element_size(None));
            let signature =
                Signature { reduction: Some(Reduction::Sum), ..Signature::new(Kind::Allreduce, dtype, count) };
            let (stage, slabs) = (Stage::create(MEMBERS).unwrap().0, Slabs { bytes: 4096, window: 4 });
            let plan = Plan::new(&stage, signature, MEMBERS, Machine { nodes: 1, cores }, slabs).unwrap();
            assert_eq!(matches!(plan.fold, Some((_, _, Folders::Chain))), is_chain);

            let mut members: Vec<_> = (0..MEMBERS).map(|me| Member::enter(&stage, me, 0, &signature)).collect();
            let mut sent = 0;
            for _ in 0..10_000 {
                let me = random.random_range(0..=MEMBERS as usize);
                if let Some((input, output)) = buffers.get(me) {
                    members[me].advance(&plan, input, output);
                } else if members[0].ready(&plan, sent).unwrap() > sent {
                    plan.node_output().copy_from(plan.node_input(), plan.range(sent));
                    sent += 1;
                    members[0].publish(sent);
                }
            }
            let (mut right, kernel) = (vec![0; LEN as usize], Kernel::new(dtype, Reduction::Sum).unwrap());
            let inputs = buffers.iter().map(|(input, _)| input.span(0, 0..LEN));
            crate::SpanMut::from(&mut right[..]).fold(kernel, inputs, None);
            assert!(buffers.iter().all(|(_, output)| output.span(0, 0..LEN).to_vec() == right), "{dtype} {cores:?}");
        }
    }
}
