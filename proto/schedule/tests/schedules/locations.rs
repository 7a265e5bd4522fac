//! Nodes in racks and zones.

use std::collections::HashMap;

use muster_api::{Kind, Kind::*, Location, Rank, Signature};
use muster_schedule::{Choice, CostModel, Placement, applicable, candidates, choose, simulate, transfers};
use rand::prelude::*;

use crate::{
    chosen, collectives, even,
    every_algorithm::{prove, rules},
    forcing, signature,
};

const MIB: u64 = 1 << 20;

/// Nodes, each with a location, and the node of each rank.
struct Cluster {
    locations: Vec<Location>,
    node_of: Vec<usize>,
}

impl Cluster {
    /// One rank on each node.
    fn new(locations: impl IntoIterator<Item = impl AsRef<str>>) -> Cluster {
        let locations: Vec<Location> = locations.into_iter().map(|text| text.as_ref().parse().unwrap()).collect();
        Cluster { node_of: (0..locations.len()).collect(), locations }
    }

    /// Up to three levels of unequal parts, some nodes with fewer levels or none, and `extra` more ranks anywhere.
    fn random(rng: &mut StdRng, nodes: usize, extra: usize) -> Cluster {
        let (levels, width) = (rng.random_range(1..=3), rng.random_range(2..=4));
        let mut location = |_| {
            let levels = if rng.random_bool(0.15) { rng.random_range(0..levels) } else { levels };
            (0..levels).map(|_| format!("{}/", rng.random_range(0..width))).collect::<String>()
        };
        let mut cluster = Cluster::new((0..nodes).map(&mut location));
        cluster.node_of.extend((0..extra).map(|_| rng.random_range(0..nodes)));
        if rng.random() {
            cluster.node_of.shuffle(rng)
        } else {
            cluster.node_of.sort_unstable()
        }
        cluster
    }

    fn placement(&self) -> Placement {
        Placement::located(self.node_of.iter().copied(), |node| &self.locations[node])
    }

    /// The blocks that enter each zone and each rack.
    fn entering(&self, choice: &Choice, signature: &Signature) -> HashMap<Vec<Option<&str>>, f64> {
        let (placement, mut blocks) = (self.placement(), HashMap::new());
        for transfer in transfers(signature, &placement, choice).unwrap() {
            let [from, to] = [transfer.from, transfer.to].map(|node| {
                let location = &self.locations[self.node_of[placement.ranks_of(node)[0].index()]];
                [0, 1, 2].map(|level| location.level(level))
            });
            for levels in (1..=3).filter(|&levels| from[..levels] != to[..levels]) {
                *blocks.entry(to[..levels].to_vec()).or_default() += 1.0 / f64::from(transfer.part.of);
            }
        }
        blocks
    }

    fn busiest_uplink(&self, choice: &Choice, signature: &Signature) -> f64 {
        self.entering(choice, signature).into_values().fold(0.0, f64::max)
    }
}

fn two_racks_in_turn(nodes: usize) -> Cluster {
    Cluster::new((0..nodes).map(|node| ["a", "b"][node % 2]))
}

#[test]
fn every_algorithm_is_right_whatever_the_locations_and_none_is_lost_by_them() {
    let rng = &mut StdRng::seed_from_u64(17);
    for round in 0..72 {
        let cluster = Cluster::random(rng, 2 + round % 18, round % 5);
        let (placement, flat) = (cluster.placement(), Placement::new(&cluster.node_of));
        for kind in collectives() {
            let rules = rules(kind);
            prove(rules[0], &placement, [0, rng.random_range(0..placement.size())]);
            prove(rules[round % rules.len()], &placement, [placement.size() - 1]);
            assert!(applicable(kind, &placement).eq(applicable(kind, &flat)), "{kind} {placement:?}");
        }
    }
}

#[test]
fn trees_enter_each_rack_and_zone_once_and_the_roots_never() {
    let rng = &mut StdRng::seed_from_u64(18);
    for nodes in 2..32 {
        let cluster = Cluster::random(rng, nodes, 0);
        let (placement, root) = (cluster.placement(), rng.random_range(0..nodes));
        let call = Signature { root: Rank(root as u32), ..signature(Broadcast, MIB) };
        let home = [0, 1, 2].map(|level| cluster.locations[cluster.node_of[root]].level(level));
        for choice in candidates(&CostModel::default(), &call, &placement) {
            if choice.algorithm.name != "flat" && !choice.algorithm.name.starts_with("scatter") {
                let entering = cluster.entering(&choice, &call);
                assert!(entering.iter().all(|(at, &blocks)| blocks == 1.0 && !home.starts_with(at)), "{choice:?}");
                let mut sent = vec![0.0; nodes];
                for transfer in transfers(&call, &placement, &choice).unwrap() {
                    sent[transfer.from.index()] += 1.0 / f64::from(transfer.part.of);
                }
                let busiest = sent.into_iter().fold(0.0, f64::max);
                assert_eq!(choice.busiest_link(&call, &placement), busiest * MIB as f64, "{choice:?} {placement:?}");
            }
        }
    }
}

