//! The daemon that one rank on each host starts for its job.
//!
//! Its stdin and stdout lead to that rank. It reads a line with the job's key, which is empty for a job on one host, and
//! answers with its socket. It stops once stdin has ended and no rank is left.

use std::{
    fs::{File, Permissions},
    io::{self, Write},
    net::{SocketAddr, ToSocketAddrs, UdpSocket},
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use muster_server::{Daemon, Settings};
use rustix::{
    fs::{MemfdFlags, memfd_create},
    thread::{CpuSet, sched_setaffinity},
};
use tracing_subscriber::filter::LevelFilter;

use crate::{
    daemon::raise_file_limit,
    output, private,
    signals::{FORWARDED, Signals},
};

/// The longest pause between two looks for the end of the job.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(super) fn main() -> Result<()> {
    // What is meant for the ranks must not stop their daemon before them.
    Signals::block(FORWARDED);
    leave_rank()?;
    output::start_logs(LevelFilter::WARN, Default::default())?;
    raise_file_limit();

    let mut key = String::new();
    io::stdin().read_line(&mut key)?;
    let folder = private::folder()?;
    let socket = private::host_socket(folder.path());
    let mut settings = Settings::default();
    settings.socket = Some(socket.clone());
    let file = settings.file(None);
    let mut settings = settings.layered(file.as_deref())?;
    // It never reaches a disk.
    let mut key_file = File::from(memfd_create("key", MemfdFlags::CLOEXEC)?);
    if key.trim().is_empty() {
        (settings.key_file, settings.listen, settings.advertise) = Default::default();
    } else {
        key_file.set_permissions(Permissions::from_mode(0o600))?;
        key_file.write_all(key.as_bytes())?;
        settings.key_file = Some(format!("/proc/self/fd/{}", key_file.as_raw_fd()).into());
        if settings.listen.is_empty() {
            settings.listen.push(own_address().to_string());
        }
    }
    let daemon = Daemon::start(settings.into_config()?)?;
    output::print(socket.display())?;

    // An error too means that the rank has gone.
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    let mut pause = Duration::from_millis(1);
    while daemon.is_running() && daemon.probe(Duration::from_secs(1)).is_none_or(|reply| reply.jobs > 0) {
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    Ok(())
}

/// Gives up what it has inherited: the descriptors by whose end a launcher knows the rank's, the process group that it
/// kills, and the rank's core.
fn leave_rank() -> Result<()> {
    // SAFETY: this process has opened nothing yet, so no object owns any of these.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    rustix::process::setsid().context("cannot start a session")?;
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    // The kernel keeps it to the job's share of the host. If it refuses, the daemon is only slower.
    let _ = sched_setaffinity(None, &all);
    Ok(())
}

/// A free port. A host may have many networks, and the one that its name is on is known to join the hosts.
fn own_address() -> SocketAddr {
    let named = (&*rustix::system::uname().nodename().to_string_lossy(), 0).to_socket_addrs();
    let is_usable = |address: &SocketAddr| !address.ip().is_loopback() && UdpSocket::bind(address).is_ok();
    let is_local_to_link =
        |address: &SocketAddr| matches!(address, SocketAddr::V6(v6) if v6.ip().is_unicast_link_local());
    let usable = named.into_iter().flatten().filter(|address| is_usable(address) && !is_local_to_link(address));
    usable.min_by_key(SocketAddr::is_ipv6).unwrap_or(([0, 0, 0, 0], 0).into())
}
