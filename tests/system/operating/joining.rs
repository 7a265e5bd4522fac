//! Who meets whom in a join, and what a rank is told when nobody comes.

use std::{
    fs,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    process::{Command, Output},
    time::Duration,
};

use muster::{ErrorKind, Options};

use crate::harness::{Cluster, MUSTER, Process, fails, skip, until};

const RANK: [&str; 8] = ["bench", "--ops", "allreduce", "--sizes", "8", "--rounds", "1", "--json"];

#[track_caller]
fn complaint(output: Output) -> String {
    assert!(!output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_slow_join_says_once_whom_it_waits_for() {
    let cluster = Cluster::start(2);
    let mut running = cluster.job(&[0, 1, 1, 0]).unjoined().start(|rank| {
        if rank.options.rank > 1 {
            rank.notes.hear("go");
        }
        rank.assert_works(rank);
    });
    for rank in 0..2 {
        let expected = format!("for ranks 2-3; this is rank {rank} of 4, from MUSTER_RANK={rank} MUSTER_SIZE=4");
        running.until("it has said so", |running| running.ranks[rank].output().contains("has waited"));
        assert!(running.ranks[rank].output().contains(&expected));
    }
    running.notes.tell("go");
    running.await_exit(0..4);
    let lines: Vec<_> = running.ranks.iter_mut().map(|rank| rank.output().matches("has waited").count()).collect();
    assert_eq!(lines[..2], [1, 1]);
}

#[test]
fn a_join_that_cannot_work_names_the_variable_and_a_failed_one_is_logged() {
    let cluster = Cluster::start(1);
    let join = |variables: &str| {
        let variables = variables.split(' ').map(|pair| pair.split_once('=').unwrap());
        let mut rank = Command::new(MUSTER);
        complaint(rank.args(RANK).env_clear().env("MUSTER_SOCKET", cluster.socket(0)).envs(variables).output().unwrap())
    };
    assert!(join("MUSTER_RANK=0 MUSTER_SIZE=2").contains("invalid MUSTER_JOB"));
    let spread = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1 PMIX_NAMESPACE=7";
    assert!(join(spread).contains("invalid MUSTER_RENDEZVOUS"));
    let late = join(&format!("{spread} MUSTER_RENDEZVOUS= MUSTER_TIMEOUT=50ms"));
    assert!(late.contains("rank 1 did not join") && late.contains("from OMPI_COMM_WORLD_RANK=0"), "{late}");
    let log = cluster.daemon(0).output();
    assert!(log.contains("a rank could not join") && log.contains("rank 1 did not join"), "{log}");
}

#[test]
fn a_join_that_misses_very_many_ranks_still_names_them() {
    let cluster = Cluster::start(1);
    let mut options = Options::new("huge", 0, 100_000).unwrap();
    (options.socket, options.timeout) = (cluster.socket(0), Some(Duration::from_millis(50)));
    let error = fails(options.join(), ErrorKind::Timeout);
    assert!(error.to_string().contains("ranks 1-99999 did not join") && error.ranks()[0] == 1, "{error}");
}

#[test]
fn the_processes_themselves_show_which_launcher_is_the_inner_one() {
    let mut run = Command::new(MUSTER);
    let launcher = r#"PMI_RANK=0 "$0" "$@" & PMI_RANK=1 "$0" "$@" && wait $!"#;
    run.args(["run", "-n", "1", "env", "PMI_SIZE=2", "PMI_JOBID=7", "sh", "-c", launcher, MUSTER]).args(RANK);
    let output = run.env("TMPDIR", "/no/such/folder").envs([("RANK", "0"), ("WORLD_SIZE", "9")]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["ranks"], 2);
}

#[test]
fn a_name_is_taken_only_at_its_own_rendezvous() {
    let cluster = Cluster::start(2);
    let join = |rendezvous| {
        let mut options = Options::new("twin", 0, 1).unwrap();
        (options.socket, options.rendezvous) = (cluster.socket(0), Some(cluster.address(rendezvous).to_owned()));
        options.join()
    };
    let _both = [join(0).unwrap(), join(1).unwrap()];
    assert!(fails(join(0), ErrorKind::InvalidArgument).to_string().contains("duplicate"));
}

#[test]
fn nothing_talks_to_another_users_daemon_at_the_default_socket() {
    if !rustix::process::geteuid().is_root() {
        return skip("acting as another user needs root");
    }
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let (program, socket) = (folder.path().join("program"), folder.path().join("muster/muster.sock"));
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    assert!(Command::new("install").arg(MUSTER).arg(&program).status().unwrap().success());
    fs::create_dir(folder.path().join("muster")).unwrap();
    chown(folder.path().join("muster"), Some(60001), None).unwrap();
    let command = |user| {
        let mut command = Command::new(&program);
        command.env_clear().uid(user).gid(user);
        command
    };
    let mut daemon = Process::spawn(
        "daemon".into(),
        command(60001).arg("daemon").arg("--socket").arg(&socket),
        folder.path().join("log"),
    );
    until("the daemon is ready", || daemon.ended().is_some() || socket.exists());
    let ask = |user, words: &[&str]| {
        command(user).env("XDG_RUNTIME_DIR", folder.path()).args(words).arg("--socket").arg(&socket).output().unwrap()
    };
    for words in [&["status"][..], &["probe", "live"]] {
        assert!(complaint(ask(60002, words)).contains("belongs to user 60001"), "{words:?}");
        assert!(ask(60001, words).status.success(), "{words:?}");
    }
    let mut named = command(60002);
    named.env("XDG_RUNTIME_DIR", folder.path()).env("MUSTER_SOCKET", &socket);
    assert!(named.args(RANK).output().unwrap().status.success());
}
