//! Times several runs in turn, again and again, so that a change in the load hits them all alike.

use anyhow::Result;

use super::stopwatch::{Run, Stopwatch};

const MOST_PASSES: usize = 31;
/// Three passes are enough once a race has taken so many seconds.
const AMPLE: f64 = 1.5;
/// In a shorter run's first timing, opening links and making plans may be most of the time.
const LONG_RUN: f64 = 0.01;
/// After n passes, a run that is this share over n behind the leader is given up.
const HOPELESS: f64 = 0.8;

/// A run and its timings.
pub(super) struct Candidate<'a> {
    pub(super) run: Run<'a>,
    /// Least first.
    times: Vec<f64>,
    pub(super) given_up: bool,
}

impl Candidate<'_> {
    /// The median. Of two timings it is the better, since the first may have been a cold one.
    pub(super) fn seconds(&self) -> f64 {
        self.times[(self.times.len() - 1) / 2]
    }

    fn add(&mut self, seconds: f64) {
        self.times.insert(self.times.partition_point(|&other| other < seconds), seconds);
        self.run.expected = self.seconds();
    }
}

/// Times every run at least twice, and more often while that ends before `until`.
pub(super) fn compare<'a>(watch: &mut Stopwatch, runs: &[Run<'a>], until: f64) -> Result<Vec<f64>> {
    Ok(passes(watch, runs, until, false)?.iter().map(Candidate::seconds).collect())
}

/// Looks for the fastest of `runs`, of which the first two are the most promising and always take part.
pub(super) fn race<'a>(watch: &mut Stopwatch, runs: &[Run<'a>], until: f64) -> Result<Vec<Candidate<'a>>> {
    passes(watch, runs, until, true)
}

fn passes<'a>(watch: &mut Stopwatch, runs: &[Run<'a>], until: f64, racing: bool) -> Result<Vec<Candidate<'a>>> {
    let (began, mut candidates) = (watch.now(), Vec::<Candidate>::new());
    // One by one, since nobody knows yet how long they take.
    for &run in runs {
        let second_pass: f64 = candidates.iter().map(Candidate::seconds).sum();
        if racing && candidates.len() >= 2 && watch.now() + 2.0 * run.expected + second_pass > until {
            continue;
        }
        let mut candidate = Candidate { run, times: Vec::new(), given_up: false };
        candidate.add(watch.time(&[run])?[0]);
        candidates.push(candidate);
    }
    let mut overhead = 0.0;
    for pass in 1..MOST_PASSES {
        if racing {
            give_up(&mut candidates, pass);
        }
        let mut live: Vec<&mut Candidate> = candidates.iter_mut().filter(|candidate| !candidate.given_up).collect();
        let (before, length) = (watch.now(), live.iter().map(|candidate| candidate.seconds()).sum::<f64>());
        let enough = before + length + overhead > until || pass >= 3 && before > began + AMPLE;
        if racing && live.len() == 1 || pass >= 2 && enough {
            break;
        }
        // What a run leaves behind in queues and caches falls on another each time.
        let shift = pass % live.len();
        live.rotate_left(shift);
        if pass % 2 == 1 {
            live.reverse();
        }
        let times = watch.time(&live.iter().map(|candidate| candidate.run).collect::<Vec<_>>())?;
        overhead = watch.now() - before - times.iter().sum::<f64>();
        live.into_iter().zip(times).for_each(|(candidate, seconds)| candidate.add(seconds));
    }
    Ok(candidates)
}

fn give_up(candidates: &mut [Candidate], passes: usize) {
    let live = candidates.iter().filter(|candidate| !candidate.given_up);
    let best = live.map(Candidate::seconds).fold(f64::INFINITY, f64::min);
    // The very first timing also paid for touching fresh memory.
    let spared = if passes > 1 {
        0
    } else if best > LONG_RUN {
        1
    } else {
        candidates.len()
    };
    for candidate in &mut candidates[spared..] {
        candidate.given_up |= candidate.times[candidate.times.len() / 4] > best * (1.0 + HOPELESS / passes as f64);
    }
}
