//! Blocking collectives over direct links: they need no daemon, mix with calls that do, and fail as those would.

use std::{
    collections::HashMap,
    fs,
    io::Write,
    net::TcpStream,
    os::fd::{FromRawFd, OwnedFd},
    thread,
    time::Duration,
};

use muster::{
    ErrorKind::{Aborted, DaemonLost, Mismatch, RankFailed, Timeout},
    Group,
    Reduction::Sum,
    Way,
};
use rand::{Rng, SeedableRng, rngs::StdRng};
use rustix::{
    process::{Signal, geteuid, getpid},
    time::{ClockId, clock_gettime},
};

use crate::harness::{Cluster, Lab, Rank, assert_same, fails, skip, until};

const PLACEMENT: [usize; 5] = [0, 1, 1, 2, 1];

/// Calls until a call has run over direct links, which it does on all ranks or on none.
pub fn until_direct(group: &Group, mut call: impl FnMut()) {
    until("a call runs over direct links", || {
        let before = group.direct_calls();
        call();
        group.direct_calls() > before
    });
}

pub fn connect(world: &Group) {
    until_direct(world, || world.allreduce(&mut [1_u32], Sum).unwrap());
}

/// One of each kind that direct links carry, in place and not, with `count` elements in a block.
fn call_each_kind(world: &Group, count: usize, salt: u64, mut around: impl FnMut(&mut dyn FnMut())) {
    let (size, me) = (world.size(), world.rank());
    let value = |rank: usize, index: usize| salt + 1_000_003 * rank as u64 + index as u64;
    let own = |len: usize| (0..len).map(|index| value(me, index)).collect::<Vec<_>>();
    let sums: Vec<u64> = (0..size * count).map(|index| (0..size).map(|rank| value(rank, index)).sum()).collect();
    let gathered = |offset| (0..size * count).map(|at| value(at / count, offset + at % count)).collect::<Vec<_>>();
    around(&mut || world.barrier().unwrap());
    around(&mut || {
        let mut data = own(count);
        world.allreduce(&mut data, Sum).unwrap();
        assert_same(&data, &sums[..count], "allreduce");
    });
    around(&mut || {
        let mut all = vec![0; size * count];
        world.allgather(&mut all, &own(count)).unwrap();
        assert_same(&all, &gathered(0), "allgather");
    });
    around(&mut || {
        let mut data = own(size * count);
        world.reduce_scatter_in_place(&mut data, Sum).unwrap();
        assert_same(&data[..count], &sums[me * count..][..count], "reduce-scatter");
    });
    around(&mut || {
        let mut data = own(size * count);
        world.alltoall_in_place(&mut data).unwrap();
        assert_same(&data, &gathered(me * count), "alltoall");
    });
}

#[test]
fn a_group_that_is_connected_has_its_links_before_it_is_in_steady_use() {
    Cluster::start(3).job(&PLACEMENT).run(|world| {
        let has_stage = || fs::read_to_string("/proc/self/maps").unwrap().contains("muster-stage");
        assert!(!has_stage());
        world.connect().unwrap();
        assert!(has_stage());
        if [0, 1, 3].contains(&world.rank()) {
            until("the leader has a link, with no call made", || world.connect().is_ok() && !links().is_empty());
        }
        call_each_kind(world, 3, 0, |call| call());
    });
}

#[test]
fn a_group_in_steady_use_goes_on_while_every_daemon_is_stopped() {
    for flags in [&[][..], &["--plaintext"]] {
        let cluster = Cluster::with_flags(3, flags);
        let mut running = cluster.job(&PLACEMENT).start(|world| {
            for count in [1, 40_000] {
                call_each_kind(world, count, 0, |call| until_direct(world, call));
            }
            world.reach("connected");
            world.notes.hear("stopped");
            for count in [1, 40_000] {
                call_each_kind(world, count, 7, |call| call());
            }
            world.reach("done");
            world.notes.hear("continued");
        });
        running.follow("connected", 0..PLACEMENT.len());
        (0..3).for_each(|node| cluster.daemon(node).signal(Signal::STOP));
        running.notes.tell("stopped");
        running.follow("done", 0..PLACEMENT.len());
        (0..3).for_each(|node| cluster.daemon(node).resume());
        running.notes.tell("continued");
        running.finish();
    }
}

