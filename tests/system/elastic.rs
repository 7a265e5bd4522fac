//! Ranks agree whoever dies, and jobs take in newcomers.

#[allow(dead_code)]
#[path = "../../client/rust/examples/elastic.rs"]
mod example;

use std::time::Duration;

use muster::{
    ErrorKind::{Aborted, DaemonLost, Mismatch, RankFailed, Timeout},
    Group,
    Reduction::Sum,
    Way,
};
use rustix::process::Signal;

use crate::{
    footprint::{MIB, bytes},
    harness::{Cluster, Lab, Process, Rank, Running, WAYS, fails, on_several_nodes_and_on_one, refused, until},
};

/// Asserts that the group has `size` ranks, which all take part.
#[track_caller]
fn assert_size(group: &Group, size: usize) {
    let mut sum = [group.rank() as u64 + 1];
    group.allreduce(&mut sum, Sum).unwrap();
    assert_eq!((group.size(), sum[0] as usize), (size, size * (size + 1) / 2));
}

/// Joins from a process that was started as a newcomer, and notes when it has begun to wait.
fn arrive(rank: &Rank) -> muster::Result<Group> {
    let mut idle = || {
        rank.reach("waiting");
        true
    };
    rank.options.join_with(Some(&mut idle))
}

/// Waits until the newcomers of a job that wait at `node` are so many.
#[track_caller]
fn await_waiting(running: &mut Running, cluster: &Cluster, node: usize, count: u32) {
    running.until("the newcomers wait", |running| {
        let request = muster_api::v1::CountNewcomersRequest { job: running.name.clone(), ..Default::default() };
        let reply = crate::grpc::at(&cluster.socket(node), async |channel| {
            muster_api::v1::admin_client::AdminClient::new(channel).count_newcomers(request).await
        });
        reply.unwrap().into_inner().newcomers == count
    });
}

#[test]
fn agree_gives_the_and_of_the_living_on_a_sound_group_and_on_a_failed_one() {
    on_several_nodes_and_on_one(|job| {
        let mut running = job.ways(&WAYS).start(|world| {
            for dissenter in 0..=world.size() {
                assert_eq!(world.agree(world.rank() != dissenter), Ok(dissenter == world.size()));
                world.assert_works(world);
            }
            world.reach("ready");
            if world.rank() == 0 {
                world.await_death();
            }
            fails(world.barrier(), RankFailed);
            assert_eq!((world.agree(true), world.agree(world.rank() != 2)), (Ok(true), Ok(false)));
            assert_eq!(fails(world.grow(0), RankFailed).ranks(), [0]);
            // One that goes straight to the shrink holds nobody up.
            if world.rank() != 3 {
                assert_eq!(world.agree(true), Ok(false));
            }
            assert_size(&world.shrink().unwrap(), 3);
            assert_eq!(world.agree(true), Ok(true));
            refused(world.shrink(), "group");
            refused(world.grow(0), "group");
        });
        running.follow("ready", 0..4);
        running.kill(0);
        running.finish();
    });
}

#[test]
fn an_agreement_names_who_does_not_come_and_a_grow_that_finds_too_few_changes_nothing() {
    on_several_nodes_and_on_one(|job| {
        job.ways(&WAYS).run(|world| {
            let hasty = world.with_timeout(Some(Duration::from_millis(200)));
            if world.rank() == 0 {
                assert!(fails(hasty.agree(false), Timeout).ranks().contains(&3));
                world.reach("gave up");
            } else {
                world.follow("gave up", [0]);
                assert_eq!(world.agree(true), Ok(false));
            }
            assert_size(&world.grow(0).unwrap(), 4);
            refused(world.grow(usize::MAX), "at_least");
            match world.rank() {
                1 => assert_eq!(world.agree(true), Ok(false)),
                _ => assert_eq!(fails(world.grow(0), Mismatch).ranks(), [1]),
            }
            fails(if world.rank() == 2 { hasty.grow(1) } else { world.grow(1) }, Timeout);
            world.assert_works(world);
        });
    });
}

