//! The simulator, against times that can be worked out by hand.

use muster_api::{Kind, Kind::*};
use muster_schedule::{CostModel, candidates, choose, simulate, transfers};

use crate::{collectives, even, forcing, signature};

const MIB: u64 = 1 << 20;

/// A sender is free again after 1, and its receiver can forward after `forward`. Bytes cost nothing.
fn postal(forward: f64) -> CostModel {
    CostModel { gap: 1.0, latency: forward - 2.0, bandwidth: 1e15, combine_rate: 1e15, ..CostModel::default() }
}

fn seconds(model: &CostModel, kind: Kind, name: &str, bytes: u64, nodes: u32) -> f64 {
    let (signature, placement) = (forcing(signature(kind, bytes), name), even(nodes, 1));
    simulate(model, &signature, &placement, &choose(model, &signature, &placement).unwrap(), &placement)
        .unwrap()
        .seconds
}

#[test]
fn the_alpha_tree_reaches_64_nodes_in_10_for_12_and_in_13_for_18() {
    for (forward, expected) in [(2.0, [10.0, 12.0]), (3.0, [13.0, 18.0])] {
        for kind in [Broadcast, Reduce] {
            let times = ["alpha", "binomial"].map(|name| seconds(&postal(forward), kind, name, 4, 64));
            assert!(
                times.iter().zip(expected).all(|(time, expected)| (time - expected).abs() < 1e-6),
                "{kind} {times:?}"
            );
        }
    }
}

#[test]
fn the_alpha_tree_takes_the_time_of_the_best_split() {
    for forward in [2.0, 2.75, 5.0, 30.0] {
        let mut best = vec![0.0_f64; 2];
        for nodes in 2..100 {
            let splits = (1..nodes).map(|kept| (1.0 + best[kept]).max(forward + best[nodes - kept]));
            best.push(splits.fold(f64::INFINITY, f64::min));
            let time = seconds(&postal(forward), Broadcast, "alpha", 4, nodes as u32);
            assert!((time - best[nodes]).abs() < 1e-6, "{nodes} nodes, {forward}: {time} for {}", best[nodes]);
        }
    }
}

#[test]
fn slabs_are_pipelined_and_each_port_carries_one_frame_at_a_time() {
    let model = CostModel { bandwidth: 60e6, caution: 1.0, ..CostModel::default() };
    // Waiting for grants adds a tenth.
    for (kind, name, blocks) in [
        (Broadcast, "chain", 1.0),
        (Broadcast, "double_tree", 1.0),
        (Broadcast, "binomial", 3.0),
        (Broadcast, "flat", 7.0),
        (Reduce, "flat", 7.7),
        (Allreduce, "ring", 1.75),
        (Allreduce, "mesh_ring_ring", 1.75),
        (Allgather, "circulant", 7.7),
        (Alltoall, "scheduled", 7.7),
    ] {
        let over_the_wire = seconds(&model, kind, name, 4 * MIB, 8) / (blocks * 4.0 * MIB as f64 / model.bandwidth);
        assert!((1.0..1.06).contains(&over_the_wire), "{kind} {name} {over_the_wire}");
    }
}

#[test]
fn a_stream_pays_the_time_to_wake_only_once() {
    let model = CostModel { bandwidth: 60e6, gap: 130e-6, caution: 1.0, sharers: 8, cores: 2, ..CostModel::default() };
    let over_the_wire = seconds(&model, Broadcast, "chain", 4 * MIB, 8) / (4.0 * MIB as f64 / model.bandwidth);
    assert!((1.0..1.15).contains(&over_the_wire), "{over_the_wire}");
}

#[test]
fn on_shared_cores_the_number_of_messages_counts() {
    let flat_over_doubling = |sharers| {
        let model = CostModel { sharers, cores: 2, ..CostModel::default() };
        seconds(&model, Allreduce, "flat", 8, 16) / seconds(&model, Allreduce, "recursive_doubling", 8, 16)
    };
    assert!(flat_over_doubling(1) > 1.0 && flat_over_doubling(16) < 0.7);
}

#[test]
fn thousands_of_nodes_take_their_rounds() {
    for (kind, name, rounds) in
        [(Allreduce, "ring", 8190.0), (Allreduce, "mesh_ring_ring", 252.0), (Broadcast, "chain", 4095.0)]
    {
        let model = CostModel { gap: 0.0, latency: 1.0, ..postal(2.0) };
        assert!((seconds(&model, kind, name, 4, 4096) - rounds).abs() < 1e-3, "{name}");
    }
}

#[test]
fn the_model_counts_the_rounds_that_the_schedules_have() {
    for placement in [even(1, 2), even(2, 1), even(8, 2), even(16, 1)] {
        for signature in collectives().map(|kind| signature(kind, 64)) {
            for choice in candidates(&CostModel::default(), &signature, &placement) {
                let transfers = transfers(&signature, &placement, &choice).unwrap();
                let rounds = transfers.iter().map(|transfer| transfer.round).max().unwrap_or(0);
                // A ragged mesh may be one short.
                let counted = choice.rounds(&signature, &placement);
                assert!((rounds..=rounds + 1).contains(&counted), "{signature} {choice:?}: {counted} for {rounds}");
            }
        }
    }
}
