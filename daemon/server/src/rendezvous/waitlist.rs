//! Where newcomers wait for a `grow`. Every daemon keeps a list for any job, of which it needs to know nothing.
//!
//! A newcomer is on one list at a time. An invitation takes it off, and gives it a rank in the job's next generation.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use muster_api::{
    Error, ErrorKind, Result,
    link::{Counted, Decline, Invite, JobKey, Moved, rendezvous::Step},
};
use tokio::sync::oneshot;

use super::messenger::{Messenger, Peer, replaced};
use crate::net::transport::PeerId;

/// The most daemons that are remembered as silent.
const MOST_SILENT: usize = 4096;

/// One on this node.
pub(crate) struct Newcomer {
    pub(crate) key: JobKey,
    pub(crate) waits_at: Peer,
    pub(crate) reply: oneshot::Sender<Result<Invite>>,
}

pub(crate) struct Waitlist {
    messenger: Arc<Messenger>,
    /// The daemon and the ticket of each that waits here, the oldest first.
    lists: HashMap<JobKey, VecDeque<(Peer, u64)>>,
    /// By ticket, as are the counts.
    own: HashMap<u64, Newcomer>,
    counts: HashMap<u64, (Peer, oneshot::Sender<(Peer, u32)>)>,
    /// The daemons that have let a count time out. They are still asked, but not waited for until they answer again.
    silent: HashSet<Peer>,
}

impl Waitlist {
    pub(super) fn new(messenger: Arc<Messenger>) -> Self {
        let (lists, own, counts, silent) = Default::default();
        Waitlist { messenger, lists, own, counts, silent }
    }

    /// Why nobody can wait here or from here, if that is so.
    fn refusal(&self) -> Option<Error> {
        self.messenger.is_replaced().then(replaced).or_else(|| self.messenger.draining.get().cloned())
    }

    pub(crate) fn wait(&mut self, ticket: u64, newcomer: Newcomer) {
        if let Some(error) = self.refusal() {
            return drop(newcomer.reply.send(Err(error)));
        }
        self.messenger.tell(newcomer.waits_at, &newcomer.key, Step::Wait(ticket));
        self.own.insert(ticket, newcomer);
    }

    pub(crate) fn stop_waiting(&mut self, ticket: u64) {
        if let Some(Newcomer { key, waits_at, .. }) = self.own.remove(&ticket) {
            self.messenger.tell(waits_at, &key, Step::StopWaiting(ticket));
        }
    }

    /// Asks a daemon how many wait there. The answer also has that daemon's own name.
    pub(crate) fn count(&mut self, key: &JobKey, at: Peer, reply: oneshot::Sender<(Peer, u32)>) {
        let at = at.or(self.messenger.successor());
        let mut unanswered = self.counts.values().filter(|(asked, _)| *asked == at);
        if at.is_some() && unanswered.any(|(_, reply)| reply.is_closed()) {
            return self.note_silent(at);
        }
        let (ticket, reply) = (rand::random(), if self.silent.contains(&at) { oneshot::channel().0 } else { reply });
        self.counts.insert(ticket, (at, reply));
        self.messenger.tell(at, key, Step::Count(ticket));
    }

    fn note_silent(&mut self, peer: Peer) {
        if self.silent.len() >= MOST_SILENT {
            self.silent.clear();
        }
        self.silent.insert(peer);
    }

    /// Invites newcomers that wait here, and if those are too few, others that wait at the `next` daemon.
    pub(crate) fn invite(&mut self, key: &JobKey, invite: Invite, next: Peer) {
        self.invite_from_list(key, invite, next.or(self.messenger.successor()));
    }

    fn invite_from_list(&mut self, key: &JobKey, invite: Invite, next: Peer) {
        let (size, mut rest) = (invite.size, invite.generation.unwrap_or_default());
        let mut list = self.lists.remove(key).unwrap_or_default();
        for (node, ticket) in list.drain(..list.len().min(rest.invited as usize)) {
            self.messenger.tell(node, key, Step::Invited(Invite { ticket, size, generation: Some(rest.clone()) }));
            (rest.first_invited, rest.invited) = (rest.first_invited.saturating_add(1), rest.invited - 1);
        }
        if !list.is_empty() {
            self.lists.insert(key.clone(), list);
        }
        if rest.invited > 0 {
            let invite = Invite { ticket: 0, size, generation: Some(rest) };
            if next.is_some() {
                self.messenger.tell(next, key, Step::Invite(invite))
            } else {
                self.decline(key, invite)
            }
        }
    }

