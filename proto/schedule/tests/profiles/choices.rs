use muster_api::{Dtype, Kind, Node, Reduction, Signature, link::Facts};
use muster_schedule::{
    Basis, Placement, Step, Table, algorithm, algorithms, candidates, choose,
    profile::{Costs, KINDS, Profile, Rule, Tuned, measured_call},
};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IteratorRandom};

use super::VERSION_1;

fn table(text: &str) -> Table {
    Table::new(Some(&text.parse().unwrap()), &Facts::default())
}

fn group(nodes: u32, ranks_each: u32) -> Placement {
    Placement::new((0..nodes * ranks_each).map(|rank| rank / ranks_each))
}

fn answer(table: &Table, call: &Signature, placement: &Placement) -> (&'static str, Basis) {
    (table.choose(call, placement).unwrap().algorithm.name, table.basis(call, placement))
}

#[test]
fn a_rule_decides_up_to_its_size_and_for_the_kinds_that_follow_it() {
    let (table, sixteen) = (table(VERSION_1), group(16, 1));
    let ask = |kind, bytes| answer(&table, &measured_call(kind, 16, bytes), &sixteen);
    assert_eq!(ask(Kind::Barrier, 0), ("dissemination", Basis::Tuned));
    assert_eq!(ask(Kind::Broadcast, 3000), ("binomial", Basis::Tuned));
    assert_eq!(ask(Kind::Broadcast, 3004), ("alpha", Basis::Tuned));
    assert_eq!(ask(Kind::ReduceScatter, 65536), ("direct", Basis::Tuned));
    assert_eq!(ask(Kind::ReduceScatter, 65600), ("ring", Basis::Tuned));
    assert_eq!(ask(Kind::Allgather, 64).1, Basis::Model);
    let uneven = Signature { kind: Kind::ReduceScatterv, ..measured_call(Kind::Reduce, 16, 65536) };
    assert_eq!(answer(&table, &uneven, &sixteen), ("direct", Basis::Tuned));
    assert_eq!(answer(&table, &measured_call(Kind::Exscan, 32, 8), &group(8, 4)), ("chain", Basis::Tuned));
}

#[test]
fn a_rule_gives_way_to_a_forced_algorithm_and_to_the_rules_of_arithmetic() {
    let (table, sixteen, call) = (table(VERSION_1), group(16, 1), measured_call(Kind::Allreduce, 16, 8 << 20));
    let forced = Signature { forced: algorithm(Kind::Allreduce, "flat").unwrap().id, ..call };
    assert_eq!([call, forced].map(|call| answer(&table, &call, &sixteen).0), ["ring", "flat"]);
    for strict in [Signature { dtype: Dtype::F16, ..call }, Signature { reproducible: true, ..call }] {
        assert_eq!(table.choose(&strict, &sixteen), choose(&table.model, &strict, &sixteen));
        assert_ne!(answer(&table, &strict, &sixteen).0, "ring");
    }
    assert!(table.choose(&Signature { reduction: None, ..call }, &sixteen).is_err());
}

#[test]
fn a_winner_that_the_model_underrates_holds_nearby_and_fades_far_away() {
    let rules = |nodes| format!("[[tuned]]\nnodes = {nodes}\nbroadcast = [{{ up-to-bytes = 262144, use = 'flat' }}]\n");
    let table = table(&format!("version = 1\n{}{}[end]", rules(8), rules(16)));
    let ask = |nodes, ranks_each, bytes| {
        answer(&table, &measured_call(Kind::Broadcast, nodes * ranks_each, bytes), &group(nodes, ranks_each))
    };
    assert_eq!(ask(8, 1, 256 << 10), ("flat", Basis::Tuned));
    assert_eq!(ask(8, 1, 260 << 10), ("flat", Basis::Near { nodes: 8, ranks: 8 }));
    assert_eq!(ask(13, 1, 256 << 10), ("flat", Basis::Near { nodes: 16, ranks: 16 }));
    for (nodes, bytes) in [(8, 4 << 20), (30, 256 << 10), (200, 256 << 10)] {
        let (name, basis) = ask(nodes, 1, bytes);
        assert!(name != "flat" && basis == Basis::Model, "{nodes} nodes, {bytes} bytes: {name}");
    }
}

#[test]
fn whatever_the_rules_a_choice_applies_and_is_the_models_far_past_them() {
    let random = &mut StdRng::seed_from_u64(8);
    for _ in 0..150 {
        let kind = KINDS[random.random_range(0..KINDS.len())];
        let mut tuned = |nodes| {
            let rules = [4096, 1 << 18].map(|up_to| Rule { up_to, algorithm: algorithms(kind).choose(random) });
            Tuned { kind, nodes, ranks: nodes * random.random_range(1..4), rules: rules.into() }
        };
        let tuned = [4, 9, 16].map(&mut tuned).into();
        // Any user may bring a profile, so the costs are sometimes the most absurd that are accepted.
        let mut cost = |least, most| [None, None, Some(least), Some(most)][random.random_range(0..4)];
        let costs = Costs { latency_us: cost(0.0, 1e8), gap_us: cost(0.0, 1e8), bandwidth_mb_per_s: cost(1e-6, 1e9) };
        let profile = Profile { costs, tuned, rules_only: false };
        let table = Table::new(Some(&profile), &Facts::default());
        for _ in 0..12 {
            let placement = group(random.random_range(1..40), random.random_range(1..4));
            let bytes = 1 << random.random_range(0..36);
            let mut call = measured_call(kind, placement.size(), bytes);
            call.reproducible = kind.reduces() && random.random_bool(0.3);
            call.dtype = if kind.reduces() && random.random_bool(0.3) { Dtype::Bf16 } else { call.dtype };
            let choice = table.choose(&call, &placement).unwrap();
            assert!(choice.eligible && candidates(&table.model, &call, &placement).contains(&choice), "{call}");
            if bytes >= 1 << 30 && kind != Kind::Barrier || placement.nodes() > 32 {
                assert!(choice.seconds <= 1.01 * choose(&table.model, &call, &placement).unwrap().seconds, "{call}");
            }
        }
    }
}

