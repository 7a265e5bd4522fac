//! The task that runs both halves, and how the rest of the daemon reaches it.

use muster_api::{
    Error, ErrorKind, Rank, Result,
    link::{Decline, JobKey, Rendezvous, rendezvous::Step},
    v1::JobStatus,
};
use tokio::sync::{mpsc, oneshot};

use super::{
    coordinator::Coordinator,
    lobby::{Lobby, Request},
    messenger::{Messenger, Peer},
    participant::{Joining, Participant},
};
use crate::{lane::stopping, net::transport::PeerId};

pub(crate) enum Event {
    Join(Joining),
    Lobby(Request),
    /// This daemon has refused a rank, whose peers should not wait for it.
    Decline {
        key: JobKey,
        rank: Rank,
        size: u32,
        rendezvous: Peer,
        error: Error,
    },
    /// The rank has died, or has waited for this many milliseconds.
    Withdraw {
        ticket: u64,
        timeout_ms: u64,
    },
    /// The daemon has begun to drain.
    Drain,
    /// A successor has taken the daemon's sockets, or has died and left them to it again.
    Replaced(bool),
    Heard {
        from: Peer,
        message: Rendezvous,
    },
    Lost {
        address: PeerId,
        error: Error,
    },
    /// Asks which ranks a job that is joining here waits for.
    ListMissing(JobKey, oneshot::Sender<Vec<u32>>),
    /// Asks for every job that is joining here, or through this daemon.
    Keys(oneshot::Sender<Vec<JobKey>>),
    /// Asks for the jobs that local ranks are still joining.
    Status(oneshot::Sender<Vec<JobStatus>>),
}

#[derive(Clone)]
pub(crate) struct RendezvousHandle(mpsc::UnboundedSender<Event>);

impl RendezvousHandle {
    pub(crate) fn new() -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (sender, events) = mpsc::unbounded_channel();
        (RendezvousHandle(sender), events)
    }

    pub(crate) fn send(&self, event: Event) {
        // The task is gone only when the daemon is stopping.
        let _ = self.0.send(event);
    }

    pub(crate) async fn ask<T>(&self, question: impl FnOnce(oneshot::Sender<T>) -> Event) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.send(question(reply));
        answer.await.map_err(|_| stopping())
    }
}

pub(crate) async fn run(
    mut participant: Participant,
    messenger: Messenger,
    mut own: mpsc::UnboundedReceiver<Rendezvous>,
    mut events: mpsc::UnboundedReceiver<Event>,
) {
    let mut coordinator = Coordinator::new(messenger.clone());
    let mut lobby = Lobby::new(messenger.clone());
    loop {
        let event = tokio::select! {
            biased;
            Some(message) = own.recv() => Event::Heard { from: None, message },
            Some(event) = events.recv() => event,
            else => return,
        };
        match event {
            Event::Join(joining) => participant.join(joining),
            Event::Lobby(request) => lobby.serve(request),
            Event::Decline { key, rank, size, rendezvous, error } => {
                let decline = Decline { ticket: None, rank: rank.0, size, error: Some(error.into()) };
                messenger.tell(rendezvous, &key, Step::Decline(decline));
            }
            Event::Withdraw { ticket, timeout_ms } => participant.withdraw(ticket, timeout_ms),
            Event::Drain => {
                let place = messenger.address.map_or("on this node".to_owned(), |address| format!("at {address}"));
                let message = format!("the daemon {place} is draining before it stops, and takes no new jobs");
                let error = Error::new(ErrorKind::Refused, message);
                coordinator.drain(&error);
                participant.drain(&error);
                lobby.drain(&error);
            }
            Event::Replaced(is_replaced) => {
                participant.set_replaced(is_replaced);
                coordinator.set_replaced(is_replaced);
                lobby.set_replaced(is_replaced);
            }
            Event::Heard { from, message: Rendezvous { key, step } } => {
                let (from, key) = (messenger.other(from), key.unwrap_or_default());
                match step {
                    Some(Step::Enlist(enlist)) => coordinator.enlist(from, key, enlist).await,
                    Some(Step::Withdraw(withdraw)) => coordinator.withdraw(&key, withdraw),
                    Some(Step::Decline(decline)) => coordinator.decline(from, key, decline),
                    Some(Step::Recall(recall)) => coordinator.recall(&key, &recall.tickets),
                    Some(Step::Moved(moved)) => participant.moved(from, &key, moved),
                    Some(Step::ListMissing(_)) => coordinator.list_missing(from, &key),
                    Some(Step::Missing(missing)) => participant.missing(&key, &missing.ranks),
                    Some(Step::Ready(job)) => coordinator.ready(from, job),
                    Some(Step::Refuse(refuse)) => participant.refused(refuse),
                    Some(Step::Start(start)) => participant.start(from, key, start).await,
                    Some(Step::Go(job)) => participant.go(job),
                    Some(step) => lobby.hear(from, key, step),
                    None => {}
                }
            }
            Event::Lost { address, error } => {
                coordinator.lost(address);
                participant.lost(address, &error);
                lobby.lost(address, &error);
            }
            Event::ListMissing(key, reply) => participant.list_missing(key, reply),
            Event::Keys(reply) => {
                _ = reply.send(coordinator.keys().chain(participant.keys()).chain(lobby.keys()).cloned().collect())
            }
            Event::Status(reply) => _ = reply.send(participant.status()),
        }
    }
}
