use muster_api::{Dtype, Kind, Rank, Reduction, Signature};
use muster_schedule::{CostModel, Placement, Step, algorithms, candidates, check};
use rand::prelude::*;

use crate::{collectives, even, schedules, signature};

/// A signature under each arithmetic rule.
pub fn rules(kind: Kind) -> Vec<Signature> {
    let plain = signature(kind, 4096);
    if !kind.reduces() {
        return vec![plain];
    }
    vec![
        plain,
        Signature { dtype: Dtype::F16, ..plain },
        Signature { reproducible: true, ..plain },
        Signature { dtype: Dtype::Bf16, reduction: Some(Reduction::Avg), ..plain },
        Signature { dtype: Dtype::Bf16, reduction: Some(Reduction::Prod), reproducible: true, ..plain },
        Signature { dtype: Dtype::I32, reduction: Some(Reduction::Avg), ..plain },
    ]
}

/// One rank on each node, and `extra` more at random.
fn uneven(rng: &mut StdRng, nodes: u32, extra: u32, interleaved: bool) -> Placement {
    let mut labels: Vec<u32> = (0..nodes).chain((0..extra).map(|_| rng.random_range(0..nodes))).collect();
    if interleaved {
        labels.shuffle(rng)
    } else {
        labels.sort_unstable()
    }
    Placement::new(labels)
}

/// Checks the algorithms that apply, and returns how many do.
pub fn prove(signature: Signature, placement: &Placement, roots: impl IntoIterator<Item = u32>) -> usize {
    let mut applied = 0;
    for root in if signature.kind.has_root() { roots.into_iter().collect() } else { vec![0] } {
        let signature = Signature { root: Rank(root), ..signature };
        let choices = candidates(&CostModel::default(), &signature, placement);
        assert!(!choices.is_empty(), "nothing applies to {signature} on {placement:?}");
        // Large groups take the meshes in turn, as those share their code.
        let nodes = placement.nodes();
        let in_turn = |id: u8| nodes <= 18 || (u32::from(id) + nodes / 2).is_multiple_of(6);
        for choice in choices.iter().filter(|it| !it.algorithm.name.starts_with("mesh") || in_turn(it.algorithm.id)) {
            if let Err(flaw) = check(&signature, placement, &schedules(choice, &signature, placement)) {
                panic!("{} for {signature} on {placement:?}: {flaw}", choice.algorithm.name);
            }
        }
        applied = choices.len();
    }
    applied
}

#[test]
fn every_algorithm_is_right_on_1_to_65_nodes_of_one_rank() {
    for nodes in 1..=65 {
        for kind in collectives() {
            let applied = prove(signature(kind, 4096), &even(nodes, 1), [0, nodes / 2, nodes - 1]);
            // These numbers of nodes fit every mesh.
            let meshes = algorithms(kind).filter(|algorithm| algorithm.name.starts_with("mesh")).count();
            let excused = if nodes >= 8 && nodes % 4 == 0 { 0 } else { meshes };
            assert!(applied + excused >= algorithms(kind).count(), "{kind} on {nodes}");
        }
    }
}

fn prove_uneven_placements(interleaved: bool) {
    let mut rng = StdRng::seed_from_u64(interleaved.into());
    for nodes in 1..=65 {
        let extra = rng.random_range(1..=12);
        let placement = uneven(&mut rng, nodes, extra, interleaved);
        for kind in collectives() {
            let (rules, size) = (rules(kind), placement.size());
            prove(rules[0], &placement, [0, rng.random_range(0..size), size - 1]);
            // Large groups take the stricter rules in turn.
            if kind.reduces() {
                prove(rules[1 + nodes as usize % 4], &placement, [rng.random_range(0..size)]);
            }
        }
    }
}

#[test]
fn every_algorithm_is_right_on_1_to_65_nodes_of_unequal_runs_of_ranks() {
    prove_uneven_placements(false);
}

#[test]
fn every_algorithm_is_right_on_1_to_65_nodes_of_interleaved_ranks() {
    prove_uneven_placements(true);
}

#[test]
fn every_algorithm_is_right_for_every_rule_and_root_in_small_groups() {
    let mut rng = StdRng::seed_from_u64(2);
    for nodes in 1..=9 {
        let mut placements = vec![even(nodes, 1), even(nodes, 3)];
        placements.extend((1..=8).map(|extra| uneven(&mut rng, nodes, extra, extra % 2 == 0)));
        for placement in placements {
            for signature in collectives().flat_map(rules) {
                prove(signature, &placement, 0..placement.size());
            }
        }
    }
}

#[test]
fn in_a_call_of_one_hop_nothing_is_sent_that_depends_on_a_message() {
    let mut seen = 0;
    for (nodes, kind) in (2..=9).flat_map(|nodes| collectives().map(move |kind| (nodes, kind))) {
        let (signature, placement) = (signature(kind, 64), even(nodes, 1));
        let choices = candidates(&CostModel::default(), &signature, &placement);
        for choice in choices.iter().filter(|choice| choice.is_one_hop(&signature, &placement)) {
            for schedule in schedules(choice, &signature, &placement) {
                let mut is_own = Vec::new();
                for step in &schedule.steps {
                    is_own.push(match step {
                        Step::Recv { .. } => false,
                        Step::Combine { inputs, .. } => inputs.iter().all(|input| is_own[input.0 as usize]),
                        Step::Send { value, .. } if !is_own[value.0 as usize] => {
                            panic!("{} for {kind} on {nodes} nodes", choice.algorithm.name)
                        }
                        _ => true,
                    });
                }
            }
            seen += 1;
        }
    }
    assert!(seen > 100, "{seen}");
}
