//! Jobs that share a daemon cannot reach or starve each other.

use std::{
    fs::{self, Permissions},
    os::{fd::AsFd, unix::fs::PermissionsExt, unix::net::UnixStream},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use muster::{
    Dtype, ErrorKind, Group, Kind,
    raw::{Call, Side},
};
use muster_api::v1::{self, muster_client::MusterClient};
use muster_shm::Mapping;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    footprint::{MIB, bytes},
    grpc::{attach, connect, connected, join, output},
    harness::{Cluster, Rank, fails, refused, skip},
};

const ROOT: u32 = 0;
const NOBODY: u32 = 65534;

/// Daemons whose sockets any user can reach, or a skip if the test cannot act as two users.
fn open_to_all(start: impl FnOnce() -> Cluster) -> Option<Cluster> {
    if !rustix::process::geteuid().is_root() {
        skip("acting as another user needs root");
        return None;
    }
    let cluster = start();
    fs::set_permissions(cluster.path(""), Permissions::from_mode(0o755)).unwrap();
    Some(cluster)
}

/// Sets the user that a daemon sees behind this process's new connections.
fn act_as(uid: u32) {
    // SAFETY: it has no preconditions.
    assert_eq!(unsafe { libc::seteuid(uid) }, 0);
}

#[test]
fn another_user_can_neither_list_a_job_nor_take_a_place_in_it() {
    let Some(cluster) = open_to_all(|| Cluster::start(2)) else { return };
    for placement in [[0, 1, 1], [0; 3]] {
        // Ranks 0 and 1 are the job. The third process asks for rank 1's place before that does.
        let mut running = cluster.job(&placement).unjoined().start(|rank| {
            let mut options = rank.options.clone();
            options.size = 2;
            if options.rank < 2 {
                rank.follow("kept out", [2].into_iter().filter(|_| options.rank == 1));
                return rank.assert_works(&options.join().unwrap());
            }
            rank.notes.hear("first is in");
            act_as(NOBODY);
            assert_eq!(muster::daemon_status(&options.socket).unwrap().jobs, []);
            // It is alone in a job of its own, which only has the same name.
            (options.rank, options.timeout) = (1, Some(Duration::from_secs(1)));
            assert_eq!(fails(options.join(), ErrorKind::Timeout).ranks(), [0]);
            act_as(ROOT);
            rank.reach("kept out");
        });
        running.until("rank 0 is joining, and only that", |running| {
            let jobs = cluster.status(0).jobs;
            matches!(&jobs[..], [job] if job.name == running.name && job.local_ranks == [0])
                && cluster.status(1).jobs.is_empty()
        });
        running.notes.tell("first is in");
        running.finish();
    }
}

#[test]
fn another_user_cannot_use_a_session_even_knowing_its_number() {
    let Some(cluster) = open_to_all(|| Cluster::start(1)) else { return };
    cluster.job(&[0]).unjoined().run(|rank| {
        connected(rank, async |channel| {
            let mut owner = MusterClient::new(channel);
            let (operation, _alive) = join(&mut owner, rank).await;
            let session = operation.session;
            let sum = v1::TransferRequest { operation: Some(operation), data: "sixteen bytes ok".into() };

            act_as(NOBODY);
            let mut other = MusterClient::new(connect(rank).await);
            refused(output(other.transfer(tokio_stream::iter([sum.clone()])).await).await, "session");
            refused(other.abort_group(v1::GroupRequest { session, group: 0 }).await, "session");
            refused(other.leave(v1::LeaveRequest { session }).await, "session");
            let (_mapping, arena) = Mapping::create("arena", 1 << 16).unwrap();
            refused(attach(rank, session, &[arena.as_fd()]), "session");
            act_as(ROOT);

            assert_eq!(output(owner.transfer(tokio_stream::iter([sum])).await).await.unwrap(), b"sixteen bytes ok");
        });
    });
}

#[test]
fn a_root_that_floods_a_sleeping_receiver_is_held_back_while_another_job_runs_and_loses_nothing() {
    const BROADCASTS: u32 = 100_000;
    // In all they are 98 MiB, which is twice what a daemon may grow to here.
    const LEN: usize = 256;
    let cluster = Cluster::with_flags(2, &["--early-budget", "4M"]);
    for placement in [[0, 1], [0, 0]] {
        let mut running = cluster.job(&placement).start(|world| {
            if world.rank() == 1 {
                world.notes.hear("wake");
            }
            for round in 1..=BROADCASTS {
                let mut data = [if world.rank() == 0 { round } else { 0 }; LEN];
                let side = Side::new(data.as_mut_ptr().cast::<u8>(), 4 * LEN);
                let call = Call { input: side, output: side, ..Call::new(Kind::Broadcast, Dtype::U32, LEN as u64) };
                let start = Instant::now();
                let mut idle = || {
                    if start.elapsed() > Duration::from_millis(300) {
                        world.reach("held back");
                    }
                    true
                };
                // SAFETY: both sides are `data`.
                unsafe { world.run(&call, Some(&mut idle)) }.unwrap();
                assert_eq!(data, [round; LEN]);
            }
            assert!(world.notes.has("wake"), "the root was never held back");
        });
        running.follow("held back", [0]);
        cluster.job(&[0, 1, 0]).run(|world| world.assert_works(world));
        running.notes.tell("wake");
        running.finish();
    }
    for node in 0..2 {
        let peak = bytes(&cluster.daemon(node).proc("status"), "VmHWM");
        assert!(peak < 49 * MIB, "daemon {node} grew to {} MiB", peak / MIB);
    }
}