#[test]
fn members_keep_their_ranks_and_newcomers_follow_from_old_hosts_and_new() {
    for way in WAYS {
        let cluster = Cluster::start(4);
        // The rendezvous daemon has no rank.
        let mut running = cluster.job(&[1, 2, 1]).ways(&[way, Way::Rings]).start(|world| {
            let mut old = world.alloc::<u64>(1).unwrap();
            let grown = world.grow(2).unwrap();
            assert_eq!(grown.rank(), world.rank());
            assert_size(&grown, 5);
            world.assert_works(world);
            refused(world.shrink(), "group");
            world.reach("grown");
            world.notes.hear("two more wait");
            let grown = grown.grow(0).unwrap();
            assert_size(&grown, 7);
            old[0] = 1;
            grown.allreduce(&mut old, Sum).unwrap();
            assert_eq!(old[0], 7);
        });
        for node in [3, 2] {
            running.add_newcomer(node, &[], |rank| {
                assert!((3..5).contains(&rank.rank()));
                assert_size(rank, 5);
                let grown = rank.grow(0).unwrap();
                assert_size(&grown, 7);
                grown.allreduce(&mut [1_u64], Sum).unwrap();
            });
        }
        running.follow("grown", 0..3);
        for rendezvous in [0, 2] {
            running.add_newcomer(3, &[("MUSTER_RENDEZVOUS", cluster.address(rendezvous))], |rank| {
                assert_size(rank, 7);
                rank.allreduce(&mut [1_u64], Sum).unwrap();
            });
            await_waiting(&mut running, &cluster, rendezvous, 1);
        }
        running.notes.tell("two more wait");
        running.finish();
    }
}

#[test]
fn a_newcomer_that_has_died_or_has_another_token_or_name_is_not_let_in() {
    let cluster = Cluster::start(2);
    let mut running = cluster.job(&[0, 1]).start(|world| {
        world.notes.hear("they wait");
        assert_size(&world.grow(0).unwrap(), 2);
        world.reach("looked");
        assert_size(&world.grow(1).unwrap(), 3);
    });
    let strangers = [("MUSTER_TOKEN", "guess"), ("MUSTER_JOB", "other")].map(|variable| {
        running.add_newcomer(1, &[variable], |rank| {
            let mut idle = || {
                rank.reach("waiting");
                !rank.notes.has("finished 0")
            };
            fails(rank.options.join_with(Some(&mut idle)), Aborted);
        })
    });
    running.add_newcomer(1, &[("MUSTER_TIMEOUT", "200ms")], |rank| drop(fails(arrive(rank), Timeout)));
    running.await_exit([4]);
    let doomed = running.add_newcomer(1, &[], |rank| panic!("{:?}", arrive(rank)));
    await_waiting(&mut running, &cluster, 0, 1);
    running.kill(doomed);
    running.follow("waiting", strangers);
    running.notes.tell("they wait");
    running.follow("looked", 0..2);
    running.add_newcomer(0, &[], |rank| assert_size(rank, 3));
    running.finish();
}

#[test]
fn when_a_member_dies_in_a_grow_all_are_told_and_the_newcomer_waits_for_the_next() {
    on_several_nodes_and_on_one(|job| {
        let mut running = job.ways(&WAYS).start(|world| {
            let mut idle = || {
                world.reach("growing");
                true
            };
            assert_eq!(fails(world.grow_with(2, Some(&mut idle)), RankFailed).ranks(), [0]);
            assert_size(&world.shrink().unwrap().grow(1).unwrap(), 4);
        });
        running.add_newcomer(job.placement[3], &[], |rank| assert_size(rank, 4));
        await_waiting(&mut running, job.cluster, 0, 1);
        running.follow("growing", 0..4);
        running.kill(0);
        running.finish();
    });
}

#[test]
fn the_second_of_two_hosts_goes_on_when_the_first_daemon_is_stopped() {
    for transport in ["tcp", "quic"] {
        let cluster = Cluster::with_flags(2, &["--transport", transport, "--threads", "2"]);
        let mut running = cluster.job(&[0, 1, 1]).start(|world| {
            world.assert_works(world);
            world.reach("ready");
            if world.rank() == 0 {
                return drop(fails(world.recv(&mut [0_u8], Some(1), None), DaemonLost));
            }
            fails(world.barrier(), RankFailed);
            assert_size(&world.shrink().unwrap(), 2);
        });
        running.follow("ready", 0..3);
        cluster.signal(0, Signal::INT);
        running.finish();
    }
}

/// Trains, and stops at some steps for the test to act.
fn train(rank: &Rank) {
    let weights = example::train(rank.options.join().unwrap(), |step, group| {
        if let Some(stop) = [10, 20, 30].iter().position(|&stop| stop == step) {
            rank.notes.tell(format_args!("step {step} with {}", group.size()));
            rank.notes.hear(format_args!("go on {stop}"));
        }
    });
    rank.notes.write(format_args!("weights {}", rank.options.rank), weights.map(|it| it.map(f64::to_bits)).ok());
}

