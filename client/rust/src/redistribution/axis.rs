//! One dimension of an array: how it is cut into blocks, who has each, and which elements take part.

use muster_api::{Error, MAX_RANKS, Result};
use num_integer::Integer;

/// How one dimension of an array is dealt to its parts: the ranks of a vector, or the rows or the
/// columns of a grid. Indices start at 0. Mistakes are reported when a plan is made.
#[derive(Clone, Debug)]
pub struct Axis {
    len: usize,
    parts: usize,
    cut: Cut,
    first: usize,
    subscript: Option<(isize, isize, usize)>,
}

#[derive(Clone, Debug)]
enum Cut {
    Cyclic(usize),
    /// Where each block ends.
    Irregular(Vec<usize>),
}

impl Axis {
    /// One block for each part, of `len / parts` elements rounded up, so the last parts may have less or nothing.
    pub fn block(len: usize, parts: usize) -> Axis {
        Axis::cyclic(len, parts, len.div_ceil(parts.max(1)).max(1))
    }

    /// Blocks of `block` elements, dealt to the parts in turn. The last may be short.
    pub fn cyclic(len: usize, parts: usize, block: usize) -> Axis {
        Axis { len, parts, cut: Cut::Cyclic(block), first: 0, subscript: None }
    }

    /// One block for each part, with these numbers of elements.
    pub fn irregular(counts: impl Into<Vec<usize>>) -> Axis {
        let (mut ends, mut len) = (counts.into(), 0_usize);
        for end in &mut ends {
            len = len.saturating_add(*end);
            *end = len;
        }
        Axis { len, parts: ends.len(), cut: Cut::Irregular(ends), first: 0, subscript: None }
    }

    /// Gives the first block to `part` and not to part 0, as ScaLAPACK's `RSRC` and `CSRC` do.
    #[must_use]
    pub fn first(self, part: usize) -> Axis {
        Axis { first: part, ..self }
    }

    /// Lets only the elements `stride * i + offset` take part, for `i` in `0..count`. The `i`th of
    /// the source goes to the `i`th of the target. A stride may be negative, or 0 in the source.
    #[must_use]
    pub fn subscript(self, stride: isize, offset: isize, count: usize) -> Axis {
        Axis { subscript: Some((stride, offset, count)), ..self }
    }

    /// `name` is what an error calls the axis.
    pub(super) fn checked(&self, name: &str) -> Result<Access> {
        let Axis { len, parts, first, .. } = *self;
        let invalid = |argument, reason: String| Err(Error::invalid(argument, format!("{name} {reason}")));
        if !(1..=MAX_RANKS as usize).contains(&parts) {
            return invalid("parts", format!("has {parts} parts, and needs from 1 to {MAX_RANKS}"));
        }
        if matches!(self.cut, Cut::Cyclic(0)) {
            return invalid("block", "has a block size of zero".to_owned());
        }
        if first >= parts {
            return invalid("first", format!("starts on part {first}, but has {parts} parts"));
        }
        let (stride, offset, count) = self.subscript.unwrap_or((1, 0, len));
        if isize::try_from(len.max(count)).is_err() {
            return invalid("distributions", format!("has more than {} elements", isize::MAX));
        }
        for i in [0, count.saturating_sub(1)].into_iter().take(count) {
            let index = stride as i128 * i as i128 + offset as i128;
            if !(0..len as i128).contains(&index) {
                let reason = format!("has {len} elements, so {stride}*i{offset:+} is out of range: {index} at i = {i}");
                return invalid("subscript", reason);
            }
        }
        // Descriptions that mean the same become the same.
        let cut = match self.cut {
            _ if parts == 1 => Cut::Cyclic(len.max(1)),
            Cut::Cyclic(block) => Cut::Cyclic(block.min(len.max(1))),
            Cut::Irregular(_) => self.cut.clone(),
        };
        let (stride, offset) = (if count > 1 { stride } else { 1 }, if count > 0 { offset } else { 0 });
        Ok(Access { len, parts, cut, first, stride, offset, count })
    }
}

/// An axis that has passed its checks. Iteration `i`, below `count`, touches element `stride * i + offset`.
#[derive(Debug)]
pub(super) struct Access {
    len: usize,
    pub(super) parts: usize,
    cut: Cut,
    first: usize,
    pub(super) stride: isize,
    offset: isize,
    pub(super) count: usize,
}

/// Where an iteration's element lies.
#[derive(Clone, Copy)]
pub(super) struct Spot {
    pub(super) part: usize,
    pub(super) local: isize,
    /// The first later iteration that is not in the same block.
    pub(super) until: usize,
}

