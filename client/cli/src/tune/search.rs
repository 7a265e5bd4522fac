//! Finds the fastest algorithm for each operation and size in one group, as far as the time allows.

use std::iter;

use anyhow::Result;
use muster::Kind;
use muster_schedule::{
    Algorithm, Choice, candidates, price,
    profile::{Tuned, measured_call},
};

use super::{
    duel::{FEWEST_PAIRS, duel},
    progress::Progress,
    race::{Candidate, race},
    rules::{Point, rules},
    stopwatch::{Run, Stopwatch},
    subgroup::Subgroup,
};
use crate::{bench::case::Case, words};

/// Small sizes go first, so a budget that runs out leaves those for which the cost model is surest.
pub(super) const SIZES: [u64; 9] = [8, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20];
/// The cost model is not so many times wrong about one algorithm against another.
const UNPROMISING: f64 = 4.0;
/// No more candidates are timed than leaves time for so many passes.
const PASSES: f64 = 4.0;
/// The race's share of a case's time. The duel with the default has the rest.
const RACE: f64 = 0.6;
/// A shorter lead may be noise, and does not change the algorithm from one size to the next.
const LEAD: f64 = 1.02;

/// One operation's results so far.
struct Series {
    kind: Kind,
    points: Vec<Point>,
    /// The last winner's seconds, and the cost model's for it.
    last: Option<(f64, f64)>,
    out_of_time: bool,
}

impl Series {
    /// Whether it has a timing to make at the nth size.
    fn wants(&self, nth: usize) -> bool {
        !self.out_of_time && (nth == 0 || self.kind != Kind::Barrier)
    }

    /// The model's seconds, corrected by how wrong it was at the last size.
    fn expected(&self, choice: &Choice) -> f64 {
        self.last.map_or(choice.seconds, |(seconds, predicted)| {
            // What a short run has over the model is mostly a constant.
            (choice.seconds * seconds / predicted).min(4.0 * choice.seconds + seconds)
        })
    }

    /// The model's favourite, the best two of the last size, and then the others in the model's order.
    fn promising(&self, mut choices: Vec<Choice>) -> Vec<Choice> {
        let leaders = self.points.last().map_or(&[][..], |point| &point.leads[..point.leads.len().min(2)]);
        let place = |choice: &Choice| leaders.iter().position(|&(leader, _)| leader == choice.algorithm);
        let (limit, second) = (UNPROMISING * choices[0].seconds, choices[1].algorithm);
        choices.retain(|choice| choice.seconds <= limit || choice.algorithm == second || place(choice) == Some(0));
        choices[1..].sort_by_key(|choice| place(choice).unwrap_or(usize::MAX));
        choices
    }

