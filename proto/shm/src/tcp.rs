//! What the kernel knows of a TCP connection, for the daemon and for a rank that has been given one.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    time::Duration,
};

/// Nothing for another kind of socket.
pub fn info(socket: BorrowedFd<'_>) -> Option<libc::tcp_info> {
    // SAFETY: `tcp_info` holds only integers, for which zero is valid.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the descriptor is open while `socket` is borrowed, and the kernel writes at most `length` bytes.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length)
    };
    (status == 0).then_some(info)
}

/// The least round trip that the kernel has seen.
pub fn min_rtt(socket: impl AsFd) -> Option<Duration> {
    // All ones means no sample yet; zero, a kernel that does not fill the field.
    let known = Some(info(socket.as_fd())?.tcpi_min_rtt).filter(|least| !matches!(*least, 0 | u32::MAX));
    known.map(|least| Duration::from_micros(least.into()))
}

/// The bytes that a TCP socket has taken and the other host has not acknowledged; 0 if the kernel does not say.
pub fn undelivered(socket: BorrowedFd<'_>) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open while it is borrowed, and the kernel writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    bytes.max(0) as u64
}
