//! Reads a profile's text, which may come from a person, a damaged file or a link.

use std::{collections::HashSet, fmt::Display, ops::Range, str::FromStr};

use muster_api::{
    Kind, MAX_RANKS,
    human::{self, toml::Scalar},
};
use serde::{Deserialize, Deserializer, de};
use toml::Spanned;

use super::{Costs, DEFAULT, KINDS, MAX_BYTES, Profile, Rule, Tuned, VERSION};
use crate::{
    algorithms::registry::{algorithm, algorithms, names},
    select::cost::CostModel,
};

/// Why a text is no profile.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

/// A number or a truth value, with or without quotes.
#[derive(Clone, Copy)]
struct Number<T>(T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Number<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let Scalar(text) = Scalar::deserialize(input)?;
        text.to_ascii_lowercase()
            .parse()
            .map(Number)
            .map_err(|cause| de::Error::custom(format_args!("{text:?}: {cause}")))
    }
}

/// What every version has.
#[derive(Deserialize)]
struct Versioned {
    version: Option<Number<i64>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Text {
    #[serde(rename = "version")]
    _version: Number<i64>,
    rules_only: Option<Number<bool>>,
    costs: Option<Spanned<CostsText>>,
    #[serde(default)]
    tuned: Vec<Spanned<TunedText>>,
    end: Option<End>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct End {}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct CostsText {
    latency_us: Option<Number<f64>>,
    gap_us: Option<Number<f64>>,
    bandwidth_mb_per_s: Option<Number<f64>>,
}

type Rules = Option<Vec<Spanned<RuleText>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct TunedText {
    nodes: Number<u32>,
    ranks: Option<Number<u32>>,
    barrier: Rules,
    broadcast: Rules,
    reduce: Rules,
    allreduce: Rules,
    gather: Rules,
    scatter: Rules,
    allgather: Rules,
    reduce_scatter: Rules,
    alltoall: Rules,
    scan: Rules,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct RuleText {
    up_to_bytes: Option<Scalar>,
    r#use: Scalar,
}

/// The text, for saying where something is wrong.
#[derive(Clone, Copy)]
struct Source<'a>(&'a str);

impl Source<'_> {
    fn refuse(self, span: Range<usize>, reason: impl Display) -> Refusal {
        Refusal(human::toml::at_line(self.0, span, reason))
    }

    fn parse<T: de::DeserializeOwned>(self) -> Result<T, Refusal> {
        human::toml::parse(self.0).map_err(|reason| {
            let is_whole = self.0.to_ascii_lowercase().contains("[end]");
            let hint = if is_whole { "" } else { "; it has no [end] line, so it may be cut short" };
            Refusal(reason + hint)
        })
    }

    fn costs(self, text: Spanned<CostsText>) -> Result<Costs, Refusal> {
        let CostsText { latency_us, gap_us, bandwidth_mb_per_s } = *text.get_ref();
        let [latency_us, gap_us, bandwidth_mb_per_s] =
            [latency_us, gap_us, bandwidth_mb_per_s].map(|cost| cost.map(|Number(cost)| cost));
        let (costs, mut model) = (Costs { latency_us, gap_us, bandwidth_mb_per_s }, CostModel::default());
        costs.apply(&mut model);
        model.check().map(|()| costs).map_err(|reason| self.refuse(text.span(), reason))
    }

    fn group(self, text: Spanned<TunedText>) -> Result<Vec<Tuned>, Refusal> {
        let (span, text) = (text.span(), text.into_inner());
        let (nodes, ranks) = (text.nodes.0, text.ranks.unwrap_or(text.nodes).0);
        if nodes < 2 || ranks < nodes || ranks > MAX_RANKS {
            let reason = format_args!("a group needs 2 nodes or more, a rank on each, and {MAX_RANKS} ranks at most");
            return Err(self.refuse(span, format_args!("nodes = {nodes} and ranks = {ranks}, but {reason}")));
        }
        let lists = [
            text.barrier,
            text.broadcast,
            text.reduce,
            text.allreduce,
            text.gather,
            text.scatter,
            text.allgather,
            text.reduce_scatter,
            text.alltoall,
            text.scan,
        ];
        let given = KINDS.into_iter().zip(lists).filter_map(|(kind, list)| Some((kind, list?)));
        let given = given.filter(|(_, list)| !list.is_empty());
        given.map(|(kind, list)| Ok(Tuned { kind, nodes, ranks, rules: self.rules(kind, &list)? })).collect()
    }

    fn rules(self, kind: Kind, list: &[Spanned<RuleText>]) -> Result<Vec<Rule>, Refusal> {
        let mut rules: Vec<Rule> = Vec::new();
        for text in list {
            let RuleText { up_to_bytes, r#use: Scalar(name) } = text.get_ref();
            let up_to = up_to_bytes.as_ref().map_or(Ok(u64::MAX), |Scalar(size)| human::parse_size(size));
            let up_to = up_to.map_err(|reason| self.refuse(text.span(), reason))?;
            let algorithm = algorithm(kind, &name.to_ascii_lowercase().replace(['-', ' '], "_"));
            if algorithm.is_none() && !name.eq_ignore_ascii_case(DEFAULT) {
                let known = names(algorithms(kind));
                return Err(
                    self.refuse(text.span(), format_args!("{kind} has no {name:?}; use one of: {known}, {DEFAULT}"))
                );
            }
            if rules.last().is_some_and(|before| before.up_to >= up_to) {
                return Err(self.refuse(text.span(), "the rule before this one covers it: up-to-bytes must rise"));
            }
            rules.push(Rule { up_to, algorithm });
        }
        Ok(rules)
    }
}

impl FromStr for Profile {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Profile, Refusal> {
        if text.len() > MAX_BYTES {
            return Err(Refusal(format!("it is longer than the {} KiB that a profile may have", MAX_BYTES >> 10)));
        }
        let source = Source(text);
        match source.parse::<Versioned>()?.version.map(|Number(version)| version) {
            Some(1..=VERSION) => {}
            Some(newer @ 1..) => {
                let reason = format!("it has version {newer}, which is newer than this release's {VERSION}");
                return Err(Refusal(format!("{reason}: upgrade Muster, or run `muster tune` again")));
            }
            Some(other) => return Err(Refusal(format!("there is no version {other}"))),
            None => return Err(Refusal("it has no `version` line: it is cut short, or is no profile".into())),
        }
        let Text { rules_only, costs, tuned, end, .. } = source.parse()?;
        if end.is_none() {
            return Err(Refusal("it is cut short: its last line, [end], is missing".into()));
        }
        let costs = costs.map(|costs| source.costs(costs)).transpose()?.unwrap_or_default();
        let rules_only = rules_only.is_some_and(|Number(is_so)| is_so);
        let (mut profile, mut seen) = (Profile { costs, tuned: Vec::new(), rules_only }, HashSet::new());
        for group in tuned {
            let span = group.span();
            for tuned @ Tuned { kind, nodes, ranks, .. } in source.group(group)? {
                if !seen.insert((kind, nodes, ranks)) {
                    let reason = format_args!("{kind} on {nodes} nodes of {ranks} ranks in all has rules already");
                    return Err(source.refuse(span, reason));
                }
                profile.tuned.push(tuned);
            }
        }
        Ok(profile)
    }
}
