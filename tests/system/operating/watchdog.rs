//! What a daemon tells systemd, whose socket the test holds.

use std::{
    fs,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    process, ptr,
};

use rustix::process::Signal;

use crate::harness::{Cluster, WATCHDOG, skip};

/// Keeps one thread of a child process stopped, as a debugger would, until dropped.
struct Stuck(libc::pid_t);

impl Stuck {
    fn new(process: u32, name: &str) -> Option<Stuck> {
        let mut threads = fs::read_dir(format!("/proc/{process}/task")).unwrap().map(|entry| entry.unwrap().path());
        let thread = threads.find(|path| fs::read_to_string(path.join("comm")).is_ok_and(|comm| comm.trim() == name));
        let id: libc::pid_t = thread.unwrap().file_name().unwrap().to_str().unwrap().parse().unwrap();
        // SAFETY: none of these calls is given memory to read or write.
        let stopped = unsafe {
            libc::ptrace(libc::PTRACE_SEIZE, id, 0_usize, 0_usize) == 0
                && libc::ptrace(libc::PTRACE_INTERRUPT, id, 0_usize, 0_usize) == 0
                && libc::waitpid(id, ptr::null_mut(), libc::__WALL) == id
        };
        stopped.then_some(Stuck(id))
    }
}

impl Drop for Stuck {
    fn drop(&mut self) {
        // SAFETY: it is given no memory.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0_usize, 0_usize) };
    }
}

#[test]
fn an_abstract_socket_hears_the_service_and_not_a_jobs_own_daemons() {
    let name = format!("muster-test-{}", process::id());
    let manager = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    let mut run = process::Command::new(env!("CARGO_BIN_EXE_muster"));
    assert!(run.args(["run", "-n", "1", "true"]).env("NOTIFY_SOCKET", format!("@{name}")).status().unwrap().success());
    let mut bytes = [0; 256];
    manager.set_nonblocking(true).unwrap();
    assert!(manager.recv(&mut bytes).is_err());

    manager.set_nonblocking(false).unwrap();
    manager.set_read_timeout(Some(WATCHDOG)).unwrap();
    let _cluster = Cluster::by_scripts(None, &[&format!(r#"NOTIFY_SOCKET=@{name} exec "$@""#)]);
    let length = manager.recv(&mut bytes).unwrap();
    assert_eq!(&bytes[..length], b"READY=1\n");
}

#[test]
fn the_watchdog_is_fed_only_while_every_thread_answers() {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let path = folder.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(WATCHDOG)).unwrap();
    let next = || {
        let mut bytes = [0; 256];
        let length = manager.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..length]).into_owned()
    };
    let hear = |words: &str| assert!((0..1000).any(|_| next().contains(words)), "never heard {words:?}");
    let script =
        format!(r#"NOTIFY_SOCKET={} WATCHDOG_USEC=400000 WATCHDOG_PID=$$ exec "$@" --threads 2"#, path.display());
    let cluster = Cluster::by_scripts(None, &[&script]);
    assert_eq!(next(), "READY=1\n");
    hear("WATCHDOG=1\nSTATUS=ready, 0 jobs");

    for thread in ["muster-lane-0", "muster-lane-1", "muster-control"] {
        let Some(_stuck) = Stuck::new(cluster.daemon(0).id(), thread) else { return skip("ptrace is not allowed") };
        assert_eq!(cluster.muster(0, &["probe", "live", "--timeout", "100ms"]).status.code(), Some(3), "{thread}");
        // The socket's queue may hold earlier reports, and one more may be on its way.
        manager.set_nonblocking(true).unwrap();
        while manager.recv(&mut [0; 256]).is_ok() {}
        manager.set_nonblocking(false).unwrap();
        next();
        assert_eq!([next(), next()], ["STATUS=a thread does not answer\n"; 2], "{thread}");
    }
    hear("WATCHDOG=1");

    let mut running = cluster.job(&[0]).start(|world| {
        world.reach("ready");
        world.notes.hear("go");
    });
    running.follow("ready", [0]);
    cluster.signal(0, Signal::TERM);
    for words in ["STOPPING=1", "EXTEND_TIMEOUT_USEC=4294967295", "WATCHDOG=1\nSTATUS=draining, 1 job"] {
        hear(words);
    }
    running.notes.tell("go");
    running.finish();
}