#[test]
fn blocking_and_other_calls_of_different_ranks_match_and_give_the_same_bits() {
    let cluster = Cluster::start(4);
    for (seed, placement) in [&[0, 1][..], &PLACEMENT, &[0, 1, 2, 3]].into_iter().enumerate() {
        cluster.job(placement).argument(seed).run(|world| {
            // All ranks draw the same numbers, and each looks at its own.
            let (mut random, me, size) = (StdRng::seed_from_u64(world.argument()), world.rank(), world.size());
            for count in [1, 3000, 70_001] {
                let mine: Vec<f32> = (0..count).map(|index| ((index * 7 + me * 13) as f32).sin() * 1e3).collect();
                let bits = |sums: Vec<f32>| sums.into_iter().map(f32::to_bits).collect::<Vec<_>>();
                let by_daemon = bits(world.iallreduce(mine.clone(), Sum).unwrap().wait().unwrap());
                let blocking = || {
                    let mut sums = mine.clone();
                    world.allreduce(&mut sums, Sum).unwrap();
                    assert_same(&bits(sums), &by_daemon, count);
                };
                until_direct(world, blocking);
                for round in 0..if count < 10_000 { 60 } else { 8 } {
                    let (odd, root) = (random.random_range(0..2 * size), random.random_range(0..size));
                    let pause = Duration::from_micros(random.random_range(0..1500));
                    let pending =
                        random.random_bool(0.3).then(|| world.ibroadcast(vec![(me + round) as u64], root).unwrap());
                    if random.random_range(0..size) == me {
                        thread::sleep(pause);
                    }
                    let before = world.direct_calls();
                    if random.random_bool(0.5) {
                        if me == odd {
                            let sums = world.iallreduce(mine.clone(), Sum).unwrap().wait().unwrap();
                            assert_same(&bits(sums), &by_daemon, count);
                        } else {
                            blocking();
                        }
                        assert!(odd >= size || me == odd || world.direct_calls() == before);
                    } else {
                        // What was written before the redirect must not have spoiled the input.
                        let mut data: Vec<u64> = (0..size * count).map(|index| (index * size + me) as u64).collect();
                        if me == odd {
                            data = world.ialltoall_in_place(data).unwrap().wait().unwrap();
                        } else {
                            world.alltoall_in_place(&mut data).unwrap();
                        }
                        let right = (0..size * count).map(|at| ((me * count + at % count) * size + at / count) as u64);
                        assert_same(&data, &right.collect::<Vec<_>>(), round);
                    }
                    if let Some(pending) = pending {
                        assert_eq!(pending.wait().unwrap(), [(root + round) as u64]);
                    }
                }
            }
        });
    }
}

#[test]
fn a_rank_that_is_one_call_behind_does_not_spoil_the_input_of_its_neighbour() {
    let cluster = Cluster::start(2);
    let mut running = cluster.job(&[0, 0, 1]).start(|world| {
        let (me, mut all, mut sum) = (world.rank() as u32, vec![0; 3 * 1024], [1_u32]);
        until_direct(world, || world.allgather(&mut all, &[me; 1024]).unwrap());
        connect(world);
        world.reach("connected");
        // With the daemon stopped, rank 0 does not hear that rank 1 has posted the allgather.
        world.notes.hear("stopped");
        let posted = (me == 1).then(|| world.iallgather(all.clone(), vec![me + 7; 1024]).unwrap());
        if me == 0 {
            world.follow("calling", [1]);
            thread::sleep(Duration::from_millis(50));
        }
        world.reach("calling");
        if posted.is_none() {
            world.allgather(&mut all, &[me + 7; 1024]).unwrap();
        }
        world.allreduce(&mut sum, Sum).unwrap();
        let all = posted.map_or(all, |posted| posted.wait().unwrap().0);
        assert_eq!((sum, [all[0], all[1024], all[2048]]), ([3], [7, 8, 9]));
    });
    running.follow("connected", 0..3);
    cluster.daemon(0).signal(Signal::STOP);
    running.notes.tell("stopped");
    running.follow("calling", 0..3);
    thread::sleep(Duration::from_millis(50));
    cluster.daemon(0).resume();
    running.finish();
}

#[test]
fn a_call_that_keeps_moving_outlasts_its_timeout() {
    let Some(lab) = Lab::up(2, "40mbit") else { return };
    Cluster::in_lab(lab, &[]).job(&[0, 0, 1, 1]).env("MUSTER_TIMEOUT", "3s").run(|world| {
        connect(world);
        let (before, mut data) = (world.direct_calls(), vec![1_u64; 3 << 20]);
        world.allreduce(&mut data, Sum).unwrap();
        assert!(world.direct_calls() > before && data.iter().all(|&sum| sum == 4));
    });
}

