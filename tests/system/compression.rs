//! Compressed sums: their error bound, their bits on every path, values that are not finite, and mistakes.

use muster::{
    Compression::{self, Bf16, Int8},
    ErrorKind::Mismatch,
    Group,
    Reduction::{self, Avg, Max, Sum},
};

use crate::{
    direct::{connect, until_direct},
    harness::{Cluster, Rank, WAYS, assert_same, fails, on_several_nodes_and_on_one, refused},
    reference::hash,
};

/// Stretches of ordinary numbers, zeros, subnormals, huge numbers, and ordinary ones with outliers.
fn terms(rank: usize, len: usize) -> Vec<f32> {
    let term = |index: usize| {
        let bits = hash(&[rank as u64, index as u64]);
        let scales = [1.0, 0.0, 1e-42, 1e37, if bits >> 58 == 0 { 1e6 } else { 1e-3 }];
        (bits as i32) as f32 / i32::MAX as f32 * scales[index / 150 % 5]
    };
    (0..len).map(term).collect()
}

/// Compares `found`, which starts at element `start` of `len`, with the exact result and the stated bound.
fn assert_close(group: &Rank, found: &[f32], (start, len): (usize, usize), how: Reduction, form: Compression) {
    let (all, size) = ((0..group.size()).map(|rank| terms(rank, len)).collect::<Vec<_>>(), group.size() as f64);
    let runs = |terms: &Vec<f32>| {
        let greatest = |run: &[f32]| run.iter().fold(0.0, |most, term| term.abs().max(most));
        terms.chunks(if form == Int8 { 64 } else { 1 }).flat_map(|run| vec![greatest(run); run.len()]).collect()
    };
    let (magnitudes, divisor) = (all.iter().map(runs).collect::<Vec<Vec<f32>>>(), if how == Avg { size } else { 1.0 });
    let spans_racks = group.argument::<Option<String>>().is_some_and(|setting| setting == "racks");
    for (index, &found) in (start..).zip(found) {
        let total = |lists: &[Vec<f32>]| lists.iter().map(|list| f64::from(list[index])).sum::<f64>() / divisor;
        let (exact, magnitude) = (total(&all), total(&magnitudes));
        let floor = if magnitude > 0.0 { size / 2_f64.powi(133) } else { 0.0 };
        let bound = (1.0 / if spans_racks { 83.0 } else { 125.0 } + size / 2_f64.powi(23)) * magnitude + floor;
        assert!((f64::from(found) - exact).abs() <= bound, "{form} {how}, {index} of {len}: {found} for {exact}");
    }
}

