//! What a profile gains. It is timed afresh, since the timings that chose the winners flatter them.

use anyhow::Result;
use muster::{Group, Kind};
use muster_schedule::{algorithm, price, profile::measured_call};

use super::{
    progress::Progress,
    race::compare,
    stopwatch::{Run, Stopwatch},
    subgroup::Subgroup,
};
use crate::{output, words};

pub(super) const SIZES: [u64; 4] = [8, 16 << 10, 256 << 10, 4 << 20];

pub(super) struct Gain {
    kind: Kind,
    size: u64,
    algorithm: &'static str,
    tuned: f64,
    default: f64,
    binomial: Option<f64>,
}

/// Takes the ranks twice: in a job with the profile, and in one with none.
pub(super) fn measure(
    watch: &mut Stopwatch,
    tuned: &Group,
    default: &Group,
    kinds: &[Kind],
    until: f64,
    progress: &mut Progress,
) -> Result<Vec<Gain>> {
    let (tuned, default) = (Subgroup::whole(tuned)?, Subgroup::whole(default)?);
    let (table, mut gains) = (&tuned.table, Vec::<Gain>::new());
    let mut cases = kinds.len() * SIZES.len();
    for size in SIZES {
        progress.step(format!("the gain at {}", words::size(size)));
        for &kind in kinds {
            let (call, placement) = (measured_call(kind, tuned.placement.size(), size), &tuned.placement);
            let choice = table.choose(&call, placement)?;
            let binomial = algorithm(kind, "binomial").and_then(|tree| price(&table.model, &call, placement, tree));
            let run = |subgroup, algorithm| Run { subgroup, kind, size, algorithm, expected: 0.0 };
            let mut runs = vec![run(&tuned, None), run(&default, None)];
            runs.extend(binomial.map(|tree| run(&tuned, Some(tree.algorithm))));

            let (left, pass) = (until - watch.now(), 2.0 * choice.seconds + binomial.map_or(0.0, |tree| tree.seconds));
            let fits = gains.is_empty() || 2.0 * pass < left / 2.0;
            if fits && (kind != Kind::Barrier || size == SIZES[0]) {
                let times = compare(watch, &runs, watch.now() + left / cases as f64)?;
                let (algorithm, binomial) = (choice.algorithm.name, times.get(2).copied());
                gains.push(Gain { kind, size, algorithm, tuned: times[0], default: times[1], binomial });
            }
            cases -= 1;
        }
    }
    gains.sort_by_key(|gain| (gain.kind as u8, gain.size));
    Ok(gains)
}

fn geometric_mean(ratios: impl Iterator<Item = f64>) -> Option<f64> {
    let logarithms: Vec<f64> = ratios.map(f64::ln).collect();
    (!logarithms.is_empty()).then(|| (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp())
}

pub(super) fn report(gains: &[Gain]) -> String {
    let times = |ratio: Option<f64>| ratio.map_or("-".into(), |ratio| format!("{ratio:.2}x"));
    let over_default = |gain: &Gain| Some(gain.default / gain.tuned);
    let over_binomial = |gain: &Gain| Some(gain.binomial? / gain.tuned);
    let rows = gains.iter().map(|gain| {
        let size = if gain.kind == Kind::Barrier { "-".into() } else { words::size(gain.size) };
        let (kind, algorithm, tuned) = (gain.kind.to_string(), gain.algorithm.into(), words::time(gain.tuned));
        [kind, size, algorithm, tuned, times(over_default(gain)), times(over_binomial(gain))]
    });
    format!(
        "{}\n\nGain in the geometric mean: {} over the default, {} over a binomial tree.",
        output::table(["operation", "size", "algorithm", "time", "over default", "over binomial"], rows),
        times(geometric_mean(gains.iter().filter_map(over_default))),
        times(geometric_mean(gains.iter().filter_map(over_binomial))),
    )
}
