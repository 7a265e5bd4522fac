//! The decision table: what all of a job's nodes choose algorithms by.
//!
//! A profile's rule decides where it was measured. Elsewhere the cost model does, with a bias toward the
//! algorithms that won nearby, which fades with the distance. Like the model, this uses only arithmetic
//! that IEEE 754 fixes to the bit.
//!
//! What the links have measured depends on earlier traffic, so it plays no part where a choice can change a
//! result's bits.

use muster_api::{
    Kind, Location, Node, Result, Signature,
    link::{Facts, Terms},
};

use crate::{
    algorithms::Algorithm,
    model::{Arithmetic, Placement},
    select::{
        choice::{Choice, candidates, choose, price},
        cost::{CostModel, block_bytes},
        profile::{Profile, Rule, Tuned, blocks, measured_call},
    },
};

/// An algorithm that has won a measurement is taken to be this much faster than the model's favourite was.
const WINNING_MARGIN: f64 = 1.1;
/// Rules say nothing of groups with more than twice or less than half their nodes.
const LEAST_LIKENESS: f64 = 0.5;
/// What is left of a rule's weight where nodes have another number of ranks, or do not combine them.
const OTHER_RANKS: f64 = 0.75;
/// Rules for groups with more than this many times the ranks are ignored, which bounds the work of a choice.
const MOST_RANKS: u32 = 64;

/// What all of a job's nodes choose algorithms by. It holds for the job's life.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    /// What the parts of the cluster cost.
    pub model: CostModel,
    /// How many times an operation's windows are doubled, to fill the job's longest path. No choice depends on it.
    pub widening: u32,
    /// The model without the links' measurements, if those changed it.
    unmeasured: Option<CostModel>,
    /// In the order of [`key`].
    tuned: Vec<Tuned>,
    /// The table with no profile, if that chooses where no rule does.
    default: Option<Box<Table>>,
    /// The locations that the job's nodes have, and which is each one's. Both are empty if no node has any.
    locations: Vec<Location>,
    location_of: Vec<u32>,
}

/// What a choice rests on, unless the signature forces it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// The cost model.
    Model,
    /// A rule for this very operation, size and shape of group.
    Tuned,
    /// A rule for another size or shape of group, against the cost model's favourite.
    Near {
        /// The nodes of the rule's group.
        nodes: u32,
        /// The ranks of the rule's group.
        ranks: u32,
    },
}

/// What a rule for another size or shape of group says.
struct Hint<'a> {
    source: &'a Tuned,
    algorithm: &'static Algorithm,
    /// How many times too slow the model took the algorithm to be, where it won.
    misjudged: f64,
    /// From 0 to 1.
    weight: f64,
}

#[inline]
fn key(kind: Kind, nodes: u32, ranks: u32) -> u128 {
    u128::from(kind as u8) << 64 | u128::from(nodes) << 32 | u128::from(ranks)
}

/// The kind whose rules an operation follows, and the bytes in its larger buffer.
#[inline]
fn subject(signature: &Signature, placement: &Placement) -> (Kind, u64) {
    let kind = match signature.kind {
        Kind::Allgatherv => Kind::Allgather,
        Kind::ReduceScatterv => Kind::ReduceScatter,
        Kind::Exscan => Kind::Scan,
        kind => kind,
    };
    (kind, block_bytes(signature, placement).saturating_mul(blocks(kind, placement.size())))
}

/// The lesser over the greater.
fn likeness(a: f64, b: f64) -> f64 {
    if a == b { 1.0 } else { a.min(b) / a.max(b) }
}

impl Table {
    /// The table that a job's nodes and ranks all make of its terms, or what is wrong with those.
    pub fn from_terms(terms: &Terms) -> Result<Table, String> {
        let profile = Some(&terms.profile).filter(|text| !text.is_empty()).map(|text| text.parse::<Profile>());
        let profile = profile.transpose().map_err(|refusal| refusal.to_string())?;
        let locations = terms.locations.iter().map(|text| text.parse()).collect::<Result<_, _>>()?;
        let table = Table::new(profile.as_ref(), &terms.facts.unwrap_or_default());
        let widening = terms.widening.min(muster_api::MOST_WIDENING);
        table.model.check().map(|()| Table { widening, locations, location_of: terms.location_of.clone(), ..table })
    }

