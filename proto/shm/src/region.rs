//! A rank's input or output in memory, and the descriptor that names it to another process.

use std::{ops::Range, ptr, sync::Arc};

use muster_api::{Blocks, Error, Extent, Result};

use crate::{Mapping, Span, SpanMut, copy::Target, span::within};

/// The window of a region that holds its blocks whole.
pub const WHOLE: u64 = 1 << 63;

/// An output block of this length does not stay in a core's share of the last-level cache.
const BEYOND_CACHE: u64 = 16 << 20;

/// The bytes of one entry in a table of listed blocks: its offset and its length.
pub(crate) const TABLE_ENTRY: u64 = 16;

/// Blocks whose bounds have been checked. A block longer than the window, a power of two, passes
/// through it in a circle: byte `n` lies at `n % window`.
#[derive(Clone, Debug)]
pub struct Region {
    /// Absent for the caller's own memory, whose offsets are addresses.
    mapping: Option<Arc<Mapping>>,
    base: u64,
    blocks: Blocks,
    window: u64,
}

impl Region {
    /// No blocks.
    pub const NONE: Region = Region { mapping: None, base: 0, blocks: Blocks::NONE, window: WHOLE };

    /// Blocks at offsets in `mapping`. `name` is the argument to blame if they are not inside it.
    #[inline]
    pub fn new(name: &str, mapping: &Arc<Mapping>, blocks: Blocks, window: u64) -> Result<Region> {
        Region::inside(name, mapping.clone(), blocks, window)
    }

    #[inline]
    fn inside(name: &str, mapping: Arc<Mapping>, blocks: Blocks, window: u64) -> Result<Region> {
        let hull = blocks.hull(window);
        if !window.is_power_of_two() || hull.end() > mapping.size() || !mapping.is_writable() {
            let (start, end, size) = (hull.offset, hull.end(), mapping.size());
            return Err(Error::invalid(name, format!("bytes {start}..{end} lie outside the arena of {size} bytes")));
        }
        Ok(Region { base: mapping.address(), mapping: Some(mapping), blocks, window })
    }

    /// Blocks at addresses in this process.
    ///
    /// # Safety
    /// The blocks stay valid while the region is used, and are writable if it is written.
    #[inline]
    pub unsafe fn private(blocks: Blocks) -> Region {
        Region { mapping: None, base: 0, blocks, window: WHOLE }
    }

    /// Its blocks, with their full lengths.
    #[inline]
    pub fn blocks(&self) -> &Blocks {
        &self.blocks
    }

    /// The number of the arena's segment that it lies in.
    #[inline]
    pub fn segment(&self) -> u32 {
        self.mapping.as_ref().map_or(0, |mapping| mapping.segment())
    }

    /// How much of each block it holds at a time.
    #[inline]
    pub fn window(&self) -> u64 {
        self.window
    }

    /// Whether the two share memory.
    #[inline]
    pub fn overlaps(&self, other: &Region) -> bool {
        self.base == other.base && self.blocks.hull(self.window).overlaps(other.blocks.hull(other.window))
    }

    #[inline]
    fn extent(&self, block: u32, range: Range<u64>) -> Extent {
        let block = self.blocks.get(block);
        let part = within(range, block.len, self.window);
        if part.len == 0 { Extent::default() } else { Extent { offset: block.offset + part.offset, len: part.len } }
    }

    /// Bytes of a block, cut short at the end of the block or of the window.
    #[inline]
    pub fn span(&self, block: u32, range: Range<u64>) -> Span<'_> {
        let Extent { offset, len } = self.extent(block, range);
        // SAFETY: `extent` stays inside the hull, which `new` checked or `private`'s caller vouched for.
        unsafe { Span::from_raw(ptr::with_exposed_provenance((self.base + offset) as usize), len as usize) }
    }

    /// As [`Region::span`], for writing.
    #[inline]
    pub fn span_mut(&self, block: u32, range: Range<u64>) -> SpanMut<'_> {
        let Extent { offset, len } = self.extent(block, range);
        let pointer = ptr::with_exposed_provenance_mut((self.base + offset) as usize);
        let kind = match self.mapping {
            Some(_) => Target::Shared,
            None if self.blocks.get(block).len >= BEYOND_CACHE => Target::PastCache,
            None => Target::Private,
        };
        // SAFETY: as in `span`; `new` also checked that the mapping is writable.
        unsafe { SpanMut::from_raw(pointer, len as usize, kind) }
    }

    /// As [`Region::span`], outliving the region. Private memory has no such span.
    #[inline]
    pub fn shared_span(&self, block: u32, range: Range<u64>) -> Option<SharedSpan> {
        Some(SharedSpan { mapping: self.mapping.clone()?, extent: self.extent(block, range) })
    }

    /// Makes every byte 0 or 1, as Rust's `bool` must be whatever a peer sent.
    pub fn normalise_bools(&self) {
        self.normalise_bools_in(0..u64::MAX);
    }

    /// As [`Region::normalise_bools`], for `range` of every block.
    pub fn normalise_bools_in(&self, range: Range<u64>) {
        for block in 0..self.blocks.count() {
            self.span_mut(block, range.clone()).normalise_bools();
        }
    }

    /// Copies `range` of every block from `source`, whose blocks have the same lengths.
    #[inline]
    pub fn copy_from(&self, source: &Region, range: Range<u64>) {
        for block in 0..self.blocks.count() {
            self.copy_block_from(source, block, range.clone());
        }
    }

    #[inline]
    pub(crate) fn copy_block_from(&self, source: &Region, block: u32, mut range: Range<u64>) {
        loop {
            let from = source.span(block, range.clone());
            let len = self.extent(block, range.clone()).len.min(from.size() as u64);
            if len == 0 {
                return;
            }
            self.span_mut(block, range.clone()).copy_from(from);
            range.start += len;
        }
    }
}

