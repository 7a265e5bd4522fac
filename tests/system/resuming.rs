//! A job outlasts resets, outages and stops, and its operators hear of a silence.

use std::{thread, time::Duration};

use muster::{Group, Reduction::Sum};
use rustix::process::Signal;

use crate::{
    direct::connect,
    harness::{Cluster, Lab, Rank, Running, assert_same, may_reset_connections, until},
};

/// A few kinds of call, whose data depends on the round. Returns whether any rank `is_done`.
pub fn one_round(group: &Group, round: u64, is_done: bool) -> muster::Result<bool> {
    let (size, me, len) = (group.size() as u64, group.rank() as u64, [3, 5000, 70_000][round as usize % 3]);
    let mut data: Vec<u64> = (0..len).map(|index| round + me * index).collect();
    group.allreduce(&mut data, Sum)?;
    let sums: Vec<u64> = (0..len).map(|index| size * round + size * (size - 1) / 2 * index).collect();
    assert_same(&data, &sums, ("the sum", round));
    let root = round % size;
    let mut copy = if me == root { data } else { vec![0; len as usize] };
    group.broadcast(&mut copy, root as usize)?;
    assert_same(&copy, &sums, ("the broadcast", round));
    let mut votes = [u32::from(is_done)];
    group.allreduce(&mut votes, Sum)?;
    Ok(votes[0] > 0)
}

fn work_until_told(world: &Rank) {
    for round in 0.. {
        if one_round(world, round, world.notes.has("end")).unwrap() {
            break;
        }
        if world.rank() == 0 {
            world.notes.write("round", round);
        }
    }
}

pub fn await_rounds(running: &mut Running, count: u64) {
    running.until("the job runs", |running| running.notes.has("round"));
    let before: u64 = running.notes.read("round");
    running.until("the job goes on", |running| running.notes.read::<u64>("round") >= before + count);
}

fn end(mut running: Running) {
    await_rounds(&mut running, 2);
    running.notes.tell("end");
    running.finish();
}

#[test]
fn resets_of_the_links_between_daemons_fail_nothing() {
    if !may_reset_connections() {
        return;
    }
    for flags in [&["--direct-links", "never"][..], &["--direct-links", "never", "--plaintext", "--threads", "2"]] {
        let cluster = Cluster::with_flags(3, flags);
        let mut running = cluster.job(&[0, 1, 2, 1]).start(work_until_told);
        for round in 0..12 {
            await_rounds(&mut running, round % 2);
            cluster.daemon(round as usize % 3).reset_connections();
        }
        end(running);
        assert!((0..3).all(|node| cluster.status(node).links.iter().any(|link| link.resumed > 0)));
        assert!(cluster.daemon(0).output().contains("reset by peer"), "the log does not give the cause");
    }
}

#[test]
fn resets_of_direct_links_fail_nothing_and_the_calls_stay_on_them() {
    if !may_reset_connections() {
        return;
    }
    for (placement, flags) in [(&[0, 1, 2, 1][..], &[][..]), (&[1, 0, 2], &["--plaintext"])] {
        let cluster = Cluster::with_flags(3, flags);
        let mut running = cluster.job(placement).start(|world| {
            connect(world);
            work_until_told(world);
            connect(world);
        });
        await_rounds(&mut running, 6);
        for round in 0..18 {
            await_rounds(&mut running, round % 2);
            running.ranks[round as usize % 3].reset_connections();
        }
        end(running);
        assert!((0..3).all(|node| cluster.daemon(node).output().contains("direct link resumed")));
    }
}

#[test]
fn a_rank_that_only_sends_gets_its_direct_link_back_after_a_reset() {
    if !may_reset_connections() {
        return;
    }
    let cluster = Cluster::start(2);
    let mut running = cluster.job(&[0, 1]).start(|world| {
        connect(world);
        world.reach("connected");
        world.notes.hear("reset");
        let before = world.direct_calls();
        until("broadcasts are direct again", || {
            let mut is_enough = [u32::from(world.direct_calls() > before + 20)];
            world.broadcast(&mut is_enough, 0).unwrap();
            is_enough == [1]
        });
    });
    running.follow("connected", 0..2);
    assert_eq!(running.ranks[0].reset_connections(), 1);
    running.notes.tell("reset");
    running.finish();
}

