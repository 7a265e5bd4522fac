//! Bad input gets an error that names the argument, and harms neither its own job nor another.

use std::{thread, time::Duration};

use muster::{
    Complex, Dtype, ErrorKind, Kind,
    Reduction::{Band, Max, Min, Sum},
    raw::{Call, Side},
};

use crate::harness::{Cluster, fails, refused};

/// Runs `test` on two daemons, which meanwhile serve a job that checks one sum after another.
pub fn beside_another_job(test: impl FnOnce(&Cluster)) {
    beside_another_job_on(&Cluster::start(2), test);
}

/// As [`beside_another_job`], on the test's own two daemons.
pub fn beside_another_job_on(cluster: &Cluster, test: impl FnOnce(&Cluster)) {
    let mut bystander = cluster.job(&[0, 1]).start(|world| {
        let mut stop = [false];
        world.reach("running");
        while !stop[0] {
            thread::sleep(Duration::from_millis(2));
            stop[0] = world.notes.has("stop");
            world.allreduce(&mut stop, Max).unwrap();
            world.assert_works(world);
        }
    });
    bystander.follow("running", [0, 1]);
    test(cluster);
    bystander.notes.tell("stop");
    bystander.finish();
}

#[test]
fn a_bad_call_is_refused_and_has_no_effect() {
    beside_another_job(|cluster| {
        for placement in [[0, 1, 1], [0; 3]] {
            cluster.job(&placement).run_each_way(|world| {
                // These are no collectives, so one rank may err alone.
                if world.rank() == 1 {
                    refused(world.send(&[0], 3, 0), "dest");
                    refused(world.send(&[0], 0, u32::MAX), "tag");
                    refused(world.recv(&mut [0], Some(usize::MAX), None), "source");
                    refused(world.subgroup(&[1, 3]), "ranks");
                    refused(world.subgroup(&[1, 0, 0]), "ranks");
                    refused(world.subgroup(&[0, 2]), "ranks");
                }
                refused(world.broadcast(&mut [0], 3), "root");
                refused(world.reduce(&mut [0], Sum, usize::MAX), "root");
                refused(world.allgather(&mut [0; 5], &[0; 2]), "output");
                refused(world.scatter(&mut [0; 2], &[0; 5], world.rank()), "input");
                refused(world.alltoall(&mut [0; 4], &[0; 4]), "input");
                refused(world.allgatherv(&mut [0; 6], &[0; 2], &[2, 2]), "output counts");
                let clash = muster::Layout::new(&[2; 3], &[0, 1, 4]);
                refused(world.allgatherv(&mut [0; 6], &[0; 2], clash), "output displacements");
                refused(world.allreduce(&mut [0.0_f32], Band), "reduction");
                refused(world.allreduce(&mut [Complex::new(0.0_f32, 0.0)], Min), "reduction");

                let failed = world.ibroadcast(vec![7], 3).unwrap_err();
                assert_eq!((failed.error.argument(), failed.buffers), (Some("root"), vec![7]));

                let mut data = [0_u8; 12];
                let start = data.as_mut_ptr();
                let (input, output) = (Side::new(start, 8), Side::new(start.wrapping_add(4), 8));
                let call = Call { reduction: Some(Sum), input, output, ..Call::new(Kind::Allreduce, Dtype::U8, 8) };
                // SAFETY: both sides lie in `data`.
                refused(unsafe { world.run(&call, None) }, "output");
                world.assert_works(world);
            });
        }
    });
}

#[test]
fn a_bad_join_is_refused() {
    beside_another_job(|cluster| {
        let job = cluster.job(&[1]).unjoined();
        job.run(|rank| {
            let mut options = rank.options.clone();
            options.rank = 1;
            refused(options.join(), "rank");
            (options.rank, options.size) = (0, muster_api::MAX_RANKS as usize + 1);
            assert!(options.join().unwrap_err().to_string().contains("size"));
            (options.size, options.algorithm) = (1, "allreduce=magic".to_owned());
            refused(options.join(), "algorithm");
        });
    });
}

#[test]
fn a_duplicate_rank_or_another_size_is_refused_while_the_job_goes_on_joining() {
    beside_another_job(|cluster| {
        // Ranks 0 and 1 are the job. The other processes intrude on it, from each node.
        let mut running = cluster.job(&[0, 1, 0, 1]).unjoined().start(|rank| {
            let mut options = rank.options.clone();
            options.size = 2;
            if options.rank < 2 {
                rank.follow("refused", [2, 3].into_iter().filter(|_| options.rank == 1));
                return rank.assert_works(&options.join().unwrap());
            }
            rank.notes.hear("first is in");
            options.rank = 0;
            refused(options.join(), "rank");
            (options.rank, options.size) = (2, 3);
            refused(options.join(), "size");
            rank.reach("refused");
        });
        running.until("rank 0 is joining", |running| {
            cluster.status(0).jobs.iter().any(|job| job.name == running.name && job.local_ranks == [0])
        });
        running.notes.tell("first is in");
        running.finish();
    });
}

#[test]
fn an_algorithm_that_cannot_apply_is_refused() {
    beside_another_job(|cluster| {
        cluster.job(&[0, 1, 0]).env("MUSTER_ALGORITHM", "scan=chain").run_each_way(|world| {
            refused(world.scan(&mut [1], Sum), "algorithm");
            world.meet("refused", world.everyone());
        });
    });
}

#[test]
fn a_daemon_with_another_key_is_refused() {
    beside_another_job(|cluster| {
        for flags in [&[][..], &["--transport", "quic"]] {
            let stranger = Cluster::with_flags(1, flags);
            let job = stranger.job(&[0]).env("MUSTER_SIZE", "2").env("MUSTER_RENDEZVOUS", cluster.address(0));
            job.unjoined().run(|rank| {
                let error = fails(rank.options.join(), ErrorKind::Refused);
                assert!(error.to_string().contains("key"), "{error}");
            });
        }
    });
}

#[test]
fn a_socket_without_a_daemon_is_named_with_what_to_do() {
    let cluster = Cluster::start(2);
    cluster.kill(1);
    // One never existed, and one was left behind.
    for socket in [cluster.path("absent.sock"), cluster.socket(1)] {
        cluster.job(&[0]).env("MUSTER_SOCKET", socket.to_str().unwrap()).unjoined().run(|rank| {
            let text = fails(rank.options.join(), ErrorKind::NoDaemon).to_string();
            assert!(text.contains(rank.options.socket.to_str().unwrap()) && text.contains("muster daemon"), "{text}");
        });
    }
}
