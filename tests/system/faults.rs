//! A failure gives a typed error, and never a hang or a wrong number.
//!
//! Ranks that have their error meet before they leave, since a rank that has left is a failure too.

use std::{thread, time::Duration};

use muster::{
    Dtype,
    ErrorKind::{Aborted, DaemonLost, Mismatch, RankFailed, Timeout},
    Group, Kind,
    Reduction::{Max, Sum},
    Request, Result,
    raw::{Call, Side},
};

use crate::harness::{Cluster, Job, Rank, WAYS, assert_same, fails, on_several_nodes_and_on_one};

#[test]
fn a_killed_rank_is_named_by_pending_and_later_operations() {
    on_several_nodes_and_on_one(|job| {
        for (victim, way) in [(2, WAYS[0]), (0, WAYS[0]), (3, WAYS[1]), (1, WAYS[2])] {
            let mut running = job.ways(&[way]).argument(victim).start(|world| {
                let (victim, other) = (world.argument(), world.duplicate().unwrap());
                world.barrier().unwrap();
                if world.rank() == victim {
                    world.reach("ready");
                    world.await_death();
                }
                let sum = other.iallreduce(vec![1_u32; 100_000], Sum).unwrap();
                let receive = other.irecv(vec![0_u8], Some(victim), None).unwrap();
                world.reach("ready");
                let errors = [
                    fails(world.allreduce(&mut [1], Sum), RankFailed),
                    fails(sum.wait(), RankFailed),
                    fails(receive.wait(), RankFailed),
                    fails(world.barrier(), RankFailed),
                ];
                assert!(errors.iter().all(|error| error.ranks() == [victim as u32]), "{errors:?}");
                world.meet("failed", world.all_but(victim));
            });
            running.follow("ready", 0..4);
            running.kill(victim);
            running.finish();
        }
        job.run(|world| world.assert_works(world));
    });
}

#[test]
fn a_rank_killed_in_the_middle_of_transfers_causes_no_wrong_sum() {
    on_several_nodes_and_on_one(|job| {
        let mut running = job.start(|world| {
            let outcome: Result<()> = (1..100_000_u32).try_for_each(|round| {
                let mut data = vec![round; 1_300_000];
                world.allreduce(&mut data, Sum)?;
                assert!(data.iter().all(|&sum| sum == 4 * round));
                world.reach(format!("round {round}"));
                Ok(())
            });
            assert_eq!(fails(outcome, RankFailed).ranks(), [1]);
            world.meet("failed", world.all_but(1));
        });
        running.follow("round 2", [1]);
        running.kill(1);
        running.finish();
    });
}

/// Stops for good inside an allreduce that the others have not called, with only part of its input staged.
fn stall_while_staging(world: &Rank, data: &mut [u32]) {
    let side = Side::new(data.as_mut_ptr().cast::<u8>(), size_of_val(data));
    let call = Call::new(Kind::Allreduce, Dtype::U32, data.len() as u64);
    let mut idle = || -> bool {
        world.reach("ready");
        world.await_death()
    };
    // SAFETY: both sides are `data`.
    unsafe { world.run(&Call { reduction: Some(Sum), input: side, output: side, ..call }, Some(&mut idle)) }.unwrap();
}

#[test]
fn a_group_without_a_killed_rank_carries_on_whenever_that_died() {
    on_several_nodes_and_on_one(|job| {
        for moment in ["before", "staging", "between"] {
            let mut running = job.argument(moment).start(|world| {
                // Far more than a staging window holds.
                let (moment, mut data) = (world.argument::<String>(), vec![0_u32; 16 << 20]);
                if moment == "between" {
                    world.assert_works(world);
                }
                if world.rank() == 1 {
                    if moment == "staging" {
                        return stall_while_staging(world, &mut data);
                    }
                    world.reach("ready");
                    world.await_death();
                }
                let rest = world.subgroup(&[0, 2, 3]).unwrap();
                let post = || rest.iallreduce(vec![1_u32; 100_000], Sum).unwrap();
                let early = (world.rank() != 3).then(post);
                world.reach("ready");
                world.notes.hear("killed");
                assert_eq!(fails(world.allreduce(&mut data, Sum), RankFailed).ranks(), [1]);
                assert_same(&early.unwrap_or_else(post).wait().unwrap(), &vec![3; 100_000], "the others' sum");
                world.assert_works(&rest);
            });
            running.follow("ready", 0..4);
            running.kill(1);
            running.notes.tell("killed");
            running.finish();
        }
    });
}

