//! How a member makes its output from the others' inputs.
//!
//! Every reduction is the left fold of the members' inputs in rank order, whoever computes it. In a
//! large allreduce the members take turns at the chunks, and each copies the others' results.

use std::{ops::Range, sync::atomic::Ordering::Release};

use muster_api::{Rank, Result};
use muster_reduce::Kernel;

use super::{MemberState, Memories, Source, garbage};
use crate::{
    Span, SpanMut,
    board::{
        RESULTS,
        task::{Task, own},
    },
};

impl MemberState {
    /// Checks a member's entry, once it is posted, and finds the block that is meant for this one.
    #[inline]
    pub(super) fn find(&mut self, task: &Task, member: Rank, memories: Memories) -> Result<Option<Source>> {
        if member == self.me && self.reads_own_input(task) {
            return Ok(Some(Source { member, place: None, ready: 0 }));
        }
        let (entry, kind) = (self.board.entry(member, self.sequence), task.signature.kind);
        if !entry.is_posted() {
            return Ok(None);
        }
        self.compare(&task.signature, member)?;
        let place = entry.place(if kind.splits_input() { self.me.0 } else { 0 }).ok_or_else(|| garbage(member))?;
        let wanted = task.output.blocks().get(if kind.splits_output() { member.0 } else { 0 }).len;
        if place.block.len != wanted {
            return Err(task.signature.count_mismatch(self.sequence, (member, place.block.len), (self.me, wanted)));
        }
        let Some(memory) = place.memory.filter(|_| wanted > 0) else {
            return Ok(Some(Source { member, place: Some(place), ready: u64::MAX }));
        };
        self.memories.resize(self.board.layout.size as usize, [None, None]);
        let known = &mut self.memories[member.index()][memory as usize];
        if known.as_ref().is_none_or(|known| known.segment() != place.segment) {
            *known = Some(memories(member, memory, place.segment)?);
        }
        Ok(Some(Source { member, place: Some(place), ready: 0 }))
    }

    /// Whether every source holds its bytes below `end`.
    #[inline]
    fn sources_reach(&mut self, task: &Task, end: u64) -> bool {
        // The member's own input must be staged before an in-place output overwrites it.
        if self.run.staged < end.min(task.input.blocks().longest()) {
            return false;
        }
        self.sources.iter_mut().all(|source| {
            let Some(place) = source.place else { return true };
            let needed = end.min(place.block.len);
            if source.ready < needed {
                source.ready = self.board.mark(source.member, self.sequence, |marks| &marks.ready);
            }
            source.ready >= needed
        })
    }

    #[inline]
    fn span<'a>(&'a self, task: &'a Task, source: &Source, range: Range<u64>) -> Option<Span<'a>> {
        let Some(place) = source.place else {
            return Some(task.input.span(own(task.input.blocks(), self.me), range));
        };
        let wanted = range.end.min(place.block.len).saturating_sub(range.start);
        let mapping = match place.memory.filter(|_| wanted > 0) {
            Some(memory) => self.memories[source.member.index()][memory as usize].as_deref()?,
            None => &self.board.mapping,
        };
        mapping.span(place.extent(range)).filter(|span| span.size() as u64 == wanted)
    }

    /// Passes on the sources' bytes in `range`, and afterwards blames a source that had none there.
    #[inline]
    fn with_spans<'a>(
        &'a self,
        task: &'a Task,
        range: Range<u64>,
        visit: impl FnOnce(&mut dyn Iterator<Item = Span<'a>>),
    ) -> Result<()> {
        let mut culprit = None;
        visit(&mut self.sources.iter().map(|source| {
            self.span(task, source, range.clone()).unwrap_or_else(|| {
                culprit = Some(source.member);
                Span::from(&[][..])
            })
        }));
        culprit.map_or(Ok(()), |member| Err(garbage(member)))
    }

    #[inline]
    pub(super) fn pull(&mut self, task: &Task, room: u64) -> Result<bool> {
        let start = self.run.pulled;
        let end = task.output.blocks().longest().min(start + self.chunk(task));
        if end > room || !self.sources_reach(task, end) {
            return Ok(false);
        }
        match task.signature.reduction {
            Some(reduction) => {
                let (kernel, terms) = (Kernel::new(task.signature.dtype, reduction)?, self.sources.len() as u32);
                let output = task.output.span_mut(0, start..end);
                self.with_spans(task, start..end, |spans| output.fold(kernel, spans, Some(terms)))?;
            }
            None => self.with_spans(task, start..end, |spans| {
                (0..).zip(spans).for_each(|(block, span)| task.output.span_mut(block, start..end).copy_from(span));
            })?,
        }
        self.set_pulled(end);
        Ok(true)
    }

    #[inline]
    fn set_pulled(&mut self, pulled: u64) {
        self.run.pulled = pulled;
        self.own_marks().pulled.store(pulled, Release); // board marks
    }

    /// Chunk `n` of a shared allreduce belongs to member `n % size`.
    pub(super) fn combine_and_copy(&mut self, task: &Task, room: u64) -> Result<bool> {
        let (chunk, len, size) = (self.chunk(task), task.signature.bytes(), u64::from(self.board.layout.size));
        let bytes_of = |index: u64| (index * chunk).min(len)..((index + 1) * chunk).min(len);
        // To copy to lines that other cores hold is quicker than to fold into them. Only the owner reads a chunk's
        // input, so an output that is in place may overwrite that out of turn.
        let folds_into_output = task.output.window() >= len;
        let mut moved = false;

        let round = self.run.reduced;
        let mine = bytes_of(round * size + u64::from(self.me.0));
        // The result overwrites the one of `RESULTS / chunk` rounds ago, which all must have copied.
        let overwritten = (mine.start + chunk).saturating_sub(RESULTS * size);
        let has_copied = |member| self.board.mark(member, self.sequence, |marks| &marks.pulled) >= overwritten;
        let result = self.board.result(self.me, self.run.room, round, chunk, mine.end - mine.start);
        if !mine.is_empty()
            && (overwritten == 0 || self.board.members().all(has_copied))
            && self.sources_reach(task, mine.end)
            && (round > 0 || self.run.last_user.is_none_or(|last| self.board.is_finished_by_all(last)))
            && let Some(reduction) = task.signature.reduction
            && let Some(result) = self.board.mapping.span_mut(result)
        {
            let kernel = Kernel::new(task.signature.dtype, reduction)?;
            let fold = |target: SpanMut<'_>| {
                self.with_spans(task, mine.clone(), |spans| target.fold(kernel, spans, Some(size as u32)))
            };
            if folds_into_output {
                fold(task.output.span_mut(0, mine.clone()))?;
                result.copy_from(task.output.span(0, mine));
            } else {
                fold(result)?;
            }
            self.run.reduced += 1;
            self.own_marks().reduced.store(self.run.reduced, Release); // board marks
            moved = true;
        }

        for index in self.run.pulled / chunk..self.run.pulled / chunk + size {
            let (owner, round, next) = (Rank((index % size) as u32), index / size, bytes_of(index));
            if next.is_empty()
                || next.end > room
                || self.board.mark(owner, self.sequence, |marks| &marks.reduced) <= round
            {
                break;
            }
            let its_room = self.sources[owner.index()].place.map_or(self.run.room, |place| place.room);
            let result = self.board.result(owner, its_room, round, chunk, next.end - next.start);
            if let Some(result) = self.board.mapping.span(result).filter(|_| owner != self.me || !folds_into_output) {
                task.output.span_mut(0, next.clone()).copy_from(result);
            }
            self.set_pulled(next.end);
            moved = true;
        }
        Ok(moved)
    }
}
