//! The `muster` command, as a user runs it.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::{
            fs::{OpenOptionsExt, PermissionsExt},
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{self, Pid, Signal};
use serde_json::{Value, json};
use tempfile::TempDir;

const MUSTER: &str = env!("CARGO_BIN_EXE_muster");
const WATCHDOG: Duration = Duration::from_secs(120);

/// Leaves a descendant in a session of its own, and notes both process ids.
const SPAWN: &str = "setsid sleep 200 & echo $$ $! >> pids;";

fn until<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WATCHDOG;
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// The folder that commands run in, with their TMPDIR and their socket inside.
struct Place(TempDir);

struct Running {
    child: Child,
    logs: TempDir,
}

#[derive(Debug)]
struct Ended {
    code: Option<i32>,
    out: String,
    err: String,
}

impl Place {
    fn new() -> Place {
        let place = Place(tempfile::tempdir_in("/tmp").unwrap());
        fs::create_dir(place.path("tmp")).unwrap();
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).stdin(Stdio::null()).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("MUSTER", MUSTER);
        command.env("TMPDIR", self.path("tmp")).env("MUSTER_SOCKET", self.path("socket"));
        command
    }

    fn muster(&self, words: &str) -> Command {
        let mut command = self.program(MUSTER);
        command.args(words.split_whitespace());
        command
    }

    /// `muster run`, with a shell script for each rank.
    fn script(&self, flags: &str, script: &str) -> Command {
        let mut command = self.muster(&format!("run {flags} -- sh -c"));
        command.arg(script);
        command
    }

    fn words(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.path(name)).unwrap_or_default().split_whitespace().map(Into::into).collect()
    }

    fn await_words(&self, name: &str, count: usize) {
        until(name, || (self.words(name).len() >= count).then_some(()));
    }

    fn is_clean(&self) -> bool {
        let alive =
            |pid: &String| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"));
        !self.words("pids").iter().any(alive) && fs::read_dir(self.path("tmp")).unwrap().next().is_none()
    }

    fn daemon(&self, flags: &str) -> Running {
        let daemon = start(&mut self.muster(&format!("daemon {flags}")));
        until("the socket", || self.path("socket").exists().then_some(()));
        daemon
    }
}

fn start(command: &mut Command) -> Running {
    let logs = tempfile::tempdir().unwrap();
    let log = |name| File::options().create(true).append(true).open(logs.path().join(name)).unwrap();
    // A session of its own, so that it makes no difference whether the tests have a terminal.
    let stdin = io::stdin();
    let prepare = move || {
        process::setsid()?;
        // This succeeds only where stdin is a test's own terminal.
        let _ = process::ioctl_tiocsctty(&stdin);
        // SAFETY: no handler is installed. A shell's background jobs start with SIGINT ignored.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        Ok(())
    };
    // SAFETY: `prepare` only makes system calls.
    let child = unsafe { command.pre_exec(prepare) }.stdout(log("out")).stderr(log("err")).spawn().unwrap();
    Running { child, logs }
}

fn run(command: &mut Command) -> Ended {
    start(command).end()
}

impl Running {
    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    fn signal(&self, signal: Signal) {
        process::kill_process(self.pid(), signal).unwrap();
    }

    fn end(mut self) -> Ended {
        let code = until("the command to end", || self.child.try_wait().unwrap()).code();
        let log = |name| fs::read_to_string(self.logs.path().join(name)).unwrap();
        Ended { code, out: log("out"), err: log("err") }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.out
    }

    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    fn fails(&self, code: i32, message: &str) {
        assert!(self.code == Some(code) && self.err.contains(message), "expected {code} and {message:?}: {self:?}");
    }
}

