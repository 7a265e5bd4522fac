//! Where the blocks of a buffer lie, and how much of each is staged at a time.

use crate::Kind;

/// A run of bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    /// Its first byte.
    pub offset: u64,
    /// Its length.
    pub len: u64,
}

impl Extent {
    /// The byte after its last.
    #[inline]
    pub fn end(self) -> u64 {
        self.offset.saturating_add(self.len)
    }

    /// Whether the two share a byte.
    #[inline]
    pub fn overlaps(self, other: Extent) -> bool {
        self.offset.max(other.offset) < self.end().min(other.end())
    }
}

/// The blocks of one rank's input or output: none, one, or one for each rank of the group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Blocks {
    /// Blocks of one length at regular distances.
    Even {
        /// The first.
        first: Extent,
        /// How many there are.
        count: u32,
        /// From the start of one to the start of the next.
        stride: u64,
    },
    /// Blocks anywhere.
    Listed(Vec<Extent>),
}

impl Blocks {
    /// No blocks.
    pub const NONE: Blocks = Blocks::Even { first: Extent { offset: 0, len: 0 }, count: 0, stride: 0 };

    /// One block.
    pub fn single(first: Extent) -> Blocks {
        Blocks::Even { first, count: 1, stride: 0 }
    }

    /// How many there are.
    #[inline]
    pub fn count(&self) -> u32 {
        match self {
            Blocks::Even { count, .. } => *count,
            Blocks::Listed(list) => list.len() as u32,
        }
    }

    /// Block number `index`, which is empty if there is no such block.
    #[inline]
    pub fn get(&self, index: u32) -> Extent {
        match self {
            Blocks::Even { first, count, stride } if index < *count => {
                Extent { offset: first.offset.saturating_add(stride.saturating_mul(index.into())), len: first.len }
            }
            Blocks::Even { .. } => Extent::default(),
            Blocks::Listed(list) => list.get(index as usize).copied().unwrap_or_default(),
        }
    }

    /// Each block in turn.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Extent> + '_ {
        (0..self.count()).map(|index| self.get(index))
    }

    /// The length of the longest, where a watermark ends.
    #[inline]
    pub fn longest(&self) -> u64 {
        match self {
            Blocks::Even { .. } => self.get(0).len,
            Blocks::Listed(list) => list.iter().map(|block| block.len).max().unwrap_or(0),
        }
    }

    /// The bytes that the blocks take back to back, if each keeps at most `window`.
    #[inline]
    pub fn packed_len(&self, window: u64) -> u64 {
        match self {
            Blocks::Even { first, count, .. } => first.len.min(window).saturating_mul((*count).into()),
            Blocks::Listed(list) => list.iter().fold(0, |sum, block| sum.saturating_add(block.len.min(window))),
        }
    }

    /// The bytes in all the blocks.
    #[inline]
    pub fn total(&self) -> u64 {
        self.packed_len(u64::MAX)
    }

    /// The same lengths back to back from `offset`, where each block keeps at most `window`.
    #[inline]
    pub fn packed(&self, mut offset: u64, window: u64) -> Blocks {
        match self {
            Blocks::Even { first, count, .. } => {
                Blocks::Even { first: Extent { offset, len: first.len }, count: *count, stride: first.len.min(window) }
            }
            Blocks::Listed(list) => {
                let place = |block: &Extent| {
                    let placed = Extent { offset, len: block.len };
                    offset = offset.saturating_add(block.len.min(window));
                    placed
                };
                Blocks::Listed(list.iter().map(place).collect())
            }
        }
    }

    /// The same blocks, measured from `base` instead of from zero.
    pub fn rebased(&self, base: u64) -> Blocks {
        let shift = |block: &Extent| Extent { offset: block.offset.saturating_sub(base), len: block.len };
        match self {
            Blocks::Even { first, count, stride } => {
                Blocks::Even { first: shift(first), count: *count, stride: *stride }
            }
            Blocks::Listed(list) => Blocks::Listed(list.iter().map(shift).collect()),
        }
    }

    /// The shortest run that holds every byte, if each block keeps at most `window`.
    #[inline]
    pub fn hull(&self, window: u64) -> Extent {
        let kept = |block: Extent| Extent { offset: block.offset, len: block.len.min(window) };
        let (start, end) = match self {
            Blocks::Even { first, count, .. } if first.len > 0 && *count > 0 => {
                (first.offset, kept(self.get(count - 1)).end())
            }
            Blocks::Even { .. } => return Extent::default(),
            Blocks::Listed(list) => (list.iter().filter(|block| block.len > 0))
                .fold((u64::MAX, 0), |(start, end), &block| (start.min(block.offset), end.max(kept(block).end()))),
        };
        Extent { offset: start.min(end), len: end.saturating_sub(start) }
    }
}

/// What an operation may have on its way to a node that is near: enough for 100 Gbit/s over 300 µs.
pub const WINDOW: u64 = 4 << 20;
/// The most times that a job's long paths may double that, and the staging window with it.
pub const MOST_WIDENING: u32 = 5;

/// How much of each block a blocking call keeps in shared memory at a time: a power of two, large
/// enough to keep a link busy and small enough to stay in the last-level cache.
#[inline]
pub fn staging_window(kind: Kind, size: u32) -> u64 {
    let blocks = if kind.splits_input() || kind.splits_output() { size } else { 1 };
    ((16 << 20) / u64::from(blocks).next_power_of_two()).clamp(64 << 10, WINDOW)
}

/// The most that a slab may take of each block, so that several fit in a staging window.
pub fn max_slab(kind: Kind, size: u32) -> u64 {
    staging_window(kind, size) / 4
}
