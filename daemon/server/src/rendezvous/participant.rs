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
        Job, JobLog, Preferences,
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

/// A process on this node that wants a place in a job.
#[derive(Clone)]
pub(crate) struct Joining {
    pub(crate) key: JobKey,
    pub(crate) rank: Rank,
    pub(crate) size: u32,
    pub(crate) preferences: Preferences,
    /// The text of a profile for the job, or nothing.
    pub(crate) profile: String,
    /// Where it takes its node to be, which counts if the daemon does not know.
    pub(crate) location: Location,
    /// Whether its connection has a descriptor from the reserve, for which it is refused.
    pub(crate) uses_reserve: bool,
    /// Whether its client joins again when it hears that the daemon has been replaced.
    pub(crate) can_rejoin: bool,
}

struct Waiting {
    joining: Joining,
    /// The daemon with which it is enlisted.
    rendezvous: Peer,
    /// It has one once the job is set up here, while the other nodes get ready.
    place: Option<Admission>,
    reply: oneshot::Sender<Result<Admission>>,
}

impl Waiting {
    fn answer(self, outcome: Result<Admission>) {
        // If the rank has died, the place is dropped, which tells its job.
        let _ = self.reply.send(outcome);
    }
}

/// What it makes offers and jobs of.
pub(crate) struct Resources {
    pub(crate) config: watch::Receiver<Config>,
    pub(crate) limits: Arc<Limits>,
    pub(crate) log: Arc<JobLog>,
    /// The bytes a second that a lane last measured.
    pub(crate) bandwidth: Arc<AtomicU64>,
}

pub(crate) struct Participant {
    messenger: Arc<Messenger>,
    resources: Resources,
    machine: Machine,
    /// By ticket.
    waiting: HashMap<u64, Waiting>,
    /// Who waits to hear which of a job's ranks are missing. One answer serves them all.
    asking: HashMap<JobKey, Vec<oneshot::Sender<Vec<u32>>>>,
}

impl Participant {
    pub(super) fn new(messenger: Arc<Messenger>, resources: Resources) -> Self {
        Participant { messenger, resources, machine: Machine::here(), waiting: HashMap::new(), asking: HashMap::new() }
    }

    pub(crate) fn join(&mut self, ticket: u64, joining: Joining, at: Peer, reply: oneshot::Sender<Result<Admission>>) {
        let is_first = !self.waiting.values().any(|other| other.place.is_none() && other.joining.key == joining.key);
        self.enlist(ticket, Waiting { joining, rendezvous: at, place: None, reply }, is_first);
    }

