//! Runs a rank's routes as rounds of alltoallv, packing straight into shared memory.
//!
//! Each round carries the same fraction of every message, so a plan's memory is bounded whatever the
//! array's size. In the first, every rank also sends every other its fingerprint. Nothing is unpacked, and
//! no second round starts, until all of those agree.

use std::{fmt, ops::Range};

use muster_api::{Call, Dtype, Error, ErrorKind, Kind, Result, Side};

use super::{
    Distribution,
    fingerprint::Fingerprint,
    pattern::{SOURCE, TARGET},
    routes::Routes,
};
use crate::{
    api::{buffer::ArenaBuffer, group::Group},
    wait::Idle,
};

/// What a rank moves in a round on one node, where the copies should stay in cache...
const LOCAL_ROUND: usize = 1 << 20;
/// ...and across nodes, where each round ends with links running empty.
const ROUND: usize = 8 << 20;
/// In a large group a round grows, so that messages may keep this length.
const MESSAGE: usize = 128 << 10;
/// Messages take turns at so much of the array, since finely dealt ones share its cache lines...
const TILE: usize = 128 << 10;
/// ...but each takes about this much at a time.
const LEAST_SHARE: usize = 4 << 10;
const CACHE_LINE: usize = 64;

/// A [`Plan`](super::Plan) for elements of any size in raw memory, for bindings to other languages.
pub struct RawPlan {
    group: Group,
    routes: Routes,
    dtype: Dtype,
    element: usize,
    fingerprint: Fingerprint,
    rounds: usize,
    /// Whether the daemon runs one round while this rank unpacks the last and packs the next.
    overlaps: bool,
    /// For what it sends, and for what it receives.
    stages: [Stage; 2],
}

/// Shared memory with a place for each rank's message, and for a fingerprint just before it.
struct Stage {
    /// Rounds take these in turn.
    buffers: Vec<ArenaBuffer<u8>>,
    places: Vec<usize>,
    /// Of the latest round, in bytes.
    counts: Vec<u64>,
    displacements: Vec<u64>,
}

impl Stage {
    fn new(group: &Group, lengths: impl Iterator<Item = (usize, usize)>, buffers: usize) -> Result<Stage> {
        let (mut places, mut len) = (vec![0; group.size()], 0);
        lengths.for_each(|(peer, bytes)| places[peer] = bytes);
        for place in &mut places {
            (*place, len) = (len + CACHE_LINE, len + CACHE_LINE + place.next_multiple_of(CACHE_LINE));
        }
        let buffers = (0..buffers).map(|_| group.alloc(len)).collect::<Result<_>>()?;
        Ok(Stage { buffers, places, counts: vec![0; group.size()], displacements: vec![0; group.size()] })
    }

    fn buffer(&self, round: usize) -> &ArenaBuffer<u8> {
        &self.buffers[round % self.buffers.len()]
    }

    /// Where a rank's fingerprint lies in the first buffer.
    fn fingerprint(&self, peer: usize) -> Range<usize> {
        self.places[peer] - Fingerprint::LEN..self.places[peer]
    }
}

/// Part `number` of `parts` nearly equal ones.
fn fraction(whole: Range<usize>, number: usize, parts: usize) -> Range<usize> {
    let cut = |number: usize| whole.start + (whole.len() as u128 * number as u128 / parts as u128) as usize;
    if parts == 1 { whole } else { cut(number)..cut(number + 1) }
}

