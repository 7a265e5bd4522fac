//! The promises of `docs/reference/arithmetic.md` that involve more than one rank, on sums that are not exact.

use muster::{Element, Group, Kind, Reduction, bf16, f16};
use muster_schedule::{Placement, applicable};

use crate::{
    harness::{Cluster, WAYS, assert_same},
    reference::hash,
};

const LENGTHS: [usize; 3] = [3, 1001, 200_001];

/// Numbers of such different sizes that their sum depends on its order.
fn terms(rank: usize, len: usize) -> Vec<f32> {
    let term = |bits: u64| (bits as i32) as f32 / (1_u64 << (16 + (bits >> 60))) as f32;
    (0..len).map(|index| term(hash(&[rank as u64, index as u64]))).collect()
}

fn fold(ranks: impl Iterator<Item = usize>, len: usize) -> Vec<f32> {
    let add = |sums: Vec<f32>, terms: Vec<f32>| sums.iter().zip(terms).map(|(sum, term)| sum + term).collect();
    ranks.map(|rank| terms(rank, len)).reduce(add).unwrap()
}

/// An allreduce in which, for each element, a different rank gives `odd` and the others `usual`.
fn with_one_odd<T: Element>(group: &Group, len: usize, reduction: Reduction, odd: T, usual: T) -> Vec<T> {
    let term = |index: usize| if (index + len) % group.size() == group.rank() { odd } else { usual };
    let mut data: Vec<T> = (0..len).map(term).collect();
    group.allreduce(&mut data, reduction).unwrap();
    data
}

#[test]
fn all_ranks_of_an_allreduce_get_the_same_bits_whoever_arrives_first() {
    let cluster = Cluster::start(3);
    let placement = Placement::new(0..3);
    let forced = applicable(Kind::Allreduce, &placement).map(|algorithm| format!("allreduce={}", algorithm.name));
    let across = forced.map(|forced| cluster.job(&[0, 1, 2, 1, 1]).env("MUSTER_ALGORITHM", &forced));
    for job in across.chain([cluster.job(&[0; 5])]) {
        let notes = job.run(|world| {
            let (rank, mut digests) = (world.rank(), Vec::new());
            for len in LENGTHS {
                let sum_after = |round, earlier: std::ops::Range<usize>| {
                    world.follow(format!("posted {len} {round}"), earlier);
                    let request = world.iallreduce(terms(rank, len), Reduction::Sum).unwrap();
                    world.reach(format!("posted {len} {round}"));
                    request.wait().unwrap()
                };
                let (rising, falling) = (sum_after(0, 0..rank), sum_after(1, rank + 1..world.size()));
                let mut blocking = terms(rank, len);
                world.allreduce(&mut blocking, Reduction::Sum).unwrap();
                assert_same(&falling, &rising, "another order of arrival");
                assert_same(&blocking, &rising, "a blocking call");
                // Terms are below 2^15, so each of four additions is off by at most 2^-7, here and there.
                assert!(rising.iter().zip(fold(world.everyone(), len)).all(|(a, b)| (a - b).abs() <= 0.0625));
                digests.push(hash(&rising.iter().map(|sum| sum.to_bits().into()).collect::<Vec<_>>()));
            }
            world.notes.write(format!("digests {rank}"), digests);
        });
        let digests: Vec<Vec<u64>> = (0..5).map(|rank| notes.read(format!("digests {rank}"))).collect();
        assert!(digests.iter().all(|digest| *digest == digests[0]), "{digests:?}");
    }
}

#[test]
fn half_precision_sums_accumulate_in_f32() {
    // Adding 1 to 256 in bf16, or to 2048 in f16, changes nothing. Each node's own sum is exact.
    let cluster = Cluster::start(5);
    for placement in [[0, 1, 2, 3, 4, 1, 2], [0; 7]] {
        cluster.job(&placement).run(|world| {
            let term = |first: f32| if world.rank() == 0 { first } else { 1.0 };
            for len in LENGTHS {
                let mut brain = vec![bf16::from_f32(term(256.0)); len];
                world.allreduce(&mut brain, Reduction::Sum).unwrap();
                assert_same(&brain, &vec![bf16::from_f32(262.0); len], "bf16");
                let mut half = vec![f16::from_f32(term(2048.0)); len];
                world.reduce(&mut half, Reduction::Sum, 0).unwrap();
                assert_same(&half, &vec![f16::from_f32(term(2054.0)); len], "f16");
            }
        });
    }
}