#[test]
fn a_killed_rank_is_named_whether_it_leads_its_node_or_not() {
    let cluster = Cluster::start(3);
    for victim in [0, 1, 4] {
        let mut running = cluster.job(&PLACEMENT).argument(victim).start(|world| {
            let (victim, mut data): (usize, _) = (world.argument(), vec![0_u32; 200_000]);
            until_direct(world, || world.allreduce(&mut data, Sum).unwrap());
            world.reach("connected");
            let outcome = (1..100_000).try_for_each(|round| {
                data.fill(round);
                world.allreduce(&mut data, Sum).map(|()| assert!(data.iter().all(|&sum| sum == 5 * round)))
            });
            assert_eq!(fails(outcome, RankFailed).ranks(), [victim as u32]);
            let survivors = world.shrink().unwrap();
            call_each_kind(&survivors, 3, 0, |call| until_direct(&survivors, call));
        });
        running.follow("connected", 0..PLACEMENT.len());
        running.kill(victim);
        running.finish();
    }
}

#[test]
fn a_rank_that_leaves_at_once_after_its_last_call_has_sent_all_that_it_owed() {
    Cluster::start(3).job(&[0, 1, 2]).run(|world| {
        let mut data = vec![1_u32; 1 << 20];
        until_direct(world, || world.allreduce(&mut data, Sum).unwrap());
        data.fill(1);
        world.allreduce(&mut data, Sum).unwrap();
        assert!(data.iter().all(|&sum| sum == 3));
    });
}

#[test]
fn ranks_that_call_differently_all_get_a_mismatch() {
    let cluster = Cluster::start(3);
    for (odd, how) in [(0, "count"), (4, "count"), (3, "kind"), (3, "size"), (1, "receives"), (3, "receives")] {
        cluster.job(&PLACEMENT).argument((odd, how)).run(|world| {
            let ((odd, how), mut long): ((usize, String), _) = (world.argument(), vec![0_u32; 1 << 20]);
            until_direct(world, || world.allreduce(&mut long, Sum).unwrap());
            until_direct(world, || world.barrier().unwrap());
            connect(world);
            let outcome = match how.as_str() {
                _ if world.rank() != odd => world.allreduce(&mut [1_u32], Sum),
                "count" => world.allreduce(&mut [1_u32, 2], Sum),
                "kind" => world.barrier(),
                "size" => world.allreduce(&mut long, Sum),
                _ => world.broadcast(&mut [1_u32], 0),
            };
            fails(outcome, Mismatch);
            world.meet("failed", world.everyone());
        });
    }
}

#[test]
fn a_long_wait_sleeps_shows_in_the_status_and_ends_at_the_deadline_or_an_abort() {
    let cluster = Cluster::start(3);
    for (late, aborts) in [(3, false), (4, true)] {
        let job = cluster.job(&PLACEMENT).argument((late, aborts));
        let mut running = if aborts { job } else { job.env("MUSTER_TIMEOUT", "3s") }.start(|world| {
            let (late, aborts): (usize, bool) = world.argument();
            connect(world);
            if world.rank() == late && aborts {
                world.notes.hear("seen");
                world.abort().unwrap();
            } else if world.rank() != late {
                let busy = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
                let before = busy();
                let error = fails(world.allreduce(&mut [1_u32], Sum), if aborts { Aborted } else { Timeout });
                assert_eq!(error.ranks(), [late as u32]);
                assert!(busy() - before < Duration::from_millis(200), "{:?}", busy() - before);
            }
            world.meet("failed", world.everyone());
        });
        if aborts {
            running.until("the status names the late rank", |_| {
                let jobs = cluster.status(0).jobs;
                jobs.iter().flat_map(|job| &job.pending).any(|operation| operation.absent == [late as u32])
            });
            running.notes.tell("seen");
        }
        running.finish();
    }
}

fn add_until_it_fails(world: &Rank) {
    connect(world);
    world.reach("connected");
    if world.rank() == 2 {
        world.notes.hear("gone");
    }
    let error = (0..1_000_000).find_map(|_| world.allreduce(&mut [1_u32], Sum).err()).unwrap();
    world.notes.write(format_args!("error {}", world.rank()), (error.kind().to_string(), error.ranks()));
    world.meet("failed", world.everyone());
}

#[test]
fn a_daemon_that_dies_or_a_host_that_is_cut_off_fails_the_waiting_ranks() {
    let cluster = Cluster::start(3);
    let mut running = cluster.job(&[0, 1, 2]).start(|world| {
        connect(world);
        world.reach("connected");
        if world.rank() < 2 {
            assert_eq!(fails(world.allreduce(&mut [1_u32], Sum), RankFailed).ranks(), [2]);
            world.meet("failed", 0..2);
        } else {
            world.follow("failed", 0..2);
            // The others have sent their parts of the first.
            fails((0..2).try_for_each(|_| world.allreduce(&mut [1_u32], Sum)), DaemonLost);
        }
    });
    running.follow("connected", 0..3);
    cluster.kill(2);
    running.finish();

    let Some(lab) = Lab::up(3, "1gbit") else { return };
    let cluster = Cluster::in_lab(lab, &["--failure-timeout", "2s"]);
    let mut running = cluster.job(&[0, 1, 2]).start(add_until_it_fails);
    running.follow("connected", 0..3);
    cluster.lab().cut(2);
    running.notes.tell("gone");
    let notes = running.finish();
    for rank in 0..2 {
        assert_eq!(notes.read::<(String, Vec<u32>)>(format_args!("error {rank}")), (RankFailed.to_string(), vec![2]));
    }
}

