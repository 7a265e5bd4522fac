//! `muster daemon --take-over`: daemons are replaced under running and joining jobs.

use std::net::TcpListener;

use muster::{ErrorKind, Reduction::Sum, Way};
use muster_api::v1::{self, muster_client::MusterClient};
use rustix::process::Signal;

use super::{
    PLAIN,
    jobs::{finish, start_busy, start_idle},
};
use crate::{
    grpc,
    harness::{Cluster, Process, Running, fails, may_reset_connections, until},
};

fn await_end(daemon: &mut Process) -> bool {
    until("the daemon has ended", || daemon.ended().is_some());
    assert!(!daemon.output().contains("panicked at"));
    daemon.ended().unwrap().success()
}

fn works(cluster: &Cluster, placement: &[usize]) {
    cluster.job(placement).run(|world| world.assert_works(world));
}

fn await_joining(running: &mut Running, cluster: &Cluster, nodes: &[usize]) {
    running.until("they are joining", |_| nodes.iter().all(|&node| !cluster.status(node).jobs.is_empty()));
}

#[test]
fn jobs_of_three_generations_run_side_by_side_and_each_daemon_ends_with_its_last() {
    for transport in ["tcp", "quic"] {
        let cluster = Cluster::with_flags(3, &["--transport", transport, "--threads", "2"]);
        let first = [start_busy(&cluster, &[0, 1, 0]), start_idle(&cluster, &[2, 1, 1, 0])];
        let mut oldest = cluster.take_over(1);
        let second = start_busy(&cluster, &[1, 2, 0]);
        let (mut older, mut rendezvous) = (cluster.take_over(1), cluster.take_over(0));
        works(&cluster, &[0, 1, 2]);

        let status = cluster.status(1);
        let running = status.jobs.iter().filter(|job| job.name != "job3");
        assert_eq!(running.map(|job| &*job.name).collect::<Vec<_>>(), ["job0", "job1", "job2"]);
        assert_eq!((status.predecessors, &*status.address), (2, cluster.address(1)));
        assert!(status.links.iter().any(|link| link.transport == transport), "{status:?}");
        assert_eq!(cluster.muster(1, &["probe", "ready"]).status.code(), Some(0));
        assert_eq!(cluster.muster(1, &["probe", "idle"]).status.code(), Some(1));

        // The oldest must still be reached once the daemon that replaced it has gone.
        finish(second);
        assert!(await_end(&mut older) && oldest.ended().is_none());
        first.into_iter().for_each(finish);
        assert!(await_end(&mut oldest) && await_end(&mut rendezvous));
        works(&cluster, &[0, 1, 2]);
        assert_eq!(cluster.status(1).predecessors, 0);
        for log in [oldest.output(), older.output(), rendezvous.output(), cluster.daemon(2).output()] {
            assert!(!log.contains("failure") && !log.contains("lost a node"), "{log}");
        }
    }
}

#[test]
fn links_that_are_reset_resume_with_the_old_daemons_and_one_that_is_killed_is_missed_at_once() {
    if !may_reset_connections() {
        return;
    }
    // Beyond the watchdog, so that only the successor's answer can tell of the death.
    let cluster = Cluster::with_flags(2, &["--failure-timeout", "1h"]);
    let (mut running, idle) = (start_busy(&cluster, &[0, 1]), start_idle(&cluster, &[1, 0]));
    let mut doomed = cluster.job(&[0, 1]).start(|world| {
        world.assert_works(world);
        world.reach("ready");
        let lost = [ErrorKind::RankFailed, ErrorKind::DaemonLost][world.rank()];
        fails(world.recv(&mut [0_u8], Some(1 - world.rank()), None), lost);
    });
    doomed.follow("ready", 0..2);
    let mut old = [0, 1].map(|node| cluster.take_over(node));
    let resumed = || cluster.status(0).links.iter().map(|link| link.resumed).max();
    for daemon in &old {
        let before = resumed();
        assert!(daemon.reset_connections() > 0);
        running.until("the link has resumed", |_| resumed() > before);
    }
    [running, idle].into_iter().for_each(finish);
    old[1].kill();
    doomed.finish();
}

#[test]
fn direct_links_open_between_daemons_that_have_been_replaced() {
    let cluster = Cluster::start(2);
    let mut running = cluster.job(&[0, 1]).start(|world| {
        world.reach("ready");
        world.notes.hear("finish");
        until("a call runs over direct links", || {
            world.allreduce(&mut [1_u32], Sum).unwrap();
            world.direct_calls() > 0
        });
    });
    running.follow("ready", 0..2);
    let _replaced = [0, 1].map(|node| cluster.take_over(node));
    finish(running);
}

#[test]
fn ranks_that_are_joining_move_to_the_new_daemon_on_their_own_node_or_at_the_rendezvous() {
    let keyless = r#"unset MUSTER_KEY_FILE MUSTER_LISTEN; exec "$@""#;
    for (scripts, placement, replaced) in [
        (&[PLAIN, PLAIN][..], [0, 1, 0, 1], &[0][..]),
        (&[PLAIN, PLAIN], [0, 1, 0, 1], &[1]),
        (&[PLAIN, PLAIN], [0, 1, 0, 1], &[0, 0, 1, 0]),
        (&[keyless], [0; 4], &[0]),
    ] {
        let cluster = Cluster::by_scripts(None, scripts);
        let mut running = cluster.job(&placement).argument(placement).unjoined().start(|rank| {
            if rank.options.rank >= 2 {
                rank.notes.hear("finish");
            }
            assert_eq!(rank.nodes(), rank.argument::<Vec<usize>>());
            rank.assert_works(rank);
        });
        await_joining(&mut running, &cluster, &placement);
        let mut old: Vec<_> = replaced.iter().map(|&node| cluster.take_over(node)).collect();
        assert!(old.iter_mut().all(await_end));
        finish(running);
    }
}