/// Runs `hoard` as one user and, while what it took is held, a job of two ranks with a group of its own as another.
fn leaves_room<T>(rank: &Rank, hoard: impl FnOnce(&dyn Fn(usize) -> muster::Result<Group>) -> T) {
    let join = |job: String, number, size| {
        let mut options = rank.options.clone();
        (options.job, options.rank, options.size, options.arena_size) = (job, number, size, Some(1 << 40));
        options.join()
    };
    act_as(NOBODY);
    let _held = hoard(&|number| join(format!("hoard {number}"), 0, 1));
    act_as(ROOT);
    act_as(NOBODY - 1);
    let run = |number| join("other".into(), number, 2).unwrap().duplicate().unwrap().barrier().unwrap();
    thread::scope(|scope| drop([0, 1].map(|number| scope.spawn(move || run(number)))));
    act_as(ROOT);
}

/// Takes things until the user's share of `limit` is reached.
fn hoard<T>(limit: &str, mut take: impl FnMut(usize) -> muster::Result<T>) -> Vec<T> {
    let mut held = Vec::new();
    loop {
        match take(held.len()) {
            Ok(more) => held.push(more),
            Err(error) => {
                let (kind, text) = (error.kind(), error.to_string());
                assert!(kind == ErrorKind::Limit && text.contains(limit) && text.contains("user 65534"), "{text}");
                return held;
            }
        }
    }
}

#[test]
fn one_user_cannot_take_all_the_ranks_boards_descriptors_or_address_space() {
    let start = |script| open_to_all(|| Cluster::by_scripts(None, &[script]));
    let Some(cluster) = start("exec \"$@\" --threads 1 --max-ranks 132") else { return };
    // More than the 96 whose arenas of 1 TiB would fill the daemon's address space if they were mapped whole.
    cluster.job(&[0]).unjoined().run(|rank| {
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
        leaves_room(rank, |join| {
            let jobs = hoard("max-ranks", join);
            assert_eq!(jobs.len(), 99);
            jobs
        })
    });
    start("exec \"$@\" --max-boards 16").unwrap().job(&[0]).unjoined().run(|rank| {
        leaves_room(rank, |join| {
            let world = join(0).unwrap();
            (hoard("max-boards", |_| world.duplicate().and_then(|group| group.barrier().map(|()| group))), world)
        })
    });
    start("ulimit -v 2097152; exec \"$@\" --threads 1")
        .unwrap()
        .job(&[0])
        .unjoined()
        .run(|rank| leaves_room(rank, |join| hoard("ulimit -v", join)));
    start("ulimit -n 256; exec \"$@\" --threads 1").unwrap().job(&[0]).unjoined().run(|rank| {
        leaves_room(rank, |join| {
            let jobs = hoard("ulimit -n", join);
            (jobs, (0..300).map(|_| UnixStream::connect(&rank.options.socket).unwrap()).collect::<Vec<_>>())
        })
    });
}

#[test]
fn a_container_with_the_same_uid_sees_only_the_job_that_it_names() {
    let contained = || {
        let mut command = Command::new("unshare");
        command.args(["--pid", "--fork"]);
        command
    };
    if !contained().arg("true").output().is_ok_and(|output| output.status.success()) {
        return skip("making a PID namespace needs root");
    }
    let cluster = Cluster::start(1);
    let mut running = cluster.job(&[0]).start(|world| {
        world.reach("joined");
        world.notes.hear("seen");
    });
    running.follow("joined", [0]);
    for (named, count) in [("", 0), ("another", 0), (&running.name, 1)] {
        let mut status = contained();
        status.args([env!("CARGO_BIN_EXE_muster"), "status", "--json"]).env("MUSTER_SOCKET", cluster.socket(0));
        let status = status.env("MUSTER_JOB", named).output().unwrap();
        let status: serde_json::Value = serde_json::from_slice(&status.stdout).unwrap();
        assert_eq!(status["jobs"].as_array().unwrap().len(), count, "{status}");
    }
    running.notes.tell("seen");
    running.finish();
}
