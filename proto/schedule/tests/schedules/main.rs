//! The algorithms under the checker, the checker under broken schedules, selection and simulation.

mod broken;
mod compression;
mod every_algorithm;
mod forcing;
mod locations;
mod selection;
mod simulation;

use muster_api::{Count, Dtype, Kind, Node, Reduction, Signature};
use muster_schedule::{Choice, CostModel, Placement, Schedule, algorithms, choose};
use strum::VariantArray;

fn collectives() -> impl Iterator<Item = Kind> {
    Kind::VARIANTS.iter().copied().filter(|kind| kind.is_collective())
}

/// A signature of f32, summed where the kind reduces.
fn signature(kind: Kind, bytes: u64) -> Signature {
    let count = Count(if kind == Kind::Barrier { 0 } else { bytes / 4 });
    Signature { reduction: kind.reduces().then_some(Reduction::Sum), ..Signature::new(kind, Dtype::F32, count) }
}

fn forcing(signature: Signature, name: &str) -> Signature {
    Signature { forced: algorithms(signature.kind).find(|algorithm| algorithm.name == name).unwrap().id, ..signature }
}

fn even(nodes: u32, ranks_each: u32) -> Placement {
    Placement::new((0..nodes * ranks_each).map(|rank| rank / ranks_each))
}

fn chosen(signature: &Signature, placement: &Placement) -> Choice {
    choose(&CostModel::default(), signature, placement).unwrap()
}

fn schedules(choice: &Choice, signature: &Signature, placement: &Placement) -> Vec<Schedule> {
    (0..placement.nodes()).map(|node| choice.schedule(signature, placement, Node(node))).collect()
}
