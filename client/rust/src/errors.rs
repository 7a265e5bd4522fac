//! The errors and warnings that several modules give.

use std::io::{self, Write};

use muster_api::{Error, ErrorKind};

pub(crate) fn daemon_lost() -> Error {
    Error::new(ErrorKind::DaemonLost, "this node's daemon has gone, or has dropped this rank")
}

pub(crate) fn has_left() -> Error {
    Error::invalid("group", "this rank has left the job")
}

#[cold]
pub(crate) fn interrupted() -> Error {
    Error::new(ErrorKind::Aborted, "the wait was interrupted, which aborts the group")
}

/// For a wait whose interruption leaves the group as it is.
#[cold]
pub(crate) fn stopped_waiting() -> Error {
    Error::new(ErrorKind::Aborted, "the wait was interrupted")
}

/// In one write, since the ranks share the stream. A closed one is no reason to fail.
pub(crate) fn tell_user(text: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("muster: {text}\n").as_bytes());
}