#[test]
fn a_mistake_gets_one_line_that_names_it() {
    let place = Place::new();
    for (words, code, message) in [
        ("run -n 2", 2, "<COMMAND>"),
        ("run -- true", 2, "--ranks"),
        ("run -n 0 -- true", 2, "0 is not in 1..=4096"),
        ("run -n 2 --nodes 3 -- true", 1, "--nodes 3 is more than the 2 ranks"),
        ("run -n 2 -- ./absent", 127, "cannot run \"./absent\""),
        ("run -n 2 -- ./tmp", 126, "cannot run \"./tmp\""),
        ("run -n 2 --threads 0 -- true", 1, "invalid threads"),
        ("run -n 2 --nodes 2 --transport quic --plaintext -- true", 1, "QUIC always encrypts"),
        ("mpi", 2, "<COMMAND>"),
        ("mpi --mpicc absent -- true", 1, "there is no program absent"),
        ("bench --nodes 2", 2, "--ranks"),
        ("bench -n 2 --ops sum", 2, "expected one of barrier, broadcast"),
        ("bench -n 2 --sizes 8,lots", 2, "is not a size"),
        ("bench -n 2 --sizes 1P", 1, "of memory"),
        ("bench -n 1 --ops send", 1, "at least 2 ranks"),
        ("bench", 1, "no daemon at"),
        ("status", 1, "no daemon at"),
        ("stauts", 2, "'status'"),
        ("daemon --config absent.toml", 1, "absent.toml"),
        ("daemon --listen 127.0.0.1:0", 1, "muster keygen"),
        ("plan allreduce --nodes 65537 --bytes 8", 2, "65536"),
        ("plan allreduce --nodes 65536 --ranks-per-node 65536 --bytes 8", 1, "at most 1048576"),
        ("plan allreduce --nodes 8", 1, "--bytes"),
        ("plan send --nodes 8 --bytes 8", 2, "expected one of"),
    ] {
        let ended = run(&mut place.muster(words));
        ended.fails(code, message);
        assert!(
            ended.err.starts_with("muster: ") && ended.err.lines().count() == 1 && ended.out.is_empty(),
            "{ended:?}"
        );
        assert!(place.is_clean(), "{words}");
    }
}

#[test]
fn keygen_writes_a_private_key_once() {
    let place = Place::new();
    run(&mut place.muster("keygen key")).ok();
    let key = place.words("key");
    assert_eq!(key[0].len(), 64);
    assert_eq!(fs::metadata(place.path("key")).unwrap().permissions().mode() & 0o777, 0o600);
    run(&mut place.muster("keygen key")).fails(1, "already exists");
    assert_eq!(place.words("key"), key);
}

#[test]
fn a_daemon_stops_on_a_signal_and_removes_its_sockets() {
    for signal in [Signal::TERM, Signal::INT] {
        let place = Place::new();
        run(&mut place.muster("keygen key")).ok();
        fs::write(place.path("config"), "key-file = 'key'\nlisten = '127.0.0.1:0'\nthreads = 2").unwrap();
        let daemon = place.daemon("--config config");
        let status = run(&mut place.muster("status --json")).json();
        assert!(status["address"].as_str().unwrap().starts_with("127.0.0.1:"));
        assert_eq!((&status["threads"], &status["jobs"]), (&json!(2), &json!([])));
        daemon.signal(signal);
        let ended = daemon.end();
        assert!(ended.code == Some(0) && ended.err.contains("INFO") && !ended.err.contains('\x1b'), "{ended:?}");
        assert!(!place.path("socket").exists() && !place.path("socket.shm").exists());
    }
}

#[test]
fn status_shows_a_joining_job_whose_name_stays_text_and_bench_runs_under_any_launcher() {
    let place = Place::new();
    let (_daemon, name) = (place.daemon(""), "a\x1b[2Jb\nc");
    let rank = |rank| {
        let identity = [("MUSTER_JOB", name), ("RANK", rank), ("WORLD_SIZE", "2")];
        start(place.muster("bench --ops allreduce --sizes 8 --rounds 1 --json").envs(identity))
    };
    let first = rank("0");
    let job = until("the job", || run(&mut place.muster("status --json")).json()["jobs"].get(0).cloned());
    assert_eq!([&job["name"], &job["nodes"], &job["local_ranks"]], [&json!(name), &Value::Null, &json!([0])]);
    let text = run(&mut place.muster("status --socket socket")).ok();
    assert!(text.contains(r"a\u{1b}[2Jb\nc") && text.contains("joining"), "{text}");

    assert_eq!(rank("1").end().ok(), "");
    assert_eq!(first.end().json()["ranks"], 2);
}

