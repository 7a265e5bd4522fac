//! A socket that a rank may hold too.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::Arc,
    thread,
};

use rustix::net::sockopt;

/// A rank can set `SO_LINGER` at any time, and the last to close the socket then waits. So a thread of its own does.
pub(super) struct SharedSocket(Option<OwnedFd>);

impl SharedSocket {
    pub(super) fn new(socket: impl Into<OwnedFd>) -> Arc<SharedSocket> {
        Arc::new(SharedSocket(Some(socket.into())))
    }
}

impl AsFd for SharedSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("it is there until it is dropped").as_fd()
    }
}

impl AsRawFd for SharedSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for SharedSocket {
    fn drop(&mut self) {
        // Neither fails in a way that leaves more to do: without a thread, the socket is closed here.
        let _ = sockopt::set_socket_linger(&*self, None);
        let socket = self.0.take();
        let _ = thread::Builder::new().name("muster-close".into()).stack_size(64 << 10).spawn(|| drop(socket));
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{self, Write},
        net::{TcpListener, TcpStream},
        time::Duration,
    };

    use super::*;

    #[test]
    fn one_that_lingers_with_unsent_bytes_holds_nobody_up_and_still_delivers_them() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        near.set_nonblocking(true).unwrap();
        let written: usize = std::iter::from_fn(|| near.write(&[0; 1 << 16]).ok()).sum();
        sockopt::set_socket_linger(&near, Some(Duration::from_secs(300))).unwrap();
        let before = std::time::Instant::now();
        drop(SharedSocket::new(near));
        assert!(before.elapsed() < Duration::from_secs(200));
        assert_eq!(io::copy(&mut listener.accept().unwrap().0, &mut io::sink()).unwrap(), written as u64);
    }
}