#[test]
fn what_a_reset_loses_is_sent_again_while_its_leader_is_away_or_has_exited() {
    if !may_reset_connections() {
        return;
    }
    let cluster = Cluster::start(2);
    for (early, exits) in [(0, false), (1, false), (0, true), (1, true)] {
        let late = 1 - early;
        let mut running = cluster.job(&[0, 1]).argument((early, exits)).start(|world| {
            let (early, exits): (usize, bool) = world.argument();
            connect(world);
            world.reach("connected");
            if world.rank() == early {
                world.notes.hear("stopped");
            }
            let before = world.direct_calls();
            world.assert_works(world);
            assert_eq!(world.direct_calls(), before + 1);
            world.reach("returned");
            if !exits {
                world.follow("returned", world.everyone());
            }
        });
        running.follow("connected", 0..2);
        // By then the late rank has sent its part, so the other can finish without it.
        running.until("a rank waits", |_| cluster.status(late).jobs.iter().any(|job| !job.pending.is_empty()));
        running.ranks[late].signal(Signal::STOP);
        running.until("it has stopped", |running| running.ranks[late].is_stopped());
        running.notes.tell("stopped");
        running.follow("returned", [early]);
        running.await_exit(exits.then_some(early));
        assert_eq!(running.ranks[late].reset_connections(), 1);
        running.ranks[late].resume();
        running.finish();
    }
}

/// Waits until node 0 reports node 1 in all three ways, and returns whether that node's host is said to answer.
fn await_reports(cluster: &Cluster, running: &mut Running) -> bool {
    let warning = format!("the daemon at {} is silent", cluster.address(1));
    running.until("the waiting rank says so", |running| running.ranks[0].output().contains(&warning));
    running.until("the log says so", |_| cluster.daemon(0).output().contains(&warning));
    let shown = String::from_utf8(cluster.muster(0, &["status"]).stdout).unwrap();
    assert!(shown.contains("silent daemon"), "{shown}");
    assert_eq!(running.ranks[0].output().matches("muster: ").count(), 1);
    cluster.status(0).links.iter().any(|link| link.host_answers)
}

fn stop_a_daemon(transport: &str) {
    let cluster =
        Cluster::with_flags(4, &["--transport", transport, "--failure-timeout", "2s", "--direct-links", "never"]);
    let mut running = cluster.job(&[0, 1, 2, 3]).start(work_until_told);
    await_rounds(&mut running, 1);
    cluster.daemon(1).signal(Signal::STOP);
    running.until("it has been silent for twice the timeout", |_| {
        cluster.status(0).links.iter().any(|link| link.silent_ms > 4000)
    });
    running.until("its host is said to answer", |running| await_reports(&cluster, running));
    running.until("all who wait say so", |running| {
        running.ranks[2..].iter().all(|rank| rank.output().contains("is silent"))
    });
    cluster.daemon(1).resume();
    end(running);
    assert!(cluster.status(0).links.iter().all(|link| link.silent_ms == 0));
}

#[test]
fn a_daemon_that_is_stopped_is_reported_and_waited_for() {
    thread::scope(|scope| ["tcp", "quic"].map(|transport| scope.spawn(|| stop_a_daemon(transport))).map(drop));
}

fn suspend(placement: &[usize], with_daemons: bool) {
    let cluster = Cluster::start(2);
    // The deadline is short only for these calls, so that a busy machine may take its time over the rest.
    let mut running = cluster.job(placement).start(|world| {
        let hasty = world.with_timeout(Some(Duration::from_secs(4)));
        let [blocking, posted] = [(); 2].map(|()| hasty.duplicate().unwrap());
        world.assert_works(world);
        world.reach("ready");
        if world.rank() == 1 {
            world.notes.hear("continued");
        }
        let request = posted.iallreduce(vec![1_u32], Sum).unwrap();
        world.reach("posted");
        world.assert_works(&blocking);
        assert_eq!(request.wait().unwrap(), [2]);
    });
    running.follow("ready", 0..2);
    running.follow("posted", [0]);
    for signal in [Signal::STOP, Signal::CONT] {
        running.ranks.iter_mut().for_each(|rank| rank.signal(signal));
        (0..2).filter(|_| with_daemons).for_each(|node| cluster.daemon(node).signal(signal));
        thread::sleep(Duration::from_millis(if signal == Signal::STOP { 4500 } else { 300 }));
    }
    running.notes.tell("continued");
    running.finish();
}

#[test]
fn a_job_that_is_suspended_for_longer_than_its_deadline_goes_on() {
    thread::scope(|scope| {
        for (placement, with_daemons) in [([0, 1], false), ([0, 1], true), ([0, 0], false)] {
            scope.spawn(move || suspend(&placement, with_daemons));
        }
    });
}

fn unplug(transport: &str) {
    let Some(lab) = Lab::up(2, "2gbit") else { return };
    let cluster = Cluster::in_lab(lab, &["--transport", transport]);
    let mut running = cluster.job(&[0, 1]).start(work_until_told);
    await_rounds(&mut running, 10);
    cluster.lab().cut(1);
    assert!(!await_reports(&cluster, &mut running));
    running.until("the outage has lasted", |_| cluster.status(0).links[0].silent_ms > 6000);
    cluster.lab().mend(1);
    end(running);
}

#[test]
fn a_host_that_is_unplugged_for_some_seconds_is_reported_and_fails_nothing() {
    thread::scope(|scope| ["tcp", "quic"].map(|transport| scope.spawn(|| unplug(transport))).map(drop));
}
