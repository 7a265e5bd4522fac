//! Which elements of one axis go from one part to another, in a size that does not grow with the array.

use std::ops::Range;

/// A number for the source of a copy, and one for its target.
pub(super) type Pair = [isize; 2];

pub(super) const SOURCE: usize = 0;
pub(super) const TARGET: usize = 1;

/// A repeated pattern is listed element by element if it has no more than this...
const MOST_LISTED: usize = 1024;
/// ...and its runs average fewer than this, so that starting each would cost more than copying it.
const SHORT_RUN: usize = 8;
/// A shorter list takes in several periods, since starting it costs as much as a few elements.
const LEAST_LISTED: usize = 64;

/// `start + times * step`. It wraps, so that a place that is never used cannot panic.
#[inline(always)]
pub(super) fn advance(start: Pair, times: isize, step: Pair) -> Pair {
    [start[0].wrapping_add(times.wrapping_mul(step[0])), start[1].wrapping_add(times.wrapping_mul(step[1]))]
}

/// A sequence of elements, each with its place on both sides of a copy.
#[derive(Debug)]
pub(super) struct Pattern {
    /// The side that is a message, in which the elements lie back to back.
    packed: Option<usize>,
    pieces: Vec<Piece>,
}

/// A body, over and over. The last time may be cut short.
#[derive(Debug)]
struct Piece {
    /// How many elements the pattern has up to the end of this piece.
    end: usize,
    start: Pair,
    step: Pair,
    body: Body,
}

#[derive(Debug)]
enum Body {
    Element,
    Listed(Box<[Pair]>),
    Nested(Box<Pattern>),
}

/// What is told a pattern's elements, in order.
pub(super) trait Visitor {
    /// Takes `count` evenly spaced elements.
    fn run(&mut self, start: Pair, step: Pair, count: usize);

    /// Takes elements at these distances from `start`.
    #[inline(always)]
    fn list(&mut self, start: Pair, places: &[Pair]) {
        places.iter().for_each(|&place| self.run(advance(start, 1, place), [0, 0], 1));
    }
}

/// Calls a function with each element's place.
pub(super) struct Each<F>(pub(super) F);

impl<F: FnMut(Pair)> Visitor for Each<F> {
    fn run(&mut self, start: Pair, step: Pair, count: usize) {
        (0..count).for_each(|pass| self.0(advance(start, pass as isize, step)));
    }
}

impl Pattern {
    pub(super) fn new(packed: Option<usize>) -> Pattern {
        Pattern { packed, pieces: Vec::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.end)
    }

    /// The start and the step, if all the elements are evenly spaced.
    pub(super) fn only_run(&self) -> Option<(Pair, Pair)> {
        let [Piece { start, step, body: Body::Element, .. }] = self.pieces[..] else { return None };
        Some((start, step))
    }

    /// Appends evenly spaced elements.
    pub(super) fn push(&mut self, mut start: Pair, mut step: Pair, count: usize) {
        let len = self.len();
        if let Some(side) = self.packed {
            (start[side], step[side]) = (len as isize, 1);
        }
        let before = self.pieces.len().checked_sub(2).map_or(0, |piece| self.pieces[piece].end);
        if let Some(last @ Piece { body: Body::Element, .. }) = self.pieces.last_mut() {
            let had = len - before;
            let spacing = if had == 1 { advance(start, -1, last.start) } else { last.step };
            if (count == 1 || step == spacing) && advance(last.start, had as isize, spacing) == start {
                (last.step, last.end) = (spacing, len + count);
                return;
            }
        }
        self.pieces.push(Piece { end: len + count, start, step, body: Body::Element });
    }

    /// Appends `body`, which is not empty, `times` over, each time moved on by `step`.
    pub(super) fn repeat(&mut self, body: Pattern, mut step: Pair, times: usize) {
        let (each, mut start) = (body.len(), [0, 0]);
        if let Some(side) = self.packed {
            (start[side], step[side]) = (self.len() as isize, each as isize);
        }
        if let Some((first, spacing)) = body.only_run() {
            if each == 1 {
                return self.push(first, step, times);
            } else if advance([0, 0], each as isize, spacing) == step {
                return self.push(first, spacing, each * times);
            }
        }
        let is_flat = body.pieces.iter().all(|piece| matches!(piece.body, Body::Element));
        let body = if is_flat && each <= MOST_LISTED && each < SHORT_RUN * body.pieces.len() {
            let (periods, mut places) = (LEAST_LISTED.div_ceil(each).min(times) as isize, Vec::new());
            for period in 0..periods {
                body.visit(advance([0, 0], period, step), 0..each, &mut Each(|place| places.push(place)));
            }
            step = advance([0, 0], periods, step);
            Body::Listed(places.into())
        } else {
            Body::Nested(Box::new(body))
        };
        self.pieces.push(Piece { end: self.len() + each * times, start, step, body });
    }

    /// Shows the visitor the elements with these numbers, at places counted from `origin`.
    pub(super) fn visit(&self, origin: Pair, range: Range<usize>, visitor: &mut impl Visitor) {
        let first = if range.start == 0 { 0 } else { self.pieces.partition_point(|piece| piece.end <= range.start) };
        let mut before = first.checked_sub(1).map_or(0, |piece| self.pieces[piece].end);
        for piece in &self.pieces[first..] {
            if before >= range.end {
                break;
            }
            let wanted = range.start.saturating_sub(before)..range.end.min(piece.end) - before;
            let start = advance(origin, 1, piece.start);
            let at = |pass: usize| advance(start, pass as isize, piece.step);
            match &piece.body {
                Body::Element => visitor.run(at(wanted.start), piece.step, wanted.len()),
                Body::Listed(places) => {
                    passes(wanted, places.len(), |pass, part| visitor.list(at(pass), &places[part]))
                }
                Body::Nested(body) => match &body.pieces[..] {
                    // The usual case, a block in each period, takes no call for each.
                    [Piece { end, start, step, body: Body::Element }] => passes(wanted, *end, |pass, part| {
                        visitor.run(
                            advance(advance(at(pass), 1, *start), part.start as isize, *step),
                            *step,
                            part.len(),
                        )
                    }),
                    _ => passes(wanted, body.len(), |pass, part| body.visit(at(pass), part, visitor)),
                },
            }
            before = piece.end;
        }
    }
}

/// Cuts a range at the multiples of `each`, and gives every pass's number and its part of `0..each`.
#[inline(always)]
fn passes(range: Range<usize>, each: usize, mut visit: impl FnMut(usize, Range<usize>)) {
    let (mut pass, mut start, mut left) = (range.start / each, range.start % each, range.len());
    while left > 0 {
        let end = each.min(start + left);
        visit(pass, start..end);
        (pass, start, left) = (pass + 1, 0, left - (end - start));
    }
}
