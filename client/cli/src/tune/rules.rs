//! Turns the winners at some sizes into rules for all sizes up to the last.

use muster_schedule::{Algorithm, profile::Rule};

/// A winner that was not timed at the next size holds for this factor toward it.
const UNMEASURED: f64 = 1.25;

/// The result of a race.
pub(super) struct Point {
    pub(super) bytes: u64,
    /// Past this size the winner starts to wait for grants, and its time here says nothing.
    pub(super) reach: u64,
    /// What has beaten the default beyond the noise, if anything has.
    pub(super) winner: Option<&'static Algorithm>,
    /// By how many seconds each algorithm that took part was faster than the default, the best first.
    pub(super) leads: Vec<(&'static Algorithm, f64)>,
}

impl Point {
    fn lead(&self, algorithm: Option<&Algorithm>) -> Option<f64> {
        self.leads.iter().find(|&&(other, _)| Some(other) == algorithm).map(|&(_, lead)| lead)
    }

    /// How far toward the size of `other` the winner stays ahead of the default, if times are linear in the size.
    fn holds_until(&self, other: &Point) -> f64 {
        let (from, to) = (self.bytes as f64, other.bytes as f64);
        match (self.lead(self.winner), other.lead(self.winner)) {
            (None, _) => from,
            (Some(here), Some(there)) => from + (to - from) * here / (here - there.min(0.0)),
            (Some(_), None) => to.clamp(from / UNMEASURED, from * UNMEASURED),
        }
    }
}

/// The points' sizes must rise.
pub(super) fn rules(points: &[Point]) -> Vec<Rule> {
    let mut rules = Vec::new();
    for (low, high) in points.iter().zip(points.iter().skip(1)).filter(|(low, high)| low.winner != high.winner) {
        let (mut end, mut start) = (low.holds_until(high).min(low.reach as f64), high.holds_until(low));
        if start < end {
            end = (start * end).sqrt();
            start = end;
        }
        let [end, start] = [end, start].map(|bytes| (bytes as u64).clamp(low.bytes, high.bytes - 1));
        rules.extend([Rule { up_to: end, algorithm: low.winner }, Rule { up_to: start, algorithm: None }]);
    }
    rules.extend(points.last().map(|last| Rule { up_to: last.bytes, algorithm: last.winner }));
    rules.dedup_by_key(|rule| rule.up_to);
    rules.dedup_by(|next, kept| {
        let is_same = next.algorithm == kept.algorithm;
        kept.up_to = if is_same { next.up_to } else { kept.up_to };
        is_same
    });
    rules
}

#[cfg(test)]
mod tests {
    use muster::Kind;

    use super::*;

    #[test]
    fn a_rule_ends_where_its_lead_over_the_default_does() {
        let named = |name| muster_schedule::algorithm(Kind::Broadcast, name);
        let point = |bytes, winner, leads: &[(&'static str, f64)]| {
            let leads = leads.iter().map(|&(name, lead)| (named(name).unwrap(), lead)).collect();
            Point { bytes, reach: u64::MAX, winner: named(winner), leads }
        };
        let mut points = [
            point(8, "flat", &[("flat", 1.0)]),
            point(1000, "flat", &[("flat", 1.0), ("binary", 0.5)]),
            point(5000, "binary", &[("binary", 4.0), ("flat", -3.0)]),
            point(20_000, "", &[("binary", -8.0)]),
            point(80_000, "chain", &[("chain", 9.0)]),
        ];
        let found = |points: &[Point]| -> Vec<_> {
            rules(points).iter().map(|rule| (rule.up_to, rule.algorithm.map_or("", |it| it.name))).collect()
        };
        assert_eq!(found(&points), [(1414, "flat"), (10_000, "binary"), (64_000, ""), (80_000, "chain")]);
        (points[1].reach, points[1].leads[1].1) = (1500, -4.0);
        assert_eq!(found(&points)[..3], [(1500, "flat"), (3000, ""), (10_000, "binary")]);
    }
}
