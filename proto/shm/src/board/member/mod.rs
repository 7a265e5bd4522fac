//! One member's work on a board: share the input, then pull the output, a chunk at a time.

mod input;
mod output;

use std::{
    mem,
    sync::{
        Arc,
        atomic::{
            Ordering::{Acquire, Release, SeqCst},
            fence,
        },
    },
};

use muster_api::{Error, ErrorKind, Rank, Result, Signature};

use super::{
    Board, CHUNK, ENTRIES,
    entry::Place,
    marks::Marks,
    task::{SharedInput, Task, own_blocks_coincide, shares_work, sources_of},
};
use crate::{Mapping, Memory};

/// What one step achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Nothing can be done until another member moves.
    Stalled,
    /// Something was done, which other members may be waiting for.
    Moved,
    /// The output is whole. If `input_needed`, the shared input must stay until all members have
    /// finished the operation.
    Done {
        /// Whether others may still read memory other than the board's.
        input_needed: bool,
    },
}

/// Finds a segment of a member's memory.
type Memories<'a> = &'a mut dyn FnMut(Rank, Memory, u32) -> Result<Arc<Mapping>>;

/// A block that this member reads.
#[derive(Clone, Copy, Debug)]
struct Source {
    member: Rank,
    /// Absent for the member's own block, read from its input.
    place: Option<Place>,
    /// How much of it is known to be there; `u64::MAX` for all.
    ready: u64,
}

/// The state of the running operation. Watermarks count the bytes of each block.
#[derive(Clone, Copy, Debug, Default)]
struct Run {
    posted: bool,
    held: bool,
    /// Whether it has told the others that it will read no more.
    done_reading: bool,
    staged: u64,
    pulled: u64,
    /// In a shared allreduce, how many chunks this member has combined.
    reduced: u64,
    /// The room for those chunks, and the operation whose results others may still be copying from there.
    room: usize,
    last_user: Option<u64>,
}

/// A member's place at a board. Only one process works it at a time.
#[derive(Debug)]
pub struct MemberState {
    board: Arc<Board>,
    me: Rank,
    sequence: u64,
    /// Whether the member has earlier operations to finish.
    ahead: bool,
    run: Run,
    sources: Vec<Source>,
    memories: Vec<[Option<Arc<Mapping>>; 2]>,
    /// The last value seen of [`Board::finished_by_all`], which is costly to read.
    finished_by_all: u64,
}

fn garbage(member: Rank) -> Error {
    Error::of_ranks(ErrorKind::RankFailed, [member.0], "wrote garbage on the board")
}

impl MemberState {
    /// The state of member `me`.
    pub fn new(board: Arc<Board>, me: Rank) -> Self {
        let (sources, memories) = (Vec::new(), Vec::new());
        MemberState { board, me, sequence: 0, ahead: false, run: Run::default(), sources, memories, finished_by_all: 0 }
    }

    /// The state for the member's operation `sequence` alone, which begins before earlier ones have
    /// finished. If it is done before they are, it must [catch up](MemberState::catch_up) after them.
    pub fn ahead(board: Arc<Board>, me: Rank, sequence: u64) -> Self {
        MemberState { sequence, ahead: true, ..MemberState::new(board, me) }
    }

    /// Counts an operation that was done ahead of its turn, which has now come.
    pub fn catch_up(&self) {
        if self.board.finished(self.me) == self.sequence && self.board.check(self.sequence).is_ok() {
            self.board.finish(self.me, self.sequence);
        }
    }

    /// The number of its operation.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    #[inline]
    fn own_marks(&self) -> &Marks {
        if self.ahead { self.board.marks_ahead(self.me, self.sequence) } else { self.board.marks(self.me) }
    }

    /// The earlier operations have finished, so the others now look for this one's marks in the usual place.
    #[cold]
    fn rejoin_order(&mut self) {
        if self.run.posted {
            self.board.marks(self.me).set(self.own_marks().get());
        }
        self.ahead = false;
    }

    #[inline]
    fn finish(&mut self) {
        // Any segment but the first may be released, which an idle group must not hold up.
        for source in &self.sources {
            if source.place.is_some_and(|place| place.segment != 0)
                && let Some(known) = self.memories.get_mut(source.member.index())
            {
                *known = [None, None];
            }
        }
        if self.ahead { self.own_marks().set([u64::MAX; 3]) } else { self.board.finish(self.me, self.sequence) }
    }

    /// Its board.
    #[inline]
    pub fn board(&self) -> &Arc<Board> {
        &self.board
    }

    /// Starts the member's next operation and returns its sequence number.
    #[inline]
    pub fn begin(&mut self) -> u64 {
        // The bound keeps arithmetic on a word that a rank may have spoiled from overflowing.
        self.sequence = self.board.finished(self.me).min(u64::MAX >> 1);
        self.run = Run::default();
        self.sources.clear();
        self.sequence
    }

    /// How much of a shared input may be overwritten, and how much of the output is written.
    pub fn marks(&self, task: &Task) -> (u64, u64) {
        (self.input_taken(task), self.run.pulled)
    }