#[test]
fn a_job_on_old_daemons_lets_in_a_newcomer_that_began_to_wait_before_the_take_over() {
    for way in [Way::Rings, Way::GrpcInline] {
        let cluster = Cluster::start(3);
        let mut running = cluster.job(&[0, 1]).ways(&[way]).start(|world| {
            world.reach("ready");
            world.notes.hear("finish");
            let (grown, mut count) = (world.grow(2).unwrap(), [1_u32]);
            grown.allreduce(&mut count, Sum).unwrap();
            assert_eq!(count, [4]);
        });
        running.follow("ready", 0..2);
        for node in [1, 2] {
            running.add_newcomer(node, &[], |world| world.allreduce(&mut [1_u32], Sum).unwrap());
        }
        running.until("one of them waits", |_| cluster.muster(2, &["probe", "idle"]).status.code() == Some(1));
        let _replaced = [0, 1].map(|node| cluster.take_over(node));
        finish(running);
    }
}

#[test]
fn a_rank_that_has_joined_the_old_daemon_attaches_through_the_new_one() {
    let cluster = Cluster::start(1);
    let mut running = cluster.job(&[0, 0]).unjoined().start(|rank| {
        if rank.options.rank == 1 {
            rank.notes.hear("stopped");
            assert_eq!(rank.size(), 2);
            rank.reach("joined");
        }
        rank.assert_works(rank);
    });
    await_joining(&mut running, &cluster, &[0]);
    running.ranks[0].signal(Signal::STOP);
    running.until("rank 0 is stopped", |running| running.ranks[0].is_stopped());
    running.notes.tell("stopped");
    running.follow("joined", [1]);
    let _replaced = [cluster.take_over(0), cluster.take_over(0)];
    running.ranks[0].resume();
    running.finish();
}

#[test]
fn a_plain_grpc_client_keeps_its_join_and_then_its_session_on_any_connection() {
    let cluster = Cluster::start(1);
    let mut running = cluster.job(&[0, 0]).unjoined().start(|rank| {
        if rank.options.rank == 1 {
            rank.notes.hear("finish");
            let mut data = [1_u32; 4];
            rank.allreduce(&mut data, Sum).unwrap();
            return assert_eq!(data, [3; 4]);
        }
        grpc::connected(rank, async |channel| {
            let (operation, _alive) = grpc::join(&mut MusterClient::new(channel), rank).await;
            let (mut other, session) = (MusterClient::new(grpc::connect(rank).await), operation.session);
            let data = [2_u32.to_ne_bytes(); 4].concat().into();
            let request = v1::TransferRequest { operation: Some(operation), data };
            let sums = grpc::output(other.transfer(tokio_stream::once(request)).await).await.unwrap();
            assert_eq!(sums, [3_u32.to_ne_bytes(); 4].concat());
            other.leave(v1::LeaveRequest { session }).await.unwrap();
        });
    });
    await_joining(&mut running, &cluster, &[0]);
    let mut old = cluster.take_over(0);
    finish(running);
    assert!(await_end(&mut old));
}

#[test]
fn a_successor_that_cannot_start_or_dies_leaves_the_old_daemon_in_charge() {
    let cluster = Cluster::with_flags(2, &["--transport", "quic"]);
    let running = start_busy(&cluster, &[1, 0]);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    for (flag, complaint) in [("--metrics", "serve metrics on"), ("--listen", "its jobs' links need the port")] {
        let mut failed = cluster.spawn_successor(0, &["--detach", flag, &taken]);
        assert!(!await_end(&mut failed) && failed.output().contains(complaint));
        works(&cluster, &[0, 1]);
    }

    let old = cluster.take_over(0);
    works(&cluster, &[0, 1]);
    drop(std::mem::replace(&mut *cluster.daemon(0), old));
    until("the old one is back", || cluster.daemon(0).output().contains("takes new jobs again"));
    works(&cluster, &[0, 1]);

    let mut old = cluster.take_over(0);
    finish(running);
    assert!(await_end(&mut old));
    works(&cluster, &[0, 1]);
}

#[test]
fn stopping_the_new_daemon_drains_or_stops_the_old_one_too() {
    for signal in [Signal::TERM, Signal::INT] {
        let cluster = Cluster::start(1);
        let mut running = start_idle(&cluster, &[0, 0]);
        let mut old = cluster.take_over(0);
        cluster.signal(0, signal);
        if signal == Signal::TERM {
            until("it drains", || cluster.daemon(0).output().contains("draining jobs=1"));
            running.notes.tell("finish");
            running.await_exit(0..2);
        }
        assert!(await_end(&mut cluster.daemon(0)) && await_end(&mut old));
        assert!(!cluster.socket(0).exists());
    }
}