impl RawPlan {
    /// As [`Plan::new`](super::Plan::new), for elements of `element_size` bytes. The ranks must agree
    /// on that and on `dtype`, which is [`Dtype::U8`] for elements that have none.
    pub fn new(
        group: &Group,
        to: &Distribution,
        from: &Distribution,
        dtype: Dtype,
        element_size: usize,
    ) -> Result<RawPlan> {
        let grids = [from.checked("source")?, to.checked("target")?];
        let routes = Routes::new(&grids, element_size, group.rank(), group.size())?;
        let is_local = group.nodes().windows(2).all(|pair| pair[0] == pair[1]);
        let round = if is_local { LOCAL_ROUND } else { ROUND }.max(MESSAGE * group.size());
        let rounds = routes.most_bytes.div_ceil(round.max(element_size)).max(1);
        // On one node a blocking call does the copying itself, which beats handing it to the daemon.
        let overlaps = rounds > 1 && !is_local;
        let stage = |side: usize| {
            let messages = routes.messages[side].iter();
            let lengths = messages.map(|(peer, message)| (*peer, message.len().div_ceil(rounds) * element_size));
            Stage::new(group, lengths, 1 + usize::from(overlaps))
        };
        let mut stages = [stage(SOURCE)?, stage(TARGET)?];
        let fingerprint = Fingerprint::new(&grids, dtype, element_size, rounds);
        for peer in 0..group.size() {
            let place = stages[SOURCE].fingerprint(peer);
            stages[SOURCE].buffers[0][place].copy_from_slice(fingerprint.bytes());
        }
        Ok(RawPlan {
            group: group.clone(),
            routes,
            dtype,
            element: element_size,
            fingerprint,
            rounds,
            overlaps,
            stages,
        })
    }

    /// The fewest elements that this rank's input may have. Padding after its last element is not needed.
    pub fn input_len(&self) -> usize {
        self.routes.shares[SOURCE].len
    }

    /// The same for its output.
    pub fn output_len(&self) -> usize {
        self.routes.shares[TARGET].len
    }

    /// As [`Plan::run`](super::Plan::run). The buffers may overlap, at the cost of a copy of the input.
    /// If `idle` stops the wait, the group is aborted.
    ///
    /// # Safety
    /// The input is readable and the output writable until this returns. An empty one may be null.
    pub unsafe fn run(&mut self, output: *mut [u8], input: *const [u8], idle: Idle) -> Result<()> {
        let needed = |name: &str, elements: usize, len: usize| {
            let (size, held) = (self.element, len / self.element);
            let reason =
                || format!("the buffer is too short: {held} elements where this rank's share takes {elements}");
            if held < elements {
                self.group.count_refusal();
                return Err(Error::invalid(name, reason()));
            }
            Ok(elements * size)
        };
        let read = needed("input", self.input_len(), input.len())?;
        let written = needed("output", self.output_len(), output.len())?;
        // A forked child must not pack into the memory that it shares with its parent.
        self.group.alloc::<u8>(0)?;
        let (output, mut input, mut saved) = (output.cast::<u8>(), input.cast::<u8>(), Vec::<u8>::new());
        if input.addr().max(output.addr()) < (input.addr() + read).min(output.addr() + written) {
            saved.try_reserve_exact(read).map_err(|cause| Error::system("copy the input", cause))?;
            // SAFETY: the input has `read` bytes, and so has the room just reserved.
            unsafe { input.copy_to_nonoverlapping(saved.as_mut_ptr(), read) };
            input = saved.as_ptr();
        }
        // SAFETY: both hold their shares, and they are apart.
        unsafe { self.run_rounds(output, input, idle) }.map_err(|error| match error.kind() {
            ErrorKind::Mismatch => error.context("all ranks must describe a redistribution alike"),
            _ => error.context("redistribution"),
        })
    }

    /// # Safety
    /// The input and the output hold this rank's shares, and do not overlap.
    unsafe fn run_rounds(&mut self, output: *mut u8, input: *const u8, mut idle: Idle) -> Result<()> {
        // SAFETY: the caller's promise. The daemon uses a round's buffers only from its post to the
        // end of its wait, and meanwhile this touches only the other pair.
        unsafe {
            self.copy(SOURCE, 0, input.cast_mut());
            for round in 0..self.rounds {
                self.count(round);
                let (call, is_last) = (self.call(round), round + 1 == self.rounds);
                if self.overlaps {
                    let mut pending = self.group.post(&call)?;
                    if round > 0 {
                        self.deliver(round - 1, output, input);
                    }
                    if !is_last {
                        self.copy(SOURCE, round + 1, input.cast_mut());
                    }
                    if pending.wait_with(lend(&mut idle), None)?.is_none() {
                        // The buffers are free again only when the operation has ended.
                        let _ = (self.group.abort(), pending.wait());
                        return Err(Error::new(ErrorKind::Aborted, "this rank gave up waiting"));
                    }
                } else {
                    self.group.run(&call, lend(&mut idle))?;
                }
                if round == 0 {
                    self.compare()?;
                }
                if !self.overlaps || is_last {
                    self.deliver(round, output, input);
                }
                if !self.overlaps && !is_last {
                    self.copy(SOURCE, round + 1, input.cast_mut());
                }
            }
        }
        Ok(())
    }

