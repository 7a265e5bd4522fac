//! Times operations from a common start until the slowest rank is done.
//!
//! All ranks make the same calls here and get the same answers, so they take the same decisions.

use anyhow::Result;
use muster::{Group, Kind, Reduction};
use muster_schedule::Algorithm;

use super::{clock::Clock, subgroup::Subgroup};
use crate::bench::case::Case;

/// Clocks drift apart by some microseconds in so many seconds.
const SETTING_LASTS: f64 = 3.0;
/// Runs follow a timetable of up to this many seconds, with no message between them to disturb one.
const TIMETABLE: f64 = 0.03;
/// A run's slot in it has room for this many times its expected time...
const SLACK: f64 = 1.5;
/// ...and for a rank to fall asleep and wake up.
const PAUSE: f64 = 300e-6;

/// One call to time.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    pub(super) subgroup: &'a Subgroup,
    pub(super) kind: Kind,
    /// The bytes in a rank's larger buffer.
    pub(super) size: u64,
    /// With none, the daemons choose.
    pub(super) algorithm: Option<&'static Algorithm>,
    /// The seconds that it is likely to take.
    pub(super) expected: f64,
}

pub(super) struct Stopwatch {
    world: Group,
    clock: Clock,
    set_at: f64,
    /// When the last rank came to the last meeting.
    now: f64,
    /// How long after that this rank left it.
    own_lag: f64,
    /// The slowest rank's lag in recent meetings.
    lags: [f64; 5],
    input: Vec<f32>,
    output: Vec<f32>,
}

impl Stopwatch {
    pub(super) fn new(world: Group) -> Result<Stopwatch> {
        let (clock, input, output) = (Clock::new(&world)?, Vec::new(), Vec::new());
        let mut watch = Stopwatch { world, clock, set_at: 0.0, now: 0.0, own_lag: 0.0, lags: [0.0; 5], input, output };
        for _ in 0..=watch.lags.len() {
            watch.meet(Vec::new())?;
        }
        Ok(watch)
    }

    /// The seconds since it was made, as of the last timing.
    pub(super) fn now(&self) -> f64 {
        self.now
    }

    /// The seconds that a timing of its own takes, beyond its run.
    pub(super) fn overhead(&self) -> f64 {
        2.0 * self.lead()
    }

    /// How long after a meeting every rank will be ready to start.
    fn lead(&self) -> f64 {
        let mut lags = self.lags;
        lags.sort_by(f64::total_cmp);
        SLACK * lags[lags.len() / 2] + PAUSE
    }

    /// Each figure's maximum over the ranks.
    fn meet(&mut self, mut figures: Vec<f64>) -> Result<Vec<f64>> {
        let count = figures.len();
        figures.extend([self.own_lag, self.clock.now()]);
        self.world.allreduce(&mut figures, Reduction::Max)?;
        self.lags.rotate_right(1);
        (self.lags[0], self.now) = (figures[count], figures[count + 1]);
        self.own_lag = self.clock.now() - self.now;
        figures.truncate(count);
        Ok(figures)
    }

    /// Each run's seconds. One that takes much longer than expected spoils the figure of the next.
    pub(super) fn time(&mut self, runs: &[Run]) -> Result<Vec<f64>> {
        if self.now > self.set_at + SETTING_LASTS {
            self.clock.set(&self.world)?;
            self.set_at = self.now;
        }
        let case = |run: &Run| {
            Some(run.subgroup.group.as_ref()?).map(|group| Case::new(run.kind, run.size, group.rank(), group.size()))
        };
        let cases: Vec<Option<Case>> = runs.iter().map(case).collect();
        for case in cases.iter().flatten() {
            self.input.resize(self.input.len().max(case.input), 1.0);
            self.output.resize(self.output.len().max(case.output), 1.0);
        }
        self.meet(Vec::new())?;

        let (mut times, mut left) = (Vec::new(), runs.iter().zip(&cases).peekable());
        while left.peek().is_some() {
            let (first, mut own) = (self.now + self.lead(), Vec::new());
            let (mut start, mut end) = (first, first);
            while let Some((run, case)) = left.next_if(|_| start < first + TIMETABLE) {
                own.push(self.call(run, case.as_ref(), start)?);
                (end, start) = (start + run.expected, start + SLACK * run.expected + PAUSE);
            }
            // A rank that is done early must not take a link or a core from the others.
            self.clock.sleep_until(end);
            times.extend(self.meet(own)?);
        }
        Ok(times)
    }

    fn call(&mut self, run: &Run, case: Option<&Case>, start: f64) -> Result<f64> {
        let (Some(group), Some(case)) = (&run.subgroup.group, case) else { return Ok(0.0) };
        group.force(run.algorithm.map_or(0, |algorithm| algorithm.id));
        self.clock.sleep_until(start);
        case.call(group, &mut self.output[..case.output], &mut self.input[..case.input])?;
        let seconds = self.clock.now() - start;
        group.force(0);
        Ok(seconds)
    }
}