impl Access {
    /// The number of a part's first block.
    fn first_block(&self, part: usize) -> usize {
        (part + self.parts - self.first) % self.parts
    }

    /// The first element of a block, and the one after its last. Irregular blocks repeat past the array's ends.
    fn bounds(&self, block: i128) -> (i128, i128) {
        match &self.cut {
            Cut::Cyclic(size) => (block * *size as i128, (block + 1) * *size as i128),
            Cut::Irregular(ends) => {
                let (laps, block) = block.div_mod_floor(&(self.parts as i128));
                let start = (block as usize).checked_sub(1).map_or(0, |last| ends[last]);
                (laps * self.len as i128 + start as i128, laps * self.len as i128 + ends[block as usize] as i128)
            }
        }
    }

    /// An iteration's element, and the number of its block.
    fn element(&self, i: usize) -> (usize, usize) {
        let index = (self.stride * i as isize + self.offset) as usize;
        match &self.cut {
            Cut::Cyclic(size) => (index, index / size),
            Cut::Irregular(ends) => (index, ends.partition_point(|&end| end <= index)),
        }
    }

    /// The first iteration that has moved `distance` elements from iteration `i`.
    fn after(&self, i: usize, distance: i128) -> usize {
        let distance = usize::try_from(distance).unwrap_or(usize::MAX);
        if self.stride == 0 { usize::MAX } else { i.saturating_add(distance.div_ceil(self.stride.unsigned_abs())) }
    }

    pub(super) fn spot(&self, i: usize) -> Spot {
        let (index, block) = self.element(i);
        let (start, end) = self.bounds(block as i128);
        let within = index as i128 - start;
        Spot {
            part: (block + self.first) % self.parts,
            local: ((block / self.parts) as i128 * (end - start) + within) as isize,
            until: self.after(i, if self.stride < 0 { within + 1 } else { end - index as i128 }),
        }
    }

    /// From an iteration that is not in `part`, the first that reaches or passes that part's next block.
    pub(super) fn skip(&self, i: usize, part: usize) -> usize {
        let (index, block) = self.element(i);
        let ahead = (block + (self.first_block(part) + self.parts - block % self.parts) % self.parts) as i128;
        if self.stride < 0 {
            self.after(i, index as i128 - self.bounds(ahead - self.parts as i128).1 + 1)
        } else {
            self.after(i, self.bounds(ahead).0 - index as i128)
        }
    }

    /// The access period: after so many iterations the same parts come again, in the same order.
    pub(super) fn period(&self) -> Option<usize> {
        let Cut::Cyclic(size) = self.cut else { return None };
        let lap = size.checked_mul(self.parts)?;
        Some(lap / lap.gcd(&self.stride.unsigned_abs()))
    }

    /// How far a part's local index moves in a number of whole periods.
    pub(super) fn shift(&self, iterations: usize) -> isize {
        self.stride * iterations as isize / self.parts as isize
    }

    /// About how many iterations stay in one block.
    pub(super) fn grain(&self) -> usize {
        match self.cut {
            Cut::Cyclic(size) => size.checked_div(self.stride.unsigned_abs()).unwrap_or(usize::MAX),
            Cut::Irregular(_) => usize::MAX,
        }
    }

    /// The elements that a part holds.
    pub(super) fn held(&self, part: usize) -> usize {
        let (start, end) = self.bounds(self.first_block(part) as i128);
        let (len, size) = (self.len as i128, end - start);
        let Cut::Cyclic(_) = self.cut else { return size as usize };
        let (laps, rest) = len.div_rem(&(size * self.parts as i128));
        (laps * size + (rest - start).clamp(0, size)) as usize
    }

    /// No part has more iterations than this.
    pub(super) fn most_iterations(&self) -> usize {
        let most_held = (0..self.parts).map(|part| self.held(part)).max().unwrap_or(0);
        if self.stride == 0 { self.count } else { self.count.min(most_held) }
    }

    /// The index of an element that a part holds.
    pub(super) fn global(&self, part: usize, local: usize) -> usize {
        let (start, end) = self.bounds(self.first_block(part) as i128);
        let size = (end - start) as usize;
        start as usize + local / size * size * self.parts + local % size
    }

    /// Numbers that tell it from any other.
    pub(super) fn words(&self) -> impl Iterator<Item = usize> {
        let (size, ends) = match &self.cut {
            Cut::Cyclic(size) => (*size, &[][..]),
            Cut::Irregular(ends) => (0, &ends[..]),
        };
        let Access { len, parts, first, stride, offset, count, .. } = *self;
        [len, parts, first, stride as usize, offset as usize, count, size].into_iter().chain(ends.iter().copied())
    }
}
