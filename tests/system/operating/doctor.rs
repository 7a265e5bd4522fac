//! `muster doctor`, on loopback. The faults of a network are in [`networks`](super::networks).

use std::{
    fs::{self, File, Permissions},
    io::{Read, Write},
    net::TcpListener,
    os::{
        fd::AsRawFd,
        unix::{fs::PermissionsExt, process::CommandExt},
    },
    process::{Command, Output},
    thread,
};

use serde_json::Value;

use super::PLAIN;
use crate::harness::{Cluster, MUSTER, skip};

/// A doctor's findings, each as one line.
#[derive(Debug)]
pub(super) struct Report(Vec<String>);

impl Report {
    pub(super) fn of(cluster: &Cluster, node: usize, arguments: &[&str]) -> Report {
        Report::read(cluster.muster(node, &[&["doctor", "--json"], arguments].concat()))
    }

    fn read(output: Output) -> Report {
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let line = |finding: &Value| {
            assert_eq!(finding["fix"].is_null(), finding["level"] == "ok", "{finding}");
            ["level", "subject", "message", "fix"].map(|field| finding[field].as_str().unwrap_or_default()).join(" | ")
        };
        let report = Report(report["findings"].as_array().unwrap().iter().map(line).collect());
        assert_eq!(output.status.code(), Some((report.problems() > 0).into()), "{report:#?}");
        report
    }

    pub(super) fn problems(&self) -> usize {
        self.0.iter().filter(|line| line.starts_with("problem")).count()
    }

    #[track_caller]
    pub(super) fn has(&self, level: &str, subject: &str, words: &str) -> &Self {
        let start = format!("{level} | {subject} |");
        assert!(self.0.iter().any(|line| line.starts_with(&start) && line.contains(words)), "{self:#?}");
        self
    }
}

#[test]
fn a_sound_cluster_has_no_problem_and_its_job_and_links_are_left_alone() {
    let cluster = Cluster::start(2);
    let mut running = cluster.job(&[0, 1]).start(|world| {
        world.assert_works(world);
        world.reach("ready");
        world.notes.hear("examined");
        world.assert_works(world);
    });
    running.follow("ready", 0..2);
    let (own, peer) = (cluster.address(0), cluster.address(1));
    let report = Report::of(&cluster, 0, &[&[own][..], &[peer; 20]].concat());
    report.has("ok", "trial job", "").has("ok", "key", own).has("ok", peer, "TCP and QUIC");
    assert_eq!(report.0.iter().filter(|line| line.contains("bit/s back, round trip")).count(), 2, "{report:#?}");
    assert_eq!(report.has("ok", peer, "it reaches this node").problems(), 0, "{report:#?}");
    assert!((0..2).all(|node| cluster.status(node).links.len() == 1));
    running.notes.tell("examined");
    running.finish();
}

#[test]
fn each_way_in_which_a_peer_differs_is_named_with_its_fix() {
    let other_key = r#""$1" keygen other; exec "$@" --key-file other"#;
    let cluster = Cluster::by_scripts(None, &[PLAIN, other_key, r#"exec "$@" --plaintext"#]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let newer = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        let (mut stream, mut preamble) = (listener.accept().unwrap().0, [0; 21]);
        stream.read_exact(&mut preamble).unwrap();
        preamble[6..8].copy_from_slice(&999_u16.to_le_bytes());
        stream.write_all(&preamble).unwrap();
    });
    let report = Report::of(&cluster, 0, &[cluster.address(1), cluster.address(2), &newer, "127.0.0.1:port"]);
    report
        .has("problem", cluster.address(1), "has a different key | copy one key file")
        .has("problem", cluster.address(2), "has --plaintext, but this one does not | set it on both")
        .has("problem", &newer, "protocol version 999")
        .has("problem", "127.0.0.1:port", "does not resolve");
    assert_eq!(report.problems(), 4, "{report:#?}");
}

#[test]
fn faults_of_the_socket_the_key_and_the_limits_are_found_with_or_without_a_daemon() {
    let cluster = Cluster::by_scripts(None, &[r#"ulimit -n 256; exec "$@""#, PLAIN]);
    fs::remove_file(cluster.path("0.sock.shm")).unwrap();
    Report::of(&cluster, 0, &[]).has("warning", "open files", "a limit of 256").has(
        "problem",
        "trial job",
        "whole folder",
    );

    cluster.kill(0);
    let flags = ["--key-file", "key", "--listen", "127.0.0.1", cluster.address(1)];
    Report::of(&cluster, 0, &flags).has("problem", "socket", "has died").has("ok", flags[4], "TCP and QUIC");
    Report::of(&cluster, 0, &flags[4..]).has("warning", "key", "keygen").has("problem", flags[4], "has no key");
    fs::set_permissions(cluster.path("key"), Permissions::from_mode(0o644)).unwrap();
    Report::of(&cluster, 0, &flags).has("problem", "key", "chmod 600").has("warning", flags[4], "not dialled");
}

#[test]
fn a_user_who_cannot_read_the_key_has_peers_dialled_and_sees_that_the_daemon_is_busy() {
    if !rustix::process::geteuid().is_root() {
        return skip("acting as another user needs root");
    }
    let cluster = Cluster::start(2);
    // That user may not be allowed into the folder of the build.
    let program = File::open(MUSTER).unwrap();
    let as_nobody = |arguments: &[&str]| {
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        command.uid(65534).gid(65534).env_clear().env("MUSTER_SOCKET", cluster.socket(0));
        command.args(arguments).output().unwrap()
    };
    let key = cluster.path("key");
    let doctor =
        || Report::read(as_nobody(&["doctor", "--json", "--key-file", key.to_str().unwrap(), cluster.address(1)]));
    fs::set_permissions(cluster.path(""), Permissions::from_mode(0o700)).unwrap();
    doctor().has("problem", "socket", "let this user enter");

    fs::set_permissions(cluster.path(""), Permissions::from_mode(0o755)).unwrap();
    let report = doctor();
    report.has("warning", "config", "Permission denied").has("ok", cluster.address(1), "it reaches this node");
    assert_eq!(report.problems(), 0, "{report:#?}");
    let mut running = cluster.job(&[0]).start(|world| {
        world.reach("ready");
        world.notes.hear("asked");
    });
    running.follow("ready", [0]);
    assert_eq!(as_nobody(&["probe", "idle"]).status.code(), Some(1));
    running.notes.tell("asked");
    running.finish();
}
