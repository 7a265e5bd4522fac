//! A node's half: enlists its ranks, sets the job up on its lanes, and lets the ranks in.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use muster_api::{
    Error, Location, Rank, Result,
    link::{Decline, Enlist, JobKey, Moved, Offer, Recall, Refuse, Start, Withdraw, rendezvous::Step},
    v1::JobStatus,
};
use tokio::sync::{oneshot, watch};

use super::{
    machine::Machine,
    messenger::{Messenger, Peer, replaced},
    terms,
};
use crate::{
    config::Config,
    job::{
        Job, JobLog,
        limits::{Claim, Limits},
    },
    lane::Lanes,
    net::transport::PeerId,
};

/// A local rank's place in a job that has started. Dropping it tells the job that the rank has died.
pub(crate) struct Admission {
    pub(crate) job: Arc<Job>,
    pub(crate) rank: Rank,
    lanes: Lanes,
}

impl Drop for Admission {
    fn drop(&mut self) {
        let rank = self.rank;
        for lane in 0..self.job.lanes() {
            drop(self.lanes.call_job(lane, self.job.id, move |job| job.rank_gone(rank, true)));
        }
    }
}

/// A local rank's wish to join.
pub(crate) struct Joining {
    pub(crate) ticket: u64,
    pub(crate) key: JobKey,
    pub(crate) rank: Rank,
    pub(crate) size: u32,
    pub(crate) rendezvous: Peer,
    /// The text of a profile for the job, or nothing.
    pub(crate) profile: String,
    /// Where it takes its node to be, which counts if the daemon does not know.
    pub(crate) location: Location,
    /// Whether its client joins again when it hears that the daemon has been replaced.
    pub(crate) can_rejoin: bool,
    pub(crate) reply: oneshot::Sender<Result<Admission>>,
}

impl Joining {
    fn answer(self, outcome: Result<Admission>) {
        // If the rank has died, the place is dropped, which tells its job.
        let _ = self.reply.send(outcome);
    }
}

pub(crate) struct Participant {
    messenger: Messenger,
    config: watch::Receiver<Config>,
    limits: Arc<Limits>,
    log: Arc<JobLog>,
    /// The bytes a second that a lane last measured.
    bandwidth: Arc<AtomicU64>,
    machine: Machine,
    /// Why it takes no new rank, once the daemon drains.
    draining: Option<Error>,
    /// Whether a successor holds the daemon's sockets.
    is_replaced: bool,
    /// By ticket. Once the job is set up here, each has its place while the other nodes get ready.
    waiting: HashMap<u64, (Joining, Option<Admission>)>,
    /// Who waits to hear which of a job's ranks are missing. One answer serves them all.
    asking: HashMap<JobKey, Vec<oneshot::Sender<Vec<u32>>>>,
}

impl Participant {
    pub(crate) fn new(
        messenger: Messenger,
        config: watch::Receiver<Config>,
        limits: Arc<Limits>,
        log: Arc<JobLog>,
        bandwidth: Arc<AtomicU64>,
    ) -> Self {
        let (machine, waiting, asking) = (Machine::here(), HashMap::new(), HashMap::new());
        Participant {
            messenger,
            config,
            limits,
            log,
            bandwidth,
            machine,
            draining: None,
            is_replaced: false,
            waiting,
            asking,
        }
    }

    pub(super) fn join(&mut self, joining: Joining) {
        let is_first = !self.waiting.values().any(|(other, place)| place.is_none() && other.key == joining.key);
        self.enlist(joining, is_first);
    }

    /// Ranks that have not been given a place yet are called back, so that they join the successor with their neighbours.
    pub(super) fn set_replaced(&mut self, is_replaced: bool) {
        self.is_replaced = is_replaced;
        let mut recalls = HashMap::<_, Vec<u64>>::new();
        for (&ticket, (joining, place)) in &self.waiting {
            if is_replaced && joining.can_rejoin && place.is_none() {
                recalls.entry((joining.rendezvous, &joining.key)).or_default().push(ticket);
            }
        }
        for ((rendezvous, key), tickets) in recalls {
            self.messenger.tell(rendezvous, key, Step::Recall(Recall { tickets }));
        }
    }

