//! Stopping a daemon that has jobs, and refusing jobs without leaving ranks waiting.

use muster::{ErrorKind, Options, Reduction};
use rustix::process::Signal;
use tonic::transport::Endpoint;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::PLAIN;
use crate::harness::{Cluster, Rank, Running, fails, until};

fn probe(cluster: &Cluster, node: usize, question: &str) -> i32 {
    cluster.muster(node, &["probe", question]).status.code().unwrap()
}

fn drain(cluster: &Cluster, node: usize) {
    cluster.signal(node, Signal::TERM);
    until("it drains", || probe(cluster, node, "ready") != 0);
}

fn await_stop(cluster: &Cluster, node: usize) -> String {
    until("the daemon has stopped", || cluster.daemon(node).ended().is_some());
    assert!(cluster.daemon(node).ended().unwrap().success() && !cluster.socket(node).exists());
    cluster.daemon(node).output()
}

fn health(cluster: &Cluster, service: &str) -> ServingStatus {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let endpoint = Endpoint::new(format!("unix://{}", cluster.socket(0).display())).unwrap();
        let mut client = HealthClient::new(endpoint.connect().await.unwrap());
        client.check(HealthCheckRequest { service: service.into() }).await.unwrap().into_inner().status()
    })
}

fn is_refused_for_draining(rank: &Rank) {
    let error = fails(rank.options.join(), ErrorKind::Refused);
    assert!(error.to_string().contains("is draining"), "{error}");
}

/// A job that works, waits for the note "go", and works again.
fn start_a_job<'a>(cluster: &'a Cluster, placement: &[usize]) -> Running<'a> {
    let mut running = cluster.job(placement).start(|world| {
        world.assert_works(world);
        world.reach("ready");
        world.notes.hear("go");
        let group = world.duplicate().unwrap();
        world.assert_works(&group);
        let mut data = vec![1_u32; 1 << 20];
        world.allreduce(&mut data, Reduction::Sum).unwrap();
        assert!(data.iter().all(|&sum| sum as usize == world.size()));
    });
    running.follow("ready", 0..placement.len());
    running
}

#[test]
fn a_draining_daemon_finishes_its_jobs_takes_no_others_and_says_so() {
    let cluster = Cluster::start(2);
    let answers = || ["live", "ready", "idle"].map(|question| probe(&cluster, 0, question));
    assert_eq!(answers(), [0, 0, 0]);
    let running = start_a_job(&cluster, &[0, 1, 0]);
    assert_eq!(answers(), [0, 0, 1]);

    drain(&cluster, 0);
    assert_eq!(answers(), [0, 1, 1]);
    until("health says so", || {
        ["", "muster.v1.Muster"].map(|name| health(&cluster, name)) == [ServingStatus::NotServing; 2]
    });
    assert!(String::from_utf8_lossy(&cluster.muster(0, &["status"]).stdout).contains("draining"));
    // The second job has no rank on the draining node, which is only its rendezvous.
    for placement in [[0, 0], [1, 1]] {
        cluster.job(&placement).unjoined().run(is_refused_for_draining);
    }

    running.notes.tell("go");
    running.finish();
    assert!(!await_stop(&cluster, 0).contains("abandoning"));
    assert_eq!(answers(), [3, 3, 3]);
    assert!(!cluster.daemon(1).output().contains("failure"));
}

#[test]
fn ranks_that_are_joining_hear_of_a_drain_on_their_own_node_a_peers_or_the_rendezvous() {
    for draining in [0, 1] {
        let cluster = Cluster::start(3);
        let mut running = cluster.job(&[1, 2, 2]).unjoined().start(|rank| {
            if rank.options.rank < 2 {
                is_refused_for_draining(rank);
            }
        });
        running.until("they are joining", |_| (0..3).all(|node| probe(&cluster, node, "idle") == 1));
        // Links keep their order, so the rendezvous has heard of a node's rank once it has started a later job.
        cluster.job(&[1, 2]).run(|_| {});
        cluster.signal(draining, Signal::TERM);
        running.finish();
        await_stop(&cluster, draining);
    }
}

#[test]
fn a_second_signal_an_interrupt_or_the_end_of_the_grace_period_stops_a_busy_daemon() {
    for (grace, signals, logged) in [
        ("1h", &[Signal::TERM, Signal::TERM][..], "abandoning 1 job on a second signal"),
        ("1h", &[Signal::INT], "stopping"),
        ("300ms", &[Signal::TERM], "abandoning 1 job since drain-timeout has passed"),
    ] {
        let cluster = Cluster::with_flags(1, &["--drain-timeout", grace]);
        let mut running = cluster.job(&[0, 0]).start(|world| {
            world.reach("ready");
            fails(world.recv(&mut [0_u8], None, None), ErrorKind::DaemonLost);
            world.meet("failed", world.everyone());
        });
        running.follow("ready", 0..2);
        for &signal in signals {
            cluster.signal(0, signal);
            until("it has taken the signal", || probe(&cluster, 0, "ready") != 0);
        }
        assert!(await_stop(&cluster, 0).contains(logged));
        running.finish();
    }
}

#[test]
fn a_rank_past_max_ranks_fails_its_peers_whether_they_come_before_or_after_it() {
    let cluster = Cluster::by_scripts(None, &[PLAIN, r#"exec "$@" --max-ranks 1"#]);
    let holder = start_a_job(&cluster, &[1]);
    let mut running = cluster.job(&[0, 1, 0]).unjoined().start(|rank| {
        let options: &Options = &rank.options;
        match options.rank {
            0 => {}
            1 => rank.notes.hear("joining"),
            _ => rank.follow("refused", [0]),
        }
        let error = fails(options.join(), ErrorKind::Limit);
        assert!(error.to_string().contains("max-ranks is 1"), "{error}");
        assert!(options.rank == 1 || error.ranks() == [1], "{error:?}");
        rank.reach("refused");
    });
    running.until("rank 0 is joining", |_| !cluster.status(0).jobs.is_empty());
    running.notes.tell("joining");
    running.finish();
    holder.notes.tell("go");
    holder.finish();
}
