//! How a rank whose request has been checked gets its place in a job, or in a job's next generation.

use std::{
    net::UdpSocket,
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{
    Error, ErrorKind, Location, Rank, Result, Vote,
    link::{Invite, JobKey},
    v1::Generation,
};
use tokio::{sync::oneshot, time::sleep};

use super::{
    cancel::Unanswered,
    groups::vote,
    session::{Session, Sessions},
};
use crate::{
    clock::timeout,
    config::address,
    job::{
        Preferences,
        limits::{Limits, Permit, out_of_descriptors},
    },
    lane::stopping,
    net::transport::{Network, PeerId},
    rendezvous::{Admission, Event, Joining, Peer, RendezvousHandle, Request},
};

/// The pause before trying again a rendezvous daemon that may still be starting.
pub(super) const RETRY: Duration = Duration::from_millis(200);
/// For how long, unless the failure timeout is far from its default. A wrong address should be named soon.
const RETRY_FOR: Duration = Duration::from_secs(10);
/// How long a rank's predecessor may take to be noticed dead, before the newcomer counts as a duplicate.
const SUCCESSION: Duration = Duration::from_millis(500);
/// How long after its deadline a rank waits to hear who is missing.
const LAST_WORD: Duration = Duration::from_secs(2);
/// How long a generation waits for ranks that were all there a moment ago, and how much longer for each.
const GENERATION_WAIT: Duration = Duration::from_secs(5);
const WAIT_PER_RANK: Duration = Duration::from_millis(1);

/// A process that wants a place.
pub(super) struct Applicant {
    pub(super) key: JobKey,
    pub(super) rank: Rank,
    pub(super) size: u32,
    pub(super) preferences: Preferences,
    /// The text of a profile for the job, or nothing.
    pub(super) profile: String,
    /// Where it takes its node to be.
    pub(super) location: Location,
    /// Whether its connection has a descriptor from the reserve, for which it is refused.
    pub(super) borrows: bool,
    /// See [`Joining::can_rejoin`].
    pub(super) can_rejoin: bool,
}

/// A session of which its rank has not heard yet. Dropping it ends the session.
pub(super) struct Provisional(Arc<Session>, Unanswered);

impl Provisional {
    pub(super) fn session(&self) -> &Arc<Session> {
        &self.0
    }

    pub(super) fn keep(mut self) -> Arc<Session> {
        self.1.answered();
        self.0
    }
}

pub(super) struct Joiner {
    pub(super) sessions: Arc<Sessions>,
    pub(super) limits: Arc<Limits>,
    pub(super) rendezvous: RendezvousHandle,
    pub(super) network: Option<Arc<Network>>,
    pub(super) lanes: usize,
    pub(super) failure_timeout: Duration,
}

impl Joiner {
    /// Joins a job that is starting.
    pub(super) async fn join(&self, applicant: &Applicant) -> Result<Arc<Session>> {
        let Applicant { ref key, rank, preferences: Preferences { timeout: limit, rendezvous, .. }, .. } = *applicant;
        let started = Instant::now();
        if let Some(twin) = self.sessions.of_rank(key, rendezvous, rank)
            && timeout(SUCCESSION, twin.ended()).await.is_err()
        {
            return Err(Error::invalid("rank", format!("duplicate: another process has joined as rank {rank}")));
        }

        let retry_for =
            limit.unwrap_or(Duration::MAX).min(2 * self.failure_timeout).min(RETRY_FOR.max(self.failure_timeout / 3));
        loop {
            match self.enlist(applicant, key, rendezvous, (limit, started)).await {
                Err(error) if error.kind() == ErrorKind::Unreachable && started.elapsed() + RETRY < retry_for => {
                    sleep(RETRY).await
                }
                Err(error) if error.kind() == ErrorKind::Unreachable => {
                    return Err(unreachable_rendezvous(rendezvous, &error));
                }
                outcome => return outcome,
            }
        }
    }

    /// For a member of a group that grows.
    pub(super) async fn invite_and_join(&self, applicant: &Applicant, generation: Generation) -> Result<Provisional> {
        if generation.invited > 0 {
            let other = applicant.preferences.rendezvous.filter(|_| applicant.rank.0 == 0);
            let invite = Invite { ticket: 0, size: applicant.size, generation: Some(generation.clone()) };
            self.rendezvous.send(Event::Lobby(Request::Invite(applicant.key.clone(), invite, other)));
        }
        self.join_generation(applicant, &generation).await
    }

    /// Succeeds once all of the generation's ranks have voted in it, which shows that they live.
    pub(super) async fn join_generation(&self, applicant: &Applicant, generation: &Generation) -> Result<Provisional> {
        let key = JobKey { generation: generation.id, ..applicant.key.clone() };
        let coordinator = locate(self.network.as_deref(), &generation.coordinator).await?;
        let limit = Some(GENERATION_WAIT + WAIT_PER_RANK * applicant.size);
        let session = self.enlist(applicant, &key, coordinator, (limit, Instant::now())).await?;
        let place = Provisional(session.clone(), Unanswered::new(move || session.end()));
        let missing = vote(place.session(), 0, Vote::Flag(true), limit).await?.ranks(|it| it != Some(Vote::Flag(true)));
        if missing.is_empty() {
            Ok(place)
        } else {
            Err(Error::of_ranks(ErrorKind::RankFailed, missing, "did not come"))
        }
    }

    /// What a rank takes of its user's share.
    pub(super) fn permits(&self, applicant: &Applicant) -> Result<[Permit; 2]> {
        let allowance = self.limits.of(applicant.key.uid);
        match applicant.borrows {
            true => allowance.descriptors(2 + self.lanes as u64).and(Err(out_of_descriptors())),
            // Its shared-memory socket, its pidfd and its doorbells.
            false => allowance.rank().and_then(|rank| Ok([rank, allowance.descriptors(2 + self.lanes as u64)?])),
        }
    }

    async fn enlist(
        &self,
        applicant: &Applicant,
        key: &JobKey,
        rendezvous: Peer,
        (limit, started): (Option<Duration>, Instant),
    ) -> Result<Arc<Session>> {
        let Applicant { rank, size, preferences, can_rejoin, .. } = *applicant;
        let permits = self.permits(applicant).inspect_err(|error| {
            self.rendezvous.send(Event::Decline { key: key.clone(), rank, size, rendezvous, error: error.clone() });
        })?;
        let (ticket, (reply, answer)) =
            (Ticket { rendezvous: &self.rendezvous, number: rand::random() }, oneshot::channel());
        let (key, profile, location) = (key.clone(), applicant.profile.clone(), applicant.location.clone());
        let joining =
            Joining { ticket: ticket.number, key, rank, size, rendezvous, profile, location, can_rejoin, reply };
        self.rendezvous.send(Event::Join(joining));
        ticket.wait(answer, limit, started).await.map(|place| self.sessions.open(place, preferences, permits))
    }
}

pub(super) fn unreachable_rendezvous(rendezvous: Peer, cause: &Error) -> Error {
    let peer = rendezvous.map(|address| address.to_string()).unwrap_or_default();
    let message = format!("cannot reach the rendezvous: {cause} (`muster doctor {peer}` looks into it)");
    Error::new(ErrorKind::Unreachable, message)
}

/// Withdraws a rank whose join is still open when the call is dropped.
struct Ticket<'a> {
    rendezvous: &'a RendezvousHandle,
    number: u64,
}

