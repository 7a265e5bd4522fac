//! A job outlasts resets, outages, stops and take-overs, also while it grows. If something has died meanwhile, only that is blamed.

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

const SMALL: Mix = Mix { largest: 30_000, ..MIX };

/// Longer than all harmless delays together, unless one daemon is stopped while others run.
const DEADLINE: Duration = Duration::from_secs(5);

/// A script on several nodes, with some troubles that must fail nothing.
fn troubled(random: &mut SmallRng) -> Script {
    let mut script = loop {
        let script = Script::random(random, SMALL);
        if script.nodes.iter().any(|node| node.0 > 0) {
            break script;
        }
    };
    let outage = FAILURE_TIMEOUT.mul_f64(random.random_range(0.0..0.6));
    add_troubles(&mut script, random, Some(outage));
    script
}

/// There is one `outage` at most, since two could add up to the failure timeout.
fn add_troubles(script: &mut Script, random: &mut SmallRng, mut outage: Option<Duration>) {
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
}

/// A number of writes.
fn moment(random: &mut SmallRng) -> u32 {
    let most = *[5, 30, 150].choose(random).unwrap();
    random.random_range(1..most)
}

/// Has a rank, a daemon or a host die in one script of three.
fn add_death(script: &mut Script, random: &mut SmallRng) {
    let rank = random.random_range(0..script.nodes.len());
    let death = match random.random_range(0..6) {
        0 => Trouble::KillRank(rank as u32),
        1 => Trouble::KillDaemon { node: script.nodes[rank].index(), with_host: random.random() },
        _ => return,
    };
    script.troubles.push((moment(random), death));
    script.timeout = None;
}

/// The newcomer is on one of the job's nodes, or on a new one.
fn add_grow(script: &mut Script, random: &mut SmallRng) {
    let mut nodes: Vec<u32> = script.nodes.iter().map(|node| node.0).collect();
    nodes.push(random.random_range(0..=nodes.iter().max().unwrap() + 1));
    let mut next = Script::random_on(nodes, random, SMALL);
    add_troubles(&mut next, random, None);
    add_death(&mut next, random);
    // A daemon may still be stopped when it begins.
    script.grow_into(Script { timeout: None, ..next });
}

fn judge(script: &Script, report: &Report) {
    match script.troubles.last().unwrap().1 {
        Trouble::KillRank(rank) => assert_blames(script, report, ErrorKind::RankFailed, |named| named == rank),
        Trouble::KillDaemon { node, .. } => {
            assert_blames(script, report, ErrorKind::RankFailed, |named| script.nodes[named as usize].index() == node)
        }
        _ => assert_eq!(report.errors, []),
    }
    if let Some((script, report)) = script.next.as_ref().zip(report.next.as_ref()) {
        judge(script, report);
    }
}

#[test]
fn a_job_outlasts_all_but_deaths_and_blames_only_the_dead() {
    let counts = [(); 3].map(|()| AtomicU32::new(0));
    for_seeds(0..1000, |random| {
        let mut script = troubled(random);
        add_death(&mut script, random);
        if random.random_bool(0.3) {
            add_grow(&mut script, random);
        }
        let report = run(&script, random);
        judge(&script, &report);
        let last = report.next.as_deref().unwrap_or(&report);
        let seen = [last.resumes_with_replay, (!last.errors.is_empty()).into(), report.next.is_some().into()];
        counts.iter().zip(seen).for_each(|(count, seen)| _ = count.fetch_add(seen, Relaxed));
    });
    let [replays, failures, grows] = counts.map(AtomicU32::into_inner);
    println!("{replays} resumes had records to send again, {failures} runs met an error, and {grows} grew");
    assert!(
        super::chosen_seed().is_some() || replays > 300 && failures > 50 && grows > 100,
        "the troubles have missed the jobs"
    );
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
