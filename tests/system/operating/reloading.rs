//! SIGHUP: settings and keys change under running jobs.

use std::fs;

use muster::ErrorKind;
use rustix::process::Signal;

use super::jobs::{finish, start_busy, start_idle};
use crate::harness::{Cluster, fails, until};

/// Returns what the daemon has logged about it.
pub(super) fn reload(cluster: &Cluster, node: usize) -> String {
    let before = cluster.daemon(node).output().len();
    let logged = || cluster.daemon(node).output().split_off(before);
    cluster.daemon(node).signal(Signal::HUP);
    until("it has reloaded", || logged().contains("reload") && logged().ends_with('\n'));
    logged()
}

#[test]
fn a_hangup_applies_what_it_can_names_the_rest_and_ignores_a_broken_file() {
    let cluster = Cluster::by_scripts(None, &[r#"echo 'max-ranks = 2' > muster.toml; exec "$@" --config muster.toml"#]);
    let running = start_busy(&cluster, &[0, 0]);
    let write = |text: &str| fs::write(cluster.path("muster.toml"), text).unwrap();
    let is_full = || cluster.job(&[0]).unjoined().run(|rank| _ = fails(rank.options.join(), ErrorKind::Limit));
    for signal in [Signal::USR1, Signal::USR2] {
        cluster.daemon(0).signal(signal);
    }

    write("max-ranks = 3\nthreads = many");
    let logged = reload(&cluster, 0);
    assert!(logged.contains("nothing has changed") && logged.contains("muster.toml, line 2"), "{logged}");
    is_full();

    write("max-ranks = 3\nthreads = 63");
    let key = fs::read(cluster.path("key")).unwrap();
    fs::write(cluster.path("key"), &key[..40]).unwrap();
    let logged = reload(&cluster, 0);
    assert!(logged.contains("nothing has changed") && logged.contains("key does not hold a key"), "{logged}");
    is_full();

    fs::write(cluster.path("key"), key).unwrap();
    let logged = reload(&cluster, 0);
    assert!(logged.contains(r#"changed="max-ranks""#), "{logged}");
    assert!(logged.contains("need a restart") && logged.contains(r#"settings="threads""#), "{logged}");
    cluster.job(&[0]).run(|world| world.assert_works(world));
    finish(running);
}

#[test]
fn the_key_is_rotated_node_by_node_under_running_jobs_and_the_old_one_is_then_refused() {
    for transport in ["tcp", "quic"] {
        let script = |node| format!(r#"cp key key{node}; exec "$@" --key-file key{node} --transport {transport}"#);
        let scripts: Vec<_> = (0..4).map(script).collect();
        let cluster = Cluster::by_scripts(None, &scripts.iter().map(String::as_str).collect::<Vec<_>>());
        // The second will open its links only with the new key, and in a daemon that has been replaced.
        let jobs = [start_busy(&cluster, &[0, 1]), start_idle(&cluster, &[1, 2])];
        let _replaced = cluster.take_over(2);

        assert!(cluster.muster(0, &["keygen", "--add", "key"]).status.success());
        let both = fs::read_to_string(cluster.path("key")).unwrap();
        for keys in [&both, both.lines().nth(1).unwrap()] {
            for node in 0..3 {
                fs::write(cluster.path(&format!("key{node}")), keys).unwrap();
                let logged = reload(&cluster, node);
                assert!(logged.contains(&format!(r#"changed="key-file" keys={}"#, keys.lines().count())), "{logged}");
                // The doctor makes new connections, both ways.
                let found = cluster.muster(node, &["doctor", cluster.address((node + 1) % 3)]).stdout;
                assert!(String::from_utf8_lossy(&found).contains("it reaches this node"), "{found:?}");
            }
        }
        jobs.into_iter().for_each(finish);
        cluster.job(&[0, 1, 2]).run(|world| world.assert_works(world));
        cluster.job(&[3]).unjoined().run(|rank| {
            let error = fails(rank.options.join(), ErrorKind::Refused);
            assert!(error.to_string().contains("different key"), "{error}");
        });
    }
}