#[test]
fn a_block_of_a_hierarchical_allgather_enters_each_rack_and_zone_once() {
    let rng = &mut StdRng::seed_from_u64(19);
    for nodes in 2..24 {
        let (cluster, call) = (Cluster::random(rng, nodes, 0), forcing(signature(Allgather, 4), "hierarchical"));
        for (at, blocks) in cluster.entering(&chosen(&call, &cluster.placement()), &call) {
            let is_outside =
                |location: &&Location| at.iter().enumerate().any(|(level, &name)| location.level(level) != name);
            assert_eq!(blocks, cluster.locations.iter().filter(is_outside).count() as f64);
        }
    }
}

#[test]
fn large_operations_put_no_more_on_an_uplink_than_the_least_on_a_link() {
    let unequal = Cluster::new(["a", "b", "b", "a", "c", "b", "b", "a", "b"]);
    let zones = Cluster::new((0..24).map(|node| format!("{}/{}", node % 2, node % 3)));
    for cluster in [two_racks_in_turn(4), two_racks_in_turn(8), unequal, zones] {
        let (placement, nodes) = (cluster.placement(), cluster.locations.len() as f64);
        let least = |kind: Kind| match kind {
            Allreduce => 2.0 * (nodes - 1.0) / nodes,
            Allgather | ReduceScatter => nodes - 1.0,
            _ => 1.0,
        };
        for kind in [Broadcast, Reduce, Allreduce, Allgather, ReduceScatter] {
            let call = signature(kind, 8 * MIB);
            let choice = chosen(&call, &placement);
            let link = choice.busiest_link(&call, &placement) / (8 * MIB) as f64;
            assert!(link.max(cluster.busiest_uplink(&choice, &call)) < least(kind) + 1e-9, "{kind} {choice:?}");
        }
    }
}

#[test]
fn the_model_counts_about_the_bytes_that_cross_between_equal_racks() {
    let cluster = Cluster::new((0..16).map(|node| (node % 4).to_string()));
    let placement = cluster.placement();
    for kind in [Broadcast, Allreduce, Allgather, ReduceScatter, Alltoall, Gather] {
        let call = signature(kind, 4);
        for choice in candidates(&CostModel::default(), &call, &placement) {
            let ratio = choice.busiest_uplink(&call, &placement) / 4.0 / cluster.busiest_uplink(&choice, &call);
            // A broadcast's busiest direction is outward, which is not counted here.
            assert!(ratio > 0.99 && (ratio < 2.01 || kind == Broadcast), "{kind} {choice:?}: {ratio}");
        }
    }
}

#[test]
fn between_two_distant_sites_a_float_sum_crosses_once_though_the_distance_is_unknown() {
    let far = CostModel { uplink_latency: 1.0, ..CostModel::default() };
    for (nodes, bytes) in [(4, 8), (4, 64 << 10), (4, 64 * MIB), (8, 8 * MIB)] {
        for call in [Broadcast, Reduce, Allreduce].map(|kind| signature(kind, bytes)) {
            let placement = two_racks_in_turn(nodes).placement();
            let seconds = simulate(&far, &call, &placement, &chosen(&call, &placement), &placement).unwrap().seconds;
            assert!((1.0..1.2).contains(&seconds), "{call} on {nodes}: {seconds}");
        }
    }
}

#[test]
fn an_uplink_carries_one_frame_at_a_time() {
    let (real, call) = (two_racks_in_turn(8).placement(), forcing(signature(Broadcast, 4 * MIB), "chain"));
    for (placement, uplink_width, blocks) in
        [(&even(8, 1), 1.0, 4.0), (&even(8, 1), 4.0, 1.0), (&real, 1.0, 1.0), (&real, 0.5, 2.0)]
    {
        let model = CostModel { bandwidth: 60e6, caution: 1.0, uplink_width, ..CostModel::default() };
        let choice = choose(&model, &call, placement).unwrap();
        let seconds = simulate(&model, &call, placement, &choice, &real).unwrap().seconds;
        let over_the_wire = seconds / (blocks * 4.0 * MIB as f64 / model.bandwidth);
        assert!((1.0..1.1).contains(&over_the_wire), "{uplink_width} {blocks}: {over_the_wire}");
    }
}

#[test]
fn names_play_no_part_and_one_location_for_all_is_as_none() {
    assert_eq!(Cluster::new(["x/z", "x/a", "x/z"]).placement(), Cluster::new(["", "b/c", ""]).placement());
    assert_eq!(Cluster::new(["zone/rack"; 5]).placement(), even(5, 1));
}