fn kill_daemon(job: &Job, node: usize) {
    let lost: Vec<usize> = (0..4).filter(|&rank| job.placement[rank] == node).collect();
    let mut running = job.argument(&lost).start(|world| {
        let lost: Vec<u32> = world.argument();
        world.barrier().unwrap();
        world.reach("ready");
        // One rank holds the operation up to the end, since ranks on one node could finish it with no daemon.
        if world.rank() as u32 == lost[0] {
            world.follow("failed", world.all_but(world.rank()));
        }
        for result in [world.allreduce(&mut [1], Sum), world.barrier()] {
            if lost.contains(&(world.rank() as u32)) {
                fails(result, DaemonLost);
            } else {
                assert_eq!(fails(result, RankFailed).ranks(), lost);
            }
        }
        world.meet("failed", world.everyone());
    });
    running.follow("ready", 0..4);
    job.cluster.kill(node);
    running.finish();
}

#[test]
fn a_killed_daemon_is_lost_to_its_ranks_and_they_have_failed_for_the_others() {
    for way in WAYS {
        kill_daemon(&Cluster::start(3).job(&[0, 1, 1, 2]).ways(&[way]), 1);
        kill_daemon(&Cluster::start(1).job(&[0; 4]).ways(&[way]), 0);
    }
}

#[test]
fn the_rendezvous_daemon_may_be_the_one_that_is_killed() {
    kill_daemon(&Cluster::start(3).job(&[0, 1, 1, 2]), 0);
}

#[test]
fn a_killed_daemon_is_noticed_over_quic() {
    kill_daemon(&Cluster::with_flags(3, &["--transport", "quic", "--failure-timeout", "1h"]).job(&[0, 1, 1, 2]), 2);
}

/// Kills each of two daemons in turn under a job, and starts it again for another.
pub fn restart_each_daemon(mut cluster: Cluster) {
    for node in [1, 0] {
        kill_daemon(&cluster.job(&[0, 1, 1, 0]), node);
        assert!(cluster.socket(node).exists(), "no socket was left behind");
        cluster.restart(node);
        cluster.job(&[0, 1, 1]).run(|world| world.assert_works(world));
    }
}

#[test]
fn a_restarted_daemon_replaces_its_stale_socket_and_serves_new_jobs() {
    restart_each_daemon(Cluster::start(2));
}

#[test]
fn a_rank_that_finishes_and_leaves_fails_only_operations_that_need_it() {
    on_several_nodes_and_on_one(|job| {
        for (leaver, way) in [(0, WAYS[0]), (2, WAYS[0]), (3, WAYS[1]), (1, WAYS[2])] {
            let mut running = job.ways(&[way]).argument(leaver).start(|world| {
                let leaver = world.argument();
                world.assert_works(world);
                if world.rank() == leaver {
                    return (**world).clone().close().unwrap();
                }
                world.notes.hear("left");
                let rest = world.subgroup(&world.all_but(leaver).collect::<Vec<_>>()).unwrap();
                world.assert_works(&rest);
                world.meet("summed", world.all_but(leaver));
                assert_eq!(fails(world.barrier(), RankFailed).ranks(), [leaver as u32]);
                world.assert_works(&rest);
            });
            running.await_exit([leaver]);
            running.notes.tell("left");
            running.finish();
        }
    });
}

/// A call, and what the odd rank out makes of it.
type Disagreement = fn(&Group, bool) -> Result<()>;