fn in_racks() -> Cluster {
    let scripts = ["a", "b", "a", "b", "b"].map(|rack| format!("exec \"$@\" --location {rack}"));
    Cluster::by_scripts(None, &scripts.each_ref().map(String::as_str))
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn assert_all_ranks_have(group: &Group, values: &[f32]) {
    let mut first = bits(values);
    group.broadcast(&mut first, 0).unwrap();
    assert_same(&bits(values), &first, "the first rank's bits");
}

#[test]
fn a_compressed_allreduce_keeps_its_bound_and_gives_the_same_bits_on_every_rank_and_path() {
    let (cluster, racks) = (Cluster::start(4), in_racks());
    let jobs = [&[0, 1][..], &[0, 1, 2, 3], &[0, 1, 1, 2, 1]].map(|placement| cluster.job(placement));
    let others =
        [cluster.job(&[0, 1, 2]).ways(&WAYS).argument("grpc"), racks.job(&[0, 1, 2, 3, 4, 1]).argument("racks")];
    for job in jobs.into_iter().chain(others) {
        job.run(|world| {
            let by_grpc = world.argument::<Option<String>>().is_some_and(|setting| setting == "grpc");
            for len in [0, 1, 63, 65, 3001, 300_001] {
                for (form, how) in [(Bf16, Sum), (Int8, Avg)] {
                    let mine = terms(world.rank(), len);
                    let posted = world.iallreduce_compressed(mine.clone(), how, form).unwrap().wait().unwrap();
                    assert_all_ranks_have(world, &posted);
                    if world.rank() == 0 {
                        assert_close(world, &posted, (0, len), how, form);
                    }
                    let blocking = || {
                        let mut sums = mine.clone();
                        world.allreduce_compressed(&mut sums, how, form).unwrap();
                        assert_same(&bits(&sums), &bits(&posted), (len, form, how));
                    };
                    if by_grpc { blocking() } else { until_direct(world, blocking) }
                }
            }
        });
    }
}

#[test]
fn a_compressed_reduce_and_reduce_scatter_keep_the_bound() {
    let (cluster, racks) = (Cluster::start(3), in_racks());
    for job in [cluster.job(&[0, 1]), cluster.job(&[0, 1, 1, 2]), racks.job(&[0, 1, 2, 3, 1]).argument("racks")] {
        job.run(|world| {
            connect(world);
            let (rank, size) = (world.rank(), world.size());
            for share in [0, 64, 704, 40_000] {
                for (form, how) in [(Bf16, Avg), (Int8, Sum)] {
                    let (mine, len, mut own) = (terms(rank, size * share), size * share, vec![0.0; share]);
                    let posted = world.ireduce_scatter_compressed(own.clone(), mine.clone(), how, form).unwrap();
                    let posted = posted.wait().unwrap().0;
                    assert_close(world, &posted, (rank * share, len), how, form);
                    world.reduce_scatter_compressed(&mut own, &mine, how, form).unwrap();
                    assert_same(&bits(&own), &bits(&posted), (share, form));

                    let posted = world.ireduce_compressed(mine.clone(), how, 1, form).unwrap().wait().unwrap();
                    let mut sums = mine.clone();
                    world.reduce_compressed(&mut sums, how, 1, form).unwrap();
                    assert_same(&bits(&sums), &bits(if rank == 1 { &posted } else { &mine }), (share, form));
                    if rank == 1 {
                        assert_close(world, &sums, (0, len), how, form);
                    }
                }
            }
        });
    }
}

#[test]
fn a_sum_is_compressed_only_between_nodes_and_is_finite_where_it_would_have_been() {
    on_several_nodes_and_on_one(|job| {
        job.run(|world| {
            let (infinity, nan, most) = (f32::INFINITY, f32::NAN, f32::MAX);
            // What each of the four ranks gives, and the sum.
            let cases = [
                ([1.0, infinity, 1.0, 1.0], infinity),
                ([1.0, 1.0, 1.0, -infinity], -infinity),
                ([infinity, 1.0, 1.0, -infinity], nan),
                ([f32::from_bits(0xff80_0001), 1.0, 1.0, 1.0], nan),
                ([most, 0.0, 0.0, most], infinity),
                ([0.0, 0.0, 0.0, -most], -most),
                ([most / 2.0, 0.0, 0.0, most / 2.0], most),
                ([most * 0.3, most * 0.303, 0.0, most * 0.396], most),
            ];
            for (form, len) in [(Bf16, 70), (Int8, 70), (Bf16, 100_000), (Int8, 100_000)] {
                for (given, sum) in cases {
                    let mut sums = vec![0.25; len];
                    sums.iter_mut().step_by(7).for_each(|term| *term = given[world.rank()]);
                    world.allreduce_compressed(&mut sums, Sum, form).unwrap();
                    for (index, found) in sums.into_iter().enumerate() {
                        let is_right = match (index % 7, sum.is_finite()) {
                            (0, true) => (found / sum - 1.0).abs() < 0.01,
                            (0, false) => found.to_bits() == sum.to_bits(),
                            // A huge term drowns its neighbours in int8.
                            _ if form == Int8 && given.contains(&0.0) => found.is_finite(),
                            _ => (found - 1.0).abs() < 0.03,
                        };
                        assert!(is_right, "{form} of {given:?}: {found} at {index}");
                    }
                }
                let (mut exact, mut sums) = (terms(world.rank(), len), terms(world.rank(), len));
                world.allreduce(&mut exact, Sum).unwrap();
                world.allreduce_compressed(&mut sums, Sum, form).unwrap();
                assert_eq!(bits(&sums) == bits(&exact), world.nodes() == [world.nodes()[0]; 4]);
            }
        });
    });
}

#[test]
fn mistakes_in_compression_are_named() {
    on_several_nodes_and_on_one(|job| {
        job.run(|world| {
            refused(world.allreduce_compressed(&mut [1.0_f64], Sum, Bf16), "compress");
            refused(world.allreduce_compressed(&mut [1.0_f32], Max, Int8), "compress");
            for (odd, is_direct) in [(None, false), (Some(Bf16), false), (None, true)] {
                let group = world.duplicate().unwrap();
                if is_direct && world.nodes() != [world.nodes()[0]; 4] {
                    connect(&group);
                }
                let outcome = match if world.rank() == 3 { odd } else { Some(Int8) } {
                    Some(form) => group.allreduce_compressed(&mut [1.0_f32; 99], Sum, form),
                    None => group.allreduce(&mut [1.0_f32; 99], Sum),
                };
                let error = fails(outcome, Mismatch).to_string();
                assert!(error.contains("compressed to int8"), "{error}");
            }
        });
        job.env("MUSTER_REPRODUCIBLE", "1")
            .run(|world| refused(world.allreduce_compressed(&mut [1.0_f32], Sum, Bf16), "compress"));
    });
}
