//! How a member offers its input to the others.

use std::sync::atomic::Ordering::Release;

use muster_api::{Rank, Signature};

use super::MemberState;
use crate::board::task::{SharedInput, Task, shares_work, sources_of};

impl MemberState {
    #[inline]
    fn readers(&self, signature: &Signature) -> impl Iterator<Item = Rank> {
        let reads_me = move |&member: &Rank| sources_of(signature, member, self.board.layout.size).contains(&self.me.0);
        self.board.members().filter(|&member| member != self.me).filter(reads_me)
    }

    pub(super) fn has_readers(&self, task: &Task) -> bool {
        self.readers(&task.signature).next().is_some()
    }

    pub(super) fn input_taken(&self, task: &Task) -> u64 {
        // A chunk of a shared allreduce has been read by its owner once its result is here.
        if shares_work(&task.signature, self.board.layout.size) {
            return self.run.pulled;
        }
        let own = if self.run.pulled < task.output.blocks().longest() { self.run.pulled } else { u64::MAX };
        let pulled = |member| self.board.mark(member, self.sequence, |marks| &marks.pulled);
        self.readers(&task.signature).map(pulled).fold(own, u64::min).min(self.run.staged)
    }

    pub(super) fn stage(&mut self, task: &Task, input_ready: u64) -> bool {
        let start = self.run.staged;
        let end = match &task.shared {
            SharedInput::Direct(_) => input_ready,
            SharedInput::Staged(region) => {
                let (chunk, size) = (self.chunk(task), self.board.layout.size);
                let end = input_ready.min(start + chunk);
                if end > region.window() && end > self.input_taken(task).saturating_add(region.window()) {
                    return false;
                }
                let only_own_use = |block: u32| match task.signature.kind {
                    _ if !self.reads_own_input(task) => false,
                    _ if shares_work(&task.signature, size) => start / chunk % u64::from(size) == u64::from(self.me.0),
                    kind if kind.splits_input() => block == self.me.0,
                    _ => !self.has_readers(task),
                };
                for block in (0..region.blocks().count()).filter(|&block| !only_own_use(block)) {
                    region.copy_block_from(&task.input, block, start..end);
                }
                end
            }
        };
        self.run.staged = end.max(start);
        self.own_marks().ready.store(self.run.staged, Release); // board marks
        end > start
    }
}