#[test]
fn with_rules_only_the_costs_change_nothing_that_no_rule_names() {
    let rules = "broadcast = [{ up-to-bytes = 100, use = 'chain' }, { up-to-bytes = 9000, use = 'Default' }]";
    let text = format!("version = 2\nrules-only = true\ncosts.latency-us = 9000\n[[tuned]]\nnodes = 8\n{rules}\n[end]");
    let profile: Profile = text.parse().unwrap();
    assert_eq!(profile.to_string().parse(), Ok(profile));
    let (tuned, by_costs, mut changed) = (table(&text), table(&text.replace("true", "false")), 0);
    assert_eq!(answer(&tuned, &measured_call(Kind::Broadcast, 8, 100), &group(8, 1)), ("chain", Basis::Tuned));
    for (kind, nodes) in KINDS.into_iter().flat_map(|kind| [(kind, 8), (kind, 5)]) {
        for call in [104, 9000, 1 << 20].map(|bytes| measured_call(kind, nodes, bytes)) {
            let [tuned, by_costs, bare] =
                [&tuned, &by_costs, &Table::default()].map(|table| table.choose(&call, &group(nodes, 1)).unwrap());
            assert_eq!(tuned, bare);
            changed += usize::from(by_costs.algorithm != bare.algorithm);
        }
    }
    assert!(changed > 0);
}

#[test]
fn the_links_supply_the_costs_that_a_profile_lacks() {
    let facts = Facts { round_trip_us: 2000, bandwidth: 50_000_000, sharers: 8, cores: 2, ..Facts::default() };
    let profile = "version = 1\ncosts.latency-us = 7\n[end]".parse().unwrap();
    let (bare, profiled) = (Table::new(None, &facts).model, Table::new(Some(&profile), &facts).model);
    assert!(bare.latency > 1e-3 && (bare.bandwidth, bare.caution, bare.sharers, bare.cores) == (5e7, 1.0, 8, 2));
    assert_eq!(profiled, muster_schedule::CostModel { latency: 7e-6, ..bare });
    assert_eq!(Table::new(None, &Facts::default()), Table::default());
}

#[test]
fn what_the_links_have_measured_changes_a_choice_only_where_the_bits_stay_the_same() {
    let machines = Facts { sharers: 5, cores: 2, ..Facts::default() };
    let measured = [(0, 60_000_000), (2000, 0), (300, 12_000_000_000)].map(|(round_trip_us, bandwidth)| Facts {
        round_trip_us,
        bandwidth,
        ..machines
    });
    let rules = "version = 1\n[[tuned]]\nnodes = 4\nallreduce = [{ up-to-bytes = 9000, use = 'direct' }]\n[end]";
    let rules: Profile = rules.parse().unwrap();
    let how = |table: &Table, call: &Signature, placement: &Placement| {
        let choice = table.choose(call, placement).unwrap();
        let schedule = choice.schedule(call, placement, Node(0));
        // The slab decides which part an element is in.
        let has_parts = schedule.steps.iter().any(|step| matches!(step, Step::Read { part, .. } if part.of > 1));
        (choice.algorithm, has_parts.then_some(choice.slab), schedule)
    };
    let changes = |vary: &dyn Fn(Signature) -> Signature| {
        let mut changed = 0;
        for (profile, facts) in [None, Some(&rules)].into_iter().flat_map(|p| measured.map(|facts| (p, facts))) {
            let (fresh, warm) = (Table::new(profile, &machines), Table::new(profile, &facts));
            for placement in [group(2, 3), group(5, 1), group(12, 2)] {
                for kind in [Kind::Reduce, Kind::Allreduce, Kind::ReduceScatter, Kind::Scan] {
                    for call in (3..26).step_by(2).map(|bits| vary(measured_call(kind, placement.size(), 1 << bits))) {
                        changed += usize::from(how(&fresh, &call, &placement) != how(&warm, &call, &placement));
                    }
                }
            }
        }
        changed
    };
    use {Dtype::*, Reduction::*};
    for (dtype, reduction) in [(F32, Sum), (F64, Avg), (Bf16, Sum), (ComplexF32, Prod)] {
        assert_eq!(changes(&|call| Signature { dtype, reduction: Some(reduction), ..call }), 0, "{dtype} {reduction}");
    }
    let alpha = algorithm(Kind::Reduce, "alpha").unwrap().id;
    assert_eq!(changes(&|call| Signature { forced: if call.kind == Kind::Reduce { alpha } else { 0 }, ..call }), 0);
    assert!(changes(&|call| Signature { dtype: I32, ..call }) > 0);
    assert!(changes(&|call| Signature { reduction: Some(Max), ..call }) > 0);
}

#[test]
fn a_float_sum_whose_slabs_stay_whole_takes_the_slab_that_suits_the_measured_links() {
    let slow = Table::new(None, &Facts { bandwidth: 60_000_000, ..Facts::default() });
    let (call, placement) = (measured_call(Kind::Reduce, 4, 8 << 20), group(4, 1));
    let [fresh, warm] = [&Table::default(), &slow].map(|table| table.choose(&call, &placement).unwrap());
    assert!(warm.algorithm == fresh.algorithm && warm.slab < fresh.slab, "{fresh:?} {warm:?}");
}