    /// Tells a generation that nobody will take a rank, so that the others do not wait for it.
    fn decline(&self, key: &JobKey, Invite { size, generation, .. }: Invite) {
        let generation = generation.unwrap_or_default();
        let error = Error::new(ErrorKind::RankFailed, "the newcomer no longer waits");
        let decline = Decline { ticket: None, rank: generation.first_invited, size, error: Some(error.into()) };
        let key = JobKey { generation: generation.id, ..key.clone() };
        self.messenger.tell(generation.coordinator.parse().ok().map(PeerId::any), &key, Step::Decline(decline));
    }

    /// Takes a step that is meant for it, and ignores any other.
    pub(super) fn hear(&mut self, from: Peer, key: JobKey, step: Step) {
        if matches!(step, Step::Wait(_) | Step::Count(_) | Step::Invite(_)) {
            self.redirect(from, &key);
        }
        match step {
            Step::Wait(ticket) if self.refusal().is_some() => self.messenger.tell(from, &key, Step::TurnedAway(ticket)),
            Step::Wait(ticket) => self.lists.entry(key).or_default().push_back((from, ticket)),
            Step::StopWaiting(ticket) => {
                let list = self.lists.entry(key.clone()).or_default();
                list.retain(|&(_, other)| other != ticket);
                if list.is_empty() {
                    self.lists.remove(&key);
                }
            }
            Step::TurnedAway(ticket) => {
                if let Some(newcomer) = self.own.remove(&ticket) {
                    _ = newcomer.reply.send(Err(Error::new(ErrorKind::Unreachable, "its daemon is draining")));
                }
            }
            Step::Count(ticket) => {
                let newcomers = self.lists.get(&key).map_or(0, |list| list.len() as u32);
                self.messenger.tell(from, &key, Step::Counted(Counted { ticket, newcomers }));
            }
            Step::Counted(Counted { ticket, newcomers }) => {
                if let Some((asked, reply)) = self.counts.remove(&ticket) {
                    self.silent.remove(&asked);
                    _ = reply.send((from, newcomers));
                }
            }
            Step::Invite(invite) => self.invite_from_list(&key, invite, None),
            Step::Invited(invite) => {
                let newcomer = self.own.remove(&invite.ticket).filter(|newcomer| newcomer.key == key);
                if newcomer.is_none_or(|newcomer| newcomer.reply.send(Ok(invite.clone())).is_err()) {
                    self.decline(&key, invite);
                }
            }
            _ => {}
        }
    }

    /// If this daemon has been replaced, has `node` turn to the successor from now on.
    fn redirect(&self, node: Peer, key: &JobKey) {
        if self.messenger.is_replaced() {
            self.messenger.tell(node, key, Step::Moved(Moved { is_replaced: true, ..Moved::default() }));
        }
    }

    /// Sends away all who wait here or from here.
    pub(super) fn send_away(&mut self, error: &Error) {
        for (ticket, Newcomer { key, waits_at, reply }) in self.own.drain() {
            self.messenger.tell(waits_at, &key, Step::StopWaiting(ticket));
            _ = reply.send(Err(error.clone()));
        }
        for (key, list) in std::mem::take(&mut self.lists) {
            for (node, ticket) in list {
                self.redirect(node, &key);
                self.messenger.tell(node, &key, Step::TurnedAway(ticket));
            }
        }
    }

    pub(super) fn lost(&mut self, address: PeerId, error: &Error) {
        let peer = Some(address);
        self.lists.retain(|_, list| {
            list.retain(|&(node, _)| node != peer);
            !list.is_empty()
        });
        for (_, newcomer) in self.own.extract_if(|_, newcomer| newcomer.waits_at == peer) {
            _ = newcomer.reply.send(Err(error.clone()));
        }
        let unanswered: Vec<_> = self.counts.extract_if(|_, (asked, _)| *asked == peer).collect();
        if unanswered.iter().any(|(_, (_, reply))| reply.is_closed()) {
            self.note_silent(peer);
        }
    }

    /// The jobs of this node's newcomers.
    pub(super) fn keys(&self) -> impl Iterator<Item = &JobKey> {
        self.own.values().map(|newcomer| &newcomer.key)
    }
}
