//! Redistribution as one call, through real daemons.

use std::ptr;

use muster::{
    Dtype, ErrorKind, Group,
    redistribution::{Axis, Distribution, Order, Plan, RawPlan},
};

use crate::harness::{Cluster, WAYS, assert_same, fails, on_several_nodes_and_on_one, refused};

/// The indices that a part has of `len` elements in blocks of `block`, dealt to `parts`.
fn dealt(len: usize, parts: usize, block: usize, part: usize) -> impl Iterator<Item = u64> + Clone {
    (0..len).filter(move |index| index / block % parts == part).map(|index| index as u64)
}

fn cyclic(len: usize, parts: usize, block: usize) -> Distribution {
    Distribution::vector(Axis::cyclic(len, parts, block))
}

#[test]
fn a_vector_moves_between_rank_sets_of_any_size_on_every_way_in() {
    on_several_nodes_and_on_one(|job| {
        job.ways(&WAYS).run(|world| {
            let sets: [&[usize]; 4] = [&[0, 1, 2, 3], &[3, 0, 2], &[1], &[2, 0]];
            for (len, from, to) in [(1001, 0, 0), (1001, 0, 1), (77, 1, 2), (500, 2, 3), (2, 0, 1), (0, 3, 0)] {
                let [(from, input), (to, expected)] = [(sets[from], 3), (sets[to], 5)].map(|(ranks, block)| {
                    let part = ranks.iter().position(|&rank| rank == world.rank()).unwrap_or(ranks.len());
                    let share: Vec<u64> = dealt(len, ranks.len(), block, part).collect();
                    (cyclic(len, ranks.len(), block).ranks(ranks), share)
                });
                let mut output = vec![u64::MAX; expected.len()];
                world.redistribute(&mut output, &to, &input, &from).unwrap();
                assert_same(&output, &expected, (from, to));
            }
        });
    });
}

#[test]
fn a_plan_of_many_rounds_runs_again_and_again() {
    on_several_nodes_and_on_one(|job| {
        job.run(|world| {
            // Rank 1 has 20 MB, which is three rounds across nodes.
            const COUNTS: [usize; 4] = [1000, 2_500_003, 0, 7];
            let (rank, len) = (world.rank(), COUNTS.iter().sum());
            let from = Distribution::vector(Axis::irregular(COUNTS));
            let mut plan = Plan::new(world, &cyclic(len, 4, 500), &from).unwrap();
            let start: usize = COUNTS[..rank].iter().sum();
            let mut input: Vec<u64> = (start as u64..).take(COUNTS[rank]).collect();
            let mut expected: Vec<u64> = dealt(len, 4, 500, rank).collect();
            let mut output = vec![0; expected.len()];
            for run in 0..2 {
                plan.run(&mut output, &input).unwrap();
                assert_same(&output, &expected, run);
                input.iter_mut().chain(&mut expected).for_each(|element| *element = !*element);
            }
        });
    });
}

#[test]
fn rows_become_a_scalapack_matrix_whose_padding_is_left_alone() {
    Cluster::start(2).job(&[0, 1, 0, 1]).run(|world| {
        let (rank, m, n) = (world.rank(), 37, 29);
        let from = Distribution::matrix(Axis::block(m, 4), Axis::block(n, 1));
        let input: Vec<u64> =
            dealt(m, 4, 10, rank).flat_map(|row| (0..n as u64).map(move |at| row * 100 + at)).collect();

        // The grid is numbered by columns, and its second row has the first block.
        let (rows, columns) = (dealt(m, 2, 4, 1 - rank % 2), dealt(n, 2, 3, rank / 2));
        let leading = rows.clone().count() + rank;
        let descriptor = [1, 0, m as i32, n as i32, 4, 3, 1, 0, leading as i32];
        let to = Distribution::scalapack(&descriptor, 2, 2).unwrap().grid(Order::ColumnMajor);
        let column = |at| rows.clone().map(move |row| row * 100 + at).chain(vec![u64::MAX; rank]);
        let expected: Vec<u64> = columns.flat_map(column).collect();
        let mut output = vec![u64::MAX; to.local_len(rank).unwrap()];
        world.redistribute(&mut output, &to, &input, &from).unwrap();
        assert_same(&output, &expected, rank);
    });
}

