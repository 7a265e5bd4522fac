//! What would run and why, and what the other algorithms would take.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use muster_api::Node;
use muster_schedule::{Basis, Choice, CostModel, algorithms, candidates, obstacle, simulate, transfers};
use serde::Serialize;
use serde_json::json;

use super::{
    drawing::Drawing,
    question::{Args, Question, is_guessed},
};
use crate::{
    output,
    words::{self, counted},
};

#[derive(Serialize)]
pub(super) struct Report {
    op: &'static str,
    nodes: u32,
    racks: usize,
    ranks: u32,
    bytes: u64,
    dtype: &'static str,
    #[serde(flatten)]
    chosen: Candidate,
    forced: bool,
    reason: String,
    /// Cheapest first, the chosen one among them.
    candidates: Vec<Candidate>,
    inapplicable: Vec<&'static str>,
    notes: Vec<String>,
    model: serde_json::Value,
    #[serde(skip)]
    pub drawing: Option<Drawing>,
}

#[derive(Clone, Serialize)]
struct Candidate {
    algorithm: &'static str,
    predicted_seconds: f64,
    /// Absent where the schedules are too long to simulate.
    simulated_seconds: Option<f64>,
    /// Whether only the first slabs were simulated.
    extrapolated: bool,
    rounds: u32,
    slab_bytes: u64,
    busiest_link_bytes: u64,
    /// Zero if the daemons know of no uplink.
    busiest_uplink_bytes: u64,
    paced: bool,
    /// Whether it may run without being forced.
    eligible: bool,
}

impl Candidate {
    fn new(Question { signature, placement, real, table, .. }: &Question, choice: &Choice) -> Candidate {
        let simulated = simulate(&table.model, signature, placement, choice, real);
        Candidate {
            algorithm: choice.algorithm.name,
            predicted_seconds: choice.seconds,
            simulated_seconds: simulated.map(|simulated| simulated.seconds),
            extrapolated: simulated.is_some_and(|simulated| simulated.extrapolated),
            rounds: choice.rounds(signature, placement),
            slab_bytes: choice.slab,
            busiest_link_bytes: choice.busiest_link(signature, placement) as u64,
            busiest_uplink_bytes: choice.busiest_uplink(signature, placement) as u64,
            paced: choice.paced,
            eligible: choice.eligible,
        }
    }

    fn row(&self, chosen: &str) -> [String; 9] {
        let about = if self.extrapolated { "~" } else { "" };
        [
            if self.algorithm == chosen { "*" } else { "" }.to_owned(),
            self.algorithm.to_owned(),
            words::time(self.predicted_seconds),
            self.simulated_seconds.map_or("-".to_owned(), |seconds| format!("{about}{}", words::time(seconds))),
            self.rounds.to_string(),
            words::size(self.slab_bytes),
            words::size(self.busiest_link_bytes),
            if self.paced { "yes" } else { "no" }.to_owned(),
            if self.busiest_uplink_bytes == 0 { String::new() } else { words::size(self.busiest_uplink_bytes) },
        ]
    }
}

impl Report {
    pub(super) fn new(args: &Args, question: &Question) -> Result<Report> {
        let Question { signature, placement, table, bytes, locations, .. } = question;
        let racks = HashSet::<_>::from_iter(locations).len();
        let (choice, model) = (table.choose(signature, placement)?, &table.model);
        let all: Vec<Candidate> =
            candidates(model, signature, placement).iter().map(|choice| Candidate::new(question, choice)).collect();
        let chosen = all.iter().find(|candidate| candidate.algorithm == choice.algorithm.name).cloned();
        let mut obstacles: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for algorithm in algorithms(args.op) {
            if let Some(why) = obstacle(signature, placement, algorithm) {
                obstacles.entry(why).or_default().push(algorithm.name);
            }
        }
        let mut notes: Vec<String> =
            obstacles.iter().map(|(why, names)| format!("Not {}: {why}.", names.join(", "))).collect();
        notes.extend(notes_on_candidates(&all).chain(notes_on_costs(model, racks)).chain(notes_on_call(question)));
        let mut transfers = transfers(signature, placement, &choice).filter(|transfers| !transfers.is_empty());
        // Users number nodes as their ranks, wherever they are.
        for node in transfers.iter_mut().flatten().flat_map(|transfer| [&mut transfer.from, &mut transfer.to]) {
            *node = Node(placement.ranks_of(*node)[0].0 / args.ranks_per_node);
        }
        Ok(Report {
            op: args.op.into(),
            nodes: args.nodes,
            racks,
            ranks: placement.size(),
            bytes: *bytes,
            dtype: args.dtype.into(),
            chosen: chosen.unwrap_or_else(|| Candidate::new(question, &choice)),
            forced: signature.forced != 0,
            reason: reason(args, question, &all),
            candidates: all,
            inapplicable: obstacles.into_values().flatten().collect(),
            notes,
            model: json!({
                "latency_seconds": model.latency,
                "gap_seconds": model.gap,
                "link_bytes_per_second": model.bandwidth,
                "uplink_latency_seconds": model.uplink_latency,
                "uplink_bytes_per_second": model.uplink_width * model.bandwidth,
                "combine_bytes_per_second": model.combine_rate,
                "caution": model.caution,
                "sharers": model.sharers,
                "cores": model.cores,
            }),
            drawing: transfers.map(|transfers| Drawing::new(args.op, locations, &transfers)),
        })
    }