#[test]
fn ranks_are_placed_in_even_consecutive_blocks_and_only_the_first_has_stdin() {
    let place = Place::new();
    fs::write(place.path("input"), "hello").unwrap();
    let script = "echo $MUSTER_SIZE $MUSTER_JOB $MUSTER_RENDEZVOUS $MUSTER_SOCKET $(cat) > $MUSTER_RANK";
    run(place.script("-n 5 --nodes 3", script).stdin(File::open(place.path("input")).unwrap())).ok();
    let ranks = ["0", "1", "2", "3", "4"].map(|rank| place.words(rank));
    assert!(ranks.iter().all(|rank| rank[0] == "5" && rank[..3] == ranks[0][..3] && rank[2].starts_with("127.0.0.1:")));
    assert_eq!(ranks.chunk_by(|a, b| a[3] == b[3]).map(<[_]>::len).collect::<Vec<_>>(), [2, 2, 1]);
    assert_eq!(ranks.map(|rank| rank[4..].concat()), ["hello", "", "", "", ""]);
    assert!(place.is_clean());
}

#[test]
fn one_node_has_no_network_port_and_a_long_tmpdir_does_no_harm() {
    let place = Place::new();
    let long = place.path(&"x".repeat(100));
    fs::create_dir(&long).unwrap();
    let status = run(place.script("-n 1", "$MUSTER status --json").env("TMPDIR", long)).json();
    assert_eq!(status["address"], Value::Null);
    assert!(!Path::new(status["socket"].as_str().unwrap()).parent().unwrap().exists());
}