    pub(super) fn moved(&mut self, from: Peer, key: &JobKey, Moved { ticket, is_replaced, decline }: Moved) {
        if let Some(from) = from.filter(|_| is_replaced) {
            drop(self.messenger.lanes.call(0, move |lane| lane.links().forget_aliases(from)));
        }
        if let Some((decline, from)) = decline.zip(from.or(self.messenger.address)) {
            self.messenger.tell(Some(PeerId::any(from.address)), key, Step::Decline(decline));
        }
        if let Some((joining, _)) = self.waiting.remove(&ticket) {
            self.enlist(joining, true);
        }
    }

    fn enlist(&mut self, mut joining: Joining, with_profile: bool) {
        if self.is_replaced {
            // A rank that cannot move stays as a node of its own, which needs a link to the successor.
            let Some(successor) = self.messenger.successor().filter(|_| !joining.can_rejoin) else {
                return joining.answer(Err(replaced()));
            };
            joining.rendezvous.get_or_insert(successor);
        }
        if let Some(error) = self.draining.clone() {
            return self.decline(joining, None, error);
        }
        let Joining { ticket, rank, size, rendezvous, ref key, .. } = joining;
        let location = Some(self.config.borrow().location.clone()).filter(|own| !own.is_empty());
        let offer = Some(Offer {
            lanes: self.config.borrow().threads as u32,
            early_budget: self.config.borrow().early_budget,
            bandwidth: self.bandwidth.load(Relaxed),
            machine: self.machine.words(),
            location: location.as_ref().unwrap_or(&joining.location).to_string(),
        });
        let node_profile = self.config.borrow().profile.as_ref().filter(|_| with_profile).map(ToString::to_string);
        let (node_profile, job_profile) = (node_profile.unwrap_or_default(), joining.profile.clone());
        let enlist = Enlist { ticket, rank: rank.0, size, offer, node_profile, job_profile };
        self.messenger.tell(rendezvous, key, Step::Enlist(enlist));
        self.waiting.insert(ticket, (joining, None));
    }

    fn decline(&self, joining: Joining, ticket: Option<u64>, error: Error) {
        let Joining { rank, size, rendezvous, ref key, .. } = joining;
        let decline = Decline { ticket, rank: rank.0, size, error: Some(error.clone().into()) };
        self.messenger.tell(rendezvous, key, Step::Decline(decline));
        joining.answer(Err(error));
    }

