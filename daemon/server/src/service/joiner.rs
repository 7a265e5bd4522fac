//! How a rank whose request has been checked gets its place in a job, or in a job's next generation.

use std::{
    net::UdpSocket,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{Error, ErrorKind, Result, Vote, link::Invite, v1::Generation};
use scopeguard::{ScopeGuard, defer, guard};
use tokio::time::sleep;

use super::{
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
    net::transport::{Network, PeerId},
    rendezvous::{Joining, Peer, RendezvousHandle},
};

/// The pause before trying again a rendezvous daemon that may still be starting.
pub(super) const RETRY: Duration = Duration::from_millis(200);
/// For how long, unless the failure timeout is far from its default. A wrong address should be named soon.
const RETRY_FOR: Duration = Duration::from_secs(10);
/// How long a rank's predecessor may take to be noticed dead, before the newcomer counts as a duplicate.
const DUPLICATE_WAIT: Duration = Duration::from_millis(500);
/// How long after its deadline a rank waits to hear who is missing.
const MISSING_WAIT: Duration = Duration::from_secs(2);
/// How long a generation waits for ranks that were all there a moment ago, and how much longer for each.
const GENERATION_WAIT: Duration = Duration::from_secs(5);
const WAIT_PER_RANK: Duration = Duration::from_millis(1);

/// A session of which its rank has not heard yet. Dropping it ends the session.
pub(super) type Provisional = ScopeGuard<Arc<Session>, fn(Arc<Session>)>;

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
    pub(super) async fn join(&self, joining: &Joining) -> Result<Arc<Session>> {
        let Joining { ref key, rank, preferences: Preferences { timeout: limit, rendezvous, .. }, .. } = *joining;
        let started = Instant::now();
        if let Some(earlier) = self.sessions.of_rank(key, rendezvous, rank)
            && timeout(DUPLICATE_WAIT, earlier.ended()).await.is_err()
        {
            return Err(Error::invalid("rank", format!("duplicate: another process has joined as rank {rank}")));
        }

        let retry_for =
            limit.unwrap_or(Duration::MAX).min(2 * self.failure_timeout).min(RETRY_FOR.max(self.failure_timeout / 3));
        loop {
            match self.enlist(joining.clone(), rendezvous, limit, started).await {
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
    pub(super) async fn invite_and_join(&self, joining: &Joining, generation: Generation) -> Result<Provisional> {
        if generation.invited > 0 {
            let other = joining.preferences.rendezvous.filter(|_| joining.rank.0 == 0);
            let invite = Invite { ticket: 0, size: joining.size, generation: Some(generation.clone()) };
            let key = joining.key.clone();
            self.rendezvous.send(move |it| it.waitlist.invite(&key, invite, other));
        }
        self.join_generation(joining.clone(), &generation).await
    }

    /// Succeeds once all of the generation's ranks have voted in it, which shows that they live.
    pub(super) async fn join_generation(&self, mut joining: Joining, generation: &Generation) -> Result<Provisional> {
        joining.key.generation = generation.id;
        let coordinator = locate(self.network.as_deref(), &generation.coordinator).await?;
        let limit = Some(GENERATION_WAIT + WAIT_PER_RANK * joining.size);
        let session = self.enlist(joining, coordinator, limit, Instant::now()).await?;
        let place: Provisional = guard(session, |session| session.end());
        let missing = vote(&place, 0, Vote::Flag(true), limit).await?.ranks(|it| it != Some(Vote::Flag(true)));
        if missing.is_empty() {
            Ok(place)
        } else {
            Err(Error::of_ranks(ErrorKind::RankFailed, missing, "did not come"))
        }
    }

    /// What a rank takes of its user's share.
    pub(super) fn permits(&self, joining: &Joining) -> Result<[Permit; 2]> {
        let allowance = self.limits.of(joining.key.uid);
        match joining.uses_reserve {
            true => allowance.descriptors(2 + self.lanes as u64).and(Err(out_of_descriptors())),
            // Its shared-memory socket, its pidfd and its doorbells.
            false => allowance.rank().and_then(|rank| Ok([rank, allowance.descriptors(2 + self.lanes as u64)?])),
        }
    }

    /// Waits for a place from the daemon `at`, for a `limit` that began when the call `started`.
    async fn enlist(
        &self,
        joining: Joining,
        at: Peer,
        limit: Option<Duration>,
        started: Instant,
    ) -> Result<Arc<Session>> {
        let permits = self.permits(&joining).inspect_err(|error| {
            let (joining, error) = (joining.clone(), error.clone());
            self.rendezvous.send(move |it| it.participant.decline(&joining, at, None, error));
        })?;
        let (ticket, preferences) = (rand::random(), joining.preferences);
        let withdraw = |timeout_ms| self.rendezvous.send(move |it| it.participant.withdraw(ticket, timeout_ms));
        // The call may be dropped while the join is still open.
        defer!(withdraw(0));
        let mut answer = pin!(self.rendezvous.ask(move |it, reply| it.participant.join(ticket, joining, at, reply)));
        let place = match limit {
            None => answer.await,
            Some(limit) => match timeout(limit.saturating_sub(started.elapsed()), &mut answer).await {
                Ok(place) => place,
                Err(_) => {
                    withdraw(limit.as_millis() as u64);
                    let silent = format!("the rendezvous daemon did not answer within {limit:?}");
                    timeout(MISSING_WAIT, answer).await.map_err(|_| Error::new(ErrorKind::Timeout, silent))?
                }
            },
        };
        Ok(self.sessions.open(place??, preferences, permits))
    }
}

pub(super) fn unreachable_rendezvous(rendezvous: Peer, cause: &Error) -> Error {
    let peer = rendezvous.map(|address| address.to_string()).unwrap_or_default();
    let message = format!("cannot reach the rendezvous: {cause} (`muster doctor {peer}` looks into it)");
    Error::new(ErrorKind::Unreachable, message)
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
