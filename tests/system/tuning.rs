//! Profiles in daemons and jobs, and `muster tune`.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use muster::{ErrorKind, Kind};
use muster_schedule::profile::Profile;
use tempfile::TempDir;

use crate::harness::{Cluster, Job, Lab, fails};

const MESSAGE: usize = 256 << 10;

fn broadcasting_by(algorithm: &str) -> String {
    format!("version = 1\n[[tuned]]\nnodes = 4\nbroadcast = [{{ use = '{algorithm}' }}]\n[end]\n")
}

/// How many copies of a broadcast its root's node sends, which tells a chain (1) from a flat tree (3).
fn copies_sent(job: &Job) -> u64 {
    let sent = || job.cluster.status(job.placement[0]).links.iter().map(|link| link.sent_bytes).sum::<u64>();
    let before = sent();
    job.run(|world| {
        let mut data = vec![u8::from(world.rank() == 0); MESSAGE];
        world.broadcast(&mut data, 0).unwrap();
        assert!(data.iter().all(|&byte| byte == 1));
        // Daemons that disagreed about the costs would cut this into different slabs.
        let mut sums = vec![1_u32; 100_000];
        let Ok(group) = world.subgroup(&[1, 2, 3]) else { return world.barrier().unwrap() };
        group.allreduce(&mut sums, muster::Reduction::Sum).unwrap();
        assert!(sums.iter().all(|&sum| sum == 3));
        world.barrier().unwrap();
    });
    (sent() - before) / MESSAGE as u64
}

#[test]
fn all_daemons_follow_the_jobs_profile_or_else_that_of_the_first_node_with_one() {
    let folder = TempDir::new().unwrap();
    let [config, flat, chain] = ["config", "flat", "chain"].map(|name| folder.path().join(name));
    fs::write(&config, "").unwrap();
    fs::write(&flat, broadcasting_by("flat")).unwrap();
    fs::write(&chain, broadcasting_by("chain").replace("[end]", "[costs]\nlatency-us = 9000\n[end]")).unwrap();
    let mut cluster = Cluster::with_flags(4, &["--config", config.to_str().unwrap()]);
    for (node, profile) in [(2, &flat), (3, &chain)] {
        fs::write(&config, format!("profile = {profile:?}")).unwrap();
        cluster.kill(node);
        cluster.restart(node);
    }
    assert_eq!(copies_sent(&cluster.job(&[0, 1, 2, 3])), 3);
    assert_eq!(copies_sent(&cluster.job(&[1, 3, 2, 0])), 1);
    assert_eq!(copies_sent(&cluster.job(&[2, 1, 0, 3]).env("MUSTER_JOB_PROFILE", chain.to_str().unwrap())), 1);
    assert_eq!(copies_sent(&cluster.job(&[0, 1, 2, 3]).env("MUSTER_ALGORITHM", "broadcast=chain")), 1);

    fs::write(&chain, "version = 9").unwrap();
    cluster.job(&[0]).env("MUSTER_JOB_PROFILE", chain.to_str().unwrap()).unjoined().run(|rank| {
        let error = fails(rank.options.join(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains("version 9, which is newer"), "{error}");
    });
}

#[test]
fn with_no_profile_the_first_job_on_distant_hosts_takes_few_hops() {
    for (delay, copies) in [("", 1), ("10ms", 3)] {
        let Some(lab) = Lab::with_delay(4, "", delay) else { return };
        let cluster = Cluster::in_lab(lab, &[]);
        assert_eq!(copies_sent(&cluster.job(&[0, 1, 2, 3])), copies, "{delay}");
    }
}

#[test]
fn tune_writes_a_profile_under_any_launcher_and_jobs_run_by_it() {
    let cluster = Cluster::start(3);
    let (job, path) = (cluster.job(&[0, 1, 2, 1]), cluster.path("a profile"));
    fs::write(&path, "an old one").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    let path_text = path.to_str().unwrap();
    // What a user's shell has set for other programs must not spoil the measurements.
    let mut running = job.env("MUSTER_ALGORITHM", "allreduce=flat").env("MUSTER_REPRODUCIBLE", "1").start_muster(&[
        "tune",
        "--output",
        path_text,
        "--time=4s",
        "--ops=allreduce,broadcast",
    ]);
    running.await_exit(0..4);
    let said = running.ranks[0].output();
    for words in ["step 1 of", "latency", "over the default", "over a binomial tree"] {
        assert!(said.contains(words), "{said}");
    }
    assert_eq!(running.ranks[1].output(), "");

    let profile: Profile = fs::read_to_string(&path).unwrap().parse().unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
    assert!(profile.costs.latency_us.and(profile.costs.gap_us).and(profile.costs.bandwidth_mb_per_s).is_some());
    assert!(profile.rules_only);
    let first = &profile.tuned[0];
    assert_eq!((first.kind, first.nodes, first.ranks), (Kind::Broadcast, 3, 4));
    assert!(profile.tuned.iter().all(|tuned| [Kind::Broadcast, Kind::Allreduce].contains(&tuned.kind)));
    job.env("MUSTER_JOB_PROFILE", path_text).run(|world| world.assert_works(world));
}

#[test]
fn an_unwritable_output_and_a_damaged_profile_are_refused_with_the_reason() {
    let folder = TempDir::new().unwrap();
    let muster = |words: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_muster"));
        let output = command.args(words.split(' ')).env_clear().current_dir(&folder).output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    let refused = |words: &str, reason: &str| {
        let (succeeded, said) = muster(words);
        assert!(!succeeded && said.contains(reason) && said.lines().count() == 1, "{words}: {said}");
    };
    refused("tune -n 2 --nodes 2 --output missing/profile", "cannot write missing/profile: No such file");
    refused("tune -n 2 --nodes 2 --output .", "not an ordinary file");

    assert_eq!(muster("tune -n 2 --output whole"), (true, String::new()));
    assert_eq!(muster("run -n 2 --nodes 2 --profile whole -- /bin/true"), (true, String::new()));
    let whole = fs::read_to_string(folder.path().join("whole")).unwrap();
    fs::write(folder.path().join("cut"), whole.replace("[end]", "")).unwrap();
    refused("daemon --socket socket --profile cut", "cut: it is cut short");
    refused("run -n 2 --profile cut -- /bin/true", "cut: it is cut short");
    refused("daemon --socket socket --profile none", "the profile none: No such file");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}
