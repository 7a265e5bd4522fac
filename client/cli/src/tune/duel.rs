//! Whether a run is faster than the default beyond the noise. It is timed afresh, since a race flatters its winner.

use anyhow::Result;

use super::stopwatch::{Run, Stopwatch};

/// A smaller gain may be gone on another day, and is not worth a rule.
const LEAST_GAIN: f64 = 1.03;
/// The pairs of timings: the fewest that can show a gain, those that are made if there is time, and the most.
pub(super) const FEWEST_PAIRS: usize = 3;
const USUAL_PAIRS: usize = 6;
const MOST_PAIRS: usize = 31;

/// Times the two in turn, until `until` unless that leaves too few timings. Returns how many times as fast as the
/// default the challenger is, if it is surely faster.
pub(super) fn duel(watch: &mut Stopwatch, challenger: Run, default: Run, until: f64) -> Result<Option<f64>> {
    let mut logarithms = Vec::new();
    loop {
        let (before, first) = (watch.now(), logarithms.len() % 2);
        let times = watch.time(&if first == 0 { [challenger, default] } else { [default, challenger] })?;
        logarithms.push((times[1 - first] / times[first]).ln());
        let (pairs, (gain, is_sure)) = (logarithms.len(), judge(&logarithms));
        let is_last = pairs == MOST_PAIRS || 2.0 * watch.now() - before > until;
        if pairs >= FEWEST_PAIRS && (is_last || gain < LEAST_GAIN || is_sure && pairs >= USUAL_PAIRS) {
            return Ok(is_sure.then_some(gain));
        }
    }
}

/// Takes the logarithms of some gains. Returns their geometric mean, and whether Student's test finds it above
/// [`LEAST_GAIN`] with 99% confidence.
fn judge(logarithms: &[f64]) -> (f64, bool) {
    let count = logarithms.len() as f64;
    let mean = logarithms.iter().sum::<f64>() / count;
    let variance = logarithms.iter().map(|one| (one - mean).powi(2)).sum::<f64>() / (count - 1.0);
    // A little above the table's value, from three timings on.
    let t = 2.4 + 5.0 / (count - 2.0);
    (mean.exp(), logarithms.len() >= FEWEST_PAIRS && mean - t * (variance / count).sqrt() > LEAST_GAIN.ln())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gain_counts_only_beyond_its_noise() {
        let is_sure = |gains: &[f64]| judge(&gains.iter().map(|gain| gain.ln()).collect::<Vec<_>>()).1;
        assert!(is_sure(&[2.0, 2.1, 1.9]) && is_sure(&[1.1, 1.3, 1.2, 1.15, 1.25, 1.2]));
        assert!(!is_sure(&[2.0, 2.0]) && !is_sure(&[1.02; 20]) && !is_sure(&[1.0, 0.95, 9.0, 1.05, 1.1, 1.0]));
    }
}
