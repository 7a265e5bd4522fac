//! What a value holds: whose inputs, from where, and how they were combined.

use std::ops::Range;

use muster_api::{Kind, Node, Rank};

use super::flaw::Fault;
use crate::model::{Arithmetic, Part};

/// The worst that has happened to any contribution in a value.
#[derive(Clone, Copy, PartialEq)]
enum Rounded {
    /// It is as it was read on this node.
    Never(Node),
    OnItsNode,
    ForTheLastTime,
}

/// The symbolic content of a value.
pub(super) struct Symbol {
    pub block: u32,
    pub part: Part,
    pub complete: bool,
    /// The contributors, as runs in order that neither overlap nor touch.
    runs: Vec<Range<u32>>,
    rounded: Rounded,
}

impl Symbol {
    pub(super) fn read(node: Node, rank: Rank, block: u32, part: Part) -> Self {
        let runs = Vec::from_iter(Some(rank.0..rank.0 + 1));
        Symbol { block, part, complete: false, runs, rounded: Rounded::Never(node) }
    }

    /// What `node` gets by combining `inputs`.
    pub(super) fn combine(
        kind: Kind,
        arithmetic: Arithmetic,
        node: Node,
        inputs: &[&Symbol],
        terms: Option<u32>,
    ) -> Result<Self, Fault> {
        let least = if terms.is_some() { 1 } else { 2 };
        if inputs.len() < least || !(kind.reduces() || kind == Kind::Barrier) {
            return Err(Fault::NeedlessCombine);
        }
        let Symbol { block, part, .. } = *inputs[0];
        for input in inputs {
            require(input.block == block, Fault::WrongBlock)?;
            require(input.part == part, Fault::WrongPart)?;
            require(!input.complete, Fault::CombinedAfterCompletion)?;
        }
        let runs = union(inputs, kind == Kind::Barrier)?;
        let count = runs.iter().map(|run| run.end - run.start).sum();
        require(terms.is_none() || kind.reduces() && terms == Some(count), Fault::WrongTerms)?;

        let rounded = match inputs {
            [only] => only.rounded,
            _ => {
                check_rule(arithmetic, inputs)?;
                let local = inputs.iter().all(|input| input.rounded == Rounded::Never(node));
                if local { Rounded::OnItsNode } else { Rounded::ForTheLastTime }
            }
        };
        Ok(Symbol { block, part, complete: terms.is_some(), runs, rounded })
    }

    /// Requires that the contributors are exactly `ranks`.
    pub(super) fn holds(&self, ranks: Range<u32>) -> Result<(), Fault> {
        if self.runs.len() == 1 && self.runs[0] == ranks {
            return Ok(());
        }
        let stray = self.runs.iter().flat_map(Range::clone).find(|rank| !ranks.contains(rank));
        let missing = if self.runs[0].start == ranks.start { self.runs[0].end } else { ranks.start };
        Err(stray.map_or(Fault::Missing(Rank(missing)), |rank| Fault::Stray(Rank(rank))))
    }

    fn is_raw(&self) -> bool {
        matches!(self.rounded, Rounded::Never(_))
    }
}

pub(super) fn require(holds: bool, fault: Fault) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(fault) }
}

fn union(inputs: &[&Symbol], may_overlap: bool) -> Result<Vec<Range<u32>>, Fault> {
    let mut all: Vec<Range<u32>> = inputs.iter().flat_map(|input| input.runs.iter().cloned()).collect();
    all.sort_by_key(|run| run.start);
    let mut runs: Vec<Range<u32>> = Vec::new();
    for run in all {
        match runs.last_mut() {
            Some(last) if run.start < last.end && !may_overlap => return Err(Fault::Doubled(Rank(run.start))),
            Some(last) if run.start <= last.end => last.end = last.end.max(run.end),
            _ => runs.push(run),
        }
    }
    Ok(runs)
}

/// Every earlier combine has passed this too, so under rank order each input is one run.
fn check_rule(arithmetic: Arithmetic, inputs: &[&Symbol]) -> Result<(), Fault> {
    let in_order = || inputs.windows(2).all(|pair| pair[1].is_raw() && pair[0].runs[0].end == pair[1].runs[0].start);
    match arithmetic {
        Arithmetic::Free | Arithmetic::Compressed => Ok(()),
        Arithmetic::TwoRoundings => {
            require(inputs.iter().all(|input| input.rounded != Rounded::ForTheLastTime), Fault::RoundedTooOften)
        }
        Arithmetic::RankOrder => require(in_order(), Fault::OutOfOrder),
        Arithmetic::OneCombine => {
            require(inputs.iter().all(|input| input.is_raw()), Fault::RoundedTooOften)?;
            require(in_order(), Fault::OutOfOrder)
        }
    }
}