#[test]
fn raw_elements_of_any_size_may_be_remapped_in_place() {
    Cluster::start(2).job(&[0, 1, 1]).run(|world| {
        // for i in 0..50 { a[2*i] = a[99 - i] }, with the old values on the right.
        let array = |stride, offset| Distribution::vector(Axis::cyclic(100, 3, 4).subscript(stride, offset, 50));
        let mut plan = RawPlan::new(world, &array(2, 0), &array(-1, 99), Dtype::U8, 3).unwrap();
        let own = dealt(100, 3, 4, world.rank());
        let mut data: Vec<u8> = own.clone().flat_map(|index| [index as u8; 3]).collect();
        let both = ptr::from_mut(&mut data[..]);
        // SAFETY: nothing else uses `data` meanwhile.
        unsafe { plan.run(both, both, None) }.unwrap();
        let expected: Vec<u8> = own.flat_map(|at| [if at % 2 == 0 { 99 - at / 2 } else { at } as u8; 3]).collect();
        assert_same(&data, &expected, world.rank());
    });
}

/// The text of the `Mismatch` that a redistribution of 64 elements gives, having written nothing.
fn mismatch<T: muster::Element + From<u8> + PartialEq>(group: &Group, to: Axis) -> String {
    let (input, mut output) = ([T::from(1); 64], [T::from(0); 64]);
    let outcome = group.redistribute(&mut output, &Distribution::vector(to), &input, &cyclic(64, 4, 16));
    assert!(output == [T::from(0); 64]);
    fails(outcome, ErrorKind::Mismatch).to_string()
}

#[test]
fn ranks_that_describe_different_things_all_get_a_mismatch() {
    on_several_nodes_and_on_one(|job| {
        job.run(|world| {
            let is_odd = world.rank() == 2;
            // In these two every count agrees.
            let text = mismatch::<u32>(world, Axis::cyclic(64, 4, if is_odd { 2 } else { 1 }));
            assert!(text.contains("different target distributions"), "{text}");
            let call = if is_odd { mismatch::<f32> } else { mismatch::<u32> };
            assert!(call(world, Axis::cyclic(64, 4, 1)).contains("different types of element"));
            world.assert_works(world);
            mismatch::<u32>(world, Axis::cyclic(64, 4, if is_odd { 16 } else { 1 }));
            world.meet("failed", world.everyone());
        });
    });
}

#[test]
fn a_short_buffer_is_refused_and_the_call_may_be_made_again() {
    Cluster::start(1).job(&[0, 0]).run(|world| {
        let mut plan = Plan::new(world, &cyclic(4, 2, 1), &cyclic(4, 2, 2)).unwrap();
        let (input, mut output) = ([world.rank() == 0; 2], [false; 2]);
        refused(plan.run(&mut output[..1], &input), "output");
        refused(plan.run(&mut output, &input[..1]), "input");
        plan.run(&mut output, &input).unwrap();
        assert_eq!(output, [true, false]);
    });
}

#[test]
fn a_rank_that_gives_up_waiting_aborts_the_group() {
    Cluster::start(2).job(&[0, 1]).run(|world| {
        // Two rounds, so that the first is posted and not run.
        let len = 18 << 20;
        let mut plan = RawPlan::new(world, &cyclic(len, 2, 1 << 16), &cyclic(len, 2, len / 2), Dtype::U8, 1).unwrap();
        if world.rank() == 0 {
            let (input, mut output) = (vec![0; plan.input_len()], vec![0; plan.output_len()]);
            // SAFETY: both outlive the call.
            fails(unsafe { plan.run(&mut output[..], &input[..], Some(&mut || false)) }, ErrorKind::Aborted);
        }
        // A collective could meet rank 0's first round before the news of the abort, and give a mismatch.
        fails(world.recv(&mut [0_u8], Some(1 - world.rank()), None), ErrorKind::Aborted);
        world.meet("failed", world.everyone());
    });
}
