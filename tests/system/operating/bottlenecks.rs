//! `muster status` and `muster doctor` find a rank that was made late, and a link that was made slow.

use std::{thread, time::Duration};

use muster::Reduction;
use serde_json::{Value, json};

use super::{PLAIN, doctor::Report};
use crate::harness::{Cluster, Lab, Rank, Running};

/// Sums so many bytes at each step, until the test has seen enough. Rank 2 first sleeps for so many milliseconds.
fn steps(world: &Rank) {
    let (bytes, delay): (usize, u64) = world.argument();
    let mut data = vec![0_u8; bytes];
    while data[0] == 0 {
        if world.rank() == 2 {
            thread::sleep(Duration::from_millis(delay));
            data[0] = world.notes.has("seen").into();
        }
        world.allreduce(&mut data, Reduction::Max).unwrap();
    }
    assert!(world.direct_calls() > 0 || bytes > 8);
}

/// Returns the status in which a job's bottleneck has this cause.
fn await_cause(cluster: &Cluster, running: &mut Running, cause: &str) -> Value {
    let mut status = Value::Null;
    running.until(cause, |_| {
        thread::sleep(Duration::from_millis(200));
        status = serde_json::from_slice(&cluster.muster(0, &["status", "--json"]).stdout).unwrap();
        let blamed = status["jobs"][0]["late"].as_array().into_iter().flatten();
        assert!(blamed.into_iter().all(|late| late["rank"] == 2), "{status:#}");
        status["jobs"][0]["bottleneck"]["cause"] == cause
    });
    status
}

#[test]
fn a_rank_that_is_a_little_late_at_each_step_on_direct_links_is_named() {
    let cluster = Cluster::start(3);
    let mut running = cluster.job(&[0, 1, 1, 2]).argument((8, 3)).start(steps);
    let status = await_cause(&cluster, &mut running, "late_rank");
    let bottleneck = &status["jobs"][0]["bottleneck"];
    assert_eq!([&bottleneck["ranks"], &bottleneck["links"]], [&json!([2]), &json!([])]);
    assert!(bottleneck["text"].as_str().unwrap().contains("the others wait for rank 2,"), "{bottleneck}");
    running.notes.tell("seen");
    running.finish();
}

#[test]
fn a_host_whose_link_is_capped_is_named_and_no_rank_is() {
    let Some(lab) = Lab::up(3, "") else { return };
    let cap = format!(
        "PATH=$PATH:/usr/sbin:/sbin; tc qdisc add dev eth0 root tbf rate 20mbit burst 32kb limit 256kb; {PLAIN}"
    );
    let cluster = Cluster::by_scripts(Some(lab), &[PLAIN, &cap, PLAIN]);
    let slow = cluster.address(1);
    Report::of(&cluster, 0, &[slow]).has("warning", slow, "the link is slow");

    let mut running = cluster.job(&[0, 1, 2]).argument((256 << 10, 0)).start(steps);
    let status = await_cause(&cluster, &mut running, "slow_link");
    let job = &status["jobs"][0];
    for link in job["bottleneck"]["links"].as_array().unwrap() {
        assert!(
            (link["node"] == slow || link["peer"] == slow) && link["rate_bytes_per_second"].as_u64() < Some(5_000_000),
            "{status:#}"
        );
    }
    assert!(job["bottleneck"]["text"].as_str().unwrap().contains(slow) && job["late"] == json!([]), "{status:#}");
    assert!(status["traffic"][0]["round_trip_seconds"].as_f64() > Some(0.0), "{status:#}");
    running.notes.tell("seen");
    running.finish();
}

#[test]
fn doctor_names_the_mtu_where_the_switch_drops_large_frames() {
    // The first lets the handshake through, and the second does not.
    for (switch, words) in [(4000, "to and from"), (1300, "to or from")] {
        let Some(lab) = Lab::up(2, "") else { return };
        lab.set_mtus(9000, switch);
        let cluster = Cluster::in_lab(lab, &["--failure-timeout", if switch == 4000 { "30s" } else { "2s" }]);
        let peer = cluster.address(1);
        Report::of(&cluster, 0, &[peer]).has("problem", peer, &format!("large frames {words} {peer} are lost"));
    }
}

#[test]
fn doctor_measures_each_of_a_peers_addresses() {
    let Some(lab) = Lab::up(2, "") else { return };
    let cluster = Cluster::in_lab(lab.and_network("50mbit"), &[]);
    let (peer, second) = (cluster.address(1), cluster.lab().on_link("address", 1, 1));
    let report = Report::of(&cluster, 0, &[peer]);
    report.has("warning", peer, "the link is slow").has("warning", peer, &format!("Mbit/s to {second}:"));
}
