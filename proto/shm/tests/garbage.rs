//! Whatever a rank writes on a board or in a slot, its reader neither panics nor leaves its memory.

mod harness;

use std::cell::Cell;

use harness::{
    Outcome,
    garbage::{ARENA, Queue, control_words, scribble_on_board},
};
use muster_api::{Count, Dtype, Kind, Signature};
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })
}

/// Values near the edges at which checks and arithmetic go wrong.
fn word() -> impl Strategy<Value = u64> {
    prop_oneof![
        0..8_u64,
        0..2 * ARENA,
        (0..64).prop_map(|bit| 1_u64 << bit),
        u64::MAX - ARENA..=u64::MAX,
        Just(u64::MAX),
        any::<u64>()
    ]
}

#[test]
fn garbage_on_a_board_panics_no_member() {
    let (words, blamed) = (control_words(), Cell::new(0));
    let scribbles = vec((any::<u8>(), any::<u16>(), word(), any::<bool>()), 1..40);
    let property = |(seed, operations, scribbles): (_, _, Vec<_>)| {
        let table = scribble_on_board(&words, seed, operations, &scribbles);
        let blames =
            |outcome: &Outcome| matches!(outcome, Outcome::Failed(error) if error.to_string().contains("garbage"));
        blamed.set(blamed.get() + u32::from(table.members.iter().flat_map(|member| &member.outcomes).any(blames)));
        Ok(())
    };
    runner(1000).run(&(any::<u64>(), any::<[(u8, u8); 3]>(), scribbles), property).unwrap();
    assert!(blamed.get() > 20, "only {} runs met the garbage", blamed.get());
}

#[test]
fn garbage_in_a_slot_names_no_memory_outside_the_arena() {
    let (queue, opened) = (Queue::new(), Cell::new(0));
    let [kind, ..] = Signature::new(Kind::Alltoallv, Dtype::U8, Count(0)).to_words();
    let shape =
        || (1..4_u64, 0..2_u64, 0..64_u64).prop_map(|(count, listed, window)| count | listed << 24 | window << 25);
    let property = |(mut slot, table, shapes, plausible): (Vec<u64>, Vec<u64>, (u64, u64), bool)| {
        if plausible {
            (slot[0], slot[2], slot[6], slot[10]) = (1, kind, shapes.0, shapes.1);
        }
        opened.set(opened.get() + queue.scribble(&slot, &table, 3));
        Ok(())
    };
    runner(6500).run(&(vec(word(), 48), vec(word(), 8), (shape(), shape()), any::<bool>()), property).unwrap();
    assert!(opened.get() > 200, "only {} descriptors opened", opened.get());
}