/// Calls that no rank can finish.
const NONE_FINISHES: [(&str, Disagreement); 7] = [
    ("kind", |group, odd| if odd { group.barrier() } else { group.allreduce(&mut [1], Sum) }),
    ("count", |group, odd| group.allreduce(&mut vec![1; 8 + usize::from(odd)], Sum)),
    ("count of none", |group, odd| group.allreduce(&mut vec![1; usize::from(!odd)], Sum)),
    ("count and algorithm", |group, odd| group.allreduce(&mut vec![1; if odd { 2_000_000 } else { 2 }], Sum)),
    ("dtype", |group, odd| if odd { group.allreduce(&mut [1_f32], Sum) } else { group.allreduce(&mut [1_i32], Sum) }),
    ("reduction", |group, odd| group.allreduce(&mut [1], if odd { Max } else { Sum })),
    ("root, so that nobody sends", |group, _| group.broadcast(&mut [1], (group.rank() + 1) % 4)),
];

/// Calls from which some ranks may return before anyone knows.
const SOME_FINISH: [(&str, Disagreement); 7] = [
    ("root of a broadcast", |group, odd| group.broadcast(&mut [1], if odd { group.rank() } else { 0 })),
    ("root of a reduce", |group, odd| group.reduce(&mut [1], Sum, if odd { 1 } else { 0 })),
    ("count of a broadcast", |group, odd| group.broadcast(&mut vec![1; 8 + usize::from(odd)], 0)),
    ("gatherv", |group, odd| group.gatherv(&mut [0; 8], &vec![1; 2 + usize::from(odd)], &[2; 4], 0)),
    ("scatterv", |group, odd| group.scatterv(&mut vec![0; 2 - usize::from(odd)], &[1; 8], &[2; 4], 0)),
    ("allgatherv", |group, odd| group.allgatherv(&mut [0; 8], &[1; 2], if odd { &[1, 3, 2, 2] } else { &[2; 4] })),
    ("alltoallv", |group, odd| {
        group.alltoallv(&mut [0; 8], &[1; 8], &[2; 4], if odd { &[1, 2, 2, 2] } else { &[2; 4] })
    }),
];

#[test]
fn ranks_that_disagree_all_get_a_mismatch_which_fails_only_that_group() {
    on_several_nodes_and_on_one(|job| {
        let start = |(odd, ways): (usize, &[muster::Way])| {
            job.ways(ways).argument(odd).start(|world| {
                let odd = world.rank() == world.argument::<usize>();
                for (index, (name, call)) in NONE_FINISHES.into_iter().chain(SOME_FINISH).enumerate() {
                    println!("disagreeing about the {name}");
                    let group = world.duplicate().unwrap();
                    let mut result = call(&group, odd);
                    if index >= NONE_FINISHES.len() {
                        result = result.and_then(|()| group.barrier()).and_then(|()| group.clone().close());
                    } else {
                        fails(group.barrier(), Mismatch);
                    }
                    fails(result, Mismatch);
                    world.assert_works(world);
                }
            })
        };
        for running in [(2, &WAYS[..1]), (3, &WAYS[..1]), (2, &WAYS[..])].map(start) {
            running.finish();
        }
    });
}

#[test]
fn a_root_that_had_returned_gets_the_mismatch_at_its_next_call_and_nobody_takes_its_data() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            let error = if world.rank() == 0 {
                world.broadcast(&mut vec![7_i32; 409_600], 0).unwrap();
                world.reach("returned");
                world.follow("failed", 1..4);
                fails(world.barrier(), Mismatch)
            } else {
                world.follow("returned", [0]);
                let mut data = vec![0_i32; 409_598];
                let error = fails(world.broadcast(&mut data, 0), Mismatch);
                assert_same(&data, &vec![0; 409_598], "a receiver's buffer");
                error
            };
            assert!(["rank 0", "409600", "409598"].iter().all(|word| error.to_string().contains(word)), "{error}");
            world.meet("failed", world.everyone());
        });
    });
}

#[test]
fn a_timeout_names_the_ranks_that_did_not_call() {
    let (several, one) = (Cluster::start(3), Cluster::start(1));
    let jobs = [several.job(&[0, 1, 1, 2]), one.job(&[0; 4])];
    let jobs: Vec<_> = jobs.iter().flat_map(|job| WAYS.map(|way| job.ways(&[way]))).collect();
    let running = jobs.iter().map(|job| {
        job.env("MUSTER_TIMEOUT", "2s").unjoined().start(|world| {
            // The deadline covers the join too, so it must not start before all processes have.
            world.meet("started", world.everyone());
            if world.rank() % 2 == 0 {
                assert_eq!(fails(world.allreduce(&mut [1], Sum), Timeout).ranks(), [1, 3]);
            }
            world.meet("timed out", world.everyone());
        })
    });
    for running in running.collect::<Vec<_>>() {
        running.finish();
    }
}

