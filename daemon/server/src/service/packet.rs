//! Requests and replies on the shared-memory socket.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use muster_api::{Error, Result, v1};
use muster_shm::socket;
use tokio::io::Interest;

use crate::watched::Watched;

pub(super) type Packet = (v1::ShmRequest, Vec<OwnedFd>);

pub(super) async fn receive<M: prost::Message + Default>(from: &Watched) -> io::Result<(M, Vec<OwnedFd>)> {
    from.async_io(Interest::READABLE, |from| socket::receive(from)).await
}

/// A rank has one request out at a time, so a full socket means that it is broken.
pub(super) fn send(to: &Watched, reply: &v1::ShmReply, fds: &[impl AsFd]) -> io::Result<()> {
    socket::send(to, reply, &Vec::from_iter(fds.iter().map(AsFd::as_fd)))
}

pub(super) fn refuse(to: &Watched, error: Error) -> io::Result<()> {
    socket::send(to, &v1::ShmReply { error: Some(error.into()), ..Default::default() }, &[])
}

pub(super) fn reply(to: &Watched, outcome: Result<Vec<impl AsFd>>) -> io::Result<()> {
    match outcome {
        Ok(fds) => send(to, &v1::ShmReply::default(), &fds),
        Err(error) => refuse(to, error),
    }
}

/// A reply with no descriptors.
pub(super) fn accept(to: &Watched) -> io::Result<()> {
    socket::send(to, &v1::ShmReply::default(), &[])
}
