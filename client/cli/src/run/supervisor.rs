//! The process that holds the daemons, starts the ranks and sees them to their end.

use std::{
    collections::HashMap,
    fmt::Display,
    fs::File,
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions, WaitStatus};
use tracing_subscriber::filter::LevelFilter;

use super::{
    args::Args,
    nodes::Nodes,
    relay::{Relay, Streams},
};
use crate::{
    children,
    daemon::raise_file_limit,
    output,
    signals::{FORWARDED, Signals},
    words::counted,
};

/// After a failure, the time that ranks have to report their own errors, and then to obey SIGTERM.
const GRACE: Duration = Duration::from_secs(3);
/// The time that the ranks' orphans have to finish, as a `tee` would, and then to obey SIGTERM.
const ORPHAN_GRACE: Duration = Duration::from_millis(500);
/// How often the daemons are looked at. The answer to a join reaches all nodes in far less.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

const CANNOT_RELAY: &str = "cannot pass on the ranks' output";

struct Supervisor<'a> {
    args: &'a Args,
    signals: Signals,
    /// The process that the user started.
    parent: Pid,
    job: String,
    nodes: Nodes,
    running: HashMap<Pid, usize>,
    /// The first rank to have ended, in whatever way.
    first_gone: Option<usize>,
    /// Whether the last check found ranks in a join that needs one that has ended.
    stranded: bool,
    /// The exit code of the first failure.
    failure: Option<u8>,
    /// The signal that the ranks get next, and when.
    ending: Option<(Signal, Instant)>,
    /// Whether the user has sent a signal that ends a job.
    is_cancelled: bool,
}

/// Runs the job, and returns the command's exit code once none of its processes is left.
pub(super) fn main(args: &Args, folder: &Path, signals: Signals, parent: Pid) -> Result<u8> {
    // Any signal that wakes us will do, as each wait starts by looking for the parent.
    process::set_parent_process_death_signal(Some(Signal::CHILD))?;
    children::adopt_orphans()?;
    output::start_logs(LevelFilter::WARN, Default::default())?;
    let file_limit = raise_file_limit();
    let nodes = Nodes::start(&args.launch, folder)?;

    // We leave the user's process group, so as to outlive a SIGKILL of it. At a terminal the ranks
    // stay there, to read it and to get its signals. Elsewhere they come with us, so that a signal
    // to that group reaches them once.
    let process_group = File::open("/dev/tty").is_ok().then(process::getpgrp);
    process::setpgid(None, None).context("cannot start a process group")?;

    let mut supervisor = Supervisor {
        args,
        signals,
        parent,
        job: format!("run-{}", parent.as_raw_nonzero()),
        nodes,
        running: HashMap::new(),
        first_gone: None,
        stranded: false,
        failure: None,
        ending: None,
        is_cancelled: false,
    };
    let ranks = args.launch.ranks();
    let is_relayed = args.label || (ranks > 1 && !args.has_one_writer);
    let mut streams = is_relayed.then(|| Streams::new(ranks, args.label)).transpose().context(CANNOT_RELAY)?;
    let started = (0..ranks).try_for_each(|rank| supervisor.start(rank, file_limit, process_group, streams.as_mut()));
    let relay = streams.map(Streams::relay).transpose().context(CANNOT_RELAY)?;
    match started {
        Ok(()) => supervisor.watch(),
        Err(cause) => {
            let code = children::code_of_failed_start(&cause);
            supervisor.fail(code, format_args!("cannot run {:?}: {cause}", args.command[0]));
        }
    }
    supervisor.end_orphans();
    if let Some(relay) = relay {
        supervisor.finish_output(relay);
    }
    Ok(supervisor.failure.unwrap_or(0))
}

fn cancels(signal: Signal) -> bool {
    matches!(signal, Signal::HUP | Signal::INT | Signal::QUIT | Signal::TERM)
}

