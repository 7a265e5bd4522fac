//! Where the daemons that serve a single job keep their sockets.

use std::{
    cmp::Reverse,
    env,
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::{process::geteuid, system::uname};
use tempfile::TempDir;

use crate::output;

const PREFIX: &str = "muster-";
/// A socket's path holds 107 bytes, and the folder's and the socket's own names need the rest.
const LONGEST_PARENT: usize = 64;

/// In order of preference. A batch job often inherits a `TMPDIR` that its node lacks.
fn parents() -> impl Iterator<Item = PathBuf> {
    let chosen = path::absolute(env::temp_dir()).ok().filter(|parent| parent.as_os_str().len() <= LONGEST_PARENT);
    chosen.into_iter().chain(["/tmp", "/dev/shm"].map(PathBuf::from))
}

/// A folder for the sockets that no other user can enter.
pub(crate) fn folder() -> Result<TempDir> {
    let make_in = |parent: PathBuf| {
        tempfile::Builder::new().prefix(PREFIX).permissions(Permissions::from_mode(0o700)).tempdir_in(parent).ok()
    };
    parents().find_map(make_in).context("cannot make a folder in TMPDIR, /tmp or /dev/shm")
}

/// The socket of this host's daemon for a job on several hosts, which may share the folder's parent.
pub(crate) fn host_socket(folder: &Path) -> PathBuf {
    let host = uname().nodename().to_string_lossy().into_owned();
    let name: String = host.chars().filter(char::is_ascii_alphanumeric).take(16).collect();
    folder.join(name + ".sock")
}

/// The daemon that a user who names none means: the usual one, unless only a job's own has anything to show.
pub(crate) fn socket_to_show() -> PathBuf {
    let usual = muster::default_socket();
    let has_jobs = |socket: &PathBuf| muster::daemon_status(socket).is_ok_and(|status| !status.jobs.is_empty());
    if env::var_os("MUSTER_SOCKET").is_some_and(|named| !named.is_empty()) {
        return usual;
    }
    let entries = parents().flat_map(fs::read_dir).flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()));
    let own = named.filter_map(|entry| {
        let found = entry.metadata().ok().filter(|found| found.is_dir() && found.uid() == geteuid().as_raw())?;
        Some((Reverse(found.modified().ok()?), entry.path()))
    });
    let mut folders: Vec<_> = own.collect();
    folders.sort();
    folders.dedup();
    let sockets = folders.iter().flat_map(|(_, folder)| [host_socket(folder), folder.join("0.sock")]);
    let mut sockets = sockets.filter(has_jobs);
    let Some(newest) = sockets.next().filter(|_| !has_jobs(&usual)) else { return usual };
    for other in sockets {
        output::complain(format_args!("another job of yours has its own daemon: see --socket {}", other.display()));
    }
    newest
}