    /// Where one of the job's nodes is, if that is known.
    pub fn location(&self, node: Node) -> Option<&Location> {
        self.locations.get(*self.location_of.get(node.index())? as usize)
    }

    /// The placement of a group. It takes the job's number for the node of each of its ranks.
    pub fn place(&self, nodes: impl IntoIterator<Item = Node>) -> Placement {
        if self.locations.is_empty() {
            return Placement::new(nodes);
        }
        let nowhere = Location::default();
        Placement::located(nodes, |node| self.location(node).unwrap_or(&nowhere))
    }

    /// The profile's rules and costs, with the facts for the costs that it lacks.
    /// [`CostModel::check`] tells whether facts from a link make sense.
    pub fn new(profile: Option<&Profile>, facts: &Facts) -> Table {
        let mut unmeasured =
            CostModel { sharers: facts.sharers.max(1), cores: facts.cores.max(1), ..CostModel::default() };
        let mut model = unmeasured;
        // A round trip is timed below the daemons, whose own share the default stands for.
        model.latency += f64::from(facts.round_trip_us) / 2e6;
        model.uplink_latency += f64::from(facts.uplink_round_trip_us) / 2e6;
        if facts.bandwidth > 0 {
            (model.bandwidth, model.caution) = (facts.bandwidth as f64, 1.0);
        }
        let Profile { costs, mut tuned, rules_only } = profile.cloned().unwrap_or_default();
        costs.apply(&mut model);
        costs.apply(&mut unmeasured);
        tuned.sort_by_key(|tuned| key(tuned.kind, tuned.nodes, tuned.ranks));
        let default = rules_only.then(|| Box::new(Table::new(None, facts)));
        Table { model, unmeasured: (unmeasured != model).then_some(unmeasured), tuned, default, ..Table::default() }
    }