#[test]
fn the_example_loses_its_rendezvous_host_takes_in_replacements_and_ends_with_the_same_weights() {
    let cluster = Cluster::start(4);
    let mut running = cluster.job(&[0, 1, 2]).unjoined().start(train);
    let follow = |running: &mut Running, note: &str| running.until(note, |running| running.notes.has(note));
    follow(&mut running, "step 10 with 3");
    running.kill(0);
    cluster.kill(0);
    running.notes.tell("go on 0");
    follow(&mut running, "step 20 with 2");
    // One names a host that is left. The other names the lost one, and is on a host that the job has.
    running.add_newcomer(3, &[("MUSTER_RENDEZVOUS", cluster.address(1))], train);
    running.add_newcomer(2, &[], train);
    await_waiting(&mut running, &cluster, 1, 1);
    await_waiting(&mut running, &cluster, 2, 1);
    running.notes.tell("go on 1");
    follow(&mut running, "step 30 with 4");
    running.notes.tell("go on 2");
    let notes = running.finish();
    let all = [1, 2, 3, 4].map(|rank| notes.read::<[u64; 4]>(format_args!("weights {rank}")));
    assert_eq!(all, [all[0]; 4]);
    assert!(all[0].iter().zip(example::TRUTH).all(|(&bits, truth)| (f64::from_bits(bits) - truth).abs() < 1e-6));
}

#[test]
fn a_host_that_the_job_has_lost_comes_back_at_its_old_address() {
    let Some(lab) = Lab::up(3, "2gbit") else { return };
    let cluster = Cluster::in_lab(lab, &[]);
    let mut running = cluster.job(&[0, 1, 2]).start(|world| {
        world.assert_works(world);
        world.reach("ready");
        if world.rank() == 0 {
            world.await_death();
        }
        fails(world.barrier(), RankFailed);
        let shrunk = world.shrink().unwrap();
        world.reach("shrunk");
        assert_size(&shrunk.grow(1).unwrap(), 3);
    });
    running.follow("ready", 0..3);
    cluster.kill(0);
    running.kill(0);
    running.follow("shrunk", 1..3);
    cluster.revive(0);
    running.add_newcomer(0, &[], |rank| assert_size(rank, 3));
    running.finish();
}

#[test]
fn grows_and_shrinks_leave_nothing_behind_in_ranks_or_daemons() {
    const ROUNDS: [usize; 2] = [4, 30];
    let measure = |process: &Process| {
        (
            process.descriptors(),
            process.proc("maps").matches("/memfd:").count(),
            bytes(&process.proc("status"), "RssAnon"),
        )
    };
    let cluster = Cluster::start(2);
    let mut running = cluster.job(&[0, 1]).unjoined().start(|rank| {
        let mut group = rank.options.join().unwrap();
        for (phase, rounds) in ROUNDS.into_iter().enumerate() {
            for _ in 0..rounds {
                group = group.grow(1).unwrap();
                assert_size(&group, 3);
                assert_eq!(group.agree(true), Ok(true));
                group = group.shrink().unwrap();
                assert_size(&group, 2);
            }
            rank.reach(format_args!("phase {phase}"));
            rank.notes.hear(format_args!("measured {phase}"));
        }
    });
    running.add_newcomer(1, &[], |rank| {
        for (phase, rounds) in ROUNDS.into_iter().enumerate() {
            for _ in 0..rounds {
                let group = rank.options.join().unwrap();
                assert_size(&group, 3);
                assert_eq!(group.agree(true), Ok(true));
            }
            rank.notes.hear(format_args!("measured {phase}"));
        }
    });
    let mut baselines = None;
    for phase in 0..ROUNDS.len() {
        running.follow(&format!("phase {phase}"), 0..2);
        until("only the last generation is left", || (0..2).all(|node| cluster.status(node).jobs.len() == 1));
        let of_daemon = |node| measure(&cluster.daemon(node));
        let all = || [of_daemon(0), of_daemon(1), measure(&running.ranks[0])];
        let baselines = *baselines.get_or_insert_with(all);
        // A leak of one descriptor or mapping in ten rounds is more than is spared here.
        until(&format!("all are back at {baselines:?}"), || {
            let mut pairs = all().into_iter().zip(baselines);
            pairs.all(|(now, then)| now.0 <= then.0 + 3 && now.1 <= then.1 + 3 && now.2 <= then.2 + 2 * MIB)
        });
        running.notes.tell(format_args!("measured {phase}"));
    }
    running.finish();
}
