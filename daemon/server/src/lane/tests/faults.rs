//! After a fault every survivor's call ends, with the right result or with an error that names the cause.
//!
//! A rank that meets an error frees that group but goes on with its others, so
//! only the groups that the fault touches may fail, and only the fault may be blamed.

use std::time::Duration;

use muster_api::{Dtype, ErrorKind, Kind, Reduction};
use rand::{prelude::*, rngs::SmallRng};

use super::{
    cluster::{Report, run},
    for_seeds,
    operation::Operation,
    script::{Blow, Mix, Script, Step},
};

/// Once a message is lost, order alone would give a later one to its receive.
pub const MIX: Mix = Mix { ordered_messages: false, operations: 8, largest: 60_000, ..Mix::ALL };

fn moment(random: &mut SmallRng) -> Duration {
    let most = *[300, 1500, 6000].choose(random).unwrap();
    Duration::from_micros(random.random_range(0..most))
}

pub fn assert_blames(script: &Script, report: &Report, kind: ErrorKind, guilty: impl Fn(u32) -> bool) {
    for (group, error) in &report.errors {
        assert_eq!(error.kind(), kind, "{error}");
        let named = error.ranks().iter().map(|&member| script.groups[*group][member as usize]);
        assert!(named.len() > 0 && named.clone().all(&guilty), "group {group} blames the innocent: {error}");
    }
}

/// The places in a rank's program of its calls that `wanted` accepts.
fn calls(script: &Script, rank: usize, wanted: impl Fn(&Operation) -> bool) -> Vec<usize> {
    let is_wanted = |step: &Step| matches!(step, Step::Call(posting) if wanted(&posting.operation));
    (0..script.programs[rank].len()).filter(|&place| is_wanted(&script.programs[rank][place])).collect()
}

/// Draws scripts until some rank has a call that `wanted` accepts, and picks one.
fn with_call(random: &mut SmallRng, mix: Mix, wanted: impl Fn(&Operation) -> bool) -> (Script, usize, usize) {
    loop {
        let script = Script::random(random, mix);
        let rank = random.random_range(0..script.nodes.len());
        if let Some(&place) = calls(&script, rank, &wanted).choose(random) {
            return (script, rank, place);
        }
    }
}

fn operation_at(script: &mut Script, rank: usize, place: usize) -> &mut Operation {
    let Step::Call(posting) = &mut script.programs[rank][place] else { unreachable!() };
    &mut posting.operation
}

fn a_rank_goes(random: &mut SmallRng, crashed: bool) {
    // A receive from any source rightly goes on waiting when some rank merely leaves.
    let mut script = Script::random(random, Mix { any_source: crashed, ..MIX });
    let rank = random.random_range(0..script.nodes.len() as u32);
    script.blow = Some((moment(random), Blow::Go { rank, crashed }));
    assert_blames(&script, &run(&script, random), ErrorKind::RankFailed, |named| named == rank);
}

#[test]
fn a_rank_that_crashes_is_the_only_one_blamed() {
    for_seeds(0..400, |random| a_rank_goes(random, true));
}

#[test]
fn a_rank_that_leaves_with_work_owed_is_the_only_one_blamed() {
    for_seeds(1000..1250, |random| a_rank_goes(random, false));
}

#[test]
fn the_ranks_of_a_lost_node_are_the_only_ones_blamed() {
    for_seeds(0..300, |random| {
        let mut script = Script::random(random, MIX);
        let node = *script.nodes.choose(random).unwrap();
        script.blow = Some((moment(random), Blow::LoseNode(node.index())));
        let report = run(&script, random);
        assert_blames(&script, &report, ErrorKind::RankFailed, |named| script.nodes[named as usize] == node);
    });
}

#[test]
fn an_abort_frees_all_waiters_of_its_group_and_no_others() {
    for_seeds(0..200, |random| {
        let (mut script, rank, place) = with_call(random, MIX, |_| true);
        let group = operation_at(&mut script, rank, place).group;
        script.programs[rank].insert(place, Step::Abort(group));
        let report = run(&script, random);
        assert!(!report.errors.is_empty() && report.errors.iter().all(|(failed, _)| *failed == group));
        assert_blames(&script, &report, ErrorKind::Aborted, |named| named as usize == rank);
    });
}

