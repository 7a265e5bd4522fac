//! What real daemons show of their jobs, and what they refuse. The ranks are threads of the test.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    os::unix::{fs::PermissionsExt, net::UnixStream, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use muster::{Error, ErrorKind, Group, Options, Reduction, Way};
use muster_api::v1::{self, muster_client::MusterClient};
use rustix::{
    net::{self, AddressFamily, SocketAddrUnix, SocketType},
    process::{self, Pid, Resource, Rlimit, Signal},
};
use serde_json::{Value, json};
use tempfile::TempDir;

const MUSTER: &str = env!("CARGO_BIN_EXE_muster");
/// Also every rank's deadline, so that no call outlasts it.
const WATCHDOG: Duration = Duration::from_secs(60);
/// It would clear a terminal, forge a line of the log, and end a label.
const NAME: &str = "a\x1b[2J\n\"b\"} 1";

#[track_caller]
fn until<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WATCHDOG;
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
fn assert_limit<T>(outcome: Result<T, Error>, words: &str) {
    let error = outcome.err().expect("it was not refused");
    assert!(error.kind() == ErrorKind::Limit && error.to_string().contains(words), "{error:?}");
}

#[track_caller]
fn assert_works(ranks: &[Group]) {
    let requests: Vec<_> = ranks.iter().map(|rank| rank.iallreduce(vec![1_u32], Reduction::Sum).unwrap()).collect();
    requests.into_iter().for_each(|request| assert_eq!(request.wait().unwrap(), [ranks.len() as u32]));
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Cluster {
    daemons: Vec<Process>,
    folder: TempDir,
}

impl Cluster {
    /// One daemon for each set of flags.
    fn start(flags: &[&str]) -> Cluster {
        let mut cluster = Cluster { daemons: Vec::new(), folder: tempfile::tempdir_in("/tmp").unwrap() };
        muster_server::Key::create_file(cluster.path("key")).unwrap();
        for (node, flags) in flags.iter().enumerate() {
            let mut command = Command::new(MUSTER);
            command.current_dir(cluster.path("")).env_clear().arg("daemon").arg("--socket").arg(cluster.socket(node));
            command.args(format!("--key-file key --listen 127.0.0.1:0 {flags}").split_whitespace());
            command.stderr(File::create(cluster.path(&format!("{node}.log"))).unwrap());
            cluster.daemons.push(Process(command.spawn().unwrap()));
            until("the socket", || cluster.socket(node).exists().then_some(()));
        }
        cluster
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn socket(&self, node: usize) -> PathBuf {
        self.path(&format!("{node}.sock"))
    }

    fn pid(&self, node: usize) -> Pid {
        Pid::from_child(&self.daemons[node].0)
    }

    fn log(&self, node: usize) -> String {
        fs::read_to_string(self.path(&format!("{node}.log"))).unwrap()
    }

    /// The entries with this message in a JSON log.
    fn logged(&self, node: usize, message: &str) -> Vec<Value> {
        let log = self.log(node);
        let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole.map(|line| serde_json::from_str::<Value>(line).unwrap()).filter(|it| it["message"] == message).collect()
    }

    fn options(&self, job: &str, node: usize, rank: usize, size: usize) -> Options {
        let mut options = Options::new(job, rank, size).unwrap();
        (options.socket, options.timeout, options.way) = (self.socket(node), Some(WATCHDOG), Way::Rings);
        options.rendezvous = None;
        options
    }

    /// Joins a rank on each of `nodes`, with the last daemon as the rendezvous.
    fn join_by(&self, way: Way, job: &str, nodes: &[usize]) -> Vec<Group> {
        let rendezvous = muster::daemon_status(&self.socket(self.daemons.len() - 1)).unwrap().address;
        let join = |(rank, &node)| {
            let mut options = self.options(job, node, rank, nodes.len());
            (options.rendezvous, options.way) = (Some(rendezvous.clone()), way);
            thread::spawn(move || options.join().unwrap())
        };
        let joining: Vec<_> = nodes.iter().enumerate().map(join).collect();
        joining.into_iter().map(|rank| rank.join().unwrap()).collect()
    }

    fn join(&self, job: &str, nodes: &[usize]) -> Vec<Group> {
        self.join_by(Way::Rings, job, nodes)
    }

    fn status_command(&self, node: usize, flags: &[&str]) -> Command {
        let mut command = Command::new(MUSTER);
        command.args(["status", "--socket"]).arg(self.socket(node)).args(flags);
        command
    }

    fn text(&self, node: usize) -> String {
        printed(&mut self.status_command(node, &[]))
    }

    fn status(&self, node: usize) -> Value {
        serde_json::from_str(&printed(&mut self.status_command(node, &["--json"]))).unwrap()
    }

    /// Waits until there is something at a JSON pointer in the status.
    #[track_caller]
    fn shown(&self, node: usize, pointer: &str) -> Value {
        until(pointer, || self.status(node).pointer(pointer).filter(|value| !value.is_null()).cloned())
    }

    fn get(&self, node: usize, path: &str) -> String {
        let address = self.logged(node, "serving metrics")[0]["address"].as_str().unwrap().to_owned();
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        stream.set_read_timeout(Some(WATCHDOG)).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes()).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply
    }

    #[track_caller]
    fn await_metric(&self, node: usize, line: &str) {
        until(line, || self.get(node, "/metrics").lines().any(|found| found == line).then_some(()));
    }
}

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_node_shows_who_is_awaited_and_who_is_usually_late() {
    for nodes in [[0, 1, 2, 2], [0; 4]] {
        let cluster = Cluster::start(&["--threads 2"; 3][..=nodes[3]]);
        let world = cluster.join(NAME, &nodes);
        assert_works(&world);
        // Rank 3 has no part in this group, and rank 2 has not even formed it.
        let form = |rank: &Group| rank.subgroup(&[2, 1, 0]).unwrap();
        let early = [form(&world[0]), form(&world[1])];
        let waiting = early.map(|group| thread::spawn(move || group.barrier().unwrap()));
        for node in 0..=nodes[3] {
            let job = until("rank 2 alone to be late", || {
                let job = cluster.status(node)["jobs"][0].clone();
                let late: Vec<_> = job["late"].as_array()?.iter().map(|late| &late["rank"]).collect();
                (late == [2] && job["pending"][0]["absent"] == json!([2])).then_some(job)
            });
            let [operation] = &job["pending"].as_array().unwrap()[..] else { panic!("{job}") };
            assert_eq!(
                [&job["name"], &operation["op"], &operation["sequence"]],
                [&json!(NAME), &json!("barrier"), &json!(0)]
            );
            assert!(operation["waited_seconds"].as_f64().unwrap() > 0.5, "{job}");
        }
        let text = cluster.text(nodes[2]);
        assert!(text.contains("barrier #0") && text.contains("usually late") && !text.contains('\x1b'), "{text}");
        form(&world[2]).barrier().unwrap();
        waiting.into_iter().for_each(|rank| rank.join().unwrap());

        let receive = world[0].irecv(vec![0_u8], Some(3), None).unwrap();
        let operation = cluster.shown(nodes[3], "/jobs/0/pending/0");
        assert_eq!(
            [&operation["op"], &operation["rank"], &operation["absent"]],
            [&json!("recv"), &json!(0), &json!([3])]
        );
        world[3].send(&[7_u8], 0, 0).unwrap();
        assert_eq!(receive.wait().unwrap(), [7]);
    }
}

#[test]
fn a_node_that_does_not_answer_is_named_and_one_that_is_lost_is_logged() {
    let mut cluster = Cluster::start(&["--failure-timeout 1h --log-format json"; 2]);
    let world = cluster.join("job", &[0, 1]);
    let barrier = world[0].ibarrier().unwrap();
    process::kill_process(cluster.pid(1), Signal::STOP).unwrap();
    assert_eq!(cluster.shown(0, "/jobs/0/silent/0/ranks"), json!([1]));
    assert_eq!(cluster.shown(0, "/jobs/0/pending/0/absent"), json!([]));

    cluster.daemons.pop();
    assert_eq!(barrier.wait().unwrap_err().error.kind(), ErrorKind::RankFailed);
    assert_eq!(cluster.shown(0, "/jobs/0/failure/ranks"), json!([1]));
    assert_eq!(["job lost a node", "job met a failure"].map(|message| cluster.logged(0, message).len()), [1, 1]);
}

#[test]
fn a_failed_job_is_shown_on_every_node_after_its_end_and_a_finished_one_is_not() {
    for nodes in [[0, 1], [0, 0]] {
        let cluster = Cluster::start(&["", ""][..=nodes[1]]);
        for (job, fails) in [("finished", false), (NAME, true)] {
            let mut world = cluster.join(job, &nodes);
            assert_works(&world);
            world[1].broadcast(&mut [5_i16; 3], 1).unwrap();
            world.pop().unwrap().leave().unwrap();
            world[0].broadcast(&mut [0_i16; 3], 1).unwrap();
            if fails {
                assert_eq!(world[0].barrier().unwrap_err().kind(), ErrorKind::RankFailed);
            }
        }
        for node in 0..=nodes[1] {
            let failed = until("both jobs to end", || {
                let status = cluster.status(node);
                (cluster.log(node).matches("job ended").count() == 2 && status["failed"][0].is_object())
                    .then_some(status)
            });
            let [job] = &failed["failed"].as_array().unwrap()[..] else { panic!("{failed}") };
            let failure = &job["failure"];
            assert_eq!(
                [&job["name"], &failure["kind"], &failure["ranks"]],
                [&json!(NAME), &json!("rank_failed"), &json!([1])]
            );
            assert_eq!(failure["last"][1]["signature"], "broadcast of 3 x i16 with root 1");

            let (text, log) = (cluster.text(node), cluster.log(node));
            assert!(text.contains("#0 allreduce of 1 x u32 (sum)") && text.contains("rank 1 left"), "{text}");
            assert!(!text.contains('\x1b') && !log.contains('\x1b'), "{text}{log}");
            assert!(log.lines().all(|line| line.contains(" INFO ") || line.contains(" WARN ")), "{log}");
            assert_eq!(["job started", " WARN "].map(|words| log.matches(words).count()), [2, 1], "{log}");
        }
    }
}

#[test]
fn another_user_sees_neither_a_running_job_nor_a_failed_one() {
    if !process::geteuid().is_root() {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "this test needs root");
        return eprintln!("skipped: it needs root");
    }
    let cluster = Cluster::start(&[""]);
    let _running = cluster.join("running", &[0]);
    let aborted = cluster.join("aborted", &[0]).remove(0);
    aborted.abort().unwrap();
    drop(aborted);
    assert_eq!([cluster.shown(0, "/failed/0/name"), cluster.shown(0, "/jobs/0/name")], ["aborted", "running"]);

    // Another process makes the copy: a fork by a test's thread would keep it open for writing.
    fs::set_permissions(cluster.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    printed(Command::new("install").arg(MUSTER).arg(cluster.path("muster")));
    let mut status = Command::new(cluster.path("muster"));
    status.uid(65534).args(cluster.status_command(0, &["--json"]).get_args());
    let status: Value = serde_json::from_str(&printed(&mut status)).unwrap();
    assert_eq!([&status["jobs"], &status["failed"]], [&json!([]); 2]);
}

#[test]
fn watching_prints_a_line_of_json_each_time() {
    let cluster = Cluster::start(&[""]);
    let mut watch = Process(cluster.status_command(0, &["--watch", "--json"]).stdout(Stdio::piped()).spawn().unwrap());
    let lines = BufReader::new(watch.0.stdout.take().unwrap()).lines();
    let mut statuses = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    assert_eq!(statuses.next().unwrap()["jobs"], json!([]));
    let _job = cluster.join(NAME, &[0]);
    until("the job", || (statuses.next().unwrap()["jobs"][0]["name"] == NAME).then_some(()));
    drop(statuses);
    assert!(until("it to notice the closed pipe", || watch.0.try_wait().unwrap()).success());
}

#[test]
fn metrics_follow_a_job_without_naming_it() {
    let cluster = Cluster::start(&["--metrics 127.0.0.1:0 --log-format json"; 2]);
    let world = cluster.join(NAME, &[0, 0, 1]);
    let alone = world[0].subgroup(&[0]).unwrap();
    (0..300).for_each(|_| alone.barrier().unwrap());
    assert_works(&world);
    let early = world[2].ibroadcast(vec![1_u8; 1 << 20], 2).unwrap();
    for line in [
        "muster_jobs 1",
        "muster_ranks 2",
        "muster_groups 2",
        "muster_boards 1",
        "muster_pending_operations 1",
        "muster_board_operations_total 300",
        "muster_operations_total{kind=\"allreduce\"} 2",
        "muster_failures_total{kind=\"aborted\"} 0",
    ] {
        cluster.await_metric(0, line);
    }
    until("the early data", || {
        let text = cluster.get(0, "/metrics");
        let value = |name| text.lines().find(|line| line.starts_with(name))?.rsplit(' ').next()?.parse::<u64>().ok();
        assert!(!text.contains("2J"), "{text}");
        (value("muster_early_bytes")? >= 1 << 20 && value("muster_link_received_bytes_total{")? >= 1 << 20)
            .then_some(())
    });
    until("the link's figures", || {
        let text = cluster.get(0, "/metrics");
        let names = ["rate_bytes_per_second", "busy_ratio", "round_trip_seconds", "retransmissions_total"];
        names.iter().all(|name| text.contains(&format!("muster_link_{name}{{peer="))).then_some(())
    });
    early.wait().unwrap();
    alone.abort().unwrap();
    drop((alone, world));
    for line in ["jobs 0", "ranks 0", "boards 0", "early_bytes 0", "failures_total{kind=\"aborted\"} 1"] {
        cluster.await_metric(0, &format!("muster_{line}"));
    }
    assert!(cluster.get(0, "/").starts_with("HTTP/1.1 404"));
    let ended = until("the log", || cluster.logged(0, "job ended").pop());
    assert_eq!([&ended["job"], &ended["failed"]], [&json!(NAME), &json!(true)]);
}

#[test]
fn ranks_that_are_still_joining_count_against_the_limit() {
    let cluster = Cluster::start(&["--max-ranks 2"]);
    let (running, first) = (cluster.join("running", &[0]), cluster.options("pair", 0, 0, 2));
    let first = thread::spawn(move || first.join());
    cluster.shown(0, "/jobs/1");
    assert_limit(cluster.options("pair", 0, 1, 2).join(), "max-ranks is 2");
    assert_limit(first.join().unwrap(), "rank 1 was refused: too many ranks on this node");
    assert_works(&running);
    drop(running);
    until("the places to be free", || cluster.status(0)["jobs"].get(0).is_none().then_some(()));
    assert_works(&cluster.join("pair", &[0, 0]));
}

#[test]
fn a_group_past_a_limit_fails_on_all_its_ranks_and_spares_the_others() {
    for (flags, nodes, setting) in [
        ("--max-groups 2", [0, 1], "max-groups is 2"),
        ("--max-groups 2", [0, 0], "max-groups is 2"),
        ("--max-boards 2", [0, 0], "max-boards is 2"),
    ] {
        let cluster = Cluster::start(&[&format!("{flags} --threads 2"), "--threads 2"]);
        let world = cluster.join("job", &nodes);
        let duplicate = || world.iter().map(|rank| rank.duplicate().unwrap()).collect::<Vec<_>>();
        let allowed = duplicate();
        assert_works(&allowed);
        for refused in duplicate() {
            assert_limit(refused.barrier(), setting);
            assert_limit(refused.ibarrier().and_then(|request| request.wait()).map_err(Error::from), setting);
            assert_limit(refused.recv(&mut [0_u8], None, None), setting);
        }
        assert_works(&world);
        allowed.into_iter().for_each(|group| group.close().unwrap());
        // A board goes a moment after the answer to its last member.
        cluster.status(0);
        assert_works(&duplicate());
    }
}

#[test]
fn a_grpc_rank_hears_at_once_of_a_refused_group_and_its_peer_does_not_wait() {
    let cluster = Cluster::start(&["--max-groups 1", ""]);
    let world = cluster.join_by(Way::GrpcInline, "job", &[0, 1]);
    assert_limit(world[0].duplicate(), "max-groups");
    assert_limit(world[1].duplicate().unwrap().barrier(), "max-groups");
    assert_works(&world);
}

#[test]
fn a_collective_past_the_limit_in_flight_fails_its_group_and_pairs_with_nothing() {
    for nodes in [[0, 1], [0, 0]] {
        let cluster = Cluster::start(&["--max-in-flight 2048"; 2]);
        let world = cluster.join("job", &nodes);
        let post = |rank: usize, value: u32| world[rank].iallreduce(vec![value], Reduction::Sum);
        let sum = |rank, value| post(rank, value).and_then(|request| request.wait()).map_err(Error::from);
        let accepted: Vec<_> = (0..2048).map(|value| post(0, value).unwrap()).collect();
        assert_limit(sum(0, 2048), "max-in-flight is 2048");
        let answers: Vec<_> = (0..2048).map(|value| post(1, value).unwrap()).collect();
        for requests in [accepted, answers] {
            (0..).zip(requests).for_each(|(value, request)| assert_eq!(request.wait().unwrap(), [2 * value]));
        }
        assert_limit(sum(0, 2049), "max-in-flight");
        assert_limit(sum(1, 2048), "max-in-flight");
    }
}

#[test]
fn an_arena_past_the_limit_is_refused() {
    let cluster = Cluster::start(&["--max-arena 64M"]);
    let world = cluster.join("job", &[0]);
    assert_limit(world[0].alloc::<u8>(65 << 20), "max-arena");
    let _allowed = world[0].alloc::<u8>(32 << 20).unwrap();
    assert_works(&world);
}

fn allow_files(cluster: &Cluster, most: u64) {
    let limit = Rlimit { current: Some(most), maximum: Some(most) };
    process::prlimit(Some(cluster.pid(0)), Resource::Nofile, limit).unwrap();
}

#[test]
fn the_peer_of_a_rank_that_is_refused_a_descriptor_hears_why() {
    let cluster = Cluster::start(&[""; 2]);
    let is_open = |fd| fs::read_link(format!("/proc/{}/fd/{fd}", cluster.pid(0).as_raw_pid())).is_ok();
    let first_free = (0..).find(|&fd| !is_open(fd)).unwrap();
    // The upper half is the reserve, so every free descriptor lies in it, even if two are closed meanwhile.
    allow_files(&cluster, 2 * (first_free - 2));
    for (rank, words) in [(0, "open files"), (1, "rank 0 was refused")] {
        let mut options = cluster.options("pair", rank, rank, 2);
        options.rendezvous = Some(muster::daemon_status(&cluster.socket(1)).unwrap().address);
        assert_limit(options.join(), words);
    }
}

#[test]
fn short_of_descriptors_it_refuses_newcomers_and_still_opens_links_and_boards() {
    let cluster = Cluster::start(&[""; 3]);
    allow_files(&cluster, 128);
    // The rendezvous is node 2, so nothing links nodes 0 and 1 yet.
    let world = cluster.join("running", &[0, 0, 1]);
    let join = |number: usize| cluster.options(&format!("newcomer {number}"), 0, 0, 1).join();
    let mut newcomers: Vec<_> = (0..30).map(join).collect();
    assert!(newcomers[0].is_ok());
    assert_limit(newcomers.pop().unwrap(), "limit of 128 open files");
    newcomers.iter().filter(|outcome| outcome.is_err()).for_each(|outcome| assert_limit(outcome.clone(), "open files"));
    let idle: Vec<_> = (0..100).map(|_| UnixStream::connect(cluster.socket(0)).unwrap()).collect();

    assert_works(&world);
    assert_works(&[world[0].subgroup(&[0, 1]).unwrap(), world[1].subgroup(&[0, 1]).unwrap()]);
    drop((idle, newcomers));
    assert_works(&[until("room for a newcomer", || join(30).ok())]);
}

#[tokio::test]
async fn another_version_of_the_protocol_or_the_rings_is_refused() {
    let cluster = Cluster::start(&[""]);
    let mut client = MusterClient::connect(format!("unix://{}", cluster.socket(0).display())).await.unwrap();
    let request =
        |protocol_version| v1::JoinRequest { job: "job".into(), size: 1, protocol_version, ..Default::default() };
    let error = Error::from(client.join(request(Some(999))).await.unwrap_err());
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("protocol version 999"), "{error:?}");

    let mut unversioned = client.join(request(None)).await.unwrap().into_inner();
    let session = unversioned.message().await.unwrap().unwrap().session;
    let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    net::sockopt::set_socket_timeout(&socket, net::sockopt::Timeout::Recv, Some(WATCHDOG)).unwrap();
    net::connect(&socket, &SocketAddrUnix::new(muster_shm::socket::shm_path(&cluster.socket(0))).unwrap()).unwrap();
    let request = Some(v1::shm_request::Request::Attach(v1::Attach { session, rings_version: 999 }));
    muster_shm::socket::send(&socket, &v1::ShmRequest { request }, &[]).unwrap();
    let error = Error::from(muster_shm::socket::receive::<v1::ShmReply>(&socket).unwrap().0.error.unwrap());
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("rings of version 999"), "{error:?}");
}