#[test]
fn an_integer_average_is_exact_where_its_sum_would_wrap() {
    let cluster = Cluster::start(3);
    for placement in [[0, 1, 2, 1, 0], [0, 0, 1, 1, 1], [0; 5]] {
        cluster.job(&placement).run(|world| {
            macro_rules! at_both_ends {
                ($($type:ty),*) => {$(
                    for (len, (usual, odd, mean)) in [3, 20_001].into_iter().zip([
                        (<$type>::MAX, <$type>::MAX - 10, <$type>::MAX - 2),
                        (<$type>::MIN, <$type>::MIN + 10, <$type>::MIN + 2),
                    ]) {
                        let what = stringify!($type);
                        assert_same(&with_one_odd(world, len, Reduction::Avg, odd, usual), &vec![mean; len], what);
                        let (same, mut result) = (vec![usual; 5 * len], vec![1; len]);
                        world.reduce_scatter(&mut result, &same, Reduction::Avg).unwrap();
                        assert_same(&result, &same[..len], what);
                        result.fill(1);
                        world.scan_into(&mut result, &same[..len], Reduction::Avg).unwrap();
                        assert_same(&result, &same[..len], what);
                        let reduced = world.ireduce(same.clone(), Reduction::Avg, 3).unwrap().wait().unwrap();
                        assert_same(&reduced, &same, what);
                    }
                )*};
            }
            at_both_ends!(i8, i16, i32, i64, u8, u16, u32, u64);
        });
    }
}

#[test]
fn nan_signed_zero_extremes_and_overflow_give_one_answer_wherever_they_sit() {
    let cluster = Cluster::start(9);
    for placement in [[0, 1, 2, 3, 4, 5, 6, 7, 8], [0; 9]] {
        cluster.job(&placement).run(|world| {
            for len in (1..=33).chain([1001, 40_003]) {
                let all = |reduction, odd: f32, usual: f32, expected: u32| {
                    let bits: Vec<_> =
                        with_one_odd(world, len, reduction, odd, usual).iter().map(|x| x.to_bits()).collect();
                    assert_same(&bits, &vec![expected; len], (reduction, odd, usual));
                };
                for reduction in [Reduction::Min, Reduction::Max] {
                    all(reduction, -f32::NAN, 1.0, 0x7fc0_0000);
                }
                all(Reduction::Min, -0.0, 0.0, 0x8000_0000);
                all(Reduction::Max, 0.0, -0.0, 0);
                assert_same(&with_one_odd(world, len, Reduction::Min, 0, u64::MAX), &vec![0; len], "u64");
                assert_same(&with_one_odd(world, len, Reduction::Sum, i8::MAX, 1), &vec![i8::MIN + 7; len], "i8");
                assert_same(&with_one_odd(world, len, Reduction::Sum, u16::MAX, 1), &vec![7; len], "u16");
                let [large, one, sum] = [256.0, 1.0, 264.0].map(bf16::from_f32);
                assert_same(&with_one_odd(world, len, Reduction::Sum, large, one), &vec![sum; len], "bf16");
            }
        });
    }
}

#[test]
fn reproducible_mode_sums_in_rank_order_on_any_placement_and_transport() {
    assert_ne!(fold(0..5, 1001), fold((0..5).rev(), 1001), "the order must matter");
    let (tcp, quic) = (Cluster::start(5), Cluster::with_flags(2, &["--transport", "quic"]));
    let jobs = [[0; 5], [0, 1, 2, 3, 4], [0, 0, 1, 1, 1], [2, 1, 0, 1, 2]].map(|placement| tcp.job(&placement));
    for job in jobs.into_iter().chain([quic.job(&[0, 1, 0, 1, 0]).ways(&WAYS)]) {
        job.env("MUSTER_REPRODUCIBLE", "1").run(|world| {
            let rank = world.rank();
            for len in LENGTHS.map(|len| len.next_multiple_of(5)) {
                let (mine, total, mut result) = (terms(rank, len), fold(0..5, len), vec![0.0; len]);
                world.allreduce_into(&mut result, &mine, Reduction::Sum).unwrap();
                assert_same(&result, &total, "allreduce");
                world.scan_into(&mut result, &mine, Reduction::Sum).unwrap();
                assert_same(&result, &fold(0..=rank, len), "scan");
                world.reduce_scatter(&mut result[..len / 5], &mine, Reduction::Sum).unwrap();
                assert_same(&result[..len / 5], &total[rank * len / 5..][..len / 5], "reduce_scatter");
                let result = world.ireduce(mine.clone(), Reduction::Sum, 3).unwrap().wait().unwrap();
                assert_same(&result, if rank == 3 { &total } else { &mine }, "reduce");
            }
        });
    }
}
