//! Which of a group's ranks are still there.

use std::mem;

use muster_api::{ANY, ANY_LIVING, Error, ErrorKind, Rank, Result};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Here,
    /// It has freed the group and makes no more calls, but the receives that it had posted still take messages.
    Closed,
    Left,
    Crashed,
}

impl Presence {
    pub(crate) fn gone(crashed: bool) -> Self {
        if crashed { Presence::Crashed } else { Presence::Left }
    }

    #[inline]
    pub(crate) fn is_gone(self) -> bool {
        matches!(self, Presence::Left | Presence::Crashed)
    }
}

/// The error for whatever needs `rank`, which has left or has `crashed`.
pub fn departed(rank: Rank, crashed: bool) -> Error {
    let what = if crashed { "died before doing its part" } else { "left before doing its part" };
    Error::of_ranks(ErrorKind::RankFailed, [rank.0], what)
}

/// Ranks are numbered in the group.
pub(crate) struct Members {
    presence: Vec<Presence>,
    /// The failure that made a member leave, which is blamed in its place.
    exit_causes: FxHashMap<Rank, Error>,
    calling: usize,
    present: usize,
}

impl Members {
    pub(crate) fn new(size: usize) -> Self {
        Members {
            presence: vec![Presence::Here; size],
            exit_causes: FxHashMap::default(),
            calling: size,
            present: size,
        }
    }

    #[inline]
    pub(crate) fn presence(&self, rank: Rank) -> Presence {
        self.presence[rank.index()]
    }

    /// How many still make calls, and how many have not gone. Any change lowers one of them.
    #[inline]
    pub(crate) fn counts(&self) -> (usize, usize) {
        (self.calling, self.present)
    }

    /// Notes that a member makes no more calls, with what its absence fails with. Returns whether that is news.
    pub(crate) fn leave(&mut self, rank: Rank, presence: Presence, cause: Option<&Error>) -> bool {
        if self.presence(rank).is_gone() || self.presence(rank) == presence {
            return false;
        }
        self.calling -= usize::from(mem::replace(&mut self.presence[rank.index()], presence) == Presence::Here);
        self.present -= usize::from(presence.is_gone());
        if let Some(cause) = cause.filter(|&cause| *cause != departed(rank, presence == Presence::Crashed)) {
            self.exit_causes.insert(rank, cause.clone());
        }
        true
    }

    /// Says why a member makes no more calls, if that is so.
    #[inline]
    pub(crate) fn check(&self, rank: Rank) -> Result<()> {
        match self.presence(rank) {
            Presence::Here => Ok(()),
            gone => {
                Err(self.exit_causes.get(&rank).cloned().unwrap_or_else(|| departed(rank, gone == Presence::Crashed)))
            }
        }
    }

    /// Says why no more messages can come to `dest` from `source`, which may be a wildcard, if that is so.
    pub(crate) fn check_source(&self, source: Rank, dest: Rank) -> Result<()> {
        if source.0 != ANY && source.0 != ANY_LIVING {
            return self.check(source);
        }
        if self.calling == self.presence.len() {
            return Ok(());
        }
        let ranks = || 0..self.presence.len() as u32;
        let with = |wanted| ranks().filter(move |&rank| self.presence(Rank(rank)) == wanted);
        let others_call = with(Presence::Here).any(|rank| rank != dest.0);
        if others_call && source.0 == ANY_LIVING {
            return Ok(());
        }
        // The message that the receiver hopes for may have been the crashed rank's to send.
        if with(Presence::Crashed).next().is_some() {
            return Err(Error::of_ranks(ErrorKind::RankFailed, with(Presence::Crashed), "died"));
        }
        if let Some((_, cause)) = self.exit_causes.iter().min_by_key(|&(&rank, _)| rank) {
            return Err(cause.clone());
        }
        if others_call {
            return Ok(());
        }
        let silent = ranks().filter(|&rank| rank != dest.0 || self.presence.len() == 1);
        Err(Error::of_ranks(ErrorKind::RankFailed, silent, "left the group without sending"))
    }
}
