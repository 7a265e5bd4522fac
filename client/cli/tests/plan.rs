//! `muster plan`, as a user runs it.

use std::{fs, process::Command};

use muster_schedule::profile::{Profile, Rule, Tuned};
use serde_json::{Value, json};

fn plan(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_muster"));
    command.env_clear().arg("plan").args(words.split_whitespace());
    command
}

fn text(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn parsed(command: &mut Command) -> Value {
    serde_json::from_str(&text(command.arg("--json"))).unwrap()
}

fn assert_refused(command: &mut Command, why: &str) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && output.stdout.is_empty() && said.contains(why), "{output:?}");
}

#[test]
fn it_names_the_cheapest_algorithm_unless_one_is_forced() {
    let words = "allreduce --nodes 8 --bytes 8M";
    let free = parsed(&mut plan(words));
    let candidates = free["candidates"].as_array().unwrap();
    assert!(candidates.iter().map(|candidate| candidate["predicted_seconds"].as_f64()).is_sorted());
    assert_eq!(free["algorithm"], candidates[0]["algorithm"]);
    assert_eq!(free["busiest_link_bytes"], 14 << 20);

    for command in [plan(words).env("MUSTER_ALGORITHM", "allreduce=flat"), plan(words).args(["--algorithm", "Flat"])] {
        let forced = parsed(command);
        assert_eq!((&forced["algorithm"], &forced["forced"]), (&json!("flat"), &json!(true)));
    }
    assert_refused(plan(words).args(["--dtype", "f16", "--algorithm", "ring"]), "ring cannot run");
    assert_refused(plan(words).args(["--algorithm", "magic"]), "use one of: flat");
}

#[test]
fn the_links_figures_decide_the_choice_and_the_times() {
    let slow = parsed(&mut plan("broadcast --nodes 8 --bytes 6MB --bandwidth 480Mbit/s"));
    assert_eq!(slow["algorithm"], "chain");
    assert!((0.104..0.11).contains(&slow["simulated_seconds"].as_f64().unwrap()), "{slow}");
    let far = parsed(&mut plan("broadcast --nodes 8 --bytes 1M --latency 50ms --gap 10us"));
    assert_eq!((&far["rounds"], &far["model"]["gap_seconds"]), (&json!(1), &json!(10e-6)));
    assert_refused(&mut plan("barrier --nodes 8 --bandwidth 0MB/s"), "bandwidth is 0");
    assert_refused(&mut plan("barrier --nodes 8 --latency soon"), "not a duration with a unit");
}

#[test]
fn a_profile_decides_where_it_has_a_rule() {
    let folder = tempfile::tempdir().unwrap();
    let (path, words) = (folder.path().join("profile.toml"), "broadcast --nodes 8 --bytes 1K --profile");
    let algorithm = muster_schedule::algorithm(muster::Kind::Broadcast, "chain");
    let rules = vec![Rule { up_to: 4096, algorithm }];
    let tuned = vec![Tuned { kind: muster::Kind::Broadcast, nodes: 8, ranks: 8, rules }];
    fs::write(&path, Profile { tuned, ..Profile::default() }.to_string()).unwrap();
    assert!(text(plan(words).arg(&path)).contains("would run chain: the profile has a rule"));
    fs::write(&path, "damaged").unwrap();
    assert_refused(plan(words).arg(&path), "profile.toml");
}

#[test]
fn where_a_profile_of_rules_only_has_none_the_plan_is_that_with_no_profile() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "version = 2\nrules-only = true\n[costs]\nlatency-us = 90000\n[end]\n").unwrap();
    for words in ["broadcast --nodes 8 --bytes 1M", "broadcast --nodes 8 --bytes 1M --latency 50ms"] {
        let (bare, profiled) = (parsed(&mut plan(words)), parsed(plan(words).arg("--profile").arg(file.path())));
        for key in ["algorithm", "candidates", "model"] {
            assert_eq!(profiled[key], bare[key], "{words}");
        }
    }
}

#[test]
fn it_draws_trees_and_rounds() {
    let tree = text(&mut plan("broadcast --nodes 8 --bytes 8 --algorithm binomial"));
    assert!(tree.contains("  0\n  ├─ 4\n  │  ├─ 6 → 7\n  │  └─ 5\n  ├─ 2 → 3\n  └─ 1\n"), "{tree}");
    let rounds = text(&mut plan("allreduce --nodes 4 --bytes 8 --algorithm recursive_doubling"));
    assert!(rounds.contains("round  1: 0→1 1→0 2→3 3→2\n  round  2: 0→2 1→3 2→0 3→1\n"), "{rounds}");
    let long = text(&mut plan("reduce --nodes 100 --bytes 8 --algorithm chain"));
    assert!(long.contains("0 ← 1 ← 2") && long.contains("63 (+36)"), "{long}");

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plan.svg");
    for (words, arrows) in [("reduce --algorithm double_tree", 14), ("allgather --algorithm ring", 56)] {
        text(plan(words).args(["--nodes", "8", "--bytes", "1M", "--svg"]).arg(&path));
        assert_eq!(fs::read_to_string(&path).unwrap().matches("marker-end").count(), arrows);
    }
    assert_refused(plan("barrier --nodes 2 --svg").arg(folder.path().join("no/such.svg")), "cannot write");
    assert_refused(plan("barrier --nodes 1 --svg").arg(&path), "nothing to draw");
}

#[test]
fn it_follows_racks_and_shows_what_they_cost_daemons_that_do_not_know_them() {
    let words = "broadcast --nodes 6 --bytes 8M --racks 2 --interleave";
    let chain = text(&mut plan(words));
    assert!(chain.contains("0 [rack0] → 2 → 4 → 1 [rack1] → 3 → 5"), "{chain}");
    let seconds = |command: &mut Command| parsed(command)["simulated_seconds"].as_f64().unwrap();
    assert!(seconds(plan(words).arg("--ignore-locations")) > 2.5 * seconds(&mut plan(words)));
    let sites = text(&mut plan("allreduce --nodes 4 --bytes 64M --locations east,west"));
    assert!(sites.contains("round  2: 0→2* 1→3* 2→0* 3→1*\n"), "{sites}");

    let picture = tempfile::NamedTempFile::new().unwrap();
    text(plan("reduce --nodes 6 --bytes 8M --locations a/<1>,a/2,b --svg").arg(picture.path()));
    let picture = fs::read_to_string(picture.path()).unwrap();
    assert!(picture.matches("dasharray").count() == 2 && picture.contains("a/&lt;1&gt;"), "{picture}");
    assert_refused(&mut plan("barrier --nodes 2 --racks 3"), "more than the 2 nodes");
}

#[test]
fn it_simulates_thousands_of_nodes_and_still_predicts_past_that() {
    let large = parsed(&mut plan("allgather --nodes 4096 --bytes 1M"));
    assert!(large["candidates"].as_array().unwrap().iter().all(|candidate| candidate["simulated_seconds"].is_f64()));
    let huge = text(&mut plan("alltoall --nodes 65536 --ranks-per-node 16 --bytes 1G"));
    assert!(huge.contains("would run scheduled") && huge.contains("too long to simulate"), "{huge}");
}
