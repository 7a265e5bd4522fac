//! What a daemon costs its machine.

use std::{fs, os::unix::process::ExitStatusExt, thread, time::Duration};

use muster::Reduction;
use rustix::process::{Signal, getpid, kill_process};

use crate::harness::{Cluster, end_child, fork, skip, until};

pub const MIB: u64 = 1 << 20;

/// A line such as `VmRSS: 12 kB`, in bytes.
pub fn bytes(text: &str, field: &str) -> u64 {
    let line = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches([':', ' ', '\t', 'k', 'B']).parse::<u64>().unwrap() << 10
}

#[test]
fn an_idle_daemon_is_small_and_asleep_even_after_a_job() {
    let cluster = Cluster::start(2);
    // How much of the program's file is mapped depends on the build and the page cache. `tests/bench/costs` counts that too.
    let resident =
        || -> u64 { ["RssAnon", "RssShmem"].map(|field| bytes(&cluster.daemon(0).proc("status"), field)).iter().sum() };
    assert!(resident() < 6 * MIB, "{} bytes", resident());
    cluster.job(&[0, 1, 0]).run(|world| world.allreduce(&mut vec![1_u32; 8 << 20], Reduction::Sum).unwrap());
    until("the job has gone", || cluster.status(0).jobs.is_empty());

    // Processor time, unlike time on the clock, does not grow when the machine is busy.
    let ticks = || {
        let stat = cluster.daemon(0).proc("stat");
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>()
    };
    let (before, seconds) = (ticks(), 3);
    thread::sleep(Duration::from_secs(seconds));
    let used = ticks() - before;
    assert!(100 * used < seconds * rustix::param::clock_ticks_per_second(), "{used} ticks in {seconds} s");
    assert!(resident() < 6 * MIB, "{} bytes after a job", resident());
}

#[test]
fn a_second_job_opens_no_new_link() {
    let cluster = Cluster::with_flags(2, &["--threads", "1"]);
    cluster.job(&[0, 1]).run(|world| world.allreduce(&mut vec![1_u32; 1 << 18], Reduction::Sum).unwrap());
    let before = [0, 1].map(|node| cluster.status(node).links);
    cluster.job(&[1, 0]).run(|world| world.assert_works(world));
    for (node, before) in before.iter().enumerate() {
        let after = cluster.status(node).links;
        assert_eq!((before.len(), after.len()), (1, 1), "{before:?} {after:?}");
        // The second job is far smaller, so a new link's count would be too.
        assert!(after[0].sent_bytes > before[0].sent_bytes, "{before:?} {after:?}");
    }
}

#[test]
fn a_broadcast_of_more_than_4_gib_passes_through_small_daemons() {
    if bytes(&fs::read_to_string("/proc/meminfo").unwrap(), "MemAvailable") < 9 << 30 {
        return skip("it needs 9 GiB of free memory");
    }
    let cluster = Cluster::start(2);
    let mut running = cluster.job(&[0, 1]).env("MUSTER_TIMEOUT", "none").start(|world| {
        // Each word is its own index, and the call counts bytes, so that no count fits 32 bits.
        let words = (4 << 30) / 8 + 100_001;
        let mut data: Vec<u64> = if world.rank() == 0 { (0..words).collect() } else { vec![0; words as usize] };
        world.broadcast(bytemuck::cast_slice_mut::<u64, u8>(&mut data), 0).unwrap();
        assert_eq!(data.iter().zip(0..).position(|(&word, index)| word != index), None);
    });
    // A busy machine takes minutes over the whole, so each part has the watchdog to itself.
    for part in 1..=16 {
        running.until("another 256 MiB have arrived", |_| {
            thread::sleep(Duration::from_millis(50));
            cluster.status(1).links.iter().any(|link| link.received_bytes >= part * 256 * MIB)
        });
    }
    running.finish();
    for node in 0..2 {
        let peak = bytes(&cluster.daemon(node).proc("status"), "VmHWM");
        assert!(peak < 256 * MIB, "daemon {node} grew to {} MiB", peak / MIB);
    }
}

