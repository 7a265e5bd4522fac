use muster_api::{Dtype, Kind, Rank, Signature};
use muster_schedule::{CostModel, Forced, Placement, algorithms, candidates, choose};

use crate::{chosen, collectives, even, forcing, signature};

fn refusal(signature: Signature, placement: &Placement, argument: &str) -> String {
    let error = choose(&CostModel::default(), &signature, placement).unwrap_err();
    assert_eq!(error.argument(), Some(argument));
    error.to_string()
}

#[test]
fn every_algorithm_can_be_forced_by_its_name() {
    for kind in collectives() {
        for algorithm in algorithms(kind) {
            let forced = Forced::parse(&format!("{kind}={}", algorithm.name)).unwrap().get(kind);
            assert_eq!(chosen(&Signature { forced, ..signature(kind, 64) }, &even(8, 2)).algorithm, algorithm);
        }
    }
}

#[test]
fn spaces_case_and_hyphens_do_not_matter() {
    let plain = Forced::parse("reduce_scatter=ring,allreduce=recursive_doubling").unwrap();
    assert_eq!(Forced::parse(" Reduce-Scatter = RING , allreduce=Recursive-doubling, ").unwrap(), plain);
    assert_eq!(plain.get(Kind::Recv), 0);
    assert_eq!(Forced::parse(" ").unwrap(), Forced::default());
}

#[test]
fn a_bad_list_is_refused_with_what_would_do() {
    for (text, hint) in [
        ("ring", "allreduce=ring"),
        ("allreduce=chain", "flat, recursive_doubling, ring, direct"),
        ("allreduce=", "flat, recursive_doubling"),
        ("bcast=chain", "barrier, broadcast, reduce"),
        ("send=flat", "scan, exscan"),
        ("scan=flat,scan=chain", "keep one"),
    ] {
        let error = Forced::parse(text).unwrap_err();
        assert_eq!(error.argument(), Some("algorithm"));
        assert!(error.to_string().contains(hint), "{error}");
    }
}

#[test]
fn a_forced_algorithm_that_cannot_apply_is_refused_with_the_reason() {
    let ring = forcing(signature(Kind::Allreduce, 64), "ring");
    let chain = forcing(signature(Kind::Scan, 64), "chain");
    for (signature, reason) in [
        (Signature { dtype: Dtype::F16, ..ring }, "round f16"),
        (Signature { reproducible: true, ..ring }, "rank order"),
        (Signature { forced: chain.forced, ..ring }, "no algorithm number"),
        (chain, "consecutive"),
        (forcing(ring, "mesh_ring_ring"), "two factors"),
        (forcing(signature(Kind::Reduce, 64), "mesh_flat_flat"), "4 nodes"),
    ] {
        let message = refusal(signature, &Placement::new([0, 1, 2, 0]), "algorithm");
        assert!(message.contains(reason) && message.contains("one of: ") && message.contains("flat"), "{message}");
    }
}

#[test]
fn what_has_no_schedule_is_refused() {
    refusal(signature(Kind::Send, 64), &even(2, 1), "kind");
    let astray = Signature { root: Rank(2), ..signature(Kind::Broadcast, 64) };
    refusal(astray, &even(2, 1), "root");
    assert!(candidates(&CostModel::default(), &astray, &even(2, 1)).is_empty());
}
