//! The task that runs both halves, and how the rest of the daemon reaches it.

use std::{collections::HashSet, sync::Arc};

use muster_api::{
    Error, ErrorKind, Result,
    link::{self, JobKey, rendezvous::Step},
};
use tokio::sync::{mpsc, oneshot};

use super::{
    coordinator::Coordinator,
    messenger::{Messenger, Peer, replaced},
    participant::{Participant, Resources},
    waitlist::Waitlist,
};
use crate::{
    lane::{Lanes, stopping},
    net::transport::PeerId,
};

enum Event {
    Heard(Peer, Box<link::Rendezvous>),
    Task(Box<dyn FnOnce(&mut Rendezvous) + Send>),
}

/// Events are handled one at a time, in the order in which they were sent.
#[derive(Clone)]
pub(crate) struct RendezvousHandle(mpsc::UnboundedSender<Event>);

impl RendezvousHandle {
    /// Also gives the task, for the daemon at `address`.
    pub(crate) fn new(address: Option<PeerId>, lanes: Lanes, resources: Resources) -> (Self, impl Future<Output = ()>) {
        let ((sender, events), (messenger, own)) = (mpsc::unbounded_channel(), Messenger::new(address, lanes));
        let rendezvous = Rendezvous {
            participant: Participant::new(messenger.clone(), resources),
            waitlist: Waitlist::new(messenger.clone()),
            coordinator: Coordinator::new(messenger.clone()),
            messenger,
        };
        (RendezvousHandle(sender), rendezvous.run(own, events))
    }

    pub(crate) fn hear(&self, from: PeerId, message: link::Rendezvous) {
        // The task is gone only when the daemon is stopping.
        let _ = self.0.send(Event::Heard(Some(from), Box::new(message)));
    }

    pub(crate) fn send(&self, task: impl FnOnce(&mut Rendezvous) + Send + 'static) {
        let _ = self.0.send(Event::Task(Box::new(task)));
    }

    /// Waits for the answer, which `task` may leave for later.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Rendezvous, oneshot::Sender<T>) + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.send(|rendezvous| task(rendezvous, reply));
        answer.await.map_err(|_| stopping())
    }
}

pub(crate) struct Rendezvous {
    pub(crate) participant: Participant,
    pub(crate) waitlist: Waitlist,
    coordinator: Coordinator,
    messenger: Arc<Messenger>,
}

impl Rendezvous {
    async fn run(
        mut self,
        mut own: mpsc::UnboundedReceiver<link::Rendezvous>,
        mut events: mpsc::UnboundedReceiver<Event>,
    ) {
        loop {
            let event = tokio::select! {
                biased;
                Some(message) = own.recv() => Event::Heard(None, Box::new(message)),
                Some(event) = events.recv() => event,
                else => return,
            };
            match event {
                Event::Heard(from, message) => self.hear(self.messenger.other(from), *message).await,
                Event::Task(task) => task(&mut self),
            }
        }
    }

    async fn hear(&mut self, from: Peer, message: link::Rendezvous) {
        let (key, Some(step)) = (message.key.unwrap_or_default(), message.step) else { return };
        match step {
            Step::Enlist(enlist) => self.coordinator.enlist(from, key, enlist).await,
            Step::Withdraw(withdraw) => self.coordinator.withdraw(&key, withdraw),
            Step::Decline(decline) => self.coordinator.decline(from, key, decline),
            Step::Recall(recall) => self.coordinator.recall(&key, &recall.tickets),
            Step::ListMissing(_) => self.coordinator.list_missing(from, &key),
            Step::Ready(job) => self.coordinator.ready(from, job),
            Step::Moved(moved) => self.participant.moved(from, &key, moved),
            Step::Missing(missing) => self.participant.missing(&key, &missing.ranks),
            Step::Refuse(refuse) => self.participant.refused(refuse),
            Step::Start(start) => self.participant.start(from, key, start).await,
            Step::Go(job) => self.participant.go(job),
            step => self.waitlist.hear(from, key, step),
        }
    }

    pub(crate) fn drain(&mut self) {
        let place = self.messenger.address.map_or("on this node".to_owned(), |address| format!("at {address}"));
        let message = format!("the daemon {place} is draining before it stops, and takes no new jobs");
        let error = self.messenger.draining.get_or_init(|| Error::new(ErrorKind::Refused, message));
        self.coordinator.drain(error);
        self.participant.drain(error);
        self.waitlist.send_away(error);
    }

    /// A successor has taken the daemon's sockets, or has died and left them to it again.
    pub(crate) fn set_replaced(&mut self, is_replaced: bool) {
        self.messenger.set_replaced(is_replaced);
        if is_replaced {
            self.participant.recall();
            self.coordinator.send_all_away();
            self.waitlist.send_away(&replaced());
        }
    }

    pub(crate) fn lost(&mut self, address: PeerId, error: &Error) {
        self.coordinator.lost(address);
        self.participant.lost(address, error);
        self.waitlist.lost(address, error);
    }

    /// Every job that is joining here, or through this daemon.
    pub(crate) fn keys(&self) -> HashSet<JobKey> {
        self.coordinator.keys().chain(self.participant.keys()).chain(self.waitlist.keys()).cloned().collect()
    }
}