fn assert_only_mismatches(report: &Report, group: usize) {
    for (failed, error) in &report.errors {
        assert!(error.kind() == ErrorKind::Mismatch && [group, usize::MAX].contains(failed), "{error:?}");
    }
}

#[test]
fn no_rank_takes_data_under_another_signature() {
    for_seeds(0..300, |random| {
        let shared = |operation: &Operation| operation.kind.is_collective() && operation.size > 1;
        let (mut script, rank, place) = with_call(random, MIX, shared);
        let odd = operation_at(&mut script, rank, place);
        // Its data differs too, so that a result which mixes the two views is a wrong number.
        odd.salt += 1 << 16;
        let (kind, mut must_be_heard) = (odd.kind, true);
        match random.random_range(0..5) {
            0 if kind.reduces() => {
                odd.reduction = if odd.reduction == Reduction::Sum { Reduction::Bxor } else { Reduction::Sum }
            }
            1 if kind != Kind::Barrier && !kind.is_uneven() => odd.count += 2,
            // Ranks that all give and take nothing may have left before their frames meet.
            2 if kind.has_root() => (odd.root, must_be_heard) = ((odd.root + 1) % odd.size, false),
            3 | 4 if kind != Kind::Barrier && random.random() => odd.dtype = Dtype::I32,
            _ => {
                let other = [Kind::Broadcast, Kind::Reduce, Kind::Allreduce, Kind::Alltoall, Kind::Barrier];
                odd.kind = other.into_iter().filter(|&other| other != kind).choose(random).unwrap();
                (odd.forced, must_be_heard) = (0, false);
            }
        }
        let group = odd.group;
        let report = run(&script, random);
        assert_only_mismatches(&report, group);
        assert!(!must_be_heard || !report.errors.is_empty(), "nobody heard of the mismatch");
    });
}

#[test]
fn an_uneven_count_that_its_two_ends_disagree_on_is_a_mismatch() {
    for_seeds(0..200, |random| {
        let (mut script, rank, place) =
            with_call(random, MIX, |operation| operation.kind.is_uneven() && operation.size > 1);
        let group = operation_at(&mut script, rank, place).group;
        let member = script.groups[group].iter().position(|&member| member as usize == rank).unwrap();
        let odd = operation_at(&mut script, rank, place);
        let (size, more) = (odd.size as usize, *[1, 20_000].choose(random).unwrap());
        let other = (member + random.random_range(1..size)) % size;
        match odd.kind {
            Kind::Alltoallv if random.random() => odd.counts[member * size + other] += more,
            Kind::Alltoallv => odd.counts[other * size + member] += more,
            Kind::Gatherv | Kind::Scatterv if member != odd.root as usize => odd.counts[member] += more,
            // The total stays, so the signatures agree.
            Kind::Allgatherv | Kind::ReduceScatterv if odd.counts[member] != odd.counts[other] => {
                odd.counts.swap(member, other)
            }
            _ => odd.counts[other] += more,
        }
        let report = run(&script, random);
        assert_only_mismatches(&report, group);
        assert!(!report.errors.is_empty(), "nobody heard of the mismatch");
    });
}

#[test]
fn a_deadline_names_the_rank_that_has_not_called() {
    for_seeds(0..150, |random| {
        let mix = Mix { subgroups: false, sends: false, sleeps: false, ..MIX };
        let (mut script, rank, place) = with_call(random, mix, |operation| operation.kind == Kind::Allreduce);
        script.programs[rank].insert(place, Step::Sleep(Duration::from_secs(3)));
        script.timeout = Some(Duration::from_secs(1));
        let report = run(&script, random);
        assert!(!report.errors.is_empty());
        for (_, error) in &report.errors {
            assert!(error.kind() == ErrorKind::Timeout && error.ranks().contains(&(rank as u32)), "{error:?}");
        }
    });
}

#[test]
fn a_deadline_ends_sends_and_receives_too() {
    for_seeds(0..100, |random| {
        let (mut script, rank, place) = with_call(random, MIX, |operation| !operation.kind.is_collective());
        script.programs[rank].insert(place, Step::Sleep(Duration::from_secs(4)));
        script.timeout = Some(Duration::from_secs(1));
        for (_, error) in run(&script, random).errors {
            assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
        }
    });
}
