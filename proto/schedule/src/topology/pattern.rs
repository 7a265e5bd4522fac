//! How the places of one line pass pieces on.

use std::ops::Range;

/// How the nodes of one line pass pieces on. Each moves the least bytes possible.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pattern {
    /// Straight to every other node.
    Direct,
    /// To the next node, again and again.
    Ring,
    /// To the nodes 1, 2, 4... ahead.
    Bruck,
    /// To the nodes ...a quarter and a half of the line ahead, rounded up.
    Circulant,
}

/// In a spread, the pieces of the owners at the offsets `sent` go to the node `distance` ahead.
pub(crate) struct Move {
    pub distance: u32,
    pub sent: Range<u32>,
}

impl Pattern {
    pub(crate) fn moves(self, side: u32) -> Vec<Move> {
        let rounds = side.next_power_of_two().ilog2();
        let growing = |held: u32, then: u32| Move { distance: held, sent: 0..then - held };
        match self {
            Pattern::Direct => (1..side).map(|distance| Move { distance, sent: 0..1 }).collect(),
            Pattern::Ring => (1..side).map(|held| Move { distance: 1, sent: held - 1..held }).collect(),
            Pattern::Bruck => (0..rounds).map(|round| growing(1 << round, side.min(2 << round))).collect(),
            Pattern::Circulant => {
                (0..rounds).rev().map(|left| growing(side.div_ceil(2 << left), side.div_ceil(1 << left))).collect()
            }
        }
    }

    /// The moves on the longest path, and in all.
    pub(crate) fn rounds_and_moves(self, side: u32) -> (u32, u32) {
        let log = side.next_power_of_two().ilog2();
        match self {
            Pattern::Direct => (log.min(1), side - 1),
            Pattern::Ring => (side - 1, side - 1),
            Pattern::Bruck | Pattern::Circulant => (log, log),
        }
    }
}
