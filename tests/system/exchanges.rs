//! Large exchanges, which follow a schedule.

use muster::ErrorKind;
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{
    direct::until_direct,
    harness::{Cluster, Rank, assert_same, fails},
};

/// Rank 1 sends nothing, rank 2 gets nothing, and the longest blocks pass a staging window.
fn count(from: usize, to: usize) -> usize {
    if from == 1 || to == 2 { 0 } else { [0, 7, 40_001, 300_000, 1_200_000][(3 * from + to) % 5] }
}

fn block(from: usize, to: usize, round: usize) -> impl Iterator<Item = u32> {
    (0..count(from, to)).map(move |index| (index << 10 | from << 6 | to << 2 | round) as u32)
}

#[test]
fn a_large_uneven_exchange_is_right_in_every_order_and_when_repeated() {
    let cluster = Cluster::start(4);
    for forced in ["", "alltoallv=rotation", "alltoallv=greedy", "alltoallv=unscheduled"] {
        cluster.job(&[0, 1, 2, 3, 0, 3]).env("MUSTER_ALGORITHM", forced).run(|world| {
            let me = world.rank();
            let sent: Vec<_> = world.everyone().map(|to| count(me, to)).collect();
            let taken: Vec<_> = world.everyone().map(|from| count(from, me)).collect();
            for round in 0..3 {
                let input: Vec<_> = world.everyone().flat_map(|to| block(me, to, round)).collect();
                let expected: Vec<_> = world.everyone().flat_map(|from| block(from, me, round)).collect();
                let mut output = vec![0; expected.len()];
                world.alltoallv(&mut output, &input, &taken, &sent).unwrap();
                assert_same(&output, &expected, (me, round));
            }
        });
    }
}

#[test]
fn a_receiver_that_counts_a_long_block_differently_gets_a_mismatch() {
    Cluster::start(3).job(&[0, 1, 2]).run(|world| {
        let (sent, mut taken) = (vec![409_600_usize; 3], vec![409_600_usize; 3]);
        taken[0] -= if world.rank() == 2 { 2 } else { 0 };
        let (input, mut output) = (vec![1_u32; sent.iter().sum()], vec![0; taken.iter().sum()]);
        // A rank that had its whole part hears of it at its next call.
        let outcome = world.alltoallv(&mut output, &input, &taken, &sent).and_then(|()| world.barrier());
        let message = fails(outcome, ErrorKind::Mismatch).to_string();
        assert!(message.contains("409600") && message.contains("409598"), "{message}");
        world.meet("failed", world.everyone());
    });
}

/// An alltoallv of these counts, and an allgatherv of their first column. Returns how many took direct links.
fn exchange(world: &Rank, counts: &[Vec<usize>], salt: usize, posts: bool) -> u64 {
    let (me, before) = (world.rank(), world.direct_calls());
    let block =
        |from: usize, to: usize| (0..counts[from][to]).map(move |at| (at << 12 | from << 9 | to << 6 | salt) as u64);
    let column = |to: usize| world.everyone().map(|from| counts[from][to]).collect::<Vec<_>>();
    let (input, taken): (Vec<_>, _) = (world.everyone().flat_map(|to| block(me, to)).collect(), column(me));
    let mut output = vec![0; taken.iter().sum()];
    if posts {
        output = world.ialltoallv(output, input, &taken, &counts[me]).unwrap().wait().unwrap().0;
    } else {
        world.alltoallv(&mut output, &input, &taken, &counts[me]).unwrap();
    }
    assert_same(&output, &world.everyone().flat_map(|from| block(from, me)).collect::<Vec<_>>(), salt);
    let mut all = vec![0; column(0).iter().sum()];
    world.allgatherv(&mut all, &block(me, 0).collect::<Vec<_>>(), &column(0)).unwrap();
    assert_same(&all, &world.everyone().flat_map(|from| block(from, 0)).collect::<Vec<_>>(), salt);
    world.direct_calls() - before
}

#[test]
fn uneven_calls_take_direct_links_unless_some_nodes_carry_far_more_than_others() {
    let cluster = Cluster::start(4);
    for placement in [&[0, 1][..], &[2, 0, 3, 1]] {
        cluster.job(placement).run(|world| {
            let (size, mut random) = (world.size(), StdRng::seed_from_u64(1));
            let matrix = |count: &mut dyn FnMut(usize, usize) -> usize| -> Vec<Vec<usize>> {
                (0..size).map(|from| (0..size).map(|to| count(from, to)).collect()).collect()
            };
            until_direct(world, || _ = exchange(world, &matrix(&mut |_, _| 1), 0, false));
            let long = u64::from(size == 2);
            let level = matrix(&mut |from, to| [9, 150_001, 0, 40_000][(size + to - from) % size]);
            assert_eq!(exchange(world, &level, 1, false), 1 + long);
            assert_eq!(exchange(world, &level, 2, world.rank() == 1), long);
            assert_eq!(exchange(world, &matrix(&mut |_, to| if to == 0 { 50_000 } else { 3 }), 3, false), 2 * long);
            for salt in 4..40 {
                let short = matrix(&mut |_, _| [0, 0, 1, 500, 4000][random.random_range(0..5)]);
                assert_eq!(exchange(world, &short, salt, false), 2);
            }
            let mut data: Vec<_> = (0..size * 30_000).map(|at| (at / 30_000 * 10 + world.rank()) as u32).collect();
            world.alltoallv_in_place(&mut data, &vec![30_000; size]).unwrap();
            assert!(data.iter().enumerate().all(|(at, &value)| value as usize == world.rank() * 10 + at / 30_000));

            let (sent, mut taken) = (vec![70_usize; size], vec![70_usize; size]);
            taken[0] += usize::from(world.rank() == 1);
            let mut output = vec![0; taken.iter().sum()];
            let outcome = world.alltoallv(&mut output, &vec![1_u32; 70 * size], &taken, &sent);
            let message = fails(outcome.and_then(|()| world.barrier()), ErrorKind::Mismatch).to_string();
            assert!(message.contains("70") && message.contains("71"), "{message}");
            world.meet("failed", world.everyone());
        });
    }
}
