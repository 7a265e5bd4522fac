//! A test's daemons.

use std::{
    cell::{Cell, RefCell, RefMut},
    ffi::OsStr,
    path::PathBuf,
    process::{Command, Output},
    thread,
};

use muster::status::StatusReply;
use rustix::process::Signal;
use tempfile::TempDir;

use super::{
    Job, Lab,
    process::{Process, command},
    until,
};

pub const MUSTER: &str = env!("CARGO_BIN_EXE_muster");

/// Some `muster daemon` processes that share a key of their own.
pub struct Cluster {
    daemons: RefCell<Vec<Process>>,
    addresses: Vec<String>,
    flags: Vec<String>,
    scripts: Vec<String>,
    killed: RefCell<Vec<usize>>,
    jobs: Cell<usize>,
    lab: Option<Lab>,
    folder: TempDir,
}

impl Cluster {
    /// Starts daemons on loopback.
    pub fn start(nodes: usize) -> Cluster {
        Cluster::with_flags(nodes, &[])
    }

    /// Starts daemons on loopback, with more flags.
    pub fn with_flags(nodes: usize, flags: &[&str]) -> Cluster {
        Cluster::new(nodes, flags, &[], None)
    }

    /// Starts a daemon on each of the lab's hosts.
    pub fn in_lab(lab: Lab, flags: &[&str]) -> Cluster {
        Cluster::new(lab.hosts, flags, &[], Some(lab))
    }

    /// Starts each daemon by a shell script in the cluster's folder, in which `"$@"` is a daemon with a socket and
    /// the key. Outside a lab it listens on loopback; in one, where it would by default.
    pub fn by_scripts(lab: Option<Lab>, scripts: &[&str]) -> Cluster {
        Cluster::new(scripts.len(), &[], scripts, lab)
    }

    fn new(nodes: usize, flags: &[&str], scripts: &[&str], lab: Option<Lab>) -> Cluster {
        let folder = TempDir::with_prefix("muster-test-").unwrap();
        let key = folder.path().join("key");
        let made = command(MUSTER).arg("keygen").arg(&key).output().unwrap();
        assert!(made.status.success(), "{made:?}");
        let (daemons, killed, jobs) = Default::default();
        let [flags, scripts] = [flags, scripts].map(|texts| texts.iter().map(|&text| text.to_owned()).collect());
        let mut cluster = Cluster { daemons, addresses: Vec::new(), flags, scripts, killed, jobs, lab, folder };
        for node in 0..nodes {
            let daemon = cluster.spawn(node);
            cluster.daemons.get_mut().push(daemon);
        }
        for node in 0..nodes {
            until("the daemon is ready", || {
                cluster.assert_alive();
                cluster.socket(node).exists()
            });
            cluster.addresses.push(cluster.status(node).address);
        }
        cluster
    }

    /// Starts a daemon that is to replace a node's, with more flags.
    pub fn spawn_successor(&self, node: usize, flags: &[&str]) -> Process {
        let log = (1..).map(|number| self.path(&format!("{node}.{number}.log"))).find(|log| !log.exists());
        self.spawn_with(node, &[&["--take-over"], flags].concat(), log.unwrap())
    }

    /// Replaces a node's daemon, and returns the old one, which is killed when dropped.
    pub fn take_over(&self, node: usize) -> Process {
        let old = std::mem::replace(&mut *self.daemon(node), self.spawn_successor(node, &[]));
        until("the new daemon has taken over", || {
            self.assert_alive();
            self.daemon(node).output().contains("took over")
        });
        old
    }

    fn spawn(&self, node: usize) -> Process {
        self.spawn_with(node, &[], self.path(&format!("{node}.log")))
    }

    fn spawn_with(&self, node: usize, flags: &[&str], log: PathBuf) -> Process {
        let script = self.scripts.get(node);
        let mut daemon = self.command(node, if script.is_some() { "sh" } else { MUSTER });
        if let Some(script) = script {
            daemon.current_dir(self.path("")).args(["-ec", script, "sh", MUSTER]);
        }
        daemon.arg("daemon").args(&self.flags).args(flags).arg("--socket").arg(self.socket(node));
        let listen = self.lab.as_ref().map_or("127.0.0.1:0".to_owned(), |lab| lab.addresses(node));
        if script.is_none() || self.lab.is_none() {
            daemon.env("MUSTER_LISTEN", listen);
        }
        daemon.env("MUSTER_KEY_FILE", self.path("key"));
        Process::spawn(format!("daemon {node}"), &mut daemon, log)
    }

    /// Starts a killed daemon again, on the socket that it left behind. In a lab it has its old address too.
    pub fn restart(&mut self, node: usize) {
        self.revive(node);
        self.addresses[node] = self.status(node).address;
    }

    /// As [`Cluster::restart`] in a lab, while a job runs.
    pub fn revive(&self, node: usize) {
        *self.daemon(node) = self.spawn(node);
        self.killed.borrow_mut().retain(|&killed| killed != node);
        until("the daemon is ready again", || {
            self.assert_alive();
            muster::daemon_status(&self.socket(node)).is_ok()
        });
    }

    /// A job whose rank `r` is on node `placement[r]`.
    pub fn job(&self, placement: &[usize]) -> Job<'_> {
        Job::new(self, placement)
    }

    /// A path in the cluster's own folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn socket(&self, node: usize) -> PathBuf {
        self.path(&format!("{node}.sock"))
    }

    pub fn address(&self, node: usize) -> &str {
        &self.addresses[node]
    }

    pub fn status(&self, node: usize) -> StatusReply {
        muster::daemon_status(&self.socket(node)).unwrap()
    }

    pub fn daemon(&self, node: usize) -> RefMut<'_, Process> {
        RefMut::map(self.daemons.borrow_mut(), |daemons| &mut daemons[node])
    }

    pub fn lab(&self) -> &Lab {
        self.lab.as_ref().unwrap()
    }

    /// Kills a daemon. Any other end of one fails the test.
    pub fn kill(&self, node: usize) {
        self.killed.borrow_mut().push(node);
        self.daemon(node).kill();
    }

    /// Sends a daemon a signal, after which it may end.
    pub fn signal(&self, node: usize, signal: Signal) {
        self.killed.borrow_mut().push(node);
        self.daemon(node).signal(signal);
    }

    /// Runs the `muster` command on a node, to its end.
    pub fn muster(&self, node: usize, arguments: &[&str]) -> Output {
        let mut command = self.command(node, MUSTER);
        command.current_dir(self.path("")).env("MUSTER_SOCKET", self.socket(node)).args(arguments).output().unwrap()
    }

    pub(super) fn command(&self, node: usize, program: impl AsRef<OsStr>) -> Command {
        match &self.lab {
            Some(lab) => lab.command(node, program),
            None => command(program),
        }
    }

    pub(super) fn name_job(&self) -> String {
        format!("job{}", self.jobs.replace(self.jobs.get() + 1))
    }

    pub(super) fn assert_alive(&self) {
        for (node, daemon) in self.daemons.borrow_mut().iter_mut().enumerate() {
            assert!(daemon.ended().is_none() || self.killed.borrow().contains(&node), "daemon {node} has died");
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.assert_alive();
            for daemon in self.daemons.get_mut() {
                // A daemon survives a panic in one of its tasks.
                assert!(!daemon.output().contains("panicked at"), "a daemon has panicked");
            }
        }
    }
}
