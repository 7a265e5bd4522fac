//! The files behind a piece of shared memory, and the one descriptor that stands for them.
//!
//! That is one memfd, unless the maker's `ulimit -f` is too low for it. Then there are several, which wait as a
//! message in a Unix socket. Whoever has the socket peeks at that message, and so gets the files and leaves them there.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use muster_api::{Error, ErrorKind, Result};
use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, SocketFlags, SocketType, sockopt,
    },
    param::page_size,
    process::{Resource, getrlimit},
};

/// Only tmpfs always has a page to give: a hugetlbfs memfd can answer a touch with SIGBUS.
const TMPFS_MAGIC: u64 = 0x0102_1994;
/// The most descriptors that Linux passes in one message.
const MOST_FILES: usize = 253;

/// Memfds that cannot shrink, with their sizes. All but the last hold whole pages.
#[derive(Debug)]
pub struct Memfds(Vec<(OwnedFd, u64)>);

impl Memfds {
    pub(crate) fn create(name: &str, len: u64) -> Result<Memfds> {
        // Passing the limit would kill the process with SIGXFSZ.
        Memfds::create_in_parts(name, len, getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX))
    }

    pub(crate) fn create_in_parts(name: &str, len: u64, limit: u64) -> Result<Memfds> {
        let part = limit - limit % page_size() as u64;
        if len > part.saturating_mul(MOST_FILES as u64) {
            let message = format!("{len} bytes of shared memory are more than {MOST_FILES} times the `ulimit -f`");
            return Err(Error::new(ErrorKind::Limit, format!("{message} of {limit} bytes")));
        }
        let make = |offset: u64| {
            let (fd, size) = (fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?, len - offset);
            fs::ftruncate(&fd, size.min(part))?;
            fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW).map(|()| (fd, size.min(part)))
        };
        let files: Result<_, _> = (0..len).step_by(part.max(1) as usize).map(make).collect();
        files.map(Memfds).map_err(|cause| Error::system("create shared memory", cause))
    }

    /// Adds `seals` to the files, and gives the descriptor by which others open them.
    pub(crate) fn into_descriptor(mut self, seals: SealFlags) -> Result<OwnedFd> {
        let mut share = || {
            if !seals.is_empty() {
                self.0.iter().try_for_each(|(file, _)| fs::fcntl_add_seals(file, seals))?;
            }
            if self.0.len() == 1 { Ok(self.0.remove(0).0) } else { bundle(self.iter().map(|(file, _)| file)) }
        };
        share().map_err(|cause| Error::system("create shared memory", cause))
    }

    /// Checks what another process has made.
    pub fn open(fd: &impl AsFd) -> Result<Memfds> {
        let files = match sockopt::socket_domain(fd) {
            Ok(AddressFamily::UNIX) => unbundle(fd),
            _ => fd.as_fd().try_clone_to_owned().map(|file| vec![file]),
        };
        let measure = |file: OwnedFd| {
            let sealed = fs::fcntl_get_seals(&file).ok()?.contains(SealFlags::SHRINK);
            let ordinary = sealed && fs::fstatfs(&file).ok()?.f_type as u64 == TMPFS_MAGIC;
            let size = fs::fstat(&file).ok().filter(|_| ordinary)?.st_size as u64;
            Some((file, size)).filter(|_| (1..1 << 48).contains(&size))
        };
        let files = files.map_err(|cause| Error::system("open shared memory", cause))?;
        let files: Vec<_> = files.into_iter().map(measure).collect::<Option<_>>().unwrap_or_default();
        match files.split_last() {
            Some((_, full)) if full.iter().all(|(_, size)| size % page_size() as u64 == 0) => Ok(Memfds(files)),
            _ => Err(Error::invalid("shared memory", "it must be a memfd of ordinary pages with F_SEAL_SHRINK")),
        }
    }

    /// The bytes in all the files.
    pub fn size(&self) -> u64 {
        self.0.iter().map(|(_, size)| size).sum()
    }

    /// How many files there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Each file, with the offset at which it starts.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (BorrowedFd<'_>, u64)> {
        self.0.iter().scan(0, |end, (file, size)| Some((file.as_fd(), std::mem::replace(end, *end + size))))
    }
}

fn bundle<'a>(files: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<OwnedFd> {
    let (sender, holder) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let files: Vec<_> = files.collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(&sender, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)?;
    Ok(holder)
}

fn unbundle(holder: impl AsFd) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let message = net::recvmsg(holder, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, flags)?;
    let rights = |part| if let RecvAncillaryMessage::ScmRights(rights) = part { Some(rights) } else { None };
    let files = ancillary.drain().filter_map(rights).flatten().collect();
    if message.flags.contains(ReturnFlags::CTRUNC) { Err(rustix::io::Errno::MFILE.into()) } else { Ok(files) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_memfd_that_could_shrink_is_refused_alone_and_among_others() {
        let loose = fs::memfd_create("loose", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&loose, 1 << 16).unwrap();
        let sealed = Memfds::create("sealed", 1 << 16).unwrap().into_descriptor(SealFlags::empty()).unwrap();
        for fd in [bundle([sealed.as_fd(), loose.as_fd()].into_iter()).unwrap(), loose] {
            assert!(Memfds::open(&fd).unwrap_err().to_string().contains("F_SEAL_SHRINK"));
        }
    }

    #[test]
    fn a_limit_that_no_number_of_files_meets_is_named() {
        assert!(Memfds::create_in_parts("test", 1, 0).unwrap_err().to_string().contains("ulimit -f"));
    }
}