/// Bytes of a mapping, which they keep alive.
#[derive(Clone, Debug)]
pub struct SharedSpan {
    mapping: Arc<Mapping>,
    extent: Extent,
}

impl SharedSpan {
    /// The bytes.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        self.mapping.span(self.extent).unwrap_or(Span::from(&[][..]))
    }
}

/// A region as words in shared memory: offsets, never pointers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Descriptor(pub(crate) [u64; 4]);

/// The first word has the count of blocks below this bit, the window above it, and the segment in its upper half.
const LISTED: u64 = 1 << 24;

/// An arena as another process has it.
pub trait Segments {
    /// The segment with this number.
    fn get(&self, segment: u32) -> Option<Arc<Mapping>>;
}

impl Segments for Arc<Mapping> {
    fn get(&self, segment: u32) -> Option<Arc<Mapping>> {
        (segment == self.segment()).then(|| self.clone())
    }
}

impl Descriptor {
    /// Describes `region`. If its blocks are listed, `table` is the segment and the offset of their table.
    #[inline]
    pub(crate) fn new(region: &Region, table: (u32, u64)) -> Self {
        let (window, segment) = (u64::from(region.window.trailing_zeros()), u64::from(region.segment()));
        let shape = u64::from(region.blocks.count()) | window << 25 | segment << 32;
        Descriptor(match region.blocks {
            Blocks::Even { first, stride, .. } => [shape, first.offset, first.len, stride],
            Blocks::Listed(_) => [shape | LISTED, table.1, table.0.into(), 0],
        })
    }

    /// Describes a region that no [`Arena`](crate::Arena) has placed. Any table of its blocks is written at `table`.
    pub fn with_table(region: &Region, table: u64) -> Self {
        if let (Some(mapping), Blocks::Listed(_)) = (&region.mapping, &region.blocks) {
            write_table(mapping, table, &region.blocks);
        }
        Descriptor::new(region, (region.segment(), table))
    }

    /// Checks that it names `count` blocks inside `arena`.
    #[inline]
    pub fn open(self, name: &str, arena: &impl Segments, count: u32) -> Result<Region> {
        let [shape, offset, len, stride] = self.0;
        if shape % LISTED != u64::from(count) {
            return Err(Error::invalid(name, format!("it has {} blocks where {count} are needed", shape % LISTED)));
        }
        if count == 0 {
            return Ok(Region::NONE);
        }
        let segment = |number: u64| {
            arena.get(number as u32).ok_or_else(|| Error::invalid(name, format!("the arena has no segment {number}")))
        };
        let blocks = if shape & LISTED == 0 {
            Blocks::Even { first: Extent { offset, len }, count, stride }
        } else {
            let table = segment(len)?;
            let entry = |index: u32| read_entry(&table, offset.saturating_add(u64::from(index) * TABLE_ENTRY));
            let list = (0..count).map(entry).collect::<Option<_>>();
            Blocks::Listed(list.ok_or_else(|| Error::invalid(name, "its table of blocks lies outside the arena"))?)
        };
        Region::inside(name, segment(shape >> 32)?, blocks, 1 << (shape >> 25 & 63))
    }
}

pub(crate) fn read_entry(mapping: &Mapping, offset: u64) -> Option<Extent> {
    let mut bytes = [0; TABLE_ENTRY as usize];
    SpanMut::from(&mut bytes[..]).copy_from(mapping.span(Extent { offset, len: TABLE_ENTRY })?);
    let both = u128::from_le_bytes(bytes);
    Some(Extent { offset: both as u64, len: (both >> 64) as u64 })
}

pub(crate) fn write_table(mapping: &Mapping, offset: u64, blocks: &Blocks) {
    for (index, block) in (0..).zip(blocks.iter()) {
        let bytes = (u128::from(block.offset) | u128::from(block.len) << 64).to_le_bytes();
        if let Some(entry) = mapping.span_mut(Extent { offset: offset + index * TABLE_ENTRY, len: TABLE_ENTRY }) {
            entry.copy_from(bytes[..].into());
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn no_descriptor_reaches_outside_its_arena() {
        let arena = Arc::new(Mapping::create("test", 4096).unwrap().0);
        let mut random = StdRng::seed_from_u64(1);
        let mut opened = 0;
        for _ in 0..50_000 {
            let mut word = || [random.random_range(0..3000), u64::MAX - random.random_range(0..3000), random.random()];
            let [offset, len, stride] = [word(), word(), word()].map(|choices| choices[random.random_range(0..3)]);
            let count = random.random_range(1..4);
            let shape = u64::from(count) | random.random::<u64>() << 24 & u64::from(u32::MAX);
            let Ok(region) = Descriptor([shape, offset, len, stride]).open("input", &arena, count) else { continue };
            opened += 1;
            let start = random.random_range(0..5000);
            assert!(region.extent(count - 1, start..u64::MAX).end() <= 4096, "{region:?}");
        }
        assert!(opened > 1000);
    }
}