/// This process's TCP connections, which are its direct links.
fn links() -> Vec<TcpStream> {
    let numbers = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    let numbers: Vec<i32> = numbers.map(|name| name.to_str().unwrap().parse().unwrap()).collect();
    // SAFETY: `dup` gives a descriptor that nothing else owns.
    let copy = |number| unsafe { Some(libc::dup(number)).filter(|&fd| fd >= 0).map(|fd| OwnedFd::from_raw_fd(fd)) };
    // A copy may take the number that the listing itself had.
    let sockets = numbers.into_iter().filter_map(copy).map(TcpStream::from);
    let by_peer: HashMap<_, _> = sockets.filter_map(|link| Some((link.peer_addr().ok()?, link))).collect();
    by_peer.into_values().collect()
}

#[test]
fn a_rank_that_scribbles_on_its_link_or_its_stage_hurts_only_its_own_job() {
    let cluster = Cluster::start(2);
    let mut bystander = cluster.job(&[0, 1]).start(|world| {
        connect(world);
        world.reach("connected");
        world.notes.hear("scribbled");
        call_each_kind(world, 1000, 0, |call| until_direct(world, call));
    });
    bystander.follow("connected", 0..2);
    cluster.job(&[0, 1]).run(|world| {
        connect(world);
        world.meet("connected", world.everyone());
        if world.rank() == 1 {
            let [mut link] = <[_; 1]>::try_from(links()).unwrap();
            link.write_all(&[0xa5; 100]).unwrap();
        }
        let error = (0..3).find_map(|_| world.allreduce(&mut [1_u32], Sum).err());
        assert!(error.as_ref().is_some_and(|error| error.to_string().contains("direct link")), "{error:?}");
        world.meet("failed", world.everyone());
    });
    cluster.job(&[0, 0, 1]).env("MUSTER_TIMEOUT", "2s").run(|world| {
        connect(world);
        world.meet("connected", world.everyone());
        let maps = fs::read_to_string(format!("/proc/{}/maps", getpid().as_raw_nonzero())).unwrap();
        let stage = maps.lines().find(|line| line.contains("muster-stage")).unwrap();
        let start = usize::from_str_radix(stage.split('-').next().unwrap(), 16).unwrap();
        let mut random = StdRng::seed_from_u64(world.rank() as u64);
        for _ in 0..5 {
            // SAFETY: a stage is at least a page long, and this process uses it only through atomics and raw spans.
            random.fill(unsafe {
                std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut::<u8>(start), 4096)
            });
            let _right_or_not = world.allreduce(&mut [1_u32], Sum);
        }
    });
    bystander.notes.tell("scribbled");
    bystander.finish();
}

fn works_without_direct_links(world: &Rank) {
    for round in 0..12 {
        call_each_kind(world, 100, round, |call| call());
        thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(world.direct_calls(), 0);
}

#[test]
fn a_group_that_may_not_or_cannot_have_direct_links_works_without() {
    for flags in [["--direct-links", "never"], ["--transport", "quic"]] {
        Cluster::with_flags(2, &flags).job(&[0, 1]).run(works_without_direct_links);
    }
    let cluster = Cluster::start(2);
    for placement in [&[0, 1][..], &[0, 0, 1]] {
        cluster.job(placement).ways(&[Way::Rings, Way::GrpcArena]).run(works_without_direct_links);
    }
}

#[test]
fn a_rank_in_another_network_namespace_gets_no_link_unless_the_operator_allows_it() {
    if !geteuid().is_root() {
        return skip("only root can make a network namespace");
    }
    for policy in ["auto", "always"] {
        let cluster = Cluster::with_flags(2, &["--direct-links", policy]);
        cluster.job(&[0, 1]).unjoined().argument(policy).run(|world| {
            // SAFETY: it has no preconditions.
            assert!(world.options.rank == 0 || unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0);
            if world.argument::<String>() == "always" {
                return connect(world);
            }
            works_without_direct_links(world);
            assert!(links().is_empty());
        });
    }
}