impl Supervisor<'_> {
    fn start(
        &mut self,
        rank: usize,
        file_limit: Rlimit,
        process_group: Option<Pid>,
        streams: Option<&mut Streams>,
    ) -> io::Result<()> {
        let mut command = Command::new(&self.args.command[0]);
        command
            .args(&self.args.command[1..])
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() })
            .env("MUSTER_SOCKET", self.nodes.socket_of(rank))
            .env("MUSTER_JOB", &self.job)
            .env("MUSTER_RANK", rank.to_string())
            .env("MUSTER_SIZE", self.args.launch.ranks().to_string())
            .env("MUSTER_RENDEZVOUS", self.nodes.rendezvous().map(|address| address.to_string()).unwrap_or_default());
        if let Some(group) = process_group {
            command.process_group(group.as_raw_nonzero().get());
        }
        if let Some(streams) = streams {
            streams.connect(rank, &mut command)?;
        }
        // SAFETY: this is one system call, which neither locks nor allocates.
        unsafe { command.pre_exec(move || Ok(process::setrlimit(Resource::Nofile, file_limit)?)) };
        self.running.insert(children::spawn(&mut command, self.signals, Signal::KILL)?, rank);
        Ok(())
    }

    fn has_parent(&self) -> bool {
        process::getppid() == Some(self.parent)
    }

    fn watch(&mut self) {
        let mut check = Instant::now() + CHECK_PERIOD;
        while !self.running.is_empty() && self.has_parent() {
            let wake = self.ending.map_or(check, |(_, when)| when.min(check));
            match self.signals.next(wake.saturating_duration_since(Instant::now())) {
                Some(arrival) if FORWARDED.contains(&arrival.signal) => {
                    self.is_cancelled |= cancels(arrival.signal);
                    self.signal_ranks(arrival.signal);
                }
                Some(arrival) => self.reap(arrival.child),
                None => {}
            }
            if let Some((signal, _)) = self.ending.filter(|&(_, when)| when <= Instant::now()) {
                self.end_ranks(signal);
            }
            if check <= Instant::now() {
                self.check_nodes();
                check = Instant::now() + CHECK_PERIOD;
            }
        }
    }

    fn signal_ranks(&self, signal: Signal) {
        for &pid in self.running.keys() {
            // A rank that has changed its user is beyond our reach.
            let _ = process::kill_process(pid, signal);
        }
    }

    fn end_ranks(&mut self, signal: Signal) {
        if !self.running.is_empty() {
            let name = if signal == Signal::TERM { "SIGTERM" } else { "SIGKILL" };
            output::complain(format_args!("sending {name} to {} still running", counted(self.running.len(), "rank")));
        }
        self.signal_ranks(signal);
        self.ending = (signal == Signal::TERM).then(|| (Signal::KILL, Instant::now() + GRACE));
    }

    /// Takes `first` before the others, which the kernel lists by age and not in the order of their ends.
    fn reap(&mut self, first: Option<Pid>) {
        if let Some(Ok(Some((pid, status)))) = first.map(|pid| process::waitpid(Some(pid), WaitOptions::NOHANG)) {
            self.note_end(pid, status);
        }
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            self.note_end(pid, status);
        }
    }

    fn note_end(&mut self, pid: Pid, status: WaitStatus) {
        let Some(rank) = self.running.remove(&pid) else { return };
        self.first_gone.get_or_insert(rank);
        let code = children::code(status);
        if code != 0 && self.failure.is_none() {
            self.fail(code, format_args!("rank {rank} {}", children::describe_end(status)));
            if !self.args.keep_going {
                self.ending = Some((Signal::TERM, Instant::now() + GRACE));
            }
        }
    }

    fn fail(&mut self, code: u8, cause: impl Display) {
        output::complain(cause);
        self.failure.get_or_insert(code);
    }

    /// Ends a job that no rank can survive, even with `--keep-going`.
    fn check_nodes(&mut self) {
        if self.ending.is_some() || self.running.is_empty() {
            return;
        }
        let awaited = self.first_gone.filter(|_| self.nodes.is_joining(&self.job));
        if !self.nodes.are_running() {
            self.fail(1, "a daemon has lost one of its threads");
            self.end_ranks(Signal::TERM);
        } else if let Some(rank) = awaited.filter(|_| self.stranded) {
            self.fail(1, format_args!("rank {rank} has ended without joining the job, and others are waiting for it"));
            self.end_ranks(Signal::TERM);
        }
        self.stranded = awaited.is_some();
    }

    /// Waits for a slow reader, unless the user wants the command to end.
    fn finish_output(&mut self, relay: Relay) {
        let deadline = Instant::now() + GRACE;
        let outcome = relay.finish(|| {
            self.is_cancelled |= self.signals.next(Duration::ZERO).is_some_and(|arrival| cancels(arrival.signal));
            !self.has_parent() || (self.is_cancelled && deadline <= Instant::now())
        });
        if let Err(cause) = outcome {
            // A rank that died of the closed pipe is no cause of its own.
            self.failure.take_if(|code| i32::from(*code) == 128 + libc::SIGPIPE);
            self.fail(1, format_args!("{CANNOT_RELAY}: {cause}"));
        }
    }

    fn end_orphans(&mut self) {
        // Ranks are left only if the job never started or `run` was killed, and then nobody waits.
        if self.running.is_empty() {
            children::await_all(&self.signals, ORPHAN_GRACE);
            for pid in children::list() {
                // SIGKILL follows.
                let _ = process::kill_process(pid, Signal::TERM);
            }
            children::await_all(&self.signals, ORPHAN_GRACE);
        }
        children::kill_all(&[]);
    }
}