    /// Refuses the ranks whose job has not been set up.
    pub(super) fn drain(&mut self, error: &Error) {
        self.draining = Some(error.clone());
        let unstarted: Vec<_> = self.waiting.extract_if(|_, (_, place)| place.is_none()).collect();
        for (ticket, (joining, _)) in unstarted {
            self.decline(joining, Some(ticket), error.clone());
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &JobKey> {
        self.waiting.values().map(|(joining, _)| &joining.key)
    }

    /// A rank whose deadline has passed stays, to hear who is missing.
    pub(super) fn withdraw(&mut self, ticket: u64, timeout_ms: u64) {
        let Some((joining, _)) = self.waiting.get(&ticket) else { return };
        self.messenger.tell(joining.rendezvous, &joining.key, Step::Withdraw(Withdraw { ticket, timeout_ms }));
        if timeout_ms == 0 {
            tracing::info!(
                job = joining.key.name,
                uid = joining.key.uid,
                rank = joining.rank.0,
                "a rank gave up joining"
            );
            self.waiting.remove(&ticket);
        }
    }

    pub(super) fn list_missing(&mut self, key: JobKey, reply: oneshot::Sender<Vec<u32>>) {
        // An answer may have been lost with its link.
        self.asking.retain(|_, replies| {
            replies.retain(|reply| !reply.is_closed());
            !replies.is_empty()
        });
        let Some((joining, _)) = self.waiting.values().find(|(other, _)| other.key == key) else { return };
        if !self.asking.contains_key(&key) {
            self.messenger.tell(joining.rendezvous, &key, Step::ListMissing(true));
        }
        self.asking.entry(key).or_default().push(reply);
    }

    pub(super) fn missing(&mut self, key: &JobKey, ranks: &[u32]) {
        for reply in self.asking.remove(key).unwrap_or_default() {
            // Whoever has stopped waiting wants no answer.
            let _ = reply.send(ranks.to_vec());
        }
    }

    pub(super) fn refused(&mut self, Refuse { ticket, error }: Refuse) {
        if let Some((joining, _)) = self.waiting.remove(&ticket) {
            joining.answer(Err(error.unwrap_or_default().into()));
        }
    }

    pub(super) async fn start(&mut self, rendezvous: Peer, key: JobKey, start: Start) {
        match self.set_up(key.clone(), &start).await {
            Ok(job) => {
                let tickets: HashMap<u32, u64> = start.tickets.iter().map(|(&ticket, &rank)| (rank, ticket)).collect();
                for rank in job.local_ranks() {
                    // The place of a rank that has died is dropped at once.
                    let place = Admission { job: job.clone(), rank, lanes: self.messenger.lanes.clone() };
                    if let Some((joining, slot)) = tickets.get(&rank.0).and_then(|ticket| self.waiting.get_mut(ticket))
                    {
                        // The job starts at this very daemon, whoever holds its address by now.
                        (joining.rendezvous, *slot) = (rendezvous, Some(place));
                    }
                }
            }
            Err(error) => {
                let refused = start.tickets.keys().filter_map(|ticket| self.waiting.remove(ticket));
                refused.for_each(|(joining, _)| joining.answer(Err(error.clone())));
            }
        }
        self.messenger.tell(rendezvous, &key, Step::Ready(start.job));
    }

    async fn set_up(&self, key: JobKey, start: &Start) -> Result<Arc<Job>> {
        Claim::Newcomer.check()?;
        let (table, allowance) = (terms::table(&start.terms.clone().unwrap_or_default())?, self.limits.of(key.uid));
        let job = Arc::new(Job::new(key, start, table, &self.config.borrow(), allowance, self.log.clone())?);
        if !start.further.is_empty() {
            // Any node may have to be dialled after its advertised address has failed.
            let all: Vec<_> = start.addresses.iter().map(|it| it.parse()).zip(start.further.clone()).collect();
            let learned = self.messenger.lanes.call(0, move |lane| {
                for (address, further) in all {
                    if let (Ok(address), Some(book)) = (address, lane.links().addresses()) {
                        book.learn(address, &further);
                    }
                }
            });
            learned.await?;
        }
        // The world's lane goes first, since only it can fail.
        let world = job.id.lane(job.lanes());
        for lane in (0..job.lanes()).map(|offset| (world + offset) % job.lanes()) {
            let job = job.clone();
            self.messenger.lanes.call(lane, move |lane| lane.add_job(job)).await??;
        }
        Ok(job)
    }

    pub(super) fn go(&mut self, job: u64) {
        let ready = self.waiting.extract_if(|_, (_, place)| place.as_ref().is_some_and(|place| place.job.id.0 == job));
        for (joining, place) in ready.filter_map(|(_, (joining, place))| Some((joining, place?))) {
            joining.answer(Ok(place));
        }
    }

    pub(super) fn lost(&mut self, address: PeerId, error: &Error) {
        for (_, (joining, _)) in self.waiting.extract_if(|_, (joining, _)| joining.rendezvous == Some(address)) {
            joining.answer(Err(error.clone()));
        }
    }

    pub(super) fn status(&self) -> Vec<JobStatus> {
        let mut jobs = BTreeMap::new();
        for (Joining { key, rank, size, .. }, _) in self.waiting.values().filter(|(_, place)| place.is_none()) {
            let job = JobStatus { name: key.name.clone(), uid: key.uid, size: *size, ..JobStatus::default() };
            jobs.entry((key.uid, &key.name, &key.token)).or_insert(job).local_ranks.push(rank.0);
        }
        jobs.into_values().collect()
    }
}
