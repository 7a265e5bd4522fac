//! The sockets by which later daemons reach an earlier one. Each end shows the other's death.

use std::{
    io::{self, IoSlice},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use muster_api::link::{ToPredecessor, to_predecessor::Message};
use muster_shm::socket;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::{io::AsyncReadExt, net::UnixStream, time::sleep};

use super::instance::Instance;

/// As much as the UDP socket holds. The kernel lowers this to `wmem_max`.
const BUFFER: usize = 64 << 20;
/// Between attempts to reach a predecessor that is behind.
const FULL_PAUSE: Duration = Duration::from_millis(2);

/// An earlier daemon's ends. They come to their end once all its successors have gone.
pub(crate) struct Inbox {
    pub(crate) messages: OwnedFd,
    pub(crate) datagrams: OwnedFd,
}

/// The ends that its successors share.
pub(crate) struct Predecessor {
    pub(crate) instance: Instance,
    pub(super) messages: OwnedFd,
    pub(super) datagrams: OwnedFd,
}

impl Predecessor {
    pub(crate) fn pair(instance: Instance) -> io::Result<(Predecessor, Inbox)> {
        let pair = || -> io::Result<(OwnedFd, OwnedFd)> {
            let (sender, receiver) = Socket::pair(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
            sender.set_send_buffer_size(BUFFER)?;
            Ok((sender.into(), receiver.into()))
        };
        let (messages, datagrams) = (pair()?, pair()?);
        let inbox = Inbox { messages: messages.1, datagrams: datagrams.1 };
        Ok((Predecessor { instance, messages: messages.0, datagrams: datagrams.0 }, inbox))
    }

    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.messages.as_fd(), self.datagrams.as_fd()]
    }

    /// Returns whether it has gone within `limit`.
    pub(crate) fn await_end(&self, limit: Duration) -> bool {
        let limit = Timespec::try_from(limit).unwrap_or_default();
        poll(&mut [PollFd::new(&self.messages, PollFlags::empty())], Some(&limit)).is_ok_and(|ready| ready > 0)
    }

    pub(super) fn is_alive(&self) -> bool {
        !self.await_end(Duration::ZERO)
    }

    /// Never waits.
    pub(crate) fn tell(&self, message: Message, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        socket::send(&self.messages, &ToPredecessor { message: Some(message) }, fds)
    }

    /// Waits for room, for as long as the caller lets it.
    pub(crate) async fn send(&self, message: Message, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        loop {
            match self.tell(message.clone(), fds) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => sleep(FULL_PAUSE).await,
                outcome => return outcome,
            }
        }
    }

    /// The answer of one that has gone meanwhile is empty.
    pub(crate) async fn ask<M: prost::Message + Default>(&self, question: Message) -> io::Result<M> {
        let ((mut ours, theirs), mut answer) = (UnixStream::pair()?, Vec::new());
        self.send(question, &[theirs.as_fd()]).await?;
        drop(theirs);
        ours.read_to_end(&mut answer).await?;
        Ok(M::decode(&answer[..])?)
    }

    /// Returns whether it still runs. As on a network, datagrams that find no room are lost.
    pub(crate) fn pass_datagrams(&self, header: &[u8], datagrams: &[u8]) -> bool {
        let packet = [IoSlice::new(header), IoSlice::new(datagrams)];
        let sent = SockRef::from(&self.datagrams).send_vectored_with_flags(&packet, libc::MSG_NOSIGNAL);
        !sent.is_err_and(|cause| matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset))
    }
}
