//! A job outlasts resets, outages, stops and take-overs. If something has died meanwhile, only that is blamed.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use muster_api::ErrorKind;
use rand::{prelude::*, rngs::SmallRng};

use super::{
    cluster::{Report, run},
    faults::{MIX, assert_blames},
    for_seeds,
    network::FAILURE_TIMEOUT,
    script::{Mix, Script, Trouble},
};

/// Longer than all harmless delays together, unless one daemon is stopped while others run.
const DEADLINE: Duration = Duration::from_secs(5);

/// A script on several nodes, with some troubles that must fail nothing.
fn troubled(random: &mut SmallRng) -> Script {
    let mut script = loop {
        let script = Script::random(random, Mix { largest: 30_000, ..MIX });
        if script.nodes.iter().any(|node| node.0 > 0) {
            break script;
        }
    };
    let mut outage = Some(FAILURE_TIMEOUT.mul_f64(random.random_range(0.0..0.6)));
    for _ in 0..random.random_range(1..6) {
        let node = script.nodes.choose(random).unwrap().index();
        let trouble = match random.random_range(0..10) {
            0 | 1 if let Some(length) = outage.take() => Trouble::Outage(node, length),
            2 => Trouble::StopDaemon(node, FAILURE_TIMEOUT.mul_f64(random.random_range(0.0..1.5))),
            3 if outage.take().is_some() => {
                Trouble::Suspend { with_daemons: random.random(), length: DEADLINE * 5 / 4 }
            }
            4 => Trouble::TakeOver(node),
            _ => Trouble::Reset(node),
        };
        script.troubles.push((moment(random), trouble));
    }
    let has_stop = script.troubles.iter().any(|(_, trouble)| matches!(trouble, Trouble::StopDaemon(..)));
    script.timeout = Some(DEADLINE).filter(|_| !has_stop);
    script
}

/// A number of writes.
fn moment(random: &mut SmallRng) -> u32 {
    let most = *[5, 30, 150].choose(random).unwrap();
    random.random_range(1..most)
}

fn assert_unharmed(report: &Report) {
    assert!(report.errors.is_empty(), "{:?}", report.errors);
}

#[test]
fn a_job_outlasts_all_but_deaths_and_blames_only_the_dead() {
    let (replays, failures) = (AtomicU32::new(0), AtomicU32::new(0));
    for_seeds(0..1000, |random| {
        let mut script = troubled(random);
        let rank = random.random_range(0..script.nodes.len() as u32);
        let node = script.nodes[rank as usize];
        let death = match random.random_range(0..6) {
            0 => Some(Trouble::KillRank(rank)),
            1 => Some(Trouble::KillDaemon { node: node.index(), with_host: random.random() }),
            _ => None,
        };
        script.troubles.extend(death.map(|death| (moment(random), death)));
        script.timeout.take_if(|_| death.is_some());
        let report = run(&script, random);
        match death {
            None => assert_unharmed(&report),
            Some(Trouble::KillRank(_)) => assert_blames(&script, &report, ErrorKind::RankFailed, |named| named == rank),
            Some(_) => {
                assert_blames(&script, &report, ErrorKind::RankFailed, |named| script.nodes[named as usize] == node)
            }
        }
        replays.fetch_add(report.resumes_with_replay, Relaxed);
        failures.fetch_add(u32::from(!report.errors.is_empty()), Relaxed);
    });
    let (replays, failures) = (replays.into_inner(), failures.into_inner());
    println!("{replays} resumes had records to send again, and {failures} runs met an error");
    assert!(super::chosen_seed().is_some() || replays > 500 && failures > 50, "the troubles have missed the jobs");
}

#[test]
fn a_resume_that_drops_one_record_is_caught() {
    let caught = AtomicU32::new(0);
    for_seeds(0..40, |random| {
        let mut script = troubled(random);
        (script.troubles, script.drops_records) = (vec![(moment(random), Trouble::Reset(0))], true);
        let verdict = panic::catch_unwind(AssertUnwindSafe(|| run(&script, random)));
        let is_caught = verdict.as_ref().map_or(true, |report| !report.errors.is_empty());
        assert!(!is_caught || !verdict.is_ok_and(|report| report.dropped_records == 0), "a sound run has failed");
        caught.fetch_add(is_caught.into(), Relaxed);
    });
    println!("{caught:?} runs were caught");
    assert!(super::chosen_seed().is_some() || caught.into_inner() >= 10);
}
