use std::collections::HashSet;

use muster_api::{Count, Dtype, Kind, Kind::*, Node, Signature, max_slab};
use muster_schedule::{Choice, CostModel, Order, Placement, Step, candidates, choose};

use crate::{chosen, collectives, even, forcing, schedules, signature};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

fn name(kind: Kind, bytes: u64, nodes: u32) -> &'static str {
    chosen(&signature(kind, bytes), &even(nodes, 1)).algorithm.name
}

/// The blocks on the busiest link, counted from the steps.
fn busiest_link(choice: &Choice, signature: &Signature, placement: &Placement) -> f64 {
    let mut links = vec![[0.0; 2]; placement.nodes() as usize];
    for (to, schedule) in schedules(choice, signature, placement).iter().enumerate() {
        for step in &schedule.steps {
            if let Step::Recv { from, part, .. } = step {
                links[from.index()][0] += 1.0 / f64::from(part.of);
                links[to][1] += 1.0 / f64::from(part.of);
            }
        }
    }
    links.into_iter().flatten().fold(0.0, f64::max)
}

#[test]
fn small_operations_are_flat_on_few_nodes_and_logarithmic_on_many() {
    assert_eq!([name(Barrier, 0, 8), name(Allreduce, 8, 8)], ["flat"; 2]);
    assert_eq!([name(Barrier, 0, 2), name(Allreduce, 8, 2)], ["dissemination", "recursive_doubling"]);
    assert_eq!(name(Allreduce, 16 * KIB, 8), "recursive_doubling");
    for nodes in [64, 100, 1000] {
        for kind in [Barrier, Broadcast, Reduce, Allreduce, Scan, Allgather, ReduceScatter] {
            let (signature, placement) = (signature(kind, 8), even(nodes, 1));
            let choice = chosen(&signature, &placement);
            let steps = choice.schedule(&signature, &placement, Node(0)).steps;
            let peers: HashSet<Node> = HashSet::from_iter(steps.iter().filter_map(|step| match *step {
                Step::Send { to: peer, .. } | Step::Recv { from: peer, .. } => Some(peer),
                _ => None,
            }));
            assert!(choice.rounds(&signature, &placement) <= nodes.ilog2() + 2, "{kind} {nodes} {choice:?}");
            assert!(peers.len() as u32 <= 4 * nodes.ilog2(), "{kind} {nodes} {choice:?}");
        }
    }
}

#[test]
fn large_operations_put_the_least_bytes_on_the_busiest_link_without_incast() {
    for (nodes, ranks) in [(2, 1), (3, 2), (5, 3), (8, 1), (16, 1), (33, 1)] {
        let placement = even(nodes, ranks);
        let (size, away) = (f64::from(nodes * ranks), f64::from(nodes - 1) / f64::from(nodes));
        let least = [
            (Broadcast, 1.0),
            (Reduce, 1.0),
            (Scan, 1.0),
            (Allreduce, 2.0 * away),
            (Allgather, size * away),
            (ReduceScatter, size * away),
        ];
        for (kind, least) in least {
            let blocks = if kind.splits_input() || kind.splits_output() { placement.size() } else { 1 };
            let signature = signature(kind, 8 * MIB / u64::from(blocks));
            let choice = chosen(&signature, &placement);
            assert!((busiest_link(&choice, &signature, &placement) - least).abs() < 1e-9, "{kind} {nodes} {choice:?}");
            assert!(!choice.paced, "{kind} {nodes} {choice:?}");
        }
    }
}

#[test]
fn large_half_sums_put_the_least_bytes_on_the_busiest_link_too() {
    for (kind, least) in [(Reduce, 1.0), (Allreduce, 1.75), (ReduceScatter, 14.0)] {
        let (signature, placement) = (Signature { dtype: Dtype::Bf16, ..signature(kind, 16 * MIB) }, even(8, 2));
        let choice = chosen(&signature, &placement);
        assert!((busiest_link(&choice, &signature, &placement) - least).abs() < 1e-9, "{kind} {choice:?}");
    }
}

#[test]
fn a_middling_broadcast_leaves_no_node_more_than_twice_and_has_small_frames() {
    for (bytes, most) in [(64 * KIB, 2.0), (128 * KIB, 2.0), (256 * KIB, 1.0)] {
        let (signature, placement) = (signature(Broadcast, bytes), even(16, 1));
        let choice = chosen(&signature, &placement);
        let Step::Read { part, .. } = choice.schedule(&signature, &placement, Node(0)).steps[0] else { panic!() };
        let frame = choice.slab / u64::from(part.of);
        assert!(busiest_link(&choice, &signature, &placement) <= most && frame <= 16 * KIB, "{choice:?}");
    }
}

#[test]
fn the_model_counts_the_bytes_that_the_schedules_move() {
    let ragged = [Placement::new([0, 1, 0, 2, 0, 0, 3, 1]), Placement::new([0, 1, 1, 1, 1, 2]), even(4, 3)];
    for placement in (1..=17).map(|nodes| even(nodes, 1)).chain(ragged) {
        for (kind, reproducible) in collectives().flat_map(|kind| [(kind, false), (kind, true)]) {
            if kind.is_uneven() || kind == Barrier {
                continue;
            }
            let signature = Signature { reproducible, ..signature(kind, 4) };
            for choice in candidates(&CostModel::default(), &signature, &placement) {
                let counted = choice.busiest_link(&signature, &placement) / 4.0;
                let excess = counted - busiest_link(&choice, &signature, &placement);
                // The last rank of an exclusive scan sends nothing, which the model leaves out.
                let exact = placement.size() == placement.nodes() && kind != Exscan;
                assert!(excess > -1e-9 && (excess < 1e-9 || !exact), "{signature} {choice:?} {placement:?} {excess}");
            }
        }
    }
}