    /// The algorithm of the rule for this very operation, size and shape of group, if there is one.
    #[inline]
    pub fn lookup(&self, signature: &Signature, placement: &Placement) -> Option<&'static Algorithm> {
        self.rule(signature, placement)?.algorithm
    }

    #[inline]
    fn rule(&self, signature: &Signature, placement: &Placement) -> Option<&Rule> {
        let (kind, bytes) = subject(signature, placement);
        let wanted = key(kind, placement.nodes(), placement.size());
        let found = self.tuned.binary_search_by_key(&wanted, |tuned| key(tuned.kind, tuned.nodes, tuned.ranks)).ok()?;
        let rules = &self.tuned[found].rules;
        rules.get(rules.partition_point(|rule| rule.up_to < bytes))
    }

    /// How to run an operation.
    pub fn choose(&self, signature: &Signature, placement: &Placement) -> Result<Choice> {
        signature.check(placement.size())?;
        let model = self.model_for(signature, placement);
        let mut choice = match (self.by_rules(signature, placement), &self.default) {
            (Some((choice, _)), _) => choice,
            (None, Some(default)) if signature.forced == 0 => return default.choose(signature, placement),
            (None, _) => choose(model, signature, placement)?,
        };
        if *model != self.model
            && let Some(measured) = price(&self.model, signature, placement, choice.algorithm)
        {
            choice.seconds = measured.seconds;
            choice.window = choice.window.map(|window| measured.window.unwrap_or(window));
            // Unless slabs are cut into parts that take different ways, every element is combined alike.
            if choice.load(signature, placement).parts == 1.0 {
                choice.slab = measured.slab;
            }
        }
        Ok(choice)
    }

    /// The model that may decide an operation's algorithm, slab and tree.
    fn model_for(&self, signature: &Signature, placement: &Placement) -> &CostModel {
        let unmeasured = self.unmeasured.as_ref().filter(|_| Arithmetic::depends_on_order(signature, placement.size()));
        unmeasured.unwrap_or(&self.model)
    }

    /// Why [`Table::choose`] answers as it does.
    pub fn basis(&self, signature: &Signature, placement: &Placement) -> Basis {
        let ruled = signature.check(placement.size()).ok().and_then(|()| self.by_rules(signature, placement));
        ruled.map_or(Basis::Model, |(_, basis)| basis)
    }

    fn by_rules(&self, signature: &Signature, placement: &Placement) -> Option<(Choice, Basis)> {
        if signature.forced != 0 || self.tuned.is_empty() {
            return None;
        }
        let model = self.model_for(signature, placement);
        let usable = |algorithm| price(model, signature, placement, algorithm).filter(|choice| choice.eligible);
        // Otherwise every rank's input crosses the network, which is not what was measured.
        let alike = placement.size() == placement.nodes() || Arithmetic::of(signature).combines_locally();
        if let Some(rule) = self.rule(signature, placement).filter(|_| alike) {
            return usable(rule.algorithm?).map(|choice| (choice, Basis::Tuned));
        }

        let hints = self.hints(signature, placement, alike);
        let biased = hints.iter().filter_map(|hint| {
            // Rules on both sides that agree count for more than either.
            let agreeing = hints.iter().filter(|other| other.algorithm == hint.algorithm);
            let weight = agreeing.map(|other| other.weight).sum::<f64>().min(1.0);
            let choice = usable(hint.algorithm)?;
            Some((choice.seconds / (1.0 + (hint.misjudged - 1.0) * weight), choice, hint.source))
        });
        let (seconds, choice, &Tuned { nodes, ranks, .. }) = biased.min_by(|a, b| a.0.total_cmp(&b.0))?;
        let favourite = choose(model, signature, placement).ok()?;
        let differs = choice.algorithm != favourite.algorithm || self.default.is_some();
        (seconds < favourite.seconds && differs).then_some((choice, Basis::Near { nodes, ranks }))
    }

    /// From the nearest tuned group with no more nodes, and the nearest with no fewer.
    fn hints(&self, signature: &Signature, placement: &Placement, alike: bool) -> Vec<Hint<'_>> {
        let ((kind, bytes), nodes, ranks) = (subject(signature, placement), placement.nodes(), placement.size());
        let by_nodes = |tuned: &Tuned| likeness(tuned.nodes.into(), nodes.into());
        let by_ranks = |tuned: &Tuned| {
            likeness(f64::from(tuned.ranks) / f64::from(tuned.nodes), f64::from(ranks) / f64::from(nodes))
        };
        let near = self.tuned.iter().filter(|tuned| {
            tuned.kind == kind && by_nodes(tuned) >= LEAST_LIKENESS && tuned.ranks / MOST_RANKS <= ranks
        });
        let nearer =
            |a: &&Tuned, b: &&Tuned| by_nodes(a).total_cmp(&by_nodes(b)).then(by_ranks(a).total_cmp(&by_ranks(b)));
        let below = near.clone().filter(|tuned| tuned.nodes <= nodes).max_by(nearer);
        let above = near.filter(|tuned| tuned.nodes >= nodes).max_by(nearer).filter(|tuned| tuned.nodes > nodes);

        let hint = |source| {
            let &Tuned { nodes, ranks, ref rules, .. } = source;
            let rule = rules.iter().find(|rule| rule.up_to >= bytes).or(rules.last())?;
            let (algorithm, measured) = (rule.algorithm?, bytes.min(rule.up_to));
            let call = measured_call(kind, ranks, measured);
            let group = Placement::new((0..ranks).map(|rank| u64::from(rank) * u64::from(nodes) / u64::from(ranks)));
            let choices = candidates(self.model_for(signature, placement), &call, &group);
            let favourite = choices.iter().find(|choice| choice.eligible)?;
            let winner = choices.iter().find(|choice| choice.algorithm == algorithm)?;
            let same_ranks = if alike && by_ranks(source) == 1.0 { 1.0 } else { OTHER_RANKS };
            let weight = by_nodes(source) * same_ranks * likeness(measured as f64, bytes as f64);
            let misjudged = WINNING_MARGIN * winner.seconds / favourite.seconds;
            Some(Hint { source, algorithm, misjudged, weight })
        };
        below.into_iter().chain(above).filter_map(hint).collect()
    }
}
