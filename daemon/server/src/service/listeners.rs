//! The daemon's two Unix sockets, and their files.

use std::{
    fs::{self, DirBuilder, Permissions},
    io,
    os::{
        fd::OwnedFd,
        unix::{
            fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt},
            net::UnixStream,
        },
    },
    path::{Path, PathBuf},
    time::Duration,
};

use muster_api::{Error, Result};
use muster_shm::socket::{shm_path, user_path};
use socket2::{Domain, SockAddr, Socket, Type};

const BACKLOG: i32 = 4096;
/// A failed `accept` leaves its connection queued, so trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The gRPC socket and the shared-memory socket.
pub(super) type Sockets = [OwnedFd; 2];

pub(crate) struct Listeners {
    path: PathBuf,
    /// Whether to remove the files when dropped, since no other daemon listens at them.
    pub(crate) is_last: bool,
    /// Where the gRPC socket is until the daemon is ready.
    unpublished: Option<PathBuf>,
}

fn listen(path: &Path, kind: Type) -> io::Result<OwnedFd> {
    remove_socket(path)?;
    let socket = Socket::new(Domain::UNIX, kind.nonblocking(), None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    // The folder decides who may connect, and each caller's uid decides what it may see.
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

pub(super) async fn pause_accepting(cause: &io::Error) {
    tracing::warn!("cannot accept ranks for now: {cause}");
    tokio::time::sleep(ACCEPT_PAUSE).await;
}

fn remove_socket(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(file) if file.file_type().is_socket() => fs::remove_file(path),
        Ok(_) => Err(io::Error::other(format!("{} exists and is not a socket", path.display()))),
        Err(_) => Ok(()),
    }
}

fn make_folder(path: &Path) -> io::Result<()> {
    let Some(folder) = path.parent().filter(|folder| !folder.as_os_str().is_empty()) else { return Ok(()) };
    let private = path == user_path();
    DirBuilder::new().recursive(true).mode(if private { 0o700 } else { 0o755 }).create(folder)?;
    if private && fs::metadata(folder)?.uid() != rustix::process::getuid().as_raw() {
        return Err(io::Error::other("its folder belongs to another user"));
    }
    Ok(())
}

impl Listeners {
    pub(crate) fn bind(path: &Path) -> Result<(Listeners, Sockets)> {
        if UnixStream::connect(path).is_ok() {
            return Err(Error::invalid(
                "socket",
                format!("another daemon is serving {}: to replace it, add --take-over", path.display()),
            ));
        }
        let failed = |cause| Error::system(&format!("listen on {}", path.display()), cause);
        make_folder(path).and_then(|()| remove_socket(path)).map_err(failed)?;
        let unpublished = shm_path(path).with_extension("new");
        let listeners = Listeners { path: path.to_owned(), is_last: true, unpublished: Some(unpublished.clone()) };
        let grpc = listen(&unpublished, Type::STREAM).map_err(failed)?;
        let shm = listen(&shm_path(path), Type::SEQPACKET).map_err(failed)?;
        Ok((listeners, [grpc, shm]))
    }

    /// Takes a predecessor's, whose files are in place.
    pub(crate) fn inherit(path: &Path) -> Listeners {
        Listeners { path: path.to_owned(), is_last: false, unpublished: None }
    }

    /// Makes the gRPC socket appear under its name.
    pub(crate) fn publish(&mut self) -> Result<()> {
        if let Some(unpublished) = &self.unpublished {
            fs::rename(unpublished, &self.path).map_err(|cause| Error::system("name the socket", cause))?;
        }
        self.unpublished = None;
        Ok(())
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        if !self.is_last {
            return;
        }
        for path in [self.unpublished.as_ref().unwrap_or(&self.path), &shm_path(&self.path)] {
            // The next daemon replaces a file that stays.
            let _ = remove_socket(path);
        }
    }
}
