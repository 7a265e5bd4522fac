//! Where a daemon's sockets are, and the packets with descriptors that cross the second one.

use std::{
    env,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
};

use prost::Message;
use rustix::{
    io::retry_on_intr,
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
        SendFlags,
    },
    process,
};

use crate::rings::MAX_LANES;

/// The socket of the daemon that serves all of a machine's users.
pub const SYSTEM_PATH: &str = "/run/muster/muster.sock";

/// A doorbell and a broadcast cache for each lane.
const MOST_FDS: usize = 2 * MAX_LANES;

/// The socket of a daemon that this user started.
pub fn user_path() -> PathBuf {
    let folder = match env::var_os("XDG_RUNTIME_DIR").filter(|folder| !folder.is_empty()) {
        Some(runtime) => Path::new(&runtime).join("muster"),
        None => format!("/tmp/muster-{}", process::getuid().as_raw()).into(),
    };
    folder.join("muster.sock")
}

fn named_path() -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os("MUSTER_SOCKET").filter(|path| !path.is_empty())?);
    Some(muster_api::human::parse_path(&path).unwrap_or(path))
}

/// The socket to use when none is named: `MUSTER_SOCKET`, else the system's unless only the user's exists.
pub fn default_path() -> PathBuf {
    match named_path() {
        Some(path) => path,
        None if !Path::new(SYSTEM_PATH).exists() && user_path().exists() => user_path(),
        None => SYSTEM_PATH.into(),
    }
}

/// Connects to the gRPC socket of the daemon at `path`, and checks its [owner](check_owner).
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    let stream = UnixStream::connect(path)?;
    check_owner(path, &stream).map(|()| stream)
}

/// Refuses a connection to either socket of the daemon at `path` if that is this user's default, but another user
/// listens: anybody can make a folder in `/tmp`. Only root can make the system's, and one that is named is trusted.
pub fn check_owner(path: &Path, connection: impl AsFd) -> io::Result<()> {
    if path != user_path() || named_path().is_some_and(|named| named == path) {
        return Ok(());
    }
    let owner = peer_user(connection)?;
    if owner.is_root() || [process::getuid(), process::geteuid()].contains(&owner) {
        return Ok(());
    }
    let reason = format!("it belongs to user {}: set MUSTER_SOCKET to a daemon that you trust", owner.as_raw());
    Err(io::Error::other(reason))
}

/// The user at the other end. rustix cannot report a peer in another PID namespace, whose process id reads as zero.
pub fn peer_user(connection: impl AsFd) -> io::Result<process::Uid> {
    let (mut peer, mut length) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `peer`.
    let status = unsafe {
        libc::getsockopt(
            connection.as_fd().as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut length,
        )
    };
    if status == 0 { Ok(process::Uid::from_raw(peer.uid)) } else { Err(io::Error::last_os_error()) }
}

/// The shared-memory socket beside the gRPC socket at `path`.
pub fn shm_path(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".shm");
    name.into()
}

/// Sends one packet. It starts with the message's length, so that none is empty like the end of the stream.
pub fn send(socket: impl AsFd, message: &impl Message, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        ancillary.push(SendAncillaryMessage::ScmRights(fds));
    }
    let bytes = message.encode_length_delimited_to_vec();
    retry_on_intr(|| net::sendmsg(&socket, &[IoSlice::new(&bytes)], &mut ancillary, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Receives one packet.
pub fn receive<M: Message + Default>(socket: impl AsFd) -> io::Result<(M, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [0; 2048];
    let flags = RecvFlags::CMSG_CLOEXEC;
    let packet = retry_on_intr(|| net::recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, flags))?;
    let mut fds = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    if packet.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok((M::decode_length_delimited(&bytes[..packet.bytes])?, fds))
}
