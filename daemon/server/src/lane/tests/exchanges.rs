//! Large exchanges, which take turns under receivers' grants.

use std::time::Duration;

use muster_api::Kind;
use muster_schedule::algorithms;
use rand::{prelude::*, rngs::SmallRng};

use super::{
    cluster::run,
    for_seeds,
    operation::Operation,
    script::{Layout, Posting, Script, Step},
};

/// An alltoallv in any order, in which about a third of the pairs have nothing to exchange.
fn uneven(script: &Script, random: &mut SmallRng) -> Operation {
    let pairs = script.nodes.len().pow(2);
    let counts = (0..pairs).map(|_| random.random_range(0..3).min(1) * random.random_range(1..90_000)).collect();
    let forced = algorithms(Kind::Alltoallv).map(|algorithm| algorithm.id).chain([0; 3]).choose(random).unwrap();
    Operation { counts, forced, ..script.operation(Kind::Alltoallv, 0) }
}

#[test]
fn patterns_that_repeat_or_change_give_the_right_results() {
    for_seeds(0..25, |random| {
        let mut script = Script::new((0..4).chain([random.random_range(0..5), random.random_range(0..4)]));
        let mut operation = uneven(&script, random);
        for salt in 0..4 {
            // One row changes, so the other nodes start as they did last time, which no longer fits.
            if random.random() {
                operation.counts[..6].shuffle(random);
            }
            let layout = *[Layout::Apart, Layout::Windows(4)].choose(random).unwrap();
            let posting = Posting::plain(Operation { salt, ..operation.clone() });
            script.push_all(Step::Call(Posting { layout, blocking: random.random(), ..posting }));
        }
        script.push_all(Step::Wait);
        script.push_all(Step::Free(0));
        let report = run(&script, random);
        assert_eq!(report.errors, []);
        assert_eq!(report.flights.iter().filter(|flight| flight.answer.is_some()).count(), 4 * 6);
    });
}

#[test]
fn a_late_rank_holds_up_no_pair_that_it_is_not_part_of() {
    const NAP: Duration = Duration::from_secs(10);
    for_seeds(0..25, |random| {
        let mut script = Script { early_budget: *[0, 64 << 20].choose(random).unwrap(), ..Script::new(0..5) };
        let (operation, late) = (uneven(&script, random), random.random_range(0..5));
        script.programs[late as usize].push(Step::Sleep(NAP));
        script.push_all(Step::Call(Posting::plain(operation.clone())));
        script.push_all(Step::Free(0));
        let report = run(&script, random);
        assert_eq!(report.errors, []);
        for to in (0..5).filter(|&to| to != late) {
            let senders = (0..5).filter(|&from| from != late && from != to);
            let owed: u64 = senders.map(|from| 4 * operation.count_between(from, to)).sum();
            let in_time = report.payloads.iter().filter(|&&(at, node, _)| at < NAP && node == to as usize);
            assert_eq!(in_time.map(|&(.., len)| len).sum::<u64>(), owed, "at rank {to}, while {late} is late");
        }
    });
}