#[test]
fn a_join_that_times_out_names_the_ranks_that_did_not_come() {
    Cluster::start(2).job(&[1]).env("MUSTER_SIZE", "3").env("MUSTER_TIMEOUT", "1s").unjoined().run(|rank| {
        assert_eq!(fails(rank.options.join(), Timeout).ranks(), [1, 2]);
    });
}

#[test]
fn an_abort_from_another_thread_ends_every_ranks_wait_on_that_group() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            let group = world.duplicate().unwrap();
            world.assert_works(&group);
            world.reach("calling");
            thread::scope(|scope| {
                if world.rank() == 1 {
                    scope.spawn(|| {
                        world.follow("calling", world.everyone());
                        // Either order is right, but the one to test is an abort during the call.
                        thread::sleep(Duration::from_millis(30));
                        group.abort().unwrap();
                    });
                }
                if world.rank() != 3 {
                    fails(group.allreduce(&mut [1], Sum), Aborted);
                }
            });
            world.assert_works(world);
            fails(group.barrier(), Aborted);
            world.assert_works(world);
        });
    });
}

#[test]
fn an_arena_buffer_is_neither_written_nor_read_once_its_call_has_failed() {
    const LEN: usize = 1 << 20;
    const REUSED: u32 = 0xdead_beef;
    on_several_nodes_and_on_one(|job| {
        for way in &WAYS[..2] {
            job.ways(&[*way]).run(|world| {
                let mut data = world.alloc::<u32>(LEN).unwrap();
                // In round 0 the last rank's data comes after the error. Later the abort races with the transfers.
                for round in 0..8_u64 {
                    let group = world.duplicate().unwrap();
                    data.fill(1);
                    world.barrier().unwrap();
                    if (round, world.rank()) == (0, 3) {
                        world.follow("reused 0", 0..3);
                    }
                    let posted = group.iallreduce(data, Sum);
                    if world.rank() == 0 {
                        thread::sleep(Duration::from_micros(100 << round));
                        group.abort().unwrap();
                    }
                    data = match posted.and_then(Request::wait) {
                        Ok(sums) => {
                            assert!(round > 0 && sums.iter().all(|&sum| sum == 4), "a wrong sum in round {round}");
                            sums
                        }
                        Err(failed) => {
                            assert_eq!(failed.error.kind(), Aborted, "{failed}");
                            failed.buffers
                        }
                    };
                    data.fill(REUSED);
                    world.reach(format!("reused {round}"));
                    // Whatever was still on the links comes before this.
                    world.allreduce(&mut vec![1_u32; LEN / 4], Sum).unwrap();
                    assert!(data.iter().all(|&word| word == REUSED), "written after the answer in round {round}");
                }
            });
        }
    });
}

#[test]
fn a_dropped_request_still_contributes_and_writes_to_nothing_that_is_reused() {
    const LEN: usize = 300_000;
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            if world.rank() != 1 {
                world.follow("dropped", [1]);
                for _ in 0..2 {
                    let mut data = vec![1_u32; LEN];
                    world.allreduce(&mut data, Sum).unwrap();
                    assert_same(&data, &vec![8; LEN], "the sum");
                }
                return world.assert_works(world);
            }
            let mut shared = world.alloc::<u32>(LEN).unwrap();
            shared.fill(5);
            drop(world.iallreduce(shared, Sum).unwrap());
            drop(world.iallreduce(vec![5_u32; LEN], Sum).unwrap());
            let (shared, ordinary) = (world.alloc::<u32>(LEN).unwrap(), std::hint::black_box(vec![9_u32; LEN]));
            world.reach("dropped");
            world.assert_works(world);
            assert_same(&shared, &vec![0; LEN], "a new arena buffer");
            assert_same(&ordinary, &vec![9; LEN], "a new ordinary buffer");
        });
    });
}