    fn subject(&self) -> String {
        let data =
            if self.bytes == 0 { String::new() } else { format!(" of {} of {}", words::size(self.bytes), self.dtype) };
        let racks = if self.racks == 1 { String::new() } else { format!(" in {} racks", self.racks) };
        format!(
            "{}{data}, {} on {}{racks}",
            self.op,
            counted(self.ranks as usize, "rank"),
            counted(self.nodes as usize, "node")
        )
    }

    pub(super) fn title(&self) -> String {
        format!("{}: {}", self.subject(), self.chosen.algorithm)
    }

    pub(super) fn as_text(&self) -> String {
        let Report { reason, chosen: Candidate { algorithm, .. }, .. } = self;
        let uplink = if self.chosen.busiest_uplink_bytes == 0 { "" } else { "busiest uplink" };
        let header = ["", "algorithm", "predicted", "simulated", "rounds", "slab", "busiest link", "paced", uplink];
        let mut parts = vec![
            format!("{}\nwould run {algorithm}: {reason}", self.subject()),
            output::table(header, self.candidates.iter().map(|candidate| candidate.row(algorithm))),
        ];
        parts.extend(self.drawing.as_ref().map(Drawing::as_text));
        parts.push(self.notes.join("\n"));
        parts.join("\n\n")
    }
}

fn reason(args: &Args, Question { signature, placement, table, .. }: &Question, all: &[Candidate]) -> String {
    let rivals = all.iter().filter(|candidate| candidate.eligible).count();
    let cheapest = format!("of the {rivals} algorithms that may run, none is predicted to be faster");
    match table.basis(signature, placement) {
        _ if args.algorithm.is_some() && signature.forced != 0 => "--algorithm forces it".to_owned(),
        _ if signature.forced != 0 => "MUSTER_ALGORITHM forces it".to_owned(),
        _ if all.len() == 1 => "it is the only algorithm that applies".to_owned(),
        Basis::Tuned => "the profile has a rule for this size and these nodes".to_owned(),
        Basis::Near { nodes, ranks } => {
            format!("the profile prefers it in a like case, with {ranks} ranks on {nodes} nodes")
        }
        Basis::Model if args.profile.is_some() => format!("no rule of the profile decides, and {cheapest}"),
        Basis::Model => cheapest,
    }
}

/// Those of the notes whose conditions hold.
fn notes<const N: usize>(all: [(bool, String); N]) -> impl Iterator<Item = String> {
    all.into_iter().filter_map(|(holds, note)| holds.then_some(note))
}

fn notes_on_candidates(all: &[Candidate]) -> impl Iterator<Item = String> {
    let barred: Vec<&str> =
        all.iter().filter(|candidate| !candidate.eligible).map(|candidate| candidate.algorithm).collect();
    notes([
        (!barred.is_empty(), format!("Only if forced: {}.", barred.join(", "))),
        (
            all.iter().any(|candidate| candidate.extrapolated),
            "~ The first slabs were simulated, and the rest taken to go at their pace.".to_owned(),
        ),
        (
            all.iter().any(|candidate| candidate.simulated_seconds.is_none()),
            "- The schedules are too long to simulate.".to_owned(),
        ),
    ])
}

fn notes_on_costs(model: &CostModel, racks: usize) -> impl Iterator<Item = String> {
    let (bandwidth, latency, gap) = (words::rate(model.bandwidth), words::time(model.latency), words::time(model.gap));
    let (uplink, longer) = (words::rate(model.uplink_width * model.bandwidth), words::time(model.uplink_latency));
    let cores = counted(model.cores as usize, "core");
    notes([
        (
            true,
            format!(
                "Times are predictions, not measurements, for links of {bandwidth} and {latency}, and a gap of {gap}."
            ),
        ),
        (racks > 1, format!("An uplink carries {uplink}, and a message that leaves its rack takes {longer} longer.")),
        (true, "The cost model, which daemons choose by, predicts; the simulator runs the schedules.".to_owned()),
        (
            model.caution > 1.0,
            format!(
                "In case the cluster is slower, the model counts avoidable bytes and messages {} times.",
                model.caution
            ),
        ),
        (model.sharers > 1, format!("The nodes share {cores}.")),
    ])
}

fn notes_on_call(Question { signature, placement, real, .. }: &Question) -> impl Iterator<Item = String> {
    let kind = signature.kind;
    notes([
        (placement.nodes() == 1, "The ranks of one node meet in shared memory, and use no link.".to_owned()),
        (
            is_guessed(kind),
            format!("No rank knows all the lengths of {kind}, so the model guesses and ignores --bytes."),
        ),
        (placement != real, "Only the simulator knows of the racks.".to_owned()),
        (signature.reproducible, "MUSTER_REPRODUCIBLE allows only algorithms that combine in rank order.".to_owned()),
    ])
}