    /// Calls back the ranks that have not been given a place yet, so that they join the successor with their neighbours.
    pub(super) fn recall(&self) {
        let mut recalls = HashMap::<_, Vec<u64>>::new();
        for (&ticket, Waiting { joining, rendezvous, place, .. }) in &self.waiting {
            if joining.can_rejoin && place.is_none() {
                recalls.entry((*rendezvous, &joining.key)).or_default().push(ticket);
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
        if let Some(waiting) = self.waiting.remove(&ticket) {
            self.enlist(ticket, Waiting { place: None, ..waiting }, true);
        }
    }

    fn enlist(&mut self, ticket: u64, mut waiting: Waiting, with_profile: bool) {
        let joining = &waiting.joining;
        if self.messenger.is_replaced() {
            // A rank that cannot move stays as a node of its own, which needs a link to the successor.
            let Some(successor) = self.messenger.successor().filter(|_| !joining.can_rejoin) else {
                return waiting.answer(Err(replaced()));
            };
            waiting.rendezvous.get_or_insert(successor);
        }
        if let Some(error) = self.messenger.draining.get() {
            self.decline(joining, waiting.rendezvous, None, error.clone());
            return waiting.answer(Err(error.clone()));
        }
        let config = self.resources.config.borrow();
        let offer = Some(Offer {
            lanes: config.threads as u32,
            early_budget: config.early_budget,
            bandwidth: self.resources.bandwidth.load(Relaxed),
            machine: self.machine.words(),
            location: if config.location.is_empty() { &joining.location } else { &config.location }.to_string(),
        });
        let node_profile = config.profile.as_ref().filter(|_| with_profile).map(ToString::to_string);
        let (node_profile, job_profile) = (node_profile.unwrap_or_default(), joining.profile.clone());
        let enlist = Enlist { ticket, rank: joining.rank.0, size: joining.size, offer, node_profile, job_profile };
        self.messenger.tell(waiting.rendezvous, &joining.key, Step::Enlist(enlist));
        self.waiting.insert(ticket, waiting);
    }

    /// This daemon has refused a rank, whose peers should not wait for it. It has a `ticket` if it is enlisted.
    pub(crate) fn decline(&self, joining: &Joining, rendezvous: Peer, ticket: Option<u64>, error: Error) {
        let decline = Decline { ticket, rank: joining.rank.0, size: joining.size, error: Some(error.into()) };
        self.messenger.tell(rendezvous, &joining.key, Step::Decline(decline));
    }

    /// Refuses the ranks whose job has not been set up.
    pub(super) fn drain(&mut self, error: &Error) {
        let unstarted: Vec<_> = self.waiting.extract_if(|_, waiting| waiting.place.is_none()).collect();
        for (ticket, waiting) in unstarted {
            self.decline(&waiting.joining, waiting.rendezvous, Some(ticket), error.clone());
            waiting.answer(Err(error.clone()));
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &JobKey> {
        self.waiting.values().map(|waiting| &waiting.joining.key)
    }

    /// The rank has died, or has waited for so many milliseconds. In that case it stays, to hear who is missing.
    pub(crate) fn withdraw(&mut self, ticket: u64, timeout_ms: u64) {
        let Some(Waiting { joining: Joining { key, rank, .. }, rendezvous, .. }) = self.waiting.get(&ticket) else {
            return;
        };
        self.messenger.tell(*rendezvous, key, Step::Withdraw(Withdraw { ticket, timeout_ms }));
        if timeout_ms == 0 {
            tracing::info!(job = key.name, uid = key.uid, rank = rank.0, "a rank gave up joining");
            self.waiting.remove(&ticket);
        }
    }

    /// Asks which ranks a job that is joining here waits for.
    pub(crate) fn list_missing(&mut self, key: JobKey, reply: oneshot::Sender<Vec<u32>>) {
        // An answer may have been lost with its link.
        self.asking.retain(|_, replies| {
            replies.retain(|reply| !reply.is_closed());
            !replies.is_empty()
        });
        let Some(waiting) = self.waiting.values().find(|waiting| waiting.joining.key == key) else { return };
        if !self.asking.contains_key(&key) {
            self.messenger.tell(waiting.rendezvous, &key, Step::ListMissing(true));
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
        if let Some(waiting) = self.waiting.remove(&ticket) {
            waiting.answer(Err(error.unwrap_or_default().into()));
        }
    }

    pub(super) async fn start(&mut self, rendezvous: Peer, key: JobKey, start: Start) {
        match self.set_up(key.clone(), &start).await {
            Ok(job) => {
                let tickets: HashMap<u32, u64> = start.tickets.iter().map(|(&ticket, &rank)| (rank, ticket)).collect();
                for rank in job.local_ranks() {
                    // The place of a rank that has died is dropped at once.
                    let place = Admission { job: job.clone(), rank, lanes: self.messenger.lanes.clone() };
                    if let Some(waiting) = tickets.get(&rank.0).and_then(|ticket| self.waiting.get_mut(ticket)) {
                        // The job starts at this very daemon, whoever holds its address by now.
                        (waiting.rendezvous, waiting.place) = (rendezvous, Some(place));
                    }
                }
            }
            Err(error) => {
                let refused = start.tickets.keys().filter_map(|ticket| self.waiting.remove(ticket));
                refused.for_each(|waiting| waiting.answer(Err(error.clone())));
            }
        }
        self.messenger.tell(rendezvous, &key, Step::Ready(start.job));
    }

    async fn set_up(&self, key: JobKey, start: &Start) -> Result<Arc<Job>> {
        Claim::Newcomer.check()?;
        let Resources { config, limits, log, .. } = &self.resources;
        let (table, allowance) = (terms::table(&start.terms.clone().unwrap_or_default())?, limits.of(key.uid));
        let job = Arc::new(Job::new(key, start, table, &config.borrow(), allowance, log.clone())?);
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
        for (_, mut waiting) in self.waiting.extract_if(|_, it| it.place.as_ref().is_some_and(|it| it.job.id.0 == job))
        {
            if let Some(place) = waiting.place.take() {
                waiting.answer(Ok(place));
            }
        }
    }

    pub(super) fn lost(&mut self, address: PeerId, error: &Error) {
        for (_, waiting) in self.waiting.extract_if(|_, waiting| waiting.rendezvous == Some(address)) {
            waiting.answer(Err(error.clone()));
        }
    }

    /// The jobs that local ranks are still joining.
    pub(crate) fn status(&self) -> Vec<JobStatus> {
        let mut jobs = BTreeMap::new();
        for Joining { key, rank, size, .. } in
            self.waiting.values().filter(|it| it.place.is_none()).map(|it| &it.joining)
        {
            let job = JobStatus { name: key.name.clone(), uid: key.uid, size: *size, ..JobStatus::default() };
            jobs.entry((key.uid, &key.name, &key.token)).or_insert(job).local_ranks.push(rank.0);
        }
        jobs.into_values().collect()
    }
}