#[test]
fn slabs_are_powers_of_two_that_keep_frames_within_their_limits() {
    for placement in [even(1, 4), even(2, 1), even(3, 1), even(5, 3), even(16, 1), even(40, 8)] {
        for (kind, count) in collectives().flat_map(|kind| [0, 1, 5000, 1 << 21, u64::MAX].map(|count| (kind, count))) {
            let signature = Signature { count: Count(count), ..signature(kind, 0) };
            let choices = candidates(&CostModel::default(), &signature, &placement);
            assert!(choices.is_sorted_by_key(|choice| choice.seconds));
            for choice in choices {
                let steps = choice.schedule(&signature, &placement, Node(0)).steps;
                let parts = steps.iter().find_map(|step| match step {
                    Step::Read { part, .. } | Step::Recv { part, .. } => Some(u64::from(part.of)),
                    _ => None,
                });
                let limit = match placement.nodes() {
                    1 | 2 => 256 * KIB,
                    _ if choice.paced => 32 * KIB,
                    _ => 64 * KIB,
                };
                assert!(choice.slab.is_power_of_two() && choice.seconds.is_finite(), "{signature} {choice:?}");
                assert!((4 * KIB..=max_slab(kind, placement.size())).contains(&choice.slab), "{signature} {choice:?}");
                assert!(choice.slab / parts.unwrap() <= limit, "{signature} {choice:?}");
            }
        }
    }
}

#[test]
fn only_bulk_data_from_several_nodes_at_once_is_paced() {
    let paced = |signature: Signature, nodes| chosen(&signature, &even(nodes, 1)).paced;
    for kind in [Alltoall, Gather, ReduceScatter] {
        let name = if kind == Alltoall { "pairwise" } else { "direct" };
        let of = |bytes| forcing(signature(kind, bytes), name);
        assert_eq!([paced(of(MIB), 8), paced(of(KIB), 8), paced(of(MIB), 2)], [true, false, false]);
    }
    assert_eq!([Alltoallv, Gatherv, Scatterv].map(|kind| paced(signature(kind, 0), 8)), [true, true, false]);
}

#[test]
fn an_alltoall_is_scheduled_wherever_it_needs_pacing_and_other_orders_must_be_forced() {
    let how = |signature: Signature, nodes| {
        let choice = chosen(&signature, &even(nodes, 1));
        (choice.algorithm.name, choice.paced, choice.order)
    };
    let (small, large, uneven) = (signature(Alltoall, KIB), signature(Alltoall, MIB), signature(Alltoallv, 0));
    assert_eq!([how(large, 8), how(large, 3), how(uneven, 3)], [("scheduled", true, Order::Scheduled); 3]);
    assert_eq!([how(small, 3), how(large, 2), how(uneven, 2)], [("pairwise", false, Order::Unscheduled); 3]);
    assert_eq!(how(forcing(large, "pairwise"), 8), ("pairwise", true, Order::Rotation));
    assert_eq!(how(forcing(large, "unscheduled"), 8), ("unscheduled", false, Order::Unscheduled));
    for (name, order) in [("scheduled", Order::Scheduled), ("rotation", Order::Rotation), ("greedy", Order::Greedy)] {
        assert_eq!([8, 2].map(|nodes| how(forcing(small, name), nodes)), [(name, true, order), (name, false, order)]);
    }
}

#[test]
fn the_choice_follows_the_model() {
    let (signature, placement) = (signature(Broadcast, 64 * KIB), even(16, 1));
    let under = |model| choose(&model, &signature, &placement).unwrap().algorithm.name;
    assert_eq!(under(CostModel { latency: 10e-3, ..CostModel::default() }), "flat");
    assert_eq!(under(CostModel { bandwidth: 10e6, ..CostModel::default() }), "double_tree");
}

#[test]
fn nodes_that_share_cores_send_the_fewest_messages() {
    let (signature, placement) = (signature(Allreduce, 16 * KIB), even(8, 1));
    let messages = |sharers, cores| {
        let choice = choose(&CostModel { sharers, cores, ..CostModel::default() }, &signature, &placement).unwrap();
        let steps = schedules(&choice, &signature, &placement).into_iter().flat_map(|schedule| schedule.steps);
        steps.filter(|step| matches!(step, Step::Send { .. })).count()
    };
    assert_eq!([messages(8, 2), messages(8, 8), messages(1, 2)], [14, 24, 24]);
}

#[test]
fn nodes_that_share_cores_pass_a_middling_broadcast_on_in_few_frames() {
    for (nodes, bytes) in [(6, 48 * KIB), (6, 64 * KIB), (6, 300 * KIB), (16, 256 * KIB)] {
        let model = CostModel { sharers: nodes, cores: 2, ..CostModel::default() };
        let choice = choose(&model, &signature(Broadcast, bytes), &even(nodes, 1)).unwrap();
        assert_eq!((choice.algorithm.name, choice.slab), ("chain", 16 * KIB), "{nodes} {bytes}");
    }
}

#[test]
fn a_model_with_absurd_figures_is_refused_by_name() {
    let usual = CostModel::default();
    assert_eq!(usual.check(), Ok(()));
    for (model, name) in [
        (CostModel { latency: f64::NAN, ..usual }, "latency"),
        (CostModel { gap: -1.0, ..usual }, "gap"),
        (CostModel { bandwidth: 0.0, ..usual }, "bandwidth"),
        (CostModel { cores: 0, ..usual }, "cores"),
    ] {
        assert!(model.check().unwrap_err().starts_with(name));
    }
}