#[test]
fn ranks_get_the_original_file_limit_and_signal_dispositions() {
    let script = "ulimit -Sn 200; trap '' HUP
        look() { \"$@\" grep -hE '^(SigBlk|SigIgn|Max open files)' /proc/self/status /proc/self/limits; }
        look; echo; look $MUSTER run -n 1 --";
    let out = run(Place::new().program("sh").args(["-c", script])).ok();
    let (outside, inside) = out.trim_end_matches('\n').split_once("\n\n").unwrap();
    assert_eq!(outside, inside);
}

#[test]
fn the_first_failure_is_the_exit_code_and_ends_even_stubborn_ranks() {
    let place = Place::new();
    let script = format!(
        "trap 'echo term >> got' TERM; {SPAWN}
         if [ $MUSTER_RANK = 1 ]; then until [ $(wc -l < pids) = 3 ]; do sleep 0.05; done; exit 7; fi
         while true; do wait; done"
    );
    run(&mut place.script("-n 3", &script)).fails(7, "muster: rank 1 exited with code 7");
    assert_eq!(place.words("got"), ["term", "term"]);
    assert!(place.is_clean());
}

#[test]
fn with_keep_going_the_others_outlive_a_killed_rank() {
    let script = "[ $MUSTER_RANK = 1 ] && kill -9 $$; sleep 4; echo survived";
    let ended = run(&mut Place::new().script("-n 2 --keep-going", script));
    ended.fails(137, "rank 1 was killed by signal 9");
    assert_eq!(ended.out, "survived\n");
}

#[test]
fn a_rank_that_never_joins_leaves_nobody_waiting() {
    for (flags, exit, code) in [("-n 2", 0, 1), ("-n 2 --nodes 2", 0, 1), ("-n 3 --nodes 2 --keep-going", 5, 5)] {
        let script = format!("[ $MUSTER_RANK = 0 ] && exit {exit}; exec $MUSTER bench");
        run(&mut Place::new().script(flags, &script)).fails(code, "rank 0 has ended without joining");
    }
}

#[test]
fn a_signal_is_forwarded_to_each_rank() {
    let place = Place::new();
    let job = start(&mut place.script("-n 2", &format!("trap 'echo usr1 >> got' USR1; {SPAWN} wait; wait")));
    place.await_words("pids", 4);
    job.signal(Signal::USR1);
    place.await_words("got", 2);
    job.signal(Signal::TERM);
    job.end().fails(143, "was killed by signal 15");
    assert!(place.is_clean());
}

#[test]
fn a_job_that_succeeds_leaves_no_descendants() {
    let place = Place::new();
    run(&mut place.script("-n 2", SPAWN)).ok();
    assert!(place.words("pids").len() == 4 && place.is_clean());
}

#[test]
fn nothing_is_left_when_run_or_its_group_or_its_supervisor_is_killed() {
    for victim in ["run", "group", "supervisor"] {
        let place = Place::new();
        let job = start(&mut place.script("-n 2 --nodes 2", &format!("echo $PPID >> parent; {SPAWN} wait")));
        place.await_words("pids", 4);
        assert!(!place.is_clean());
        let supervisor = Pid::from_raw(place.words("parent")[0].parse().unwrap()).unwrap();
        match victim {
            "run" => job.signal(Signal::KILL),
            "group" => process::kill_process_group(job.pid(), Signal::KILL).unwrap(),
            _ => process::kill_process(supervisor, Signal::KILL).unwrap(),
        }
        assert_ne!(job.end().code, Some(0));
        until("everything to go", || place.is_clean().then_some(()));
    }
}

#[test]
fn at_a_terminal_rank_0_reads_and_ctrl_c_reaches_each_rank_once() {
    let place = Place::new();
    let mut keyboard = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx").unwrap();
    // SAFETY: `keyboard` is open, and the descriptor of its other end is new and checked.
    let terminal = unsafe {
        libc::unlockpt(keyboard.as_raw_fd());
        let fd = libc::ioctl(keyboard.as_raw_fd(), libc::TIOCGPTPEER, libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC);
        assert!(fd >= 0);
        File::from_raw_fd(fd)
    };

    let script = "trap 'echo int >> got' INT; trap 'exit 0' USR1; read line; sleep 200 &
                  echo \"<$line>\" >> read; while true; do wait; done";
    let job = start(place.script("-n 2", script).stdin(terminal));
    keyboard.write_all(b"typed\n").unwrap();
    place.await_words("read", 2);
    assert!(place.words("read").contains(&"<typed>".into()));

    // While `run` is stopped, a second SIGINT cannot merge with the terminal's.
    job.signal(Signal::STOP);
    process::waitpid(Some(job.pid()), process::WaitOptions::UNTRACED).unwrap();
    keyboard.write_all(b"\x03").unwrap();
    place.await_words("got", 2);
    job.signal(Signal::CONT);
    job.signal(Signal::USR1);
    job.end().ok();
    assert_eq!(place.words("got"), ["int", "int"]);
}

#[test]
fn lines_that_are_written_in_pieces_stay_whole_and_can_have_labels() {
    let script =
        "for i in 1 2 3; do printf a; printf c >&2; sleep 0.02; echo b$MUSTER_RANK; echo d >&2; done; printf end";
    let ended = run(&mut Place::new().script("-n 11 --label", script));
    for rank in 0..11 {
        let label = format!("{rank:2}: ");
        let own = |text: &str| text.lines().filter_map(|line| line.strip_prefix(&label)).collect::<Vec<_>>().join(" ");
        assert_eq!([own(&ended.out), own(&ended.err)], [format!("ab{rank} ").repeat(3) + "end", "cd cd cd".into()]);
    }
    assert_eq!(ended.ok().lines().count(), 44);

    let script = "head -c 3000000 /dev/zero | tr '\\0' $MUSTER_RANK; echo";
    let out = run(&mut Place::new().script("-n 3", script)).ok();
    assert!(out.lines().count() == 3 && out.lines().all(|line| line == line[..1].repeat(3_000_000)));
}

#[test]
fn binary_output_is_unchanged_and_a_reader_that_fails_ends_the_job() {
    let place = Place::new();
    let shell = |script: &str| run(place.program("sh").args(["-c", script]));
    shell("$MUSTER run -n 2 -- sh -c '[ $MUSTER_RANK = 0 ] || cat /bin/sh' | cmp - /bin/sh").ok();
    let ended = shell("$MUSTER run -n 2 -- yes | head -n 1");
    assert!(ended.out == "y\n" && ended.err.contains("killed by signal 13"), "{ended:?}");
    shell("$MUSTER run -n 2 -- echo lost >/dev/full").fails(1, "No space left");
    assert!(place.is_clean());
}

#[test]
fn a_prompt_shows_before_its_answer_and_a_signal_ends_a_job_that_nobody_reads() {
    let place = Place::new();
    let ((mut output, stdout), (stdin, mut input)) = (io::pipe().unwrap(), io::pipe().unwrap());
    let script =
        "[ $MUSTER_RANK = 1 ] || { printf 'name? '; read name; yes | head -c 100000; echo $name > got; exec yes; }";
    let child = place.script("-n 2", script).stdin(stdin).stdout(stdout).stderr(Stdio::null()).spawn().unwrap();
    let mut job = Running { child, logs: tempfile::tempdir().unwrap() };
    until("the prompt", || (rustix::io::ioctl_fionread(&output).unwrap() == 6).then_some(()));
    output.read_exact(&mut [0; 6]).unwrap();
    input.write_all(b"ann\n").unwrap();
    place.await_words("got", 1);
    job.signal(Signal::TERM);
    assert_eq!(until("the command to end", || job.child.try_wait().unwrap()).code(), Some(143));
}

#[test]
fn bench_times_and_checks_every_operation() {
    for flags in ["-n 3", "-n 3 --nodes 2 --arena", "-n 4 --nodes 3 --transport quic"] {
        let place = Place::new();
        let report = run(&mut place.muster(&format!("bench {flags} --sizes 8,300K --rounds 2 --json"))).json();
        let results = report["results"].as_array().unwrap();
        assert_eq!(results.len(), 1 + 16 * 2, "{flags}");
        for result in results {
            let seconds = ["min_seconds", "seconds", "max_seconds"].map(|key| result[key].as_f64().unwrap());
            assert!(seconds[0] > 0.0 && seconds.is_sorted() && result["rounds"] == 2, "{result}");
        }
        assert!(results.iter().any(|result| result["op"] == "allreduce" && result["bytes"] == 300 << 10));
        assert!(place.is_clean());
    }
}

#[test]
fn bench_sweeps_the_increment_of_delta_calls() {
    let place = Place::new();
    for flags in ["-n 3", "-n 3 --nodes 2 --arena"] {
        let words = format!("bench {flags} --delta --sizes 300K --increments 1000,1G --rounds 1 --json");
        let report = run(&mut place.muster(&words)).json();
        let results = report["results"].as_array().unwrap();
        let sweeps: Vec<_> = results.chunk_by(|a, b| a["op"] == b["op"]).collect();
        assert_eq!(sweeps.len(), 4);
        for sweep in sweeps {
            let increments: Vec<_> = sweep.iter().map(|row| row["increment"].as_u64()).collect();
            assert!(increments.starts_with(&[None, Some(1000)]) && increments.ends_with(&[Some(300 << 10)]));
            assert_eq!(sweep.iter().filter(|row| row["chosen"] == true).count(), 1);
            assert!(sweep.iter().all(|row| row["seconds"].as_f64() >= row["compute_seconds"].as_f64()));
        }
    }
    let out = run(&mut place.muster("bench -n 2 --delta --ops send --sizes 0,8 --rounds 1")).ok();
    assert!(out.contains("no delta") && out.contains("(model) 8 B"), "{out}");
}

#[test]
fn bench_prints_a_table_and_its_method() {
    let out = run(&mut Place::new().muster("bench -n 2 --nodes 2 --ops Reduce-Scatter --sizes 0,1M")).ok();
    assert!(out.starts_with("2 ranks on 2 nodes") && out.contains(" 1 MiB ") && out.contains("Median"), "{out}");
    assert_eq!(out.lines().filter(|line| line.starts_with("reduce_scatter ")).count(), 2);
}

#[test]
fn a_closed_stdout_ends_the_command_quietly() {
    for words in ["plan barrier --nodes 4", "bench -n 3 --nodes 2", "--help"] {
        let place = Place::new();
        let (mut errors, writer) = io::pipe().unwrap();
        let child = place.muster(words).stdout(io::pipe().unwrap().1).stderr(writer).spawn().unwrap();
        let mut job = Running { child, logs: tempfile::tempdir().unwrap() };
        let code = until("the command to end", || job.child.try_wait().unwrap()).code();
        let mut err = String::new();
        errors.read_to_string(&mut err).unwrap();
        assert_eq!((code, err.as_str()), (Some(0), ""), "{words}");
    }
}

#[test]
fn check_shows_what_flags_variables_and_the_file_come_to_and_starts_nothing() {
    let place = Place::new();
    run(&mut place.muster("keygen tmp/key")).ok();
    // As Kubernetes mounts a Secret.
    std::os::unix::fs::symlink("key", place.path("tmp/link")).unwrap();
    let file =
        "\u{feff}key-file = 'link'\r\nlisten = '127.0.0.1'\r\nthreads = 2\r\nmax-ranks = 2\r\nmax-groups = 2\r\n";
    fs::write(place.path("tmp/config"), file).unwrap();
    let check = |variables: &[(&str, &str)]| {
        let mut command = place.muster("daemon --check --threads 4");
        run(command.env("MUSTER_CONFIG", "tmp/config").envs(variables.iter().copied()))
    };
    let shown = check(&[("MUSTER_THREADS", "3"), ("MUSTER_MAX_RANKS", "3"), ("MUSTER_MAX_GROUPS", "")]).ok();
    let rows: Vec<String> = shown.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for row in ["threads 4", "max-ranks 3", "max-groups 2", "key-file tmp/link", "advertise 127.0.0.1:7411"] {
        assert!(rows.iter().any(|shown| shown == row), "{shown}");
    }
    let help = run(&mut place.muster("daemon -h")).ok();
    let flags = help.lines().filter_map(|line| line.strip_prefix("      --")?.split([' ', '[']).next());
    let unshown: Vec<_> = flags.filter(|flag| !rows.iter().any(|row| row.starts_with(flag))).collect();
    assert_eq!(unshown, ["check", "take-over", "detach"]);
    assert!(!place.path("socket").exists());

    check(&[("MUSTER_DRAIN_TIMEOUT", "soon")]).fails(1, "invalid MUSTER_DRAIN_TIMEOUT");
    check(&[("MUSTER_CONFIG", "/dev/zero")]).fails(1, "longer than the 1024 KiB");
    fs::set_permissions(place.path("tmp/key"), fs::Permissions::from_mode(0o644)).unwrap();
    check(&[]).fails(1, "chmod 600");
}

#[test]
fn the_manual_has_a_page_for_each_subcommand_and_completions_that_bash_can_use() {
    let place = Place::new();
    run(&mut place.muster("manual share")).ok();
    let read = |name: &str| fs::read_to_string(place.path("share").join(name)).unwrap();
    assert!(read("man/man1/muster.1").contains(r"muster\-doctor(1)"));
    assert!(read("man/man1/muster-daemon.1").contains(r"\-\-drain\-timeout"));
    assert_eq!(run(&mut place.muster("completions zsh")).ok().trim(), read("zsh/vendor-completions/_muster").trim());
    let complete = "source share/bash-completion/completions/muster; COMP_WORDS=(muster daemon --dr) COMP_CWORD=2
                    _muster muster --dr daemon; echo $COMPREPLY";
    assert_eq!(run(place.program("bash").args(["-c", complete])).ok(), "--drain-timeout\n");
    run(&mut place.muster("manual /dev/null")).fails(1, "cannot write under /dev/null");
}

#[test]
fn the_reference_page_is_what_the_command_generates() {
    let generated = Place::new().muster("manual --markdown").output().unwrap().stdout;
    assert!(
        generated == include_bytes!("../../../docs/reference/commands.md"),
        "the page is stale: run `cargo run -- manual --markdown >docs/reference/commands.md`"
    );
}
