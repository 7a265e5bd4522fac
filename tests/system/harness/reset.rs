//! Resets the TCP connections of a test's own processes, as a firewall that has lost its table would.

use std::{
    fs, mem,
    net::TcpStream,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::{
    net::{SocketType, sockopt},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

use super::{Process, process::command, skip};

fn borrow(process: u32, number: i32) -> Option<OwnedFd> {
    let process = pidfd_open(Pid::from_raw(process as i32)?, PidfdFlags::empty()).ok()?;
    pidfd_getfd(process, number, PidfdGetfdFlags::empty()).ok()
}

/// Skips the test where a process may not borrow its children's descriptors.
pub fn may_reset_connections() -> bool {
    let mut child = command("sleep").arg("60").spawn().unwrap();
    let is_allowed = borrow(child.id(), 1).is_some();
    child.kill().and_then(|()| child.wait()).unwrap();
    if !is_allowed {
        skip("pidfd_getfd is not allowed here");
    }
    is_allowed
}

impl Process {
    /// What has arrived on them unread is lost too. Returns how many there were.
    pub fn reset_connections(&self) -> usize {
        let names = fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().flatten().map(|entry| entry.file_name());
        let sockets = names.filter_map(|name| borrow(self.id(), name.to_str()?.parse().ok()?));
        let streams =
            sockets.filter(|socket| sockopt::socket_type(socket) == Ok(SocketType::STREAM)).map(TcpStream::from);
        let reset = |stream: &TcpStream| {
            // SAFETY: zeros are an address of no family, and the kernel reads no more than its length.
            unsafe {
                let nowhere: libc::sockaddr = mem::zeroed();
                libc::connect(stream.as_raw_fd(), &raw const nowhere, size_of_val(&nowhere) as libc::socklen_t) == 0
            }
        };
        streams.filter(|stream| stream.peer_addr().is_ok()).filter(reset).count()
    }
}
