//! Whether a run is faster than the default beyond the noise. It is timed afresh, since a race flatters its winner.

use std::ops::ControlFlow;

use anyhow::Result;

use super::stopwatch::{Run, Stopwatch};

/// A smaller gain may be gone on another day, and is not worth a rule.
const LEAST_GAIN: f64 = 1.03;
/// The pairs of timings: the fewest that can show a gain, those that are made if there is time, and the most.
pub(super) const FEWEST_PAIRS: usize = 3;
const USUAL_PAIRS: usize = 6;
const MOST_PAIRS: usize = 63;
/// The standard deviations by which a gain is sure. Chance gives so many once in 10,000 tests, and tuning has
/// hundreds of duels, each of which is tested after every pair.
const SURE: f64 = 3.7;
/// Chance gives so many once in 100. Such a gain is worth the usual pairs even if they take longer than was planned.
const LIKELY: f64 = 2.3;

/// Times the two in turn, until `until` unless that leaves too few timings, or until `latest` for a likely gain.
/// Returns how many times as fast as the default the challenger is, if it is surely faster.
pub(super) fn duel(
    watch: &mut Stopwatch,
    challenger: Run,
    default: Run,
    until: f64,
    latest: f64,
) -> Result<Option<f64>> {
    let (runs, mut logarithms) = ([challenger, default], Vec::new());
    loop {
        let (before, first, mut times) = (watch.now(), logarithms.len() % 2, [0.0; 2]);
        // One by one: in a timetable, a challenger that is slower than in the race would delay the default.
        for index in [first, 1 - first] {
            times[index] = watch.time(&[runs[index]])?[0];
        }
        logarithms.push((times[1] / times[0]).ln());
        let next_ends = 2.0 * watch.now() - before;
        if let ControlFlow::Break(gain) = judge(&logarithms, next_ends > until, next_ends > latest) {
            return Ok(gain);
        }
    }
}

/// Takes the logarithms of the gains so far. Ends the duel with their geometric mean if that is surely above
/// [`LEAST_GAIN`], or with nothing, or asks for another pair.
fn judge(logarithms: &[f64], is_late: bool, is_too_late: bool) -> ControlFlow<Option<f64>> {
    let (pairs, count) = (logarithms.len(), logarithms.len() as f64);
    if pairs < FEWEST_PAIRS {
        return ControlFlow::Continue(());
    }
    let mean = logarithms.iter().sum::<f64>() / count;
    if mean <= LEAST_GAIN.ln() {
        return ControlFlow::Break(None);
    }
    let variance = logarithms.iter().map(|one| (one - mean).powi(2)).sum::<f64>() / (count - 1.0);
    let t = (mean - LEAST_GAIN.ln()) / (variance / count).sqrt();
    // Student's t as a normal deviate, a little too low.
    let deviations = ((count - 1.5) * (t * t / (count - 1.0)).ln_1p()).sqrt();

    let may_run_over = (LIKELY..SURE).contains(&deviations) && pairs < USUAL_PAIRS && !is_too_late;
    let is_sure = deviations >= SURE;
    if pairs == MOST_PAIRS || is_late && !may_run_over || is_sure && pairs >= USUAL_PAIRS {
        return ControlFlow::Break(is_sure.then(|| mean.exp()));
    }
    ControlFlow::Continue(())
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    /// Whether these gains make a rule, if the planned time ends after so many `pairs`.
    fn wins(gains: impl IntoIterator<Item = f64>, pairs: usize) -> bool {
        let mut logarithms = Vec::new();
        let verdict = gains.into_iter().find_map(|gain| {
            logarithms.push(gain.ln());
            judge(&logarithms, logarithms.len() >= pairs, false).break_value()
        });
        verdict.flatten().is_some()
    }

    #[test]
    fn a_gain_counts_only_beyond_its_noise() {
        let is_sure = |gains: &[f64]| wins(gains.iter().copied().cycle(), gains.len());
        assert!(is_sure(&[2.0, 2.1, 1.9]) && is_sure(&[1.1, 1.3, 1.2, 1.15, 1.25, 1.2].repeat(2)));
        assert!(!wins([2.0, 2.0], 2) && !is_sure(&[1.02; 20]) && !is_sure(&[1.0, 0.95, 9.0, 1.05, 1.1, 1.0]));
    }

    #[test]
    fn noise_alone_hardly_ever_wins_and_a_real_gain_mostly_does() {
        let mut rng = StdRng::seed_from_u64(0);
        let mut won = |gain: f64, duels: usize| {
            // Each timing is up to twice as long as it need be.
            let mut pair = || gain * rng.random_range(1.0..2.0) / rng.random_range(1.0..2.0);
            (0..duels).filter(|_| wins(std::iter::repeat_with(&mut pair), MOST_PAIRS)).count()
        };
        let (by_chance, by_merit) = (won(1.0, 10_000), won(1.5, 100));
        assert!(by_chance <= 15 && by_merit >= 90, "{by_chance} of 10,000 and {by_merit} of 100");
    }
}