impl Ticket<'_> {
    async fn wait(
        &self,
        mut answer: oneshot::Receiver<Result<Admission>>,
        limit: Option<Duration>,
        started: Instant,
    ) -> Result<Admission> {
        let Some(limit) = limit else { return answer.await.map_err(|_| stopping())? };
        if let Ok(answer) = timeout(limit.saturating_sub(started.elapsed()), &mut answer).await {
            return answer.map_err(|_| stopping())?;
        }
        self.rendezvous.send(Event::Withdraw { ticket: self.number, timeout_ms: limit.as_millis() as u64 });
        let silent =
            || Error::new(ErrorKind::Timeout, format!("the rendezvous daemon did not answer within {limit:?}"));
        timeout(LAST_WORD, answer).await.map_err(|_| silent())?.map_err(|_| stopping())?
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.rendezvous.send(Event::Withdraw { ticket: self.number, timeout_ms: 0 });
    }
}

/// The address of the rendezvous daemon, or `None` if it is this one.
pub(super) async fn locate(network: Option<&Network>, name: &str) -> Result<Option<PeerId>> {
    if name.is_empty() {
        return Ok(None);
    }
    let found = address::look_up(name).await;
    let found = found.map_err(|cause| Error::invalid("rendezvous", format!("{name:?}: {cause}")))?;
    match network {
        Some(network) => Ok(network.choose(name, &found).map(PeerId::any)),
        // Only an address of this machine can be bound.
        None if found.iter().any(|address| UdpSocket::bind((address.ip(), 0)).is_ok()) => Ok(None),
        None => {
            let reason =
                format!("{name:?} is another machine, and this daemon has no network port: start it with --key-file");
            Err(Error::invalid("rendezvous", reason))
        }
    }
}