    /// Does a little of the task: at most about a chunk of each step. `input_ready` and `output_taken`
    /// are the marks of a rank that is staging the task's regions, or `u64::MAX`. Unless it stalls,
    /// the caller then notifies the record's event. An error has also failed the board.
    #[inline]
    pub fn advance(
        &mut self,
        task: &Task,
        input_ready: u64,
        output_taken: u64,
        memories: Memories,
    ) -> Result<Progress> {
        // A failed operation keeps its number, and its entry must not be written again.
        self.board.check(self.sequence).inspect_err(|_| self.board.note_refusal())?;
        if self.ahead && self.board.finished(self.me) == self.sequence {
            self.rejoin_order();
        }
        let progress = self.step(task, input_ready, output_taken, memories);
        let progress = progress.inspect_err(|error| self.board.fail(self.me, self.sequence, error));
        // A member that fails the operation may reuse its input, so what was read counts only if
        // there is still no failure after the reading.
        fence(Acquire); // failure
        self.board.check(self.sequence)?;
        let progress = progress?;
        if matches!(progress, Progress::Done { .. }) {
            self.finish();
        }
        Ok(progress)
    }

    #[inline]
    fn step(&mut self, task: &Task, input_ready: u64, output_taken: u64, memories: Memories) -> Result<Progress> {
        let size = self.board.layout.size;
        let (input_len, output_len) = (task.input.blocks().longest(), task.output.blocks().longest());
        let wanted = sources_of(&task.signature, self.me, size);
        let mut moved = false;
        if !self.run.posted {
            if !self.post(task, input_ready >= input_len) {
                return Ok(Progress::Stalled);
            }
            moved = true;
            if wanted.is_empty() || wanted == (self.me.0..self.me.0 + 1) {
                self.compare_with_all_posted(&task.signature)?;
            }
        }
        if self.run.staged < input_len {
            moved |= self.stage(task, input_ready.min(input_len));
        }
        while self.sources.len() < wanted.len() {
            let Some(source) = self.find(task, Rank(wanted.start + self.sources.len() as u32), memories)? else {
                return Ok(if moved { Progress::Moved } else { Progress::Stalled });
            };
            self.sources.push(source);
        }
        let shared_work = shares_work(&task.signature, size);
        if self.run.pulled < output_len {
            let room = output_taken.saturating_add(task.output.window());
            moved |= if shared_work { self.combine_and_copy(task, room)? } else { self.pull(task, room)? };
        }
        if self.run.pulled >= output_len
            && self.run.staged < input_len
            && !mem::replace(&mut self.run.done_reading, true)
        {
            // Others may be waiting to stage blocks that are longer than any of this member's.
            self.own_marks().pulled.store(u64::MAX, Release); // board marks
            moved = true;
        }
        Ok(if self.run.staged >= input_len && self.run.pulled >= output_len {
            Progress::Done { input_needed: !self.run.held && !shared_work && self.has_readers(task) }
        } else if moved {
            Progress::Moved
        } else {
            Progress::Stalled
        })
    }

    #[inline]
    fn post(&mut self, task: &Task, whole: bool) -> bool {
        if self.sequence >= self.finished_by_all.saturating_add(ENTRIES) {
            self.finished_by_all = self.board.finished_by_all();
            if self.sequence >= self.finished_by_all.saturating_add(ENTRIES) {
                return false;
            }
        }
        let held = matches!(task.shared, SharedInput::Direct(_)) && self.board.fits_entry(task.input.blocks());
        if held && !whole {
            return false;
        }
        if shares_work(&task.signature, self.board.layout.size) {
            let Some(taken) = self.board.take_room(self.me, self.sequence) else { return false };
            (self.run.room, self.run.last_user) = taken;
        }
        if self.ahead {
            self.board.begin_ahead(self.me, self.sequence);
        }
        let (entry, room) = (self.board.entry(self.me, self.sequence), self.run.room);
        match &task.shared {
            _ if held => {
                entry.post_copy(&task.signature, room, &task.input);
                (self.run.held, self.run.staged) = (true, u64::MAX);
            }
            SharedInput::Direct(memory) => entry.post_place(&task.signature, room, *memory, &task.input),
            SharedInput::Staged(region) => entry.post_place(&task.signature, room, Memory::Arena, region),
        }
        self.run.posted = true;
        true
    }

    /// For a member that reads nobody else. Of two such members, the later sees the earlier.
    fn compare_with_all_posted(&self, signature: &Signature) -> Result<()> {
        fence(SeqCst);
        let mut posted = self.board.members().filter(|&member| self.board.entry(member, self.sequence).is_posted());
        posted.try_for_each(|member| self.compare(signature, member))
    }

    #[inline]
    fn compare(&self, signature: &Signature, member: Rank) -> Result<()> {
        let theirs = self.board.entry(member, self.sequence).signature();
        if theirs == signature.to_words() {
            return Ok(());
        }
        let theirs = Signature::from_words(theirs).ok_or_else(|| garbage(member))?;
        Err(Signature::mismatch(self.sequence, (self.me, signature), (member, &theirs)))
    }

    /// The bytes of each block in one step: few enough that all sources' chunks stay in cache.
    #[inline]
    fn chunk(&self, task: &Task) -> u64 {
        let size = u64::from(self.board.layout.size).next_power_of_two();
        let most = ((512 << 10) / size).clamp(4 << 10, CHUNK);
        if shares_work(&task.signature, self.board.layout.size) {
            (task.signature.bytes() / size).next_power_of_two().clamp(2 << 10, most)
        } else {
            most
        }
    }

    /// Whether this member reads its own block from its input, so that it need not be staged.
    #[inline]
    fn reads_own_input(&self, task: &Task) -> bool {
        !task.in_place || own_blocks_coincide(task.input.blocks(), task.output.blocks(), self.me)
    }
}
