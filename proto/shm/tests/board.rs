//! The board against a sequential reference, with its seats advanced in seeded random orders.

mod harness;

use harness::{Case, Outcome, Table, WINDOW, Way, kinds};
use muster_api::{Error, ErrorKind, Kind, Rank};
use rand::{Rng, seq::IndexedRandom};

/// In elements: what an entry holds, the size from which an allreduce is shared, and a window.
const ENTRY: u64 = 1104 / 4;
const SHARED: u64 = (16 << 10) / 4;
const CHUNK: u64 = WINDOW / 4;
/// How many operations a member may be ahead.
const ENTRIES: usize = 128;

fn around(edges: impl IntoIterator<Item = u64>) -> impl Iterator<Item = u64> {
    edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1])
}

fn check(table: &mut Table, kind: Kind, count: u64) {
    let case = table.case(kind, count);
    table.all_call(&case);
    table.run_right(&case);
}

/// The kinds of the errors with which a member's calls ended; `None` for a right output.
fn errors(table: &Table, me: u32) -> Vec<Option<ErrorKind>> {
    let kind = |outcome: &Outcome| match outcome {
        Outcome::Right => None,
        Outcome::Wrong => panic!("member {me} took a wrong output for a right one"),
        Outcome::Failed(error) => Some(error.kind()),
    };
    table.members[me as usize].outcomes.iter().map(kind).collect()
}

fn death(member: u32) -> Error {
    Error::of_ranks(ErrorKind::RankFailed, [member], "died")
}

#[test]
fn every_kind_is_right_around_the_size_of_an_entry() {
    for size in 1..=9 {
        let mut table = Table::new(size, size.into());
        let size = u64::from(size);
        for count in around([1, ENTRY / size, ENTRY, SHARED / size]) {
            kinds().for_each(|kind| check(&mut table, kind, count));
        }
    }
}

#[test]
fn every_kind_is_right_around_chunks_and_windows() {
    for size in 1..=9 {
        let mut table = Table::new(size, size.into());
        // Nine members have chunks of half a window.
        let counts: Vec<u64> = around([CHUNK / 2, CHUNK, 2 * CHUNK]).collect();
        for kind in kinds() {
            let some: Vec<u64> =
                counts.choose_multiple(&mut table.random, if size <= 3 { 9 } else { 2 }).copied().collect();
            some.into_iter().chain([3 * CHUNK + 7]).for_each(|count| check(&mut table, kind, count));
        }
    }
}

#[test]
fn every_kind_is_right_when_all_members_take_the_same_way() {
    let mut table = Table::new(3, 1);
    for (kind, way) in kinds().flat_map(|kind| Way::ALL.map(|way| (kind, way))) {
        for (count, in_place) in [(5, false), (5, true), (3 * CHUNK + 7, false), (3 * CHUNK + 7, true)] {
            let case = table.case(kind, count);
            (0..3).for_each(|me| table.call_as(me, &case, way, in_place));
            table.run_right((&case, way, in_place));
        }
    }
}

#[test]
fn a_group_whose_tables_outgrow_the_smallest_entry_is_right() {
    let mut table = Table::new(70, 1);
    for count in [1, 5, SHARED / 70 + 1, 300] {
        kinds().for_each(|kind| check(&mut table, kind, count));
    }
    check(&mut table, Kind::Allreduce, 2 * CHUNK + 1);
}

#[test]
fn an_allreduce_is_right_when_its_results_go_round_their_room() {
    for size in [2, 3, 5] {
        let mut table = Table::new(size, size.into());
        let room = u64::from(size) * (256 << 10) / 4;
        around([room]).chain([2 * room + CHUNK + 1]).for_each(|count| check(&mut table, Kind::Allreduce, count));
    }
}

#[test]
fn a_member_with_a_short_output_holds_up_nobodys_window() {
    for way in Way::ALL {
        let mut table = Table::new(3, 1);
        for kind in [Kind::ReduceScatterv, Kind::Alltoallv] {
            let case = Case { counts: vec![vec![5 * CHUNK, 2, 0]; 3], ..table.case(kind, 0) };
            (0..3).for_each(|me| table.call_as(me, &case, way, false));
            table.run_right((&case, way));
        }
    }
}

#[test]
fn members_at_different_operations_keep_them_apart() {
    let kinds: Vec<Kind> = kinds().collect();
    for size in [2, 3, 5] {
        let mut table = Table::new(size, size.into());
        for _ in 0..3 * ENTRIES {
            let kind = *kinds.choose(&mut table.random).unwrap();
            let count = *[0, 1, 1, 50, ENTRY + 1, ENTRY + 1, SHARED, CHUNK + 1].choose(&mut table.random).unwrap();
            let case = table.case(kind, count);
            table.all_call(&case);
        }
        table.run_right(size);
    }
}

#[test]
fn a_root_runs_ahead_until_its_entries_are_used_up() {
    for count in [1, ENTRY + 1] {
        let mut table = Table::new(3, 1);
        let cases: Vec<Case> = (0..300).map(|_| Case { root: 0, ..table.case(Kind::Broadcast, count) }).collect();
        cases.iter().for_each(|case| table.call(0, case));
        assert!(!table.run());
        assert_eq!(errors(&table, 0), [None; ENTRIES]);
        assert_eq!((table.board.called(0), table.board.missing(0)), (Some(Kind::Broadcast), vec![1, 2]));
        cases.iter().for_each(|case| (1..3).for_each(|me| table.call(me, case)));
        table.run_right(count);
    }
}

