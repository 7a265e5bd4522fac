//! The timeline that `MUSTER_TRACE` gives.

use std::{fs, path::Path, process::Command, thread, time::Duration};

use muster::{ErrorKind, Reduction};
use serde_json::Value;

use super::PLAIN;
use crate::harness::{Cluster, Job, WAYS, fails, skip, until};

struct Trace(Vec<Value>);

fn span(event: &Value) -> (f64, f64) {
    let [start, length] = ["ts", "dur"].map(|field| event[field].as_f64().unwrap());
    (start, start + length)
}

impl Trace {
    /// Waits until it is whole.
    fn read(path: &Path) -> Trace {
        until("the trace is whole", || fs::read(path).unwrap().ends_with(b"]\n"));
        Trace(serde_json::from_slice(&fs::read(path).unwrap()).unwrap())
    }

    fn slices(&self, rank: usize, name: &str) -> Vec<&Value> {
        self.0.iter().filter(|event| event["ph"] == "X" && event["pid"] == rank && event["name"] == name).collect()
    }

    /// The rank that a call has waited for.
    fn awaited(&self, call: &Value) -> Option<u64> {
        let is_inside = |wait: &&Value| wait["tid"] == call["tid"] && wait["ts"] == call["ts"];
        self.0.iter().filter(|event| event["name"] == "waiting").find(is_inside)?["args"]["for rank"].as_u64()
    }
}

fn traced<'a>(cluster: &'a Cluster, placement: &[usize]) -> Job<'a> {
    cluster.job(placement).env("MUSTER_TRACE", cluster.path("trace.json").to_str().unwrap())
}

#[test]
fn calls_on_each_path_are_split_where_the_late_rank_came_whatever_its_daemons_clock() {
    let shifted = r#"exec unshare --time --monotonic 5000 "$@""#;
    let may_shift = Command::new("sh").args(["-c", shifted, "sh", "true"]).output().unwrap().status.success();
    if !may_shift {
        skip("the clocks are left alike, since time namespaces need root and a recent unshare");
    }
    let cluster = Cluster::by_scripts(None, &[PLAIN, if may_shift { shifted } else { PLAIN }]);
    traced(&cluster, &[0, 1, 1]).run(|world| {
        let come = |point: &str| {
            world.meet(point, world.everyone());
            if world.rank() == 2 {
                thread::sleep(Duration::from_millis(400));
            }
        };
        let mut has_links = [false];
        while !has_links[0] {
            has_links[0] = world.direct_calls() > 0;
            world.allreduce(&mut has_links, Reduction::Min).unwrap();
        }
        come("direct");
        world.allreduce(&mut [1_f32; 7], Reduction::Sum).unwrap();
        come("apart");
        let posted = world.ibarrier().unwrap();
        match world.rank() {
            0 => drop(world.recv(&mut [0_u8], None, None).unwrap()),
            rank => {
                world.subgroup(&[1, 2]).unwrap().broadcast(&mut [0_u8], 1).unwrap();
                if rank == 2 {
                    world.send(&[1_u8], 0, 9).unwrap();
                }
            }
        }
        posted.wait().unwrap();
    });
    let trace = Trace::read(&cluster.path("trace.json"));
    for (rank, name, path) in
        [(0, "allreduce", "direct"), (0, "barrier", "daemon"), (0, "recv", "daemon"), (1, "broadcast", "board")]
    {
        let call = *trace.slices(rank, name).last().unwrap();
        assert!(call["args"]["path"] == path && trace.awaited(call) == Some(2), "{call}");
    }
    let sums = [0, 2].map(|rank| *trace.slices(rank, "allreduce").last().unwrap());
    assert_eq!((trace.awaited(sums[1]), &sums[1]["args"]["call"]), (None, &"allreduce of 7 x f32 (sum)".into()));
    assert!((span(sums[0]).1 - span(sums[1]).0).abs() < 100e6, "{sums:?}");
    assert!(!trace.slices(2, "moving data").is_empty());
}

#[test]
fn a_long_run_keeps_its_first_and_last_calls_even_if_rank_0_is_killed() {
    let cluster = Cluster::start(2);
    let name = "a\"},\n\\ <b>";
    let job = traced(&cluster, &[0, 1]).env("MUSTER_TRACE_CALLS", "64").env("MUSTER_JOB", name);
    let mut running = job.start(|world| {
        (0..500).for_each(|_| world.barrier().unwrap());
        world.reach("done");
        if world.rank() == 0 {
            world.await_death();
        }
        fails(world.barrier(), ErrorKind::RankFailed);
    });
    running.follow("done", 0..2);
    running.kill(0);
    running.finish();
    let trace = Trace::read(&cluster.path("trace.json"));
    for rank in 0..2 {
        let barriers = trace.slices(rank, "barrier");
        let has = |sequence: u64| barriers.iter().any(|call| call["args"]["sequence"] == sequence);
        assert!(has(0) && has(499) && barriers.len() < 4 * 64, "{} calls", barriers.len());
    }
    assert_eq!(trace.slices(1, "barrier").last().unwrap()["args"]["failed"], true);
    assert!(trace.0.iter().any(|event| event["args"]["labels"].as_str().is_some_and(|text| text.starts_with(name))));
}

#[test]
fn ranks_that_are_killed_inside_a_call_show_in_it_whichever_way_they_came_in() {
    let cluster = Cluster::start(1);
    let mut running = traced(&cluster, &[0; 3]).ways(&WAYS).start(|world| {
        world.barrier().unwrap();
        let _never_sent = world.irecv(vec![0_u8], None, None).unwrap();
        world.reach("stuck");
        world.await_death();
    });
    running.follow("stuck", 0..3);
    (0..3).for_each(|rank| running.kill(rank));
    let trace = Trace::read(&cluster.path("trace.json"));
    assert!((0..3).all(|rank| trace.slices(rank, "recv")[0]["args"]["unfinished"] == true));
}

#[test]
fn a_file_that_cannot_be_written_fails_the_join() {
    let cluster = Cluster::start(1);
    for path in [cluster.path("no/such/folder"), "/dev/full".into()] {
        cluster.job(&[0]).unjoined().env("MUSTER_TRACE", path.to_str().unwrap()).run(|rank| {
            let error = fails(rank.options.join(), ErrorKind::InvalidArgument).to_string();
            assert!(error.contains("MUSTER_TRACE") && error.contains("cannot write"), "{error}");
        });
    }
}
