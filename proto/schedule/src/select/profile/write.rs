//! A profile's text.

use std::fmt;

use super::{Costs, DEFAULT, Profile, Rule, VERSION};

const PREFACE: &str = "\
# A Muster profile, for `muster daemon --profile FILE`. It may be edited.
# An operation uses the first rule that covers the bytes in a rank's larger buffer.";

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_default = self.tuned.iter().flat_map(|tuned| &tuned.rules).any(|rule| rule.algorithm.is_none());
        writeln!(f, "{PREFACE}\nversion = {}", if self.rules_only || has_default { VERSION } else { 1 })?;
        if self.rules_only {
            writeln!(f, "# Where no rule names an algorithm, calls run as with no profile.\nrules-only = true")?;
        }
        writeln!(f, "\n[costs]")?;
        let Costs { latency_us, gap_us, bandwidth_mb_per_s } = self.costs;
        for (key, cost) in [("latency-us", latency_us), ("gap-us", gap_us), ("bandwidth-mb-per-s", bandwidth_mb_per_s)]
        {
            cost.map_or(Ok(()), |cost| writeln!(f, "{key} = {cost:?}"))?;
        }
        for group in self.tuned.chunk_by(|a, b| (a.nodes, a.ranks) == (b.nodes, b.ranks)) {
            writeln!(f, "\n[[tuned]]\nnodes = {}\nranks = {}", group[0].nodes, group[0].ranks)?;
            for tuned in group {
                writeln!(f, "{} = [", tuned.kind)?;
                tuned.rules.iter().try_for_each(|rule| writeln!(f, "    {rule},"))?;
                writeln!(f, "]")?;
            }
        }
        writeln!(f, "\n# Shows that the file is whole.\n[end]")
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.algorithm.map_or(DEFAULT, |algorithm| algorithm.name);
        match self.up_to {
            u64::MAX => write!(f, "{{ use = \"{name}\" }}"),
            bytes => write!(f, "{{ up-to-bytes = {bytes}, use = \"{name}\" }}"),
        }
    }
}
