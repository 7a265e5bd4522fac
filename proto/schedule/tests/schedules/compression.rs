use muster_api::{Compression, Kind, Location, Rank, Signature};
use muster_schedule::{CostModel, Placement, Schedule, Step, candidates, check};
use rand::prelude::*;

use crate::{schedules, signature};

/// The most times that any term of a value has been compressed.
fn compressions(all: &[(Vec<bool>, Schedule)], node: usize, value: u32) -> u32 {
    let (compressed, schedule) = &all[node];
    match schedule.steps[value as usize] {
        Step::Recv { from, message: wanted, .. } => {
            let sent = all[from.index()].1.steps.iter().find_map(|step| match *step {
                Step::Send { to, message, value } if to.index() == node && message == wanted => Some(value.0),
                _ => None,
            });
            assert!(all[from.index()].0[sent.unwrap() as usize]);
            compressions(all, from.index(), sent.unwrap())
        }
        Step::Combine { ref inputs, .. } => {
            let before = inputs.iter().map(|input| compressions(all, node, input.0)).max().unwrap();
            before + u32::from(compressed[value as usize])
        }
        _ => 0,
    }
}

#[test]
fn a_term_is_compressed_twice_at_most_or_thrice_among_racks_and_alike_for_all_ranks() {
    let mut rng = StdRng::seed_from_u64(4);
    let places: [Location; 4] = ["a/1", "b", "a/2", ""].map(|text| text.parse().unwrap());
    for (nodes, racks) in (1..=9).flat_map(|nodes| (1..=4).map(move |racks| (nodes, racks))) {
        let locations: Vec<_> = (0..nodes).map(|_| &places[rng.random_range(0..racks)]).collect();
        let placement = Placement::located((0..nodes + racks - 1).map(|rank| rank % nodes), |node| locations[node]);
        for kind in [Kind::Allreduce, Kind::Reduce, Kind::ReduceScatter] {
            let root = Rank(if kind.has_root() { rng.random_range(0..placement.size()) } else { 0 });
            let signature = Signature { compression: Some(Compression::Int8), root, ..signature(kind, 4096) };
            for choice in candidates(&CostModel::default(), &signature, &placement) {
                let (all, name) = (schedules(&choice, &signature, &placement), choice.algorithm.name);
                check(&signature, &placement, &all).unwrap_or_else(|flaw| panic!("{name} on {placement:?}: {flaw}"));
                let all: Vec<_> = all.into_iter().map(|mut schedule| (schedule.compress(), schedule)).collect();
                let mut expanded = Vec::new();
                for (node, (compressed, schedule)) in all.iter().enumerate() {
                    for step in &schedule.steps {
                        let Step::Write { value, .. } = *step else { continue };
                        let most = if nodes == 1 { 0 } else { 2 + u32::from(racks > 1) };
                        assert!(!compressed[value.0 as usize] && compressions(&all, node, value.0) <= most, "{name}");
                        expanded.push(matches!(schedule.steps[value.0 as usize], Step::Combine { terms: None, .. }));
                    }
                }
                assert!(kind != Kind::Allreduce || expanded.iter().all(|&it| it == expanded[0]), "{name}");
            }
        }
    }
}