/// Forms and drops `groups`, and lets `clients` die with a call pending: half on two nodes, and half on one.
fn churn(cluster: &Cluster, groups: usize, clients: usize) {
    for placement in [[0, 1], [0, 0]] {
        cluster.job(&placement).unjoined().argument((groups / 2, clients / 4)).run(|rank| {
            let (groups, jobs): (usize, usize) = rank.argument();
            for job in 0..jobs {
                let Some(client) = fork() else {
                    let mut options = rank.options.clone();
                    options.job = format!("{} {job}", options.job);
                    let world = options.join().unwrap();
                    rank.assert_works(&world);
                    let _pending = world.irecv(vec![0_u8; 10_000], None, None);
                    kill_process(getpid(), Signal::KILL).unwrap();
                    end_child()
                };
                assert_eq!(client.wait().signal(), Some(libc::SIGKILL));
            }
            (0..groups).for_each(|_| rank.assert_works(&rank.duplicate().unwrap()));
        });
    }
    until("the jobs have gone", || (0..2).all(|node| cluster.status(node).jobs.is_empty()));
}

#[test]
fn ten_thousand_groups_and_a_thousand_killed_clients_leave_a_daemon_at_its_baseline() {
    // What the allocator may keep. A leak of one mapping in fifty clients, or 500 bytes a group, is more.
    const SPARE_MAPPINGS: usize = 16;
    const SPARE_MEMORY: u64 = 2 * MIB;
    let cluster = Cluster::with_flags(2, &["--threads", "2"]);
    let measure = |node| {
        let daemon = cluster.daemon(node);
        let (maps, memory) = (daemon.proc("maps"), bytes(&daemon.proc("status"), "RssAnon"));
        (daemon.descriptors(), maps.matches("/memfd:").count(), maps.lines().count(), memory)
    };
    // The baseline includes the links, which stay open.
    churn(&cluster, 100, 20);
    let baselines = [0, 1].map(measure);
    churn(&cluster, 10_000, 1000);
    for (node, baseline) in baselines.into_iter().enumerate() {
        let mut shown = None;
        until("the daemon is back at its baseline", || {
            let now = measure(node);
            if shown.replace(now) != Some(now) {
                println!("daemon {node}: descriptors, memfds, mappings and memory were {baseline:?}, and are {now:?}");
            }
            now.0 <= baseline.0
                && now.1 <= baseline.1
                && now.2 <= baseline.2 + SPARE_MAPPINGS
                && now.3 <= baseline.3 + SPARE_MEMORY
        });
    }
}

#[test]
fn an_alltoallv_holds_no_data_in_the_daemon_for_each_pair_of_ranks() {
    // 200 MiB come to each node, whose ranks are all late but one.
    const EACH: usize = 40;
    const BLOCK: usize = 128 << 10;
    let cluster = Cluster::with_flags(2, &["--threads", "1", "--early-budget", "4M"]);
    let placement: Vec<usize> = (0..2 * EACH).map(|rank| rank / EACH).collect();
    let mut running = cluster.job(&placement).start(|world| {
        let (counts, starts) = ([BLOCK; 2 * EACH], [0; 2 * EACH]);
        let (input, mut output) = (vec![world.rank() as u8; BLOCK], vec![0; 2 * EACH * BLOCK]);
        world.barrier().unwrap();
        if world.rank() > EACH {
            thread::sleep(Duration::from_secs(1));
        }
        world.alltoallv(&mut output, &input, &counts, muster::Layout::new(&counts, &starts)).unwrap();
        assert!(output.chunks(BLOCK).zip(0..).all(|(block, rank)| [block[0], block[BLOCK - 1]] == [rank; 2]));
        world.notes.tell("done");
    });
    let mut peak = 0;
    running.until("a rank is done", |running| {
        peak = peak.max(bytes(&cluster.daemon(1).proc("status"), "RssAnon"));
        running.notes.has("done")
    });
    running.finish();
    eprintln!("the daemon's own memory peaked at {} MiB", peak / MIB);
    assert!(peak < 64 * MIB);
}
