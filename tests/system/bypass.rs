//! Application bypass: nobody waits for a rank whose data is not needed, or has been posted.

use std::time::Duration;

use muster::{Reduction::Sum, Way};
use rustix::process::{Signal, getpid, kill_process};

use crate::harness::{Cluster, Job, WAYS, assert_same, on_several_nodes_and_on_one};

/// The elements in 8 MiB.
const LARGE: usize = 2 << 20;

fn ramp(scale: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| ((index + 1) * scale) as u32).collect()
}

fn stop_after_posting(job: &Job, stopped: usize, in_arena: bool) {
    let mut running = job.argument((stopped, in_arena)).start(|world| {
        let (stopped, in_arena): (usize, bool) = world.argument();
        let mut data = ramp(world.rank() + 1, LARGE);
        let stop = || kill_process(getpid(), Signal::STOP).unwrap();
        if world.rank() != stopped {
            world.notes.hear("stopped");
            world.allreduce(&mut data, Sum).unwrap();
        } else if in_arena {
            let mut shared = world.alloc(LARGE).unwrap();
            shared.copy_from_slice(&data);
            let request = world.iallreduce(shared, Sum).unwrap();
            stop();
            data = request.wait().unwrap().to_vec();
        } else {
            let request = world.iallreduce(data, Sum).unwrap();
            stop();
            data = request.wait().unwrap();
        }
        assert_same(&data, &ramp(10, LARGE), "the sum");
    });
    running.until("the rank has stopped", |running| running.ranks[stopped].is_stopped());
    running.notes.tell("stopped");
    running.await_exit((0..4).filter(|&rank| rank != stopped));
    assert!(running.ranks[stopped].is_stopped());
    running.ranks[stopped].resume();
    running.finish();
}

#[test]
fn an_allreduce_finishes_while_a_rank_that_posted_it_is_stopped() {
    on_several_nodes_and_on_one(|job| {
        stop_after_posting(&job, 0, false);
        stop_after_posting(&job, 3, true);
        for way in WAYS {
            stop_after_posting(&job.ways(&[Way::Rings, way]), 1, false);
        }
    });
}

/// Each rank but the root is late in turn, so that whichever nodes are inner ones get their turn.
fn broadcast_past_each_rank(job: &Job) {
    job.run(|world| {
        for (late, len) in (1..world.size()).flat_map(|late| [(late, 2), (late, LARGE / 2 + 1)]) {
            let mut data = if world.rank() == 0 { ramp(late, len) } else { vec![0; len] };
            if world.rank() == late {
                world.follow(format!("returned {late} {len}"), world.all_but(late));
            }
            world.broadcast(&mut data, 0).unwrap();
            assert_same(&data, &ramp(late, len), late);
            world.meet(format!("returned {late} {len}"), [late]);
        }
    });
}

#[test]
fn a_broadcast_passes_through_a_node_whose_only_rank_has_not_called() {
    let cluster = Cluster::start(5);
    for forced in ["broadcast=chain", "broadcast=binomial", ""] {
        broadcast_past_each_rank(&cluster.job(&[0, 1, 2, 3, 4]).env("MUSTER_ALGORITHM", forced));
    }
}

#[test]
fn a_broadcast_does_not_wait_for_a_late_rank_beside_punctual_ones() {
    on_several_nodes_and_on_one(|job| {
        broadcast_past_each_rank(&job);
        broadcast_past_each_rank(&job.ways(&WAYS));
    });
}

#[test]
fn the_other_ranks_of_a_reduce_return_and_exit_before_its_root_calls() {
    on_several_nodes_and_on_one(|job| {
        for (root, ways) in [(0, &WAYS[..1]), (1, &WAYS[..1]), (3, &WAYS[..])] {
            let mut running = job.ways(ways).argument(root).start(|world| {
                let root = world.argument();
                if world.rank() == root {
                    world.notes.hear("exited");
                }
                for len in [1, 1000, LARGE] {
                    let mut data = ramp(world.rank() + 1, len);
                    world.reduce(&mut data, Sum, root).unwrap();
                    assert_same(&data, &ramp(if world.rank() == root { 10 } else { world.rank() + 1 }, len), len);
                    // The buffer is the rank's own again.
                    data.fill(0);
                    std::hint::black_box(data);
                }
            });
            running.await_exit((0..4).filter(|&rank| rank != root));
            running.notes.tell("exited");
            running.finish();
        }
    });
}

#[test]
fn ranks_that_exit_with_an_allreduce_pending_still_serve_one_that_calls_afterwards() {
    on_several_nodes_and_on_one(|job| {
        let mut running = job.ways(&WAYS).start(|world| {
            let mut data = ramp(world.rank() + 1, LARGE);
            if world.rank() != 1 {
                return drop(world.iallreduce(data, Sum).unwrap());
            }
            world.notes.hear("exited");
            world.allreduce(&mut data, Sum).unwrap();
            assert_same(&data, &ramp(10, LARGE), "the sum");
        });
        running.await_exit([0, 2, 3]);
        running.notes.tell("exited");
        running.finish();
    });
}

#[test]
fn the_root_of_a_broadcast_returns_and_exits_before_any_other_rank_calls() {
    on_several_nodes_and_on_one(|job| {
        let mut running = job.start(|world| {
            if world.rank() != 1 {
                world.notes.hear("exited");
            }
            for len in [1, LARGE] {
                let mut data = ramp(usize::from(world.rank() == 1), len);
                world.broadcast(&mut data, 1).unwrap();
                assert_same(&data, &ramp(1, len), len);
            }
        });
        running.await_exit([1]);
        running.notes.tell("exited");
        running.finish();
    });
}

#[test]
fn early_data_past_the_budget_waits_for_the_late_rank_and_blocks_no_other_group() {
    let cluster = Cluster::with_flags(3, &["--early-budget", "256K"]);
    cluster.job(&[0, 1, 2]).env("MUSTER_ALGORITHM", "broadcast=chain").run(|world| {
        let other = world.duplicate().unwrap();
        let lengths = || [LARGE].into_iter().chain([5000; 40]);
        let post = |len| world.ibroadcast(ramp(usize::from(world.rank() == 0), len), 0).unwrap();
        let mut requests: Vec<_> = lengths().filter(|_| world.rank() != 1).map(post).collect();
        if world.rank() == 2 {
            assert!(!requests[0].wait_timeout(Duration::from_millis(300)).unwrap(), "the budget was ignored");
        }
        world.meet("stalled", world.everyone());
        let mut sum = ramp(1, 300_000);
        other.allreduce(&mut sum, Sum).unwrap();
        assert_same(&sum, &ramp(3, 300_000), "the other group");
        requests.extend(lengths().filter(|_| world.rank() == 1).map(post));
        for (request, len) in requests.into_iter().zip(lengths()) {
            assert_same(&request.wait().unwrap(), &ramp(1, len), len);
        }
    });
}
