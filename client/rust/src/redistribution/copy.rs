//! Packs, unpacks and copies the elements that two patterns, one for each axis, pick out.

use std::{ops::Range, ptr, sync::Arc};

use super::pattern::{Each, Pair, Pattern, SOURCE, TARGET, Visitor, advance};

/// So many lines are copied abreast if they are short, or if one alone would touch a cache line for each element.
const BAND: usize = 32;

/// What goes from one rank to another: line after line, each with the same pattern.
#[derive(Debug)]
pub(super) struct Transfer {
    pub(super) lines: Arc<Pattern>,
    pub(super) line: Arc<Pattern>,
    /// The bytes that a step of one takes in `lines`, and in `line`.
    pub(super) pitch: [Pair; 2],
    /// The bytes in an element.
    pub(super) element: usize,
}

impl Transfer {
    /// In elements.
    pub(super) fn len(&self) -> usize {
        self.lines.len() * self.line.len()
    }

    /// Copies the elements with these numbers.
    ///
    /// # Safety
    /// Their places, counted from `source`, are readable; counted from `target`, they are writable and
    /// apart from the first.
    pub(super) unsafe fn copy(&self, source: *const u8, target: *mut u8, range: Range<usize>) {
        match self.element {
            _ if range.is_empty() => {}
            1 => self.copy_sized::<1>(source, target, range),
            2 => self.copy_sized::<2>(source, target, range),
            4 => self.copy_sized::<4>(source, target, range),
            8 => self.copy_sized::<8>(source, target, range),
            16 => self.copy_sized::<16>(source, target, range),
            _ => self.copy_sized::<0>(source, target, range),
        }
    }

    /// Whether the lines lie side by side in the target, each across the way that it is stored.
    pub(super) fn transposes(&self) -> bool {
        self.lines.len() > 1 && self.pitch[0][TARGET].unsigned_abs() < self.pitch[1][TARGET].unsigned_abs()
    }

    /// Cuts the range into three rectangles.
    fn copy_sized<const SIZE: usize>(&self, source: *const u8, target: *mut u8, range: Range<usize>) {
        let copier = Copier::<SIZE> { source, target, pitch: self.pitch[1], element: self.element };
        let width = self.line.len();
        let [(first, start), (last, end)] = [range.start, range.end].map(|number| (number / width, number % width));
        let rectangles = if first == last || self.transposes() {
            let lines = |along: usize| first + usize::from(along < start)..last + usize::from(along < end);
            let (near, far) = (start.min(end), start.max(end));
            [0..near, near..far, far..width].map(|along| (lines(along.start), along))
        } else {
            let whole = first + usize::from(start > 0)..last;
            [(first..whole.start, start..width), (whole, 0..width), (last..last + 1, 0..end)]
        };
        for (lines, along) in rectangles {
            if !lines.is_empty() && !along.is_empty() {
                self.copy_rectangle(copier, lines, along);
            }
        }
    }

    fn copy_rectangle<const SIZE: usize>(&self, copier: Copier<SIZE>, lines: Range<usize>, along: Range<usize>) {
        let origin = |place| scaled(place, self.pitch[0]);
        if let Some((start, _)) = self.line.only_run().filter(|&(_, step)| copier.is_contiguous(step)) {
            // Each line is as one large element, so neighbours join.
            let Copier { source, target, .. } =
                copier.moved(scaled(advance(start, along.start as isize, [1, 1]), copier.pitch));
            let mut copier = Copier::<0> { source, target, pitch: self.pitch[0], element: along.len() * self.element };
            self.lines.visit([0, 0], lines, &mut copier);
        } else if self.transposes() || along.len() < BAND {
            for first in lines.clone().step_by(BAND) {
                let (mut band, mut len) = ([[0, 0]; BAND], 0);
                let mut note = Each(|place| (band[len], len) = (origin(place), len + 1));
                self.lines.visit([0, 0], first..lines.end.min(first + BAND), &mut note);
                let mut across =
                    Each(|place| copier.moved(scaled(place, copier.pitch)).copy_each(&band[..len], [1, 1]));
                self.line.visit([0, 0], along.clone(), &mut across);
            }
        } else {
            let mut line = Each(|place| self.line.visit([0, 0], along.clone(), &mut copier.moved(origin(place))));
            self.lines.visit([0, 0], lines, &mut line);
        }
    }
}

#[inline(always)]
fn scaled(place: Pair, pitch: Pair) -> Pair {
    [place[0].wrapping_mul(pitch[0]), place[1].wrapping_mul(pitch[1])]
}

/// Copies within one line. `SIZE` is that of an element, or 0 if the compiler is not to know it.
#[derive(Clone, Copy)]
struct Copier<const SIZE: usize> {
    source: *const u8,
    target: *mut u8,
    pitch: Pair,
    element: usize,
}

impl<const SIZE: usize> Copier<SIZE> {
    #[inline(always)]
    fn size(&self) -> usize {
        if SIZE == 0 { self.element } else { SIZE }
    }

    #[inline(always)]
    fn moved(self, bytes: Pair) -> Self {
        let (source, target) = (self.source.wrapping_offset(bytes[SOURCE]), self.target.wrapping_offset(bytes[TARGET]));
        Copier { source, target, ..self }
    }

    /// Whether elements that are a `step` apart lie back to back, on both sides.
    #[inline(always)]
    fn is_contiguous(&self, step: Pair) -> bool {
        step == [1, 1] && self.pitch == [self.size() as isize; 2]
    }

    #[inline(always)]
    fn copy_each(self, places: &[Pair], pitch: Pair) {
        places.iter().for_each(|&place| self.copy(scaled(place, pitch), self.size()));
    }

    #[inline(always)]
    fn copy(&self, [from, to]: Pair, bytes: usize) {
        // SAFETY: only `Transfer::copy` makes a copier, and its caller vouches for each place that is visited.
        unsafe { ptr::copy_nonoverlapping(self.source.wrapping_offset(from), self.target.wrapping_offset(to), bytes) }
    }
}

impl<const SIZE: usize> Visitor for Copier<SIZE> {
    #[inline(always)]
    fn run(&mut self, start: Pair, step: Pair, count: usize) {
        let (copier, size) = (self.moved(scaled(start, self.pitch)), self.size());
        if self.is_contiguous(step) {
            copier.copy([0, 0], count * size);
        } else {
            let step = scaled(step, self.pitch);
            (0..count).for_each(|pass| copier.copy(advance([0, 0], pass as isize, step), size));
        }
    }

    #[inline(always)]
    fn list(&mut self, start: Pair, places: &[Pair]) {
        let (copier, size) = (self.moved(scaled(start, self.pitch)), self.size() as isize);
        // A pitch that the compiler knows takes no multiplying.
        if self.is_contiguous([1, 1]) {
            copier.copy_each(places, [size; 2])
        } else {
            copier.copy_each(places, self.pitch)
        }
    }
}