/// Member `odd` calls `other` where the rest call `case`, and all then call a barrier.
fn assert_mismatch(table: &mut Table, case: &Case, odd: u32, other: &Case) {
    (0..table.size()).for_each(|me| table.call(me, if me == odd { other } else { case }));
    assert!(table.run(), "deadlock: {case:?} against member {odd}'s {other:?}");
    let found = table.board.check(0).err().map(|error| error.kind());
    assert_eq!(found, Some(ErrorKind::Mismatch), "{case:?} against member {odd}'s {other:?}");
    let barrier = table.case(Kind::Barrier, 0);
    table.all_call(&barrier);
    assert!(table.run());
    for me in 0..table.size() {
        // A member that needed nothing of the odd one may have returned before.
        assert!(matches!(errors(table, me)[..], [None | Some(ErrorKind::Mismatch), Some(ErrorKind::Mismatch)]));
    }
}

#[test]
fn any_two_kinds_are_a_mismatch() {
    let pairs = kinds().flat_map(|a| kinds().filter(move |&b| a != b).map(move |b| (a, b)));
    for (seed, (kind, other)) in (0..).zip(pairs.flat_map(|pair| [pair; 6])) {
        let mut table = Table::new(2 + seed as u32 % 2, seed);
        let (case, other) = (table.case(kind, 3), table.case(other, 3));
        let odd = table.random.random_range(0..case.size);
        assert_mismatch(&mut table, &case, odd, &other);
    }
}

#[test]
fn a_scans_first_member_notices_one_that_has_left_already() {
    let mut table = Table::new(2, 1);
    let (broadcast, scan) = (Case { root: 1, ..table.case(Kind::Broadcast, 3) }, table.case(Kind::Scan, 3));
    table.call(1, &broadcast);
    assert!(table.run());
    table.call(0, &scan);
    assert!(table.run());
    assert_eq!(errors(&table, 0), [Some(ErrorKind::Mismatch)]);
}

#[test]
fn other_counts_or_another_root_are_a_mismatch() {
    for (seed, kind) in (0..).zip(kinds().filter(|&kind| kind != Kind::Barrier).flat_map(|kind| [kind; 12])) {
        let mut table = Table::new(3, seed);
        let case = table.case(kind, [1, ENTRY, 2 * CHUNK][seed as usize % 3]);
        let mut other = case.clone();
        if kind.has_root() && seed % 2 == 0 {
            other.root = (case.root + 1) % 3;
        } else {
            other.counts.iter_mut().flatten().for_each(|count| *count += 2);
        }
        let odd = table.random.random_range(0..3);
        assert_mismatch(&mut table, &case, odd, &other);
    }
}

#[test]
fn a_failure_at_any_moment_ends_every_call_with_the_right_output_or_its_reason() {
    for (seed, kind) in (0..).zip(kinds().flat_map(|kind| [kind; 12])) {
        let mut table = Table::new(3, seed);
        for (kind, count) in
            [(kind, [1, ENTRY + 1, 2 * CHUNK + 1][seed as usize % 3]), (Kind::Scan, 9), (Kind::Barrier, 0)]
        {
            let case = table.case(kind, count);
            table.all_call(&case);
        }
        (0..table.random.random_range(0..12)).for_each(|_| _ = table.step());
        let from = table.board.finished(Rank(1));
        table.board.fail(Rank(1), from, &death(1));
        table.ring();
        assert!(table.run(), "deadlock after a failure in {kind}, seed {seed}");
        for member in &table.members {
            for (sequence, outcome) in (0..).zip(&member.outcomes) {
                let fits = *outcome == Outcome::Right || sequence >= from && *outcome == Outcome::Failed(death(1));
                assert!(fits, "{outcome:?} at #{sequence} after a failure from #{from} in {kind}, seed {seed}");
            }
        }
    }
}

#[test]
fn calls_after_a_failure_give_its_reason_and_no_mismatch() {
    let mut table = Table::new(3, 1);
    let (allreduce, barrier) = (table.case(Kind::Allreduce, 3), table.case(Kind::Barrier, 0));
    (0..2).for_each(|me| table.call(me, &allreduce));
    assert!(!table.run());
    assert_eq!(table.board.missing(0), [2]);
    table.board.fail(Rank(2), 0, &death(2));
    table.ring();
    (0..2).for_each(|me| table.call(me, &barrier));
    assert!(table.run());
    (0..2).for_each(|me| assert_eq!(table.members[me].outcomes, vec![Outcome::Failed(death(2)); 2]));
}

#[test]
fn the_earliest_failure_stands() {
    let board = Table::new(3, 1).board;
    for (member, from) in [(0, 7), (1, 5), (2, 5), (2, 6)] {
        board.fail(Rank(member), from, &death(member));
    }
    assert_eq!([4, 5, 9].map(|sequence| board.check(sequence)), [Ok(()), Err(death(1)), Err(death(1))]);
}
