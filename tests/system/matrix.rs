//! Every operation against the sequential reference: on each transport, way in, placement and algorithm.

use muster::{Reduction, Way};
use muster_schedule::{Placement, applicable};

use crate::{
    harness::{Cluster, Rank, WAYS},
    reference::{Case, beyond_the_window, check, every_type, kinds, multi_slab, short},
};

/// Uneven, with each node's ranks together.
const UNEVEN: [usize; 5] = [0, 1, 1, 1, 2];

/// Uneven, with no node's ranks together, and rank 0 away from the rendezvous.
const INTERLEAVED: [usize; 5] = [1, 0, 2, 1, 0];

fn everything(world: &Rank) {
    check(world, [short(), every_type(), multi_slab(), beyond_the_window(world.size())].concat());
}

fn across_nodes(flags: &[&str], transport: &str, placement: &[usize], ways: &[Way]) {
    let cluster = Cluster::with_flags(3, flags);
    cluster.job(placement).ways(ways).run(everything);
    let links: Vec<_> = (0..3).flat_map(|node| cluster.status(node).links).collect();
    assert!(links.iter().all(|link| link.transport == transport), "{links:?}");
    assert!(links.iter().any(|link| link.sent_bytes > 4 << 20), "{links:?}");
}

#[test]
fn everything_is_right_over_tcp_with_uneven_placement() {
    across_nodes(&[], "tcp", &UNEVEN, &[Way::Rings]);
}

#[test]
fn everything_is_right_over_plaintext_tcp_with_interleaved_placement() {
    across_nodes(&["--plaintext"], "tcp-plaintext", &INTERLEAVED, &[Way::Rings]);
}

#[test]
fn everything_is_right_over_quic_with_all_ways_in_one_job() {
    across_nodes(&["--transport", "quic"], "quic", &INTERLEAVED, &WAYS);
}

#[test]
fn everything_is_right_through_grpc_with_arena_ranges() {
    across_nodes(&[], "tcp", &[0, 1, 2, 1], &[Way::GrpcArena]);
}

#[test]
fn everything_is_right_through_grpc_with_inline_bytes() {
    across_nodes(&[], "tcp", &[0, 0, 1, 2], &[Way::GrpcInline]);
}

#[test]
fn everything_is_right_on_one_node() {
    Cluster::start(1).job(&[0; 5]).run(everything);
}

#[test]
fn everything_is_right_on_one_node_with_all_ways_in_one_job() {
    Cluster::start(1).job(&[0; 4]).ways(&WAYS).run(everything);
}

#[test]
fn everything_is_right_with_one_rank() {
    Cluster::start(1).job(&[0]).run_each_way(everything);
}

#[test]
fn everything_is_right_with_three_progress_threads() {
    let cluster = Cluster::with_flags(3, &["--threads", "3"]);
    assert_eq!(cluster.status(0).threads, 3);
    cluster.job(&UNEVEN).ways(&[Way::Rings, Way::Rings, Way::GrpcArena]).run(|world| {
        // A group belongs to one thread, so it takes many to reach them all.
        let cases = [short(), every_type(), multi_slab()].concat();
        for share in 0..12 {
            check(&world.duplicate().unwrap(), cases.iter().copied().skip(share).step_by(12));
        }
    });
}

#[test]
fn every_type_is_right_in_reproducible_mode() {
    let job = |cluster: &Cluster, placement: &[usize]| {
        let job = cluster.job(placement).env("MUSTER_REPRODUCIBLE", "1");
        job.run(|world| {
            check(world, [every_type(), multi_slab()].concat().into_iter().filter(|case| case.kind.reduces()))
        });
    };
    job(&Cluster::start(3), &INTERLEAVED);
    job(&Cluster::start(1), &[0; 3]);
}

/// Runs a job for each n that forces the nth algorithm of every kind that has so many, among those that
/// apply and have a `wanted` name.
fn force_each_algorithm(nodes: usize, placement: &[usize], wanted: fn(&str) -> bool) {
    let (cluster, placed) = (Cluster::start(nodes), Placement::new(placement));
    let names = |kind| applicable(kind, &placed).map(|algorithm| algorithm.name).filter(|name| wanted(name));
    for nth in 0.. {
        let forced: Vec<_> = kinds().filter_map(|kind| Some((kind, names(kind).nth(nth)?))).collect();
        if forced.is_empty() {
            return;
        }
        let choices: Vec<_> = forced.iter().map(|(kind, name)| format!("{kind}={name}")).collect();
        let kinds: Vec<_> = forced.iter().map(|&(kind, _)| kind as u8).collect();
        cluster.job(placement).env("MUSTER_ALGORITHM", &choices.join(",")).argument(kinds).run(|world| {
            let kinds: Vec<u8> = world.argument();
            // Not every algorithm may run a half-precision sum, or an integer average.
            let is_exact_average = |case: &Case| case.dtype.is_integer() && case.reduction == Some(Reduction::Avg);
            let applies =
                |case: &Case| kinds.contains(&(case.kind as u8)) && !case.dtype.is_half() && !is_exact_average(case);
            let types = every_type().into_iter().step_by(7).collect();
            check(world, [short(), types, multi_slab()].concat().into_iter().filter(applies));
        });
    }
}

#[test]
fn every_algorithm_is_right_on_five_nodes() {
    force_each_algorithm(5, &[0, 1, 1, 2, 3, 4], |name| !name.starts_with("mesh"));
}

#[test]
fn every_algorithm_that_allows_it_is_right_with_interleaved_placement() {
    force_each_algorithm(4, &[2, 0, 1, 2, 3, 0], |_| true);
}

#[test]
fn every_mesh_of_three_axes_is_right_on_eight_nodes() {
    force_each_algorithm(8, &[0, 1, 2, 3, 4, 5, 6, 7, 2], |name| name.matches('_').count() == 3);
}
