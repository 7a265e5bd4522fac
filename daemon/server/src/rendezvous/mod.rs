//! How a job starts. Every daemon can be a job's rendezvous ([`coordinator`]), and enlists its own ranks
//! with the rendezvous that they name ([`participant`]). Both halves run in one task, the desk.

mod rejected;
mod participant;
mod coordinator;
mod machine;
pub(crate) mod terms;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use muster_api::{
    Error, ErrorKind, Rank,
    link::{Decline, Inquiry, JobKey, Rendezvous, rendezvous::Step},
    v1::JobStatus,
};
use tokio::sync::{mpsc, oneshot};

pub(crate) use self::participant::Joining;
use self::{participant::Participant, coordinator::Coordinator};
pub use self::{machine::Machine, terms::read_profile};
use crate::{daemon::Shared, observe};

/// Another daemon's address, or `None` for this daemon.
type Peer = Option<SocketAddr>;

pub(crate) enum Event {
    Apply(Joining),
    /// This daemon has refused a rank, whose peers should not wait for it.
    Decline {
        key: JobKey,
        rank: Rank,
        size: u32,
        rendezvous: Peer,
        error: Error,
    },
    /// The daemon has begun to drain.
    Drain,
    /// Asks for every job that is joining here, or through this daemon.
    Keys(oneshot::Sender<Vec<JobKey>>),
    /// The rank has died, or has waited for this many milliseconds.
    Withdraw {
        ticket: u64,
        timeout_ms: u64,
    },
    Heard {
        from: Peer,
        message: Rendezvous,
    },
    Lost {
        address: SocketAddr,
        error: Error,
    },
    /// Only passes through the desk, on its way from a lane to the control thread.
    Inquiry {
        from: SocketAddr,
        inquiry: Inquiry,
    },
    /// Asks for the jobs that are still joining.
    Status(oneshot::Sender<Vec<JobStatus>>),
}

pub(crate) struct RendezvousHandle {
    sender: mpsc::UnboundedSender<Event>,
    bandwidth: AtomicU64,
}

impl RendezvousHandle {
    pub(crate) fn new() -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (sender, events) = mpsc::unbounded_channel();
        (RendezvousHandle { sender, bandwidth: AtomicU64::new(0) }, events)
    }

    pub(crate) fn send(&self, event: Event) {
        // The desk is gone only when the daemon is stopping.
        let _ = self.sender.send(event);
    }

    /// Leaves the bytes a second that a lane has measured, for the next jobs' terms. It wakes nobody.
    pub(crate) fn note_bandwidth(&self, bandwidth: u64) {
        self.bandwidth.store(bandwidth, Relaxed);
    }

    fn bandwidth(&self) -> u64 {
        self.bandwidth.load(Relaxed)
    }
}

fn tell(shared: &Shared, to: Peer, key: &JobKey, step: Step) {
    let message = Rendezvous { key: Some(key.clone()), step: Some(step) };
    match to.filter(|&to| Some(to) != shared.address()) {
        Some(to) => shared.lanes[0].send(move |lane| lane.tell_rendezvous(to, message)),
        None => shared.rendezvous.send(Event::Heard { from: None, message }),
    }
}

/// Why this daemon takes no new job, if it takes none.
fn draining(shared: &Shared) -> Option<Error> {
    shared.draining.borrow().then(|| {
        let place = shared.address().map_or_else(|| "on this node".to_owned(), |address| format!("at {address}"));
        let message = format!("the daemon {place} is draining before it stops, and takes no new jobs");
        Error::new(ErrorKind::Refused, message)
    })
}

pub(crate) async fn run(shared: Arc<Shared>, mut events: mpsc::UnboundedReceiver<Event>) {
    let (mut coordinator, mut participant) = (Coordinator::new(shared.clone()), Participant::new(shared.clone()));
    while let Some(event) = events.recv().await {
        match event {
            Event::Apply(joining) => participant.apply(joining),
            Event::Decline { key, rank, size, rendezvous, error } => {
                let decline = Decline { ticket: None, rank: rank.0, size, error: Some(error.into()) };
                tell(&shared, rendezvous, &key, Step::Decline(decline));
            }
            Event::Drain => draining(&shared).iter().for_each(|error| {
                coordinator.drain(error);
                participant.drain(error);
            }),
            Event::Keys(reply) => _ = reply.send(coordinator.keys().chain(participant.keys()).cloned().collect()),
            Event::Withdraw { ticket, timeout_ms } => participant.withdraw(ticket, timeout_ms),
            Event::Heard { from, message: Rendezvous { key, step } } => {
                // A daemon may have reached itself under another name.
                let (from, key) = (from.filter(|&from| Some(from) != shared.address()), key.unwrap_or_default());
                match step {
                    Some(Step::Enlist(enlist)) => coordinator.enlist(from, key, enlist).await,
                    Some(Step::Withdraw(withdraw)) => coordinator.withdraw(&key, withdraw),
                    Some(Step::Decline(decline)) => coordinator.decline(key, decline),
                    Some(Step::Ready(job)) => coordinator.ready(from, job),
                    Some(Step::Refuse(refuse)) => participant.refused(refuse),
                    Some(Step::Start(start)) => participant.start(from, key, start).await,
                    Some(Step::Go(job)) => participant.go(job),
                    None => {}
                }
            }
            Event::Lost { address, error } => {
                coordinator.lost(address);
                participant.lost(address, &error);
            }
            Event::Inquiry { from, inquiry } => observe::hear(&shared, from, inquiry),
            Event::Status(reply) => _ = reply.send(participant.status()),
        }
    }
}
