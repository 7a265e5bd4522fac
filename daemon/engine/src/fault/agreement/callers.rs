//! This node's ranks in a group's agreements: which they have voted in, and what they are told.

use std::{collections::BTreeMap, mem, time::Instant};

use muster_api::{Error, ErrorKind, Rank, Received, Result, Vote, link::Cast};
use muster_shm::Region;

use crate::{fault::Deadline, flow::Outbox, layout::Layout, request::Ticket};

/// A local rank that waits for an agreement.
pub(crate) struct Caller {
    pub(crate) rank: Rank,
    pub(crate) vote: Vote,
    pub(crate) ticket: Ticket,
    /// Takes a word for each member; in a shrink, a byte.
    pub(crate) output: Region,
    pub(crate) deadline: Option<Deadline>,
}

impl Caller {
    /// Whether its call would replace the group.
    fn replaces(&self) -> bool {
        !matches!(self.vote, Vote::Flag(_))
    }

    /// `casts` are in the order of their ranks.
    fn write(&self, layout: &Layout, casts: &[Cast]) {
        let vote_of =
            |rank: &Rank| casts.binary_search_by_key(&rank.0, |cast| cast.rank).map_or(0, |at| casts[at].vote);
        let votes = layout.members.iter().map(vote_of);
        let bytes: Vec<u8> = match self.vote {
            Vote::Shrink => votes.map(|vote| u8::from(vote == Vote::Shrink.to_word())).collect(),
            _ => votes.flat_map(u64::to_le_bytes).collect(),
        };
        self.output.span_mut(0, 0..u64::MAX).copy_from(bytes[..].into());
    }
}

/// Whether all who cast these votes are in `shrink`.
pub(super) fn is_shrink(casts: &[Cast]) -> bool {
    let mut votes = casts.iter().map(|cast| cast.vote).filter(|&vote| vote != Vote::Abstain.to_word()).peekable();
    votes.peek().is_some() && votes.all(|vote| vote == Vote::Shrink.to_word())
}

/// What is known of the agreements that have ended.
#[derive(Default)]
pub(super) struct Past {
    /// How many they are, which is the number of the one under way.
    pub(super) count: u64,
    /// The votes of the last, in the order of their ranks.
    pub(super) last: Vec<Cast>,
    /// Whether one of them has put another group in this one's place.
    pub(super) is_replaced: bool,
}

#[derive(Default)]
struct Progress {
    /// The number of its next agreement.
    next: u64,
    /// Whether it has been told that it is in the group's successor.
    has_moved: bool,
    /// Whether its last call was a shrink that failed. No agreement waits for it then.
    has_given_up: bool,
}

impl Progress {
    fn has_voted(&self, number: u64) -> bool {
        self.next > number || self.has_given_up
    }

    /// Returns the number of the agreement that a vote is for. A shrink is always for the one under way.
    fn enter(&mut self, vote: Vote, past: &Past) -> u64 {
        let number = if vote == Vote::Shrink || self.has_given_up { past.count } else { self.next };
        (self.next, self.has_given_up) = (self.next.max(number.saturating_add(1)), false);
        number
    }
}

#[derive(Default)]
pub(super) struct Callers {
    /// Each with the number of its agreement.
    waiting: Vec<(u64, Caller)>,
    ranks: BTreeMap<u32, Progress>,
}

fn left_out() -> Error {
    Error::new(ErrorKind::Unreachable, "the others could not reach this rank, and have gone on without it")
}

fn replaced(progress: &Progress) -> Error {
    if progress.has_moved { Error::invalid("group", "it has been shrunk or grown already") } else { left_out() }
}

impl Callers {
    pub(super) fn any_wait(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn add(&mut self, caller: Caller, past: &Past) -> Result<()> {
        let progress = self.ranks.entry(caller.rank.0).or_default();
        if caller.replaces() && past.is_replaced {
            return Err(replaced(progress));
        }
        if self.waiting.iter().any(|(_, other)| other.rank == caller.rank && other.vote == Vote::Shrink) {
            return Err(Error::invalid("group", "this rank has called shrink on it already"));
        }
        self.waiting.push((progress.enter(caller.vote, past), caller));
        Ok(())
    }

    /// Ends the waits of a rank that has gone. It stays out of any promise that is still to be made.
    pub(super) fn remove(&mut self, outbox: &mut Outbox, rank: Rank) {
        self.ranks.remove(&rank.0);
        for (_, caller) in self.waiting.extract_if(.., |(_, caller)| caller.rank == rank) {
            outbox.answer(caller.ticket, Err(Error::new(ErrorKind::Aborted, "the rank has left the group")));
        }
    }

    pub(super) fn has_voted(&self, rank: u32, number: u64) -> bool {
        self.ranks.get(&rank).is_some_and(|progress| progress.has_voted(number))
    }

    /// The votes in agreement `number`, in the order of their ranks.
    pub(super) fn casts(&self, number: u64) -> Vec<Cast> {
        let current = self.waiting.iter().filter(|&&(its, _)| its == number);
        let votes: BTreeMap<u32, Vote> = current.map(|(_, caller)| (caller.rank.0, caller.vote)).collect();
        let voted = self.ranks.iter().filter(|(_, progress)| progress.has_voted(number));
        voted.map(|(&rank, _)| Cast { rank, vote: votes.get(&rank).unwrap_or(&Vote::Abstain).to_word() }).collect()
    }

    /// Answers those whose agreement has ended, or can no longer give them what they want.
    pub(super) fn answer(&mut self, outbox: &mut Outbox, layout: &Layout, past: &Past) {
        let mut waiting = mem::take(&mut self.waiting);
        waiting.retain_mut(|(number, caller)| {
            let progress = self.ranks.entry(caller.rank.0).or_default();
            let own = Cast { rank: caller.rank.0, vote: caller.vote.to_word() };
            let is_counted = past.count.checked_sub(1) == Some(*number) && past.last.contains(&own);
            let outcome = if is_counted && (caller.vote != Vote::Shrink || is_shrink(&past.last)) {
                progress.has_moved |= past.is_replaced && caller.replaces();
                caller.write(layout, &past.last);
                Ok(Received { count: *number, ..Received::default() })
            } else if past.is_replaced && caller.replaces() {
                Err(replaced(progress))
            } else if *number >= past.count {
                return true;
            } else if caller.vote == Vote::Shrink {
                // Others were in `agree` or `grow`, which have told them no. A shrink waits for them in the next.
                *number = progress.enter(Vote::Shrink, past);
                return true;
            } else {
                Err(left_out())
            };
            outbox.answer(caller.ticket, outcome);
            false
        });
        self.waiting = waiting;
    }

    /// Those whose deadline has passed by `now`, or else all.
    pub(super) fn take(&mut self, now: Option<Instant>) -> Vec<Caller> {
        let is_due = |caller: &Caller| now.is_none_or(|now| caller.deadline.is_some_and(|it| it.has_passed(now)));
        let due: Vec<_> = self.waiting.extract_if(.., |(_, caller)| is_due(caller)).map(|(_, caller)| caller).collect();
        for caller in &due {
            self.ranks.entry(caller.rank.0).or_default().has_given_up |= caller.vote == Vote::Shrink;
        }
        due
    }
}
