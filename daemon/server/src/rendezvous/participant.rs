//! A node's half: enlists its ranks, sets the job up on its lanes, and lets the ranks in.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
};

use muster_api::{
    Error, Rank, Result,
    link::{Decline, Enlist, JobKey, Offer, Refuse, Start, Withdraw, rendezvous::Step},
    v1::JobStatus,
};
use tokio::sync::oneshot;

use super::{Machine, Peer, draining, tell};
use crate::{
    daemon::Shared,
    job::Job,
    job::limits::Claim,
    service::session::{Lifeline, Preferences, Session},
};

/// A local rank's wish to join.
pub(crate) struct Joining {
    pub(crate) ticket: u64,
    pub(crate) key: JobKey,
    pub(crate) rank: Rank,
    pub(crate) size: u32,
    pub(crate) rendezvous: Peer,
    pub(crate) preferences: Preferences,
    /// The text of a profile for the job, or nothing.
    pub(crate) profile: String,
    pub(crate) reply: oneshot::Sender<Result<Lifeline>>,
}

impl Joining {
    fn answer(self, outcome: Result<Lifeline>) {
        // If the rank has died, the lifeline is dropped, which tells its job.
        let _ = self.reply.send(outcome);
    }
}

pub(super) struct Participant {
    shared: Arc<Shared>,
    machine: Machine,
    /// By ticket. Once the job is set up here, each has its lifeline while the other nodes get ready.
    waiting: HashMap<u64, (Joining, Option<Lifeline>)>,
}

impl Participant {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Participant { shared, machine: Machine::here(), waiting: HashMap::new() }
    }

    pub(super) fn apply(&mut self, joining: Joining) {
        if let Some(error) = draining(&self.shared) {
            return self.decline(joining, None, error);
        }
        let Joining { ticket, rank, size, rendezvous, ref key, .. } = joining;
        let offer = Some(Offer {
            lanes: self.shared.lanes.len() as u32,
            early_budget: self.shared.config.early_budget,
            bandwidth: self.shared.rendezvous.bandwidth(),
            machine: self.machine.words(),
        });
        let is_first = || !self.waiting.values().any(|(other, lifeline)| lifeline.is_none() && other.key == *key);
        let node_profile = self.shared.config.profile.as_ref().filter(|_| is_first()).map(ToString::to_string);
        let (node_profile, job_profile) = (node_profile.unwrap_or_default(), joining.profile.clone());
        let enlist = Enlist { ticket, rank: rank.0, size, offer, node_profile, job_profile };
        tell(&self.shared, rendezvous, key, Step::Enlist(enlist));
        self.waiting.insert(ticket, (joining, None));
    }

    fn decline(&self, joining: Joining, ticket: Option<u64>, error: Error) {
        let Joining { rank, size, rendezvous, ref key, .. } = joining;
        let decline = Decline { ticket, rank: rank.0, size, error: Some(error.clone().into()) };
        tell(&self.shared, rendezvous, key, Step::Decline(decline));
        joining.answer(Err(error));
    }

    /// Refuses the ranks whose job has not been set up.
    pub(super) fn drain(&mut self, error: &Error) {
        let unstarted: Vec<_> = self.waiting.extract_if(|_, (_, lifeline)| lifeline.is_none()).collect();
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
        tell(&self.shared, joining.rendezvous, &joining.key, Step::Withdraw(Withdraw { ticket, timeout_ms }));
        if timeout_ms == 0 {
            self.waiting.remove(&ticket);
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
                    let waiting = tickets.get(&rank.0).and_then(|ticket| self.waiting.get_mut(ticket));
                    let preferences =
                        waiting.as_ref().map(|(joining, _)| joining.preferences).unwrap_or_default();
                    // The lifeline of a rank that has died is dropped at once.
                    let lifeline = Session::open(&self.shared, job.clone(), rank, preferences);
                    waiting.into_iter().zip([lifeline]).for_each(|((_, slot), lifeline)| *slot = Some(lifeline));
                }
            }
            Err(error) => {
                let joinings = start.tickets.keys().filter_map(|ticket| self.waiting.remove(ticket));
                joinings.for_each(|(joining, _)| joining.answer(Err(error.clone())));
            }
        }
        tell(&self.shared, rendezvous, &key, Step::Ready(start.job));
    }

    async fn set_up(&self, key: JobKey, start: &Start) -> Result<Arc<Job>> {
        Claim::Newcomer.check()?;
        let job = Arc::new(Job::new(key, start, &self.shared)?);
        // The world's lane goes first, since only it can fail.
        let world = job.id.lane(job.lanes());
        for lane in (0..job.lanes()).map(|offset| &self.shared.lanes[(world + offset) % job.lanes()]) {
            let job = job.clone();
            lane.call(move |lane| lane.add_job(job)).await??;
        }
        Ok(job)
    }

    pub(super) fn go(&mut self, job: u64) {
        let ready =
            self.waiting.extract_if(|_, (_, lifeline)| lifeline.as_ref().is_some_and(|line| line.0.job.id.0 == job));
        for (joining, lifeline) in ready.filter_map(|(_, (joining, lifeline))| Some((joining, lifeline?))) {
            joining.answer(Ok(lifeline));
        }
    }

    pub(super) fn lost(&mut self, address: SocketAddr, error: &Error) {
        for (_, (joining, _)) in
            self.waiting.extract_if(|_, (joining, _)| joining.rendezvous == Some(address))
        {
            joining.answer(Err(error.clone()));
        }
    }

    pub(super) fn status(&self) -> Vec<JobStatus> {
        let mut jobs = BTreeMap::new();
        for (Joining { key, rank, size, .. }, _) in self.waiting.values().filter(|(_, lifeline)| lifeline.is_none())
        {
            let job = JobStatus { name: key.name.clone(), uid: key.uid, size: *size, ..JobStatus::default() };
            jobs.entry((key.uid, &key.name, &key.token)).or_insert(job).local_ranks.push(rank.0);
        }
        jobs.into_values().collect()
    }
}
