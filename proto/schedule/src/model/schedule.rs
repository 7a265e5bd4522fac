//! One node's share of an operation, as a graph of immutable values.

use std::ops::Range;

use muster_api::{Node, Rank};

/// One of `of` nearly equal parts of a block's share of a slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    /// Which one, below `of`.
    pub index: u32,
    /// How many there are.
    pub of: u32,
}

impl Part {
    /// All of it.
    pub const WHOLE: Part = Part { index: 0, of: 1 };

    /// This part's bytes among `len`, cut between elements of `element` bytes. The last element may be short.
    #[inline]
    pub fn range(self, len: u64, element: u64) -> Range<u64> {
        if self.of == 1 {
            return 0..len;
        }
        let cut = |index: u32| len.min(len.div_ceil(element) * u64::from(index) / u64::from(self.of) * element);
        cut(self.index)..cut(self.index + 1)
    }
}

/// The bytes that a step yields, named by that step's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub u32);

/// One thing that a node does for each slab. A step runs as soon as its values exist, and uses
/// only the values of earlier steps. Ranks and nodes are numbered in the group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Step {
    /// Yields a part of an input block of one of this node's ranks.
    Read { rank: Rank, block: u32, part: Part },
    /// Yields what `from` sends as its `message`. Each ordered pair of nodes numbers its messages from 0.
    Recv { from: Node, message: u32, part: Part },
    /// Yields the left fold of `inputs`, rounded once. On the way to each result exactly one combine
    /// completes it, and has `terms`: how many ranks contributed, by which an average divides.
    Combine { inputs: Vec<Value>, terms: Option<u32> },
    /// Sends a value to another node.
    Send { to: Node, message: u32, value: Value },
    /// Stores a value in its part of an output block of one of this node's ranks.
    Write { rank: Rank, block: u32, value: Value },
}

/// One node's share of an operation. Receives stand in the order in which they should be granted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// The steps; each comes after those whose values it uses.
    pub steps: Vec<Step>,
}