    /// Times the promising algorithms at one size in about `share` seconds, unless that would take over `most`.
    fn measure(&mut self, watch: &mut Stopwatch, target: &Target, size: u64, share: f64, most: f64) -> Result<()> {
        let (subgroup, kind, ranks) = (&target.subgroup, self.kind, target.subgroup.placement.size());
        let bytes = if kind == Kind::Barrier { u64::MAX } else { Case::new(kind, size, 0, ranks as usize).bytes };
        let call = measured_call(kind, ranks, size);
        let mut choices = candidates(&subgroup.table.model, &call, &subgroup.placement);
        choices.retain(|choice| choice.eligible);
        if choices.len() < 2 || self.points.last().is_some_and(|point| point.bytes >= bytes) {
            return Ok(());
        }
        let (choices, usual) = (self.promising(choices), target.default.table.choose(&call, &subgroup.placement)?);
        let first = self.expected(&choices[0]);
        // Both take part in two passes, and in the duel.
        if (2 + FEWEST_PAIRS) as f64 * 2.0 * first > most {
            self.out_of_time = true;
            return Ok(());
        }
        // Expecting too much would only make the ranks wait.
        let run =
            |subgroup, algorithm, expected: f64| Run { subgroup, kind, size, algorithm, expected: 0.75 * expected };
        let (mut pass, mut runs) = (first, vec![run(&target.default, None, first)]);
        for choice in choices.iter().filter(|choice| (choice.algorithm, choice.slab) != (usual.algorithm, usual.slab)) {
            let expected = self.expected(choice);
            pass += expected + watch.overhead() / PASSES;
            if runs.len() < 3 || PASSES * pass <= RACE * share {
                runs.push(run(subgroup, Some(choice.algorithm), expected));
            }
        }

        let began = watch.now();
        let mut timed = race(watch, &runs, began + RACE * share)?;
        let (default, holder) = (timed[0].run, self.points.last().and_then(|point| point.winner));
        let standing = |candidate: &Candidate| {
            (candidate.given_up, candidate.seconds() * if candidate.run.algorithm == holder { 1.0 } else { LEAD })
        };
        timed.sort_by(|a, b| standing(a).0.cmp(&standing(b).0).then(standing(a).1.total_cmp(&standing(b).1)));
        let best = timed[0].run;
        let predicted = choices.iter().find(|choice| choice.algorithm == best.algorithm.unwrap_or(usual.algorithm));
        self.last = predicted.map(|choice| (best.expected, choice.seconds));

        let gain =
            if best.algorithm.is_some() { duel(watch, best, default, began + share, began + most)? } else { None };
        // The default's algorithm counts too, since at the next size the default may be a worse one.
        let lead = |candidate: &Candidate| {
            (candidate.run.algorithm.unwrap_or(usual.algorithm), default.expected - candidate.seconds())
        };
        let mut leads: Vec<_> = timed.iter().map(lead).collect();
        if let Some(gain) = gain {
            leads[0].1 = best.expected * (gain - 1.0);
        }
        let winner = gain.and(best.algorithm);
        let reach = winner.map_or(u64::MAX, |winner| reach(subgroup, kind, winner, size));
        self.points.push(Point { bytes, reach, winner, leads });
        Ok(())
    }
}

/// The size, a little short, at which an algorithm that is not paced at `size` comes to be.
fn reach(Subgroup { placement, table, .. }: &Subgroup, kind: Kind, algorithm: &Algorithm, size: u64) -> u64 {
    let is_paced = |size| {
        let choice = price(&table.model, &measured_call(kind, placement.size(), size), placement, algorithm);
        choice.is_some_and(|choice| choice.paced)
    };
    let next = |size: u64| size + size.div_ceil(8);
    let mut sizes = iter::successors(Some(size), |&size| Some(next(size))).take_while(|&larger| larger <= 64 * size);
    sizes.find(|&size| is_paced(next(size))).filter(|_| !is_paced(size)).unwrap_or(u64::MAX)
}

/// A group to tune: in a job with the measured costs, and in one with no profile.
pub(super) struct Target {
    pub(super) subgroup: Subgroup,
    pub(super) default: Subgroup,
}

pub(super) fn search(
    watch: &mut Stopwatch,
    target: &Target,
    kinds: &[Kind],
    until: f64,
    progress: &mut Progress,
) -> Result<Vec<Tuned>> {
    let (nodes, ranks) = (target.subgroup.placement.nodes(), target.subgroup.placement.size());
    let new = |&kind| Series { kind, points: Vec::new(), last: None, out_of_time: false };
    let mut all: Vec<Series> = kinds.iter().map(new).collect();
    for (nth, size) in SIZES.into_iter().enumerate() {
        progress.step(format!("{ranks} ranks on {nodes} nodes, {}", words::size(size)));
        for index in 0..all.len() {
            let later: usize = (nth + 1..SIZES.len()).map(|nth| all.iter().filter(|one| one.wants(nth)).count()).sum();
            let (cases, left) = (later + all[index..].iter().filter(|one| one.wants(nth)).count(), until - watch.now());
            if all[index].wants(nth) {
                let share = left / cases as f64;
                // Rather one size well than two badly, so a case may take the shares of some later ones.
                let most = left / all[index..].len() as f64;
                all[index].measure(watch, target, size, share, most)?;
            }
        }
    }
    let measured = all.into_iter().filter(|series| !series.points.is_empty());
    Ok(measured.map(|series| Tuned { kind: series.kind, nodes, ranks, rules: rules(&series.points) }).collect())
}
