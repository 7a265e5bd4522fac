//! Jobs on real processes, under one fault after another. `MUSTER_SOAK=N` runs N jobs in place of two.

use std::{env, thread, time::Duration};

use muster::{ErrorKind, Group, Result};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};
use rustix::process::Signal;

use crate::{
    footprint::{MIB, bytes},
    harness::{Cluster, Process, Rank, Running, may_reset_connections, until},
    resuming::{await_rounds, one_round},
};

const NODES: usize = 3;

/// Only a rank that was killed may fail a call.
fn unless_lost<T>(rank: &Rank, outcome: Result<T>) -> Option<T> {
    let check = |error: &muster::Error| {
        assert!(
            error.kind() == ErrorKind::RankFailed && !error.ranks().is_empty() && rank.notes.has("killing"),
            "{error:?}"
        );
    };
    outcome.inspect_err(check).ok()
}

/// Works with whoever is there, and checks every result.
fn work(rank: &Rank) {
    let (mut group, mut round): (Group, _) = (rank.options.join().unwrap(), [0_u64]);
    rank.reach("joined");
    loop {
        let done = group.broadcast(&mut round, 0).and_then(|()| one_round(&group, round[0], rank.notes.has("end")));
        let done = unless_lost(rank, done);
        if group.agree(done.is_some()).unwrap() {
            if done == Some(true) {
                return;
            }
            round[0] += 1;
            if group.rank() == 0 {
                rank.notes.write("round", round[0]);
                rank.notes.write("size", group.size());
            }
            if let Some(grown) = unless_lost(rank, group.grow(0)) {
                group = grown;
                continue;
            }
        }
        group = group.shrink().unwrap();
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    ResetDaemon,
    ResetRank,
    StopDaemon,
    StopRank,
    TakeOver,
    /// A rank is killed, and a newcomer takes its place.
    Replace,
}

fn stop_briefly(process: &mut Process, random: &mut StdRng, meanwhile: impl FnOnce()) {
    process.signal(Signal::STOP);
    meanwhile();
    thread::sleep(Duration::from_millis(random.random_range(0..100)));
    process.resume();
}

fn await_size(running: &mut Running, size: usize) {
    running.until("the group has changed", |running| running.notes.read::<usize>("size") == size);
}

fn run_job(cluster: &Cluster, random: &mut StdRng, kinds: &[Fault]) {
    let mut running = cluster.job(&[0, 1, 2, 1]).unjoined().start(work);
    let (mut living, mut replaced, mut faults) = (vec![0, 1, 2, 3], Vec::new(), kinds.to_vec());
    faults.shuffle(random);
    await_rounds(&mut running, 4);
    for fault in faults {
        let (node, place) = (random.random_range(0..NODES), random.random_range(0..living.len()));
        println!("{fault:?}: node {node} or process {}", living[place]);
        let rank = &mut running.ranks[living[place]];
        match fault {
            Fault::ResetDaemon => {
                replaced.iter().chain([&*cluster.daemon(node)]).for_each(|it| _ = it.reset_connections())
            }
            Fault::ResetRank => _ = rank.reset_connections(),
            Fault::StopDaemon => stop_briefly(&mut cluster.daemon(node), random, || _ = rank.reset_connections()),
            Fault::StopRank => stop_briefly(rank, random, || _ = cluster.daemon(node).reset_connections()),
            Fault::TakeOver => replaced.push(cluster.take_over(node)),
            Fault::Replace => {
                running.notes.tell("killing");
                running.kill(living[place]);
                await_size(&mut running, living.len() - 1);
                living[place] = running.add_newcomer(node, &[], work);
                await_size(&mut running, living.len());
            }
        }
        await_rounds(&mut running, random.random_range(0..3));
    }
    await_rounds(&mut running, 2);
    running.notes.tell("end");
    running.finish();
    for mut old in replaced {
        until("the old daemon has ended", || old.ended().is_some());
        assert!(old.ended().unwrap().success() && !old.output().contains("panicked at"));
    }
}

/// The descriptors other than those of its links, its shared memories, and its own memory.
fn measure(cluster: &Cluster, node: usize) -> (usize, usize, u64) {
    let (links, daemon) = (cluster.status(node).links.len(), cluster.daemon(node));
    let memory = bytes(&daemon.proc("status"), "RssAnon");
    (daemon.descriptors() - links, daemon.proc("maps").matches("/memfd:").count(), memory)
}

#[test]
fn jobs_under_every_kind_of_fault_give_right_results_and_leave_the_daemons_as_they_were() {
    use Fault::*;
    /// What the allocator may keep.
    const SPARE_MEMORY: u64 = 4 * MIB;
    if !may_reset_connections() {
        return;
    }
    let cluster = Cluster::with_flags(NODES, &["--threads", "2"]);
    let (descriptors, memfds, memory) = measure(&cluster, 0);
    for seed in 0..env::var("MUSTER_SOAK").map_or(2, |jobs| jobs.parse().expect("MUSTER_SOAK is a number")) {
        let mut faults = [ResetDaemon, ResetRank].repeat(6);
        faults.extend([StopDaemon, StopRank, Replace].repeat(2));
        // A new daemon would hide what the old one has kept, so every other job keeps its daemons.
        faults.extend([TakeOver; 2].into_iter().filter(|_| seed % 2 == 0));
        run_job(&cluster, &mut StdRng::seed_from_u64(seed), &faults);
        for node in 0..NODES {
            let mut shown = None;
            until("the daemon is back at its baseline", || {
                let now = measure(&cluster, node);
                if shown.replace(now) != Some(now) {
                    println!(
                        "job {seed}: daemon {node} began with {:?}, and has {now:?}",
                        (descriptors, memfds, memory)
                    );
                }
                now.0 <= descriptors && now.1 <= memfds && now.2 <= memory + SPARE_MEMORY
            });
        }
    }
}
