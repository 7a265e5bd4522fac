//! Starts daemons and ranks as processes, watches them, and ends them with the test.

mod cluster;
mod fork;
mod job;
mod lab;
mod notes;
mod process;
mod rank;
mod reset;

use std::{
    env,
    fmt::Debug,
    io::{self, Write},
    thread,
    time::{Duration, Instant},
};

use muster::{Error, ErrorKind, Way};

pub use self::{
    cluster::{Cluster, MUSTER},
    fork::{end_child, fork},
    job::{Job, Running},
    lab::Lab,
    process::Process,
    rank::Rank,
    reset::may_reset_connections,
};

/// Every way in.
pub const WAYS: [Way; 3] = [Way::Rings, Way::GrpcArena, Way::GrpcInline];

/// How long anything may take before it counts as hung. Far beyond what a busy machine needs.
pub const WATCHDOG: Duration = Duration::from_secs(120);

/// Polls until `is_so`, under the watchdog.
#[track_caller]
pub fn until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < WATCHDOG, "hung while waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Runs `test` on three nodes and then on one. It gets a job of four ranks, of which 1 and 2 share a node.
pub fn on_several_nodes_and_on_one(test: impl Fn(Job)) {
    test(Cluster::start(3).job(&[0, 1, 1, 2]));
    test(Cluster::start(1).job(&[0; 4]));
}

/// Says why the test does not run here. Under `CI=true` that is a failure.
pub fn skip(reason: &str) {
    assert!(env::var("CI").as_deref() != Ok("true"), "nothing may skip under CI=true: {reason}");
    let line = format!("SKIPPED {}: {reason}\n", thread::current().name().unwrap_or_default());
    // Unlike `eprintln!`, this is not captured.
    io::stderr().write_all(line.as_bytes()).unwrap();
}

/// The error of a call that must fail as `kind`.
#[track_caller]
pub fn fails<T>(result: Result<T, impl Into<Error> + Debug>, kind: ErrorKind) -> Error {
    let Err(error) = result else { panic!("the call succeeded, where {kind:?} is due") };
    let error = error.into();
    assert_eq!(error.kind(), kind, "{error:?}");
    error
}

/// Asserts that a call was refused, and that both the error and its text name `argument`.
#[track_caller]
pub fn refused<T>(result: Result<T, impl Into<Error> + Debug>, argument: &str) {
    let error = fails(result, ErrorKind::InvalidArgument);
    assert_eq!(error.argument(), Some(argument), "{error:?}");
    assert!(error.to_string().contains(argument), "{error:?}");
}

/// As `assert_eq!`, but shows only the first difference.
#[track_caller]
pub fn assert_same<T: PartialEq + Debug>(found: &[T], expected: &[T], what: impl Debug) {
    assert_eq!(found.len(), expected.len(), "{what:?}");
    if found != expected {
        let wrong = || (0..found.len()).filter(|&index| found[index] != expected[index]);
        let (first, count) = (wrong().next().unwrap(), wrong().count());
        let shown = first..found.len().min(first + 16);
        let (len, found, expected) = (found.len(), &found[shown.clone()], &expected[shown]);
        panic!("{what:?}: {count} of {len} differ, from {first} on:\n   found {found:?}\nexpected {expected:?}");
    }
}
