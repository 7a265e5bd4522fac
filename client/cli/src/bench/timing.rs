//! Times a case with no shared clock, on cores that ranks and daemons may have to share.

use std::{
    ops::DerefMut,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use muster::{Group, Reduction};
use serde::Serialize;

use super::{args::Args, case::Case, pattern::Pattern};
use crate::words;

/// How the numbers come about, for the report.
pub(super) const METHOD: &str = "Median of rounds, each from a barrier to the slowest rank's end, over its batch of \
                                 back-to-back calls; send is half a round trip; bandwidth is size/time.";

/// The seconds after which a case starts no more rounds, so that the default run is short.
const BUDGET: f64 = 0.2;
/// The fewest that have a median which one slow round cannot move.
const MIN_ROUNDS: usize = 3;
const MAX_ROUNDS: usize = 100;
/// A batch this long hides that ranks leave a barrier at slightly different times.
const BATCH_SECONDS: f64 = 0.02;
const MAX_BATCH: u64 = 256;
/// Each call of a batch has buffers of its own, and together they should stay in cache.
const BATCH_BYTES: u64 = 256 << 10;

/// What one row of a sweep was timed with.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Setting {
    pub(super) compute_seconds: f64,
    /// In bytes; absent for the ordinary call.
    pub(super) increment: Option<u64>,
    /// Whether it is the cost model's increment.
    pub(super) chosen: bool,
}

pub(super) struct Timing {
    /// Each round's seconds for one operation, least first.
    pub(super) rounds: Vec<f64>,
    /// The calls in a round.
    pub(super) batch: usize,
    /// Present in a sweep of increments.
    pub(super) setting: Option<Setting>,
}

impl Timing {
    pub(super) fn median(&self) -> f64 {
        let count = self.rounds.len();
        self.rounds[(count - 1) / 2].midpoint(self.rounds[count / 2])
    }
}

type Memory = Box<dyn DerefMut<Target = [f32]>>;

pub(super) fn zeros(len: usize) -> Result<Vec<f32>> {
    let mut memory = Vec::new();
    memory.try_reserve_exact(len).with_context(|| format!("cannot allocate {}", words::size(4 * len as u64)))?;
    memory.resize(len, 0.0);
    Ok(memory)
}

/// All ranks call this, and get the same answer. `stamp` numbers the rounds of the whole run.
pub(super) fn measure(world: &Group, case: &Case, args: &Args, stamp: &mut u32) -> Result<Timing> {
    let slots = (BATCH_BYTES / case.bytes.max(1)).clamp(1, MAX_BATCH) as usize;
    let allocate =
        |len| -> Result<Memory> { Ok(if args.arena { Box::new(world.alloc(len)?) } else { Box::new(zeros(len)?) }) };
    let (mut input, mut output) = (allocate(slots * case.input)?, allocate(slots * case.output)?);
    let mut run = |batch| {
        *stamp = stamp.wrapping_add(1);
        round(world, case, &mut output, &mut input, batch, *stamp)
    };

    // The first round opens links and touches memory, so it says nothing about the others.
    run(1)?;
    let mut batch = 1;
    if slots > 1 {
        batch = ((BATCH_SECONDS / run(1)?.timed) as usize).clamp(1, slots);
        run(batch)?;
    }

    let times = repeat(args.rounds, || run(batch))?.iter().map(|timed| timed / (batch * case.legs()) as f64).collect();
    Ok(Timing { rounds: times, batch, setting: None })
}

/// The timed seconds of that many rounds, or of as many as fit the budget, least first.
pub(super) fn repeat(rounds: Option<u32>, mut run: impl FnMut() -> Result<Round>) -> Result<Vec<f64>> {
    let (mut times, mut spent) = (Vec::new(), 0.0);
    let wants_more = |done: usize, spent: f64| match rounds {
        Some(rounds) => done < rounds as usize,
        None => done < MIN_ROUNDS || done < MAX_ROUNDS && spent < BUDGET,
    };
    while wants_more(times.len(), spent) {
        let Round { timed, whole } = run()?;
        times.push(timed);
        spent += whole;
    }
    times.sort_by(f64::total_cmp);
    Ok(times)
}

/// The slowest rank's seconds.
pub(super) struct Round {
    timed: f64,
    /// With filling, checking and barriers.
    whole: f64,
}

impl Round {
    /// Times `work`, which all ranks start together.
    pub(super) fn time<T>(world: &Group, work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
        // Ranks that fell asleep in the first barrier leave it late. They leave the second together.
        world.barrier()?;
        world.barrier()?;
        let start = Instant::now();
        let (outcome, timed) = (work()?, start.elapsed());
        // Checking would take a core from a rank that is still being timed.
        world.barrier()?;
        Ok((outcome, timed))
    }

    pub(super) fn slowest(world: &Group, timed: Duration, begun: Instant) -> Result<Round> {
        let mut seconds = [timed.as_secs_f64(), begun.elapsed().as_secs_f64()];
        world.allreduce(&mut seconds, Reduction::Max)?;
        Ok(Round { timed: seconds[0], whole: seconds[1] })
    }
}

fn round(world: &Group, case: &Case, output: &mut [f32], input: &mut [f32], batch: usize, stamp: u32) -> Result<Round> {
    let pattern = |slot| Pattern::new(world.size(), stamp, slot);
    let (inputs, outputs) =
        (|slot| slot * case.input..(slot + 1) * case.input, |slot| slot * case.output..(slot + 1) * case.output);
    let begun = Instant::now();
    for slot in 0..batch {
        pattern(slot).fill(&mut input[inputs(slot)], world.rank());
    }
    let call = |slot| case.call(world, &mut output[outputs(slot)], &mut input[inputs(slot)]);
    let ((), timed) = Round::time(world, || Ok((0..batch).try_for_each(call)?))?;
    for slot in 0..batch {
        case.check(pattern(slot), &output[outputs(slot)])?;
    }
    Round::slowest(world, timed, begun)
}
