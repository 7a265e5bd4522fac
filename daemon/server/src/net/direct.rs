//! Direct links: connections that this daemon opens and authenticates, and then hands to a group's leader rank.
//!
//! A link is opened only when the leaders at both ends have asked for it. The daemon of the lower node dials; the
//! other confirms with one byte once its own leader has asked. Each daemon keeps a descriptor until the group has ended
//! on all nodes, so that a rank which exits cannot reset a connection that still carries its last data.

use std::{
    collections::HashMap,
    io::{self, Read, Write},
    mem,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{Error, GroupId, Result};
use muster_wire::Keys;
use parking_lot::Mutex;

use super::transport::{DirectStream, Network, PeerId, accept_direct, dial_direct};

/// How long, and for how many links, a call waits for this node's leader to ask for it. The dialer then tries again.
const OFFERED_FOR: Duration = Duration::from_secs(10);
const MOST_OFFERS: usize = 256;

/// A job and one of its groups.
type Label = [u64; 2];

enum End {
    /// The leader has asked, and the connection is on its way.
    Awaited,
    /// This daemon has dialled, and the other has not confirmed.
    Unconfirmed(DirectStream),
    Ready(DirectStream),
    /// Its keys are gone with the leader: a second holder would use their nonces again.
    Handed {
        _socket: Arc<OwnedFd>,
    },
    Failed(Error),
}

/// A group's end of the link to each peer, with what its descriptor costs.
type Ends = HashMap<PeerId, (End, Box<dyn Send>)>;

#[derive(Default)]
struct Table {
    /// The groups that may have links.
    groups: HashMap<Label, Ends>,
    /// Calls that no leader has asked for yet.
    offers: Vec<(Instant, DirectStream)>,
}

/// All of a daemon's direct links.
pub(crate) struct DirectLinks {
    network: Arc<Network>,
    table: Mutex<Table>,
}

/// Keeps a group's links open.
pub(crate) struct Registration(Arc<DirectLinks>, Label);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.table.lock().groups.remove(&self.1);
    }
}

fn label_of(stream: &DirectStream) -> Option<Label> {
    bytemuck::try_pod_read_unaligned(&stream.label).ok()
}

fn confirm(stream: DirectStream) -> End {
    match (&stream.socket).write_all(&[1]) {
        Ok(()) => End::Ready(stream),
        Err(_) => End::Awaited,
    }
}

impl DirectLinks {
    /// Also starts taking other daemons' calls, on this runtime.
    pub(crate) fn start(network: Arc<Network>) -> Arc<DirectLinks> {
        let links = Arc::new(DirectLinks { network, table: Mutex::default() });
        tokio::spawn(links.clone().accept());
        links
    }

    async fn accept(self: Arc<Self>) {
        loop {
            let called = tokio::time::timeout(OFFERED_FOR, accept_direct(&self.network)).await;
            let Table { groups, offers } = &mut *self.table.lock();
            offers.retain(|(since, _)| since.elapsed() < OFFERED_FOR);
            let Ok(stream) = called else { continue };
            match label_of(&stream).and_then(|label| groups.get_mut(&label)?.get_mut(&stream.peer)) {
                Some((end @ End::Awaited, _)) => *end = confirm(stream),
                None if offers.len() < MOST_OFFERS => offers.push((Instant::now(), stream)),
                _ => {}
            }
        }
    }

    /// Lets a group have links, for as long as the result is kept.
    pub(crate) fn register(self: &Arc<Self>, job: GroupId, group: GroupId) -> Registration {
        self.table.lock().groups.entry([job.0, group.0]).or_default();
        Registration(self.clone(), [job.0, group.0])
    }

    /// A leader asks for its group's link to `peer`, and gets it once, when it is ready. `reserve` is called for a
    /// new link, with the number that the group has, and gives what is to be kept with it.
    pub(crate) fn ask(
        self: &Arc<Self>,
        (job, group): (GroupId, GroupId),
        peer: PeerId,
        dials: bool,
        reserve: impl FnOnce(usize) -> Result<Box<dyn Send>>,
    ) -> Result<Option<(Arc<OwnedFd>, Option<Keys>)>> {
        let (label, Table { groups, offers }) = ([job.0, group.0], &mut *self.table.lock());
        let ends = groups.get_mut(&label).ok_or_else(|| Error::invalid("group", "it has no stage"))?;
        let is_new = !ends.contains_key(&peer);
        if is_new {
            let reserved = reserve(ends.len())?;
            let offer = offers.iter().position(|(_, offer)| offer.peer == peer && label_of(offer) == Some(label));
            ends.insert(peer, (offer.map_or(End::Awaited, |place| confirm(offers.swap_remove(place).1)), reserved));
        }
        let Some((end, _)) = ends.get_mut(&peer) else { return Ok(None) };
        let mut calls = is_new && dials;
        *end = match mem::replace(end, End::Awaited) {
            End::Unconfirmed(stream) => match (&stream.socket).read(&mut [0]) {
                Ok(1) => End::Ready(stream),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => End::Unconfirmed(stream),
                _ => {
                    calls = true;
                    End::Awaited
                }
            },
            other => other,
        };
        if calls {
            tokio::spawn(self.clone().dial(label, peer));
        }
        match mem::replace(end, End::Awaited) {
            End::Ready(DirectStream { socket, keys, .. }) => {
                let socket = Arc::new(OwnedFd::from(socket));
                *end = End::Handed { _socket: socket.clone() };
                Ok(Some((socket, keys)))
            }
            other => {
                *end = other;
                match end {
                    End::Handed { .. } => Err(Error::invalid("node", "the link to it has been handed out already")),
                    End::Failed(error) => Err(error.clone()),
                    _ => Ok(None),
                }
            }
        }
    }

    async fn dial(self: Arc<Self>, label: Label, peer: PeerId) {
        let dialled = dial_direct(&self.network, peer, bytemuck::bytes_of(&label).to_vec()).await;
        let dialled = dialled.inspect_err(|error| tracing::info!(%peer, "a group goes without a direct link: {error}"));
        if let Some((end, _)) = self.table.lock().groups.get_mut(&label).and_then(|ends| ends.get_mut(&peer)) {
            *end = dialled.map_or_else(End::Failed, End::Unconfirmed);
        }
    }
}
