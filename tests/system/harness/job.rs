//! A job as its test sees it: how it is launched, and its running processes.

use std::{env, ffi::OsStr, fs, process::Command, thread};

use muster::Way;
use serde::Serialize;

use super::{
    Cluster, WATCHDOG, WAYS,
    cluster::MUSTER,
    notes::Notes,
    process::Process,
    rank::{Body, ENTRY, ORDERS, Orders, locate},
    until,
};

/// How to launch a job. Each launch is a new one.
#[derive(Clone)]
pub struct Job<'a> {
    pub cluster: &'a Cluster,
    pub placement: Vec<usize>,
    ways: Vec<Way>,
    variables: Vec<(&'static str, String)>,
    joins: bool,
    argument: serde_json::Value,
}

impl<'a> Job<'a> {
    pub(super) fn new(cluster: &'a Cluster, placement: &[usize]) -> Self {
        // Before the watchdog, since Muster's own timeout says more about a hang.
        let variables = vec![("MUSTER_TIMEOUT", format!("{}s", WATCHDOG.as_secs() / 2))];
        let (placement, argument) = (placement.to_vec(), serde_json::Value::Null);
        Job { cluster, placement, ways: vec![Way::Rings], variables, joins: true, argument }
    }

    /// Deals these ways in to the ranks, in turn.
    pub fn ways(&self, ways: &[Way]) -> Self {
        Job { ways: ways.to_vec(), ..self.clone() }
    }

    /// Sets a variable for all ranks.
    pub fn env(&self, name: &'static str, value: &str) -> Self {
        Job { variables: [&self.variables[..], &[(name, value.to_owned())]].concat(), ..self.clone() }
    }

    /// Gives the ranks a value, since their body can capture none.
    pub fn argument(&self, value: impl Serialize) -> Self {
        Job { argument: serde_json::to_value(value).unwrap(), ..self.clone() }
    }

    /// Leaves each rank to join when it first uses its world, if it ever does.
    pub fn unjoined(&self) -> Self {
        Job { joins: false, ..self.clone() }
    }

    /// Runs `body` in a process for each rank, and asserts that all succeed.
    pub fn run(&self, body: Body) -> Notes {
        self.start(body).finish()
    }

    /// Runs a job for each way in.
    pub fn run_each_way(&self, body: Body) {
        for way in WAYS {
            self.ways(&[way]).run(body);
        }
    }

    /// Starts `body` in a process for each rank.
    pub fn start(&self, body: Body) -> Running<'a> {
        self.launch(env::current_exe().unwrap(), &ENTRY, Some(body))
    }

    /// Starts the `muster` command as each rank.
    pub fn start_muster(&self, arguments: &[&str]) -> Running<'a> {
        self.launch(MUSTER, arguments, None)
    }

    fn launch(&self, program: impl AsRef<OsStr>, arguments: &[&str], body: Option<Body>) -> Running<'a> {
        let name = self.cluster.name_job();
        let notes = Notes(self.cluster.path(&name));
        fs::create_dir(&notes.0).unwrap();
        let spawn = |(rank, &node): (usize, &usize)| {
            let mut command = self.cluster.command(node, &program);
            command.args(arguments);
            command.env("MUSTER_RANK", rank.to_string()).env("MUSTER_SIZE", self.placement.len().to_string());
            self.spawn(command, (&name, &notes), (rank, node), body)
        };
        let ranks = self.placement.iter().enumerate().map(spawn).collect();
        Running { job: self.clone(), name, ranks, notes, killed: Vec::new(), has_body: body.is_some() }
    }

    fn spawn(
        &self,
        mut command: Command,
        (name, notes): (&str, &Notes),
        (rank, node): (usize, usize),
        body: Option<Body>,
    ) -> Process {
        let Job { cluster, placement, ways, .. } = self;
        command.env("MUSTER_JOB", name).env("MUSTER_SOCKET", cluster.socket(node));
        command.env("MUSTER_RENDEZVOUS", cluster.address(0)).envs(self.variables.clone());
        let way = WAYS.iter().position(|&way| way == ways[rank % ways.len()]).unwrap();
        if let Some(body) = body {
            let (body, notes, argument) = (locate(body), notes.clone(), self.argument.clone());
            let orders = Orders { body, notes, way, joins: self.joins, argument, rank };
            command.env(ORDERS, serde_json::to_string(&orders).unwrap());
        }
        let title = format!("rank {rank} of {name}, on node {node} of {placement:?}, by {:?}", WAYS[way]);
        Process::spawn(title, &mut command, notes.0.join(format!("{rank}.log")))
    }
}

/// A job's processes. While the test waits for anything, a rank or daemon that fails ends it.
pub struct Running<'a> {
    job: Job<'a>,
    pub name: String,
    pub ranks: Vec<Process>,
    pub notes: Notes,
    killed: Vec<usize>,
    has_body: bool,
}

impl Running<'_> {
    #[track_caller]
    pub fn until(&mut self, what: &str, mut is_so: impl FnMut(&mut Self) -> bool) {
        until(what, || {
            // Asked first, so that a rank which has just ended is judged too.
            let is_so = is_so(self);
            self.job.cluster.assert_alive();
            for (rank, process) in self.ranks.iter_mut().enumerate().filter(|(rank, _)| !self.killed.contains(rank)) {
                let Some(status) = process.ended() else { continue };
                assert!(status.success(), "rank {rank} has failed");
                assert!(!self.has_body || self.notes.has(format_args!("finished {rank}")), "rank {rank} did not run");
            }
            is_so
        });
    }

    /// Waits until `ranks` have got to `point`. See [`Rank::reach`](super::Rank::reach).
    #[track_caller]
    pub fn follow(&mut self, point: &str, ranks: impl IntoIterator<Item = usize>) {
        for note in ranks.into_iter().map(|rank| format!("{point} {rank}")) {
            self.until(&format!("there is a note \"{note}\""), |running| running.notes.has(&note));
        }
    }

    /// Waits until the processes of `ranks` have ended.
    #[track_caller]
    pub fn await_exit(&mut self, ranks: impl IntoIterator<Item = usize>) {
        for rank in ranks {
            self.until(&format!("rank {rank} has ended"), |running| running.ranks[rank].ended().is_some());
        }
    }

    /// Starts `body` in a newcomer, which joins when it first uses its world. Returns its number among the processes.
    pub fn add_newcomer(&mut self, node: usize, variables: &[(&'static str, &str)], body: Body) -> usize {
        let job = self.job.unjoined().env("MUSTER_NEWCOMER", "1");
        let job = variables.iter().fold(job, |job, (name, value)| job.env(name, value));
        let (mut command, number) = (job.cluster.command(node, env::current_exe().unwrap()), self.ranks.len());
        command.args(ENTRY);
        self.ranks.push(job.spawn(command, (&self.name, &self.notes), (number, node), Some(body)));
        number
    }

    pub fn kill(&mut self, rank: usize) {
        self.killed.push(rank);
        self.ranks[rank].kill();
    }

    /// Waits for every rank, and returns the notes that they left.
    pub fn finish(mut self) -> Notes {
        self.await_exit(0..self.ranks.len());
        self.notes.clone()
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let mut nodes = self.job.placement.clone();
            nodes.sort_unstable();
            nodes.dedup();
            eprintln!("---- {} had {:?} and the argument {}", self.name, self.job.variables, self.job.argument);
            for node in nodes {
                eprintln!("---- status of node {node}\n{:?}", muster::daemon_status(&self.job.cluster.socket(node)));
            }
        }
    }
}
