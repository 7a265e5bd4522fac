//! What the daemon does for one member of a one-node group.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{Error, ErrorKind, Rank, Received};
use muster_engine::Ticket;
use muster_shm::{
    Deadline, Memory,
    board::{Board, CHUNK, ENTRIES, MemberState, Progress, Task},
};

use crate::{job::Job, lane::requests::Requests};

/// The steps that an operation gets in a row, each of about a chunk.
const STEPS: usize = 4;

pub(super) struct Queued {
    ticket: Ticket,
    pub(super) task: Task,
    pub(super) since: Instant,
    deadline: Option<Deadline>,
    /// The watermarks last reported.
    reported: (u64, u64),
    /// A cursor of its own, if it began before it was first in the queue.
    ahead: Option<Box<MemberState>>,
    /// Whether it has ended, and only keeps its place.
    ended: bool,
}

/// A finished operation whose input others may still read.
struct Lingering {
    sequence: u64,
    ticket: Ticket,
    deadline: Option<Deadline>,
}

pub(super) struct Member {
    me: Rank,
    board: Arc<Board>,
    cursor: MemberState,
    pub(super) queue: VecDeque<Queued>,
    /// The sequence number of the first in the queue, once it has begun.
    running: Option<u64>,
    /// In the order of their numbers.
    lingering: VecDeque<Lingering>,
    /// Present once its process has gone, and so will raise no more watermarks.
    pub(super) gone: Option<Error>,
}

impl Queued {
    pub(super) fn new(now: Instant, ticket: Ticket, task: Task, limit: Option<Duration>) -> Self {
        let deadline = Deadline::new(now, limit);
        Queued { ticket, task, since: now, deadline, reported: (0, 0), ahead: None, ended: false }
    }
}

impl Member {
    pub(super) fn new(board: Arc<Board>, me: Rank) -> Self {
        let (cursor, (queue, lingering)) = (MemberState::new(board.clone(), me), Default::default());
        Member { me, board, cursor, queue, running: None, lingering, gone: None }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.lingering.is_empty()
    }

    /// Whether its first operation waits for input, which the rank may not give until a later one has finished.
    #[inline]
    pub(super) fn awaits_marks(&self, requests: &Requests) -> bool {
        let first = self.queue.front().filter(|first| !first.ended);
        first.is_some_and(|first| requests.rank_marks(first.ticket).0 < first.task.input.blocks().longest())
    }

    /// Works at the first operation, and if `overtaking` at the later ones too. Returns whether anything moved.
    pub(super) fn work(&mut self, job: &Job, members: &[Rank], requests: &mut Requests, overtaking: bool) -> bool {
        let mut moved = false;
        for _ in 0..STEPS {
            let Some(first) = self.queue.front() else { break };
            self.running.get_or_insert_with(|| {
                first.ahead.as_ref().map_or_else(|| self.cursor.begin(), |cursor| cursor.sequence())
            });
            if let Some(cursor) = first.ahead.as_ref().filter(|_| first.ended) {
                cursor.catch_up();
                self.board.record().event().notify();
            } else if !self.advance(0, job, members, requests) {
                break;
            }
            if self.queue[0].ended {
                self.queue.pop_front();
                self.running = None;
            }
            moved = true;
        }
        if let Some(first) = self.running {
            for place in 1..self.queue.len().min(ENTRIES as usize) {
                // One that has begun goes on in any case, since it may hold a room that the first needs.
                if !overtaking && self.queue[place].ahead.is_none() {
                    break;
                }
                let cursor = || Box::new(MemberState::ahead(self.board.clone(), self.me, first + place as u64));
                self.queue[place].ahead.get_or_insert_with(cursor);
                moved |= !self.queue[place].ended && self.advance(place, job, members, requests);
            }
        }
        moved | self.answer_lingering(requests, overtaking)
    }

    /// Gives one step to the operation at `place` in the queue, and returns whether it moved.
    #[inline]
    fn advance(&mut self, place: usize, job: &Job, members: &[Rank], requests: &mut Requests) -> bool {
        let Queued { ticket, task, deadline, reported, ahead, ended, .. } = &mut self.queue[place];
        let cursor = ahead.as_deref_mut().unwrap_or(&mut self.cursor);
        let mut memories = |member: Rank, memory: Memory, segment| {
            let mapping = job.memories.mapping(memory.id(members[member.index()]), segment);
            mapping.ok_or_else(|| {
                Error::of_ranks(ErrorKind::RankFailed, [member.0], "shared its input in memory that it does not have")
            })
        };
        let (sequence, (input_ready, output_taken)) = (cursor.sequence(), requests.rank_marks(*ticket));
        if let Some(error) = self.gone.as_ref().filter(|_| input_ready < task.input.blocks().longest()) {
            self.board.fail(self.me, sequence, error);
        }
        let progress =
            cursor.advance(task, input_ready, if self.gone.is_some() { u64::MAX } else { output_taken }, &mut memories);
        // Other members take input without this cursor moving, so even a stall may have news.
        if progress.is_ok() && task.input.blocks().longest().max(task.output.blocks().longest()) > CHUNK {
            let marks = cursor.marks(task);
            if mem::replace(reported, marks) != marks {
                requests.report(*ticket, marks.0, marks.1);
            }
        }
        *ended = !matches!(progress, Ok(Progress::Stalled | Progress::Moved));
        match progress {
            Ok(Progress::Stalled) => return false,
            Ok(Progress::Moved) => {}
            Ok(Progress::Done { input_needed: true }) => {
                let place = self.lingering.partition_point(|other| other.sequence < sequence);
                self.lingering.insert(place, Lingering { sequence, ticket: *ticket, deadline: *deadline });
            }
            outcome => requests.complete(*ticket, outcome.map(|_| Received::default())),
        }
        self.board.record().event().notify();
        true
    }

    fn answer_lingering(&mut self, requests: &mut Requests, overtaking: bool) -> bool {
        let (before, mut place) = (self.lingering.len(), 0);
        while let Some(&Lingering { sequence, ticket, .. }) = self.lingering.get(place) {
            let outcome = match self.board.is_finished_by_all(sequence) {
                true => Some(Ok(Received::default())),
                false => self.board.check(sequence).err().map(Err),
            };
            match outcome {
                Some(outcome) => {
                    requests.complete(ticket, outcome);
                    self.lingering.remove(place);
                }
                None if overtaking => place += 1,
                None => break,
            }
        }
        self.lingering.len() < before
    }

    /// Fails the first operation whose deadline has passed, of those that have begun.
    pub(super) fn tick(&mut self, now: Instant) {
        let lingering = self.lingering.iter_mut().map(|lingering| (lingering.sequence, &mut lingering.deadline));
        let first = self.running;
        let begun = self.queue.iter_mut().take(ENTRIES as usize).enumerate().filter_map(|(place, queued)| {
            let sequence = if place == 0 { first } else { queued.ahead.as_ref().map(|cursor| cursor.sequence()) };
            sequence.filter(|_| !queued.ended).map(|sequence| (sequence, &mut queued.deadline))
        });
        for (sequence, deadline) in lingering.chain(begun) {
            if let Some(limit) = deadline.as_mut().and_then(|it| it.expired(now, self.board.progress(sequence))) {
                return self.board.fail(self.me, sequence, &self.board.timeout(sequence, limit));
            }
        }
    }
}
