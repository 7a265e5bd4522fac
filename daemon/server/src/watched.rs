//! Descriptors that the current runtime watches.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::Arc,
};

use tokio::io::{Interest, unix::AsyncFd};

/// A descriptor whose readability can be awaited.
pub(crate) type Watched = AsyncFd<OwnedFd>;

pub(crate) fn watch(fd: impl Into<OwnedFd>) -> io::Result<Watched> {
    // SAFETY: an `OwnedFd` keeps its descriptor open until it is dropped, and nothing replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(fd.into(), Interest::READABLE) }?)
}

/// The same, for one whose room to write can be awaited.
pub(crate) fn watch_writable<T: AsFd + AsRawFd>(fd: Arc<T>) -> io::Result<AsyncFd<Arc<T>>> {
    // SAFETY: what lends a descriptor keeps it open, and nothing can replace it behind an `Arc`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::WRITABLE) }?)
}

/// Ends when the process of a pidfd does, and never without one. A forked child keeps its parent's
/// sockets open, so their end alone can miss a death.
pub(crate) async fn death(pidfd: Option<&Watched>) {
    match pidfd {
        Some(pidfd) => _ = pidfd.readable().await,
        None => std::future::pending().await,
    }
}
