//! Accepts connections to the shared-memory socket, and finds whose business each is.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use muster_api::{
    Error,
    link::to_predecessor::Message,
    v1::{ShmRequest, shm_request::Request},
};
use muster_shm::socket::peer_user;
use rustix::net::{SocketFlags, accept_with};
use tokio::{io::Interest, sync::Semaphore};

use super::{
    handover,
    listeners::pause_accepting,
    packet::{self, Packet, receive},
};
use crate::{
    clock::timeout,
    handover::Lineage,
    job::limits::{Claim, Limits, out_of_descriptors},
    watched::{Watched, watch},
};

/// How long a caller that will be refused may keep a descriptor, and how many may at a time.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
const MOST_REFUSALS: usize = 4;

/// The arena, the rings and a pidfd.
const ATTACHED_FDS: usize = 3;

/// A caller has the time `allowed` for its first request.
pub(super) async fn serve(listener: Watched, handover: Arc<handover::Service>, limits: Arc<Limits>, allowed: Duration) {
    let (lineage, refusals) = (&handover.reporter.lineage, Arc::new(Semaphore::new(MOST_REFUSALS)));
    loop {
        let accept = |listener: &OwnedFd| Ok(accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?);
        let accepted = lineage.while_holding(|| listener.async_io(Interest::READABLE, accept)).await.and_then(watch);
        let (uid, socket) = match accepted.and_then(|socket| Ok((peer_user(&socket)?.as_raw(), socket))) {
            Ok(accepted) => accepted,
            Err(cause) => {
                pause_accepting(&cause).await;
                continue;
            }
        };
        match limits.of(uid).descriptors(1) {
            Ok(permit) if Claim::Newcomer.allows(&socket) => {
                let (handover, lineage) = (handover.clone(), lineage.clone());
                tokio::spawn(async move {
                    let first = timeout(allowed, first_request(&socket, &lineage)).await.ok().flatten();
                    // From here on the socket is among those that a rank was allowed when it joined.
                    drop(permit);
                    match first {
                        Some((ShmRequest { request: Some(Request::TakeOver(_)) }, _)) => {
                            handover.hand_over(socket).await
                        }
                        Some(first) => handover.ranks.serve(socket, uid, first).await,
                        None => {}
                    }
                });
            }
            Ok(_) => refuse(socket, out_of_descriptors()).await,
            // A user who is past their share must not hold up the others.
            Err(error) => {
                if let Ok(permit) = refusals.clone().try_acquire_owned() {
                    tokio::spawn(async move { (refuse(socket, error).await, permit) });
                }
            }
        }
    }
}

/// Closing before the request has been read would lose the reply.
async fn refuse(socket: Watched, error: Error) {
    if timeout(REFUSAL_TIMEOUT, receive::<ShmRequest>(&socket)).await.is_ok() {
        drop(packet::refuse(&socket, error));
    }
}

/// Returns nothing if a predecessor has taken the connection.
async fn first_request(socket: &Watched, lineage: &Lineage) -> Option<Packet> {
    let (first, fds): Packet = receive(socket).await.ok()?;
    if let Some(Request::Attach(attach)) = first.request
        && let Some(predecessor) = lineage.predecessor(|instance| instance.has_issued(attach.session))
    {
        let passed: Vec<_> =
            [socket.as_fd()].into_iter().chain(fds.iter().take(ATTACHED_FDS).map(AsFd::as_fd)).collect();
        if predecessor.send(Message::Attach(attach), &passed).await.is_ok() {
            return None;
        }
    }
    Some((first, fds))
}
