//! Data moves without the ranks, as far as the job's budget allows and no further.

use std::time::Duration;

use muster_api::Kind;
use muster_schedule::{Placement, algorithms, applicable};
use rand::Rng;

use super::{
    cluster::{Report, run},
    for_seeds,
    operation::Operation,
    script::{Layout, Posting, Script, Step},
};

const NAP: Duration = Duration::from_secs(10);

fn call(operation: Operation) -> Step {
    Step::Call(Posting::plain(operation))
}

fn answered_during_nap(report: &Report, rank: u32) -> usize {
    assert_eq!(report.errors, []);
    let answers = report.flights.iter().filter(|flight| flight.rank == rank).flat_map(|flight| &flight.answer);
    answers.filter(|(at, _)| *at < NAP).count()
}

fn arrived_during_nap(report: &Report, node: usize) -> u64 {
    report.payloads.iter().filter(|&&(at, to, _)| at < NAP && to == node).map(|&(.., len)| len).sum()
}

#[test]
fn a_broadcast_reaches_all_others_while_an_inner_nodes_only_rank_has_not_called() {
    for_seeds(0..6, |random| {
        for algorithm in applicable(Kind::Broadcast, &Placement::new(0..7)) {
            let (mut script, late) = (Script::new(0..7), random.random_range(1..3));
            script.programs[late as usize].push(Step::Sleep(NAP));
            let count = [1, 30_000, 300_000][random.random_range(0..3)];
            script.push_all(call(Operation { forced: algorithm.id, ..script.operation(Kind::Broadcast, count) }));
            script.push_all(Step::Free(0));
            let report = run(&script, random);
            (0..7).for_each(|rank| assert_eq!(answered_during_nap(&report, rank), usize::from(rank != late)));
        }
    });
}

#[test]
fn a_late_rank_finds_small_broadcasts_in_the_cache() {
    for_seeds(0..3, |random| {
        let mut script = Script::new([0, 1, 1]);
        script.programs[2].push(Step::Sleep(NAP));
        (0..20).for_each(|index| script.push_all(call(script.operation(Kind::Broadcast, index * 4000))));
        script.push_all(Step::Free(0));
        let report = run(&script, random);
        assert_eq!(answered_during_nap(&report, 1), 20);
        assert!(report.taken_from_cache > 0);
    });
}

#[test]
fn a_rank_that_has_posted_is_never_needed_again_and_may_even_die() {
    for_seeds(0..3, |random| {
        for algorithm in applicable(Kind::Allreduce, &Placement::new(0..4)) {
            let mut script = Script::new([0, 1, 2, 2, 3]);
            let operation = Operation { forced: algorithm.id, ..script.operation(Kind::Allreduce, 200_000) };
            script.push_all(Step::Call(Posting { blocking: false, ..Posting::plain(operation) }));
            let victim = random.random_range(0..5);
            script.programs[victim as usize].push(Step::Go { crashed: true });
            script.push_all(Step::Free(0));
            let report = run(&script, random);
            (0..5).filter(|&rank| rank != victim).for_each(|rank| assert_eq!(answered_during_nap(&report, rank), 1));
        }
    });
}

#[test]
fn the_other_ranks_of_a_reduce_return_before_the_root_has_called() {
    for_seeds(0..3, |random| {
        // In a direct reduce the other nodes combine the root's input, so they do need it.
        for algorithm in applicable(Kind::Reduce, &Placement::new(0..5)).filter(|algorithm| algorithm.name != "direct")
        {
            let mut script = Script::new(0..5);
            script.programs[0].push(Step::Sleep(NAP));
            script.push_all(call(Operation { forced: algorithm.id, ..script.operation(Kind::Reduce, 100_000) }));
            script.push_all(Step::Free(0));
            let report = run(&script, random);
            (1..5).for_each(|rank| assert_eq!(answered_during_nap(&report, rank), 1, "{}", algorithm.name));
        }
    });
}

#[test]
fn a_sleeping_receiver_holds_no_more_than_the_early_budget_and_the_credit() {
    for_seeds(0..1, |random| {
        for (calls, count) in [(1, 2 << 20), (40, 50_000), (3000, 0)] {
            let mut script = Script { early_budget: 1 << 20, ..Script::new([0, 1]) };
            script.programs[1].push(Step::Sleep(NAP));
            (0..calls).for_each(|_| script.push_all(call(script.operation(Kind::Broadcast, count))));
            script.push_all(Step::Free(0));
            let report = run(&script, random);
            assert!(arrived_during_nap(&report, 1) <= script.early_budget * 9 / 8);
            assert!(answered_during_nap(&report, 0) <= calls / 2, "the root met no back-pressure");
        }
    });
}

#[test]
fn an_operation_that_cannot_go_on_holds_no_more_than_its_window() {
    for_seeds(0..1, |random| {
        let mut script = Script { early_budget: 0, ..Script::new([0, 1, 2]) };
        script.programs[2].push(Step::Sleep(NAP));
        let chain = algorithms(Kind::Broadcast).find(|algorithm| algorithm.name == "chain").unwrap();
        let operation = Operation { forced: chain.id, ..script.operation(Kind::Broadcast, 4 << 20) };
        script.push_all(Step::Call(Posting { layout: Layout::Windows(4), ..Posting::plain(operation) }));
        script.push_all(Step::Free(0));
        assert!((1 << 20..5 << 20).contains(&arrived_during_nap(&run(&script, random), 1)));
    });
}
