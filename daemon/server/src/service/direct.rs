//! Hands a rank the stage and the direct links of its groups.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::Arc,
};

use muster_api::{Error, ErrorKind, GroupId, Result, v1};
use muster_shm::replay;
use muster_wire::MOST_SUBFLOWS;

use super::session::Session;
use crate::{
    config::DirectLinkPolicy,
    job::limits::Claim,
    net::direct::{Delivery, DirectLinks},
};

/// The most direct links that a group has on one node.
const MOST_LINKS: usize = 256;

/// Who gets direct links.
#[derive(Clone)]
pub(super) struct DirectLinkService {
    /// Absent if nobody does.
    links: Option<Arc<DirectLinks>>,
    /// The network namespace that a rank must be in, if any.
    namespace: Option<u64>,
}

/// An accepted Unix socket belongs to the namespace of the socket that connected.
pub(super) fn network_namespace(socket: impl AsFd) -> io::Result<u64> {
    let (mut cookie, mut length) = (0_u64, size_of::<u64>() as libc::socklen_t);
    let (socket, place) = (socket.as_fd().as_raw_fd(), (&raw mut cookie).cast());
    // SAFETY: the kernel writes at most `length` bytes, the size of `cookie`.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, place, &mut length) } {
        0 => Ok(cookie),
        _ => Err(io::Error::last_os_error()),
    }
}

impl DirectLinkService {
    /// `own` is any socket that the daemon has made.
    pub(super) fn new(links: Option<Arc<DirectLinks>>, policy: DirectLinkPolicy, own: impl AsFd) -> DirectLinkService {
        match (policy, network_namespace(own)) {
            (DirectLinkPolicy::Always, _) => DirectLinkService { links, namespace: None },
            (DirectLinkPolicy::Auto, Ok(namespace)) => DirectLinkService { links, namespace: Some(namespace) },
            _ => DirectLinkService { links: None, namespace: None },
        }
    }

    /// Whoever holds a TCP socket can connect it elsewhere, which must not give a rank a network that it lacks.
    fn links_for(&self, rank: impl AsFd) -> Result<Arc<DirectLinks>> {
        let allowed = self.namespace.is_none_or(|own| network_namespace(rank).is_ok_and(|theirs| theirs == own));
        let refusal = || Error::new(ErrorKind::Refused, "the daemon's direct-links setting gives this rank none");
        self.links.clone().filter(|_| allowed).ok_or_else(refusal)
    }

    pub(super) async fn stage(&self, session: &Session, rank: impl AsFd, group: GroupId) -> Result<Vec<Arc<OwnedFd>>> {
        let (links, job, rank) = (self.links_for(rank)?, session.job.id, session.rank);
        session.on_group(group, move |part| part.open_stage(rank, group, || Box::new(links.register(job, group)))).await
    }

    /// What there is of the link by now.
    pub(super) fn link(&self, session: &Session, rank: impl AsFd, request: v1::FetchLink) -> Result<Delivery> {
        let (node, is_further) = (request.node, request.subflow > 0);
        if request.subflow as usize >= MOST_SUBFLOWS {
            return Err(Error::invalid("subflow", format!("a link has at most {MOST_SUBFLOWS}")));
        }
        let (links, job) = (self.links_for(rank)?, &session.job);
        let peer = job.addresses.get(node as usize).and_then(|_| job.reachable(muster_api::Node(node)));
        let peer = peer.ok_or_else(|| Error::invalid("node", "it is no other node of the job, or has been lost"))?;
        let reserve = |held: usize| -> Result<Box<dyn Send>> {
            // Further subflows leave room for the first to each node.
            if held >= if is_further { MOST_LINKS / 2 } else { MOST_LINKS } {
                return Err(Error::new(ErrorKind::Limit, format!("the group has {held} direct links already")));
            }
            Claim::Newcomer.check()?;
            Ok(Box::new((job.allowance.descriptors(1)?, job.allowance.shared_memory(replay::SIZE, 1)?)))
        };
        links.ask(job.id, (peer, job.here.0 < node), request, reserve)
    }
}