    /// Sets the counts and displacements of a round.
    fn count(&mut self, round: usize) {
        let extra = if round == 0 { Fingerprint::LEN } else { 0 };
        for (stage, messages) in self.stages.iter_mut().zip(&self.routes.messages) {
            stage.counts.fill(extra as u64);
            for (peer, message) in messages {
                stage.counts[*peer] += (fraction(0..message.len(), round, self.rounds).len() * self.element) as u64;
            }
            stage
                .displacements
                .iter_mut()
                .zip(&stage.places)
                .for_each(|(start, place)| *start = (place - extra) as u64);
        }
    }

    fn call(&self, round: usize) -> Call<'_> {
        let [input, output] = self.stages.each_ref().map(|stage| {
            let whole = Side::new(stage.buffer(round).as_raw(), stage.buffer(round).len());
            Side { counts: &stage.counts, displacements: &stage.displacements, ..whole }
        });
        let mut call = Call::new(Kind::Alltoallv, Dtype::U8, 0);
        (call.input, call.output) = (input, output);
        call
    }

    fn compare(&self) -> Result<()> {
        let (stage, rank) = (&self.stages[TARGET], self.group.rank());
        (0..self.group.size())
            .try_for_each(|peer| self.fingerprint.check(rank, peer, &stage.buffers[0][stage.fingerprint(peer)]))
    }

    /// Unpacks a round, and copies the same fraction of what this rank keeps.
    ///
    /// # Safety
    /// As for [`RawPlan::run_rounds`], and the round has ended.
    unsafe fn deliver(&mut self, round: usize, output: *mut u8, input: *const u8) {
        if self.dtype == Dtype::Bool {
            // A peer in another language may have put any byte in a bool.
            let buffers = &mut self.stages[TARGET].buffers;
            let current = round % buffers.len();
            buffers[current].iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        // SAFETY: the caller's promise, and the places of what is kept lie in the two shares.
        unsafe {
            self.copy(TARGET, round, output);
            if let Some(kept) = &self.routes.kept {
                kept.copy(input, output, fraction(0..kept.len(), round, self.rounds));
            }
        }
    }

    /// Packs a round from the source's share, or unpacks it into the target's.
    ///
    /// # Safety
    /// `share` holds this rank's share of that side, and the daemon is not using the round's buffer.
    unsafe fn copy(&self, side: usize, round: usize, share: *mut u8) {
        let (stage, messages) = (&self.stages[side], &self.routes.messages[side]);
        let buffer = stage.buffer(round);
        // A transposition needs many lines at once.
        let transposes = messages.iter().any(|(_, message)| message.transposes());
        let tiles = if transposes { 1 } else { buffer.len().div_ceil(TILE.max(LEAST_SHARE * messages.len())) };
        for tile in 0..tiles {
            for (peer, message) in messages {
                let range = fraction(0..message.len(), round, self.rounds);
                // Where the whole message would start, for this round's part to start at its place.
                let packed = buffer.as_raw().wrapping_add(stage.places[*peer]).wrapping_sub(range.start * self.element);
                let (source, target) = if side == SOURCE { (share, packed) } else { (packed, share) };
                // SAFETY: a pattern's places lie in the share, and a place in the stage holds any round's part.
                unsafe { message.copy(source, target, fraction(range, tile, tiles)) };
            }
        }
    }
}

fn lend<'a>(idle: &'a mut Idle) -> Idle<'a> {
    idle.as_mut().map(|idle| &mut **idle as _)
}

impl fmt::Debug for RawPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawPlan").field("group", &self.group).field("rounds", &self.rounds).finish_non_exhaustive()
    }
}
