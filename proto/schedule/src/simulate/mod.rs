//! Runs the real schedules of a choice against a clock, slab by slab.
//!
//! Each node has one port each way and one processor, and each rack and zone an uplink each way. Each of those
//! serves one frame at a time. All ranks call at once. Links lose nothing, the switches' queues have no end, and windows never close.

mod graph;
mod run;

use graph::Graph;
pub use graph::Transfer;
use muster_api::Signature;
use run::Run;

use crate::{
    model::Placement,
    select::{
        choice::Choice,
        cost::{CostModel, block_bytes},
    },
};

/// The steps times the slabs of one run, which takes a few tenths of a second.
const MOST_WORK: u64 = 2 << 20;

/// What a simulation found.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Simulated {
    /// From the common start until the last node is done.
    pub seconds: f64,
    /// Whether only the first slabs were run, and the rest taken to go at their pace.
    pub extrapolated: bool,
}

/// Runs a choice that was made for this signature and placement. Nothing if its schedules have over a
/// million steps, and differ from node to node by more than a shift.
///
/// The nodes are in the racks of `real`, which must have the same ranks on each node as `placement`.
pub fn simulate(
    model: &CostModel,
    signature: &Signature,
    placement: &Placement,
    choice: &Choice,
    real: &Placement,
) -> Option<Simulated> {
    let graph = Graph::new(signature, placement, choice)?.on(placement, real);
    let block = block_bytes(signature, placement);
    Some(time(&graph, model, choice, block, MOST_WORK))
}

fn time(graph: &Graph, model: &CostModel, choice: &Choice, block: u64, most_work: u64) -> Simulated {
    let run = |bytes| Run::new(graph, model, choice, bytes).finish();
    let half = (most_work / 2 / graph.steps.len().max(1) as u64).max(1) * choice.slab;
    if block <= 2 * half {
        return Simulated { seconds: run(block).seconds, extrapolated: false };
    }
    let (short, long) = (run(half), run(2 * half));
    let halves = block as f64 / half as f64;
    // A few slabs may hide behind latency, though all of them cannot.
    let seconds = (long.seconds + (long.seconds - short.seconds) * (halves - 2.0)).max(short.busiest * halves);
    Simulated { seconds, extrapolated: true }
}

/// The messages of a choice, each sender's in its order. Where many nodes all do alike, only the first
/// node's sends are given. Nothing where [`simulate`] gives nothing.
pub fn transfers(signature: &Signature, placement: &Placement, choice: &Choice) -> Option<Vec<Transfer>> {
    Graph::new(signature, placement, choice).map(|graph| graph.transfers())
}

#[cfg(test)]
mod tests {
    use muster_api::{Count, Dtype, Kind, Reduction};

    use super::*;
    use crate::select::choice::candidates;

    /// Calls `test` with each way to run some operations on 12 nodes of 2 ranks.
    fn for_choices(count: u64, mut test: impl FnMut(&Signature, &Placement, &Choice)) {
        let placement = Placement::new((0..24).map(|rank| rank / 2));
        for kind in [Kind::Broadcast, Kind::Allreduce, Kind::Allgather, Kind::ReduceScatter, Kind::Scan] {
            let count = Count(if kind.splits_input() || kind.splits_output() { count / 8 } else { count });
            let signature = Signature {
                reduction: kind.reduces().then_some(Reduction::Sum),
                ..Signature::new(kind, Dtype::F32, count)
            };
            let choices = candidates(&CostModel::default(), &signature, &placement);
            choices.iter().for_each(|choice| test(&signature, &placement, choice));
        }
    }

    #[test]
    fn one_node_of_many_that_do_alike_takes_as_long_as_all() {
        let mut folded = 0;
        for_choices(50_000, |signature, placement, choice| {
            let Some(one) = Graph::folded(signature, placement, choice) else { return };
            let all = Graph::whole(signature, placement, choice).unwrap();
            let block = block_bytes(signature, placement);
            let [one, all] =
                [one, all].map(|graph| time(&graph, &CostModel::default(), choice, block, MOST_WORK).seconds);
            assert!((one / all - 1.0).abs() < 0.01, "{signature} {choice:?}: {one} for {all}");
            folded += 1;
        });
        assert!(folded >= 30, "{folded}");
    }

    #[test]
    fn one_uplink_of_many_that_carry_alike_takes_about_as_long_as_all() {
        let racks = ["a", "b", "c"].map(|name| name.parse().unwrap());
        let (model, mut folded) = (CostModel { bandwidth: 60e6, ..CostModel::default() }, 0);
        let real = Placement::located((0..24).map(|rank| rank / 2), |node| &racks[node % 3]);
        for_choices(100_000, |signature, placement, choice| {
            let Some(one) = Graph::folded(signature, placement, choice) else { return };
            let (all, block) = (Graph::whole(signature, placement, choice).unwrap(), block_bytes(signature, placement));
            let [one, all] =
                [one, all].map(|graph| time(&graph.on(placement, &real), &model, choice, block, MOST_WORK).seconds);
            assert!((one / all - 1.0).abs() < 0.15, "{signature} {choice:?}: {one} for {all}");
            folded += 1;
        });
        assert!(folded >= 30, "{folded}");
    }

    #[test]
    fn the_first_slabs_tell_the_pace_of_the_rest() {
        let model = CostModel { bandwidth: 60e6, ..CostModel::default() };
        for_choices(1 << 19, |signature, placement, choice| {
            let (graph, block) =
                (Graph::whole(signature, placement, choice).unwrap(), block_bytes(signature, placement));
            let choice = Choice { slab: block / 32, ..*choice };
            let [some, all] =
                [16, 32].map(|slabs| time(&graph, &model, &choice, block, slabs * graph.steps.len() as u64));
            assert!(some.extrapolated && !all.extrapolated);
            assert!((some.seconds / all.seconds - 1.0).abs() < 0.05, "{signature} {choice:?}: {some:?} for {all:?}");
        });
    }
}
