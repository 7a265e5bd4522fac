//! What the members of a group say in an agreement, on which `agree`, `shrink` and `grow` are built.

use crate::MAX_RANKS;

/// One member's part in an agreement. All who get an answer get the same list of votes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vote {
    /// It had stopped waiting for this agreement.
    Abstain,
    /// It is in `shrink`. If all who vote are, they replace the group.
    Shrink,
    /// It is in `agree`.
    Flag(bool),
    /// It is in `grow`, which waits for newcomers.
    Search {
        /// The newcomers that it can invite.
        found: u32,
        /// How many it wants in all.
        at_least: u32,
        /// Whether its deadline has passed.
        is_late: bool,
    },
    /// It has joined the job's next generation. If all members have, that replaces the group.
    Commit,
    /// It has not, and will try again.
    Retry,
    /// It has not, and another try would end the same way.
    GiveUp,
}

impl Vote {
    /// The bytes of a vote in a daemon's answer.
    pub const SIZE: u64 = 8;

    /// Its form on rings and links, which is never zero.
    pub fn to_word(self) -> u64 {
        let count = |count: u32| u64::from(count.min(MAX_RANKS));
        match self {
            Vote::Abstain => 1,
            Vote::Shrink => 2,
            Vote::Flag(flag) => 3 + u64::from(flag),
            Vote::Search { found, at_least, is_late } => {
                (5 + u64::from(is_late)) | count(found) << 8 | count(at_least) << 32
            }
            Vote::Commit => 7,
            Vote::Retry => 8,
            Vote::GiveUp => 9,
        }
    }

    /// The vote, unless the word is zero or garbage.
    pub fn from_word(word: u64) -> Option<Vote> {
        let count = |shift: u32| ((word >> shift) as u32 & 0xff_ffff).min(MAX_RANKS);
        Some(match word as u8 {
            1 => Vote::Abstain,
            2 => Vote::Shrink,
            code @ (3 | 4) => Vote::Flag(code == 4),
            code @ (5 | 6) => Vote::Search { found: count(8), at_least: count(32), is_late: code == 6 },
            7 => Vote::Commit,
            8 => Vote::Retry,
            9 => Vote::GiveUp,
            _ => return None,
        })
    }
}

/// How an agreement has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// How many the group had made before.
    pub number: u64,
    /// For each member. One that has gone or cannot be reached has none.
    pub votes: Vec<Option<Vote>>,
}

impl Decision {
    /// Reads a daemon's answer, which has a word for each member.
    pub fn from_bytes(number: u64, words: &[u8]) -> Decision {
        let votes = words.as_chunks().0.iter().map(|&word| Vote::from_word(u64::from_le_bytes(word)));
        Decision { number, votes: votes.collect() }
    }

    /// The result of `agree`: whether all who voted said yes.
    pub fn is_unanimous(&self) -> bool {
        self.votes.iter().flatten().all(|&vote| vote == Vote::Flag(true))
    }

    /// The members whose vote, or lack of one, is `wanted`.
    pub fn ranks(&self, wanted: impl Fn(Option<Vote>) -> bool) -> Vec<u32> {
        (0..).zip(&self.votes).filter(|&(_, &vote)| wanted(vote)).map(|(rank, _)| rank).collect()
    }
}
