//! The `Join` call.

use std::{
    net::UdpSocket,
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{DEFAULT_TIMEOUT, Error, ErrorKind, MAX_RANKS, PROTOCOL_VERSION, Rank, Result, link::JobKey, v1};
use muster_schedule::{Forced, profile::Profile};
use rustix::process::{PidfdFlags, pidfd_open};
use tokio::{
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    caller::Caller,
    reply::Replies,
    session::{Session, Sessions},
};
use crate::{
    config::address,
    job::{
        Preferences,
        limits::{Limits, out_of_descriptors},
    },
    lane::stopping,
    net::transport::{Network, PeerId},
    rendezvous::{Admission, Event, Joining, RendezvousHandle},
    watched::{death, watch},
};

const LONGEST_NAME: usize = 1024;
/// The pause before trying again a rendezvous daemon that may still be starting.
const RETRY: Duration = Duration::from_millis(200);
/// How long a rank's predecessor may take to be noticed dead, before the newcomer counts as a duplicate.
const SUCCESSION: Duration = Duration::from_millis(500);
/// How long after its deadline a rank waits to hear who is missing.
const LAST_WORD: Duration = Duration::from_secs(2);

pub(super) struct Joiner {
    pub(super) sessions: Arc<Sessions>,
    pub(super) limits: Arc<Limits>,
    pub(super) rendezvous: RendezvousHandle,
    pub(super) network: Option<Arc<Network>>,
    pub(super) lanes: usize,
    pub(super) failure_timeout: Duration,
}

impl Joiner {
    pub(super) async fn join(&self, caller: Caller, request: v1::JoinRequest) -> Result<Replies<v1::JoinReply>> {
        let (name, rank, size) = (request.job.chars().take(80).collect::<String>(), request.rank, request.size);
        let session = self.admit(caller.uid, caller.borrows, request).await.map_err(|error| {
            tracing::warn!(
                job = name,
                uid = caller.uid,
                rank,
                size,
                error = error.to_string(),
                "a rank could not join"
            );
            error.context(format_args!("join job {name:?}"))
        })?;
        let pidfd = caller.pid.and_then(|pid| watch(pidfd_open(pid, PidfdFlags::empty()).ok()?).ok());
        let job = &session.job;
        let nodes = job.nodes.iter().map(|node| node.0).collect();
        let reply = v1::JoinReply {
            session: session.id,
            world: job.id.0,
            nodes,
            lanes: job.lanes() as u32,
            terms: job.terms.clone().into(),
        };
        let (sender, replies) = mpsc::channel(1);
        tokio::spawn(async move {
            if sender.send(Ok(reply)).await.is_ok() {
                tokio::select! {
                    () = sender.closed() => {}
                    () = death(pidfd.as_ref()) => {}
                    () = session.ended() => {}
                }
            }
            // Once there is an arena, its connection shows whether the rank lives.
            if session.arena.get().is_none() {
                session.end();
            }
        });
        Ok(Box::pin(ReceiverStream::new(replies)))
    }

    /// A caller that `borrows` its descriptor from the reserve is refused.
    async fn admit(&self, uid: u32, borrows: bool, request: v1::JoinRequest) -> Result<Arc<Session>> {
        let v1::JoinRequest {
            job: name,
            rank,
            size,
            rendezvous,
            token,
            timeout_ms,
            algorithm,
            reproducible,
            protocol_version,
            profile,
        } = request;
        if let Some(theirs) = protocol_version.filter(|&theirs| theirs != PROTOCOL_VERSION) {
            let versions = format!("this client speaks protocol version {theirs} and the daemon {PROTOCOL_VERSION}");
            return Err(Error::new(ErrorKind::Refused, format!("{versions}: use one release for both")));
        }
        if name.is_empty() || name.len() > LONGEST_NAME {
            return Err(Error::invalid("job", format!("a name has 1 to {LONGEST_NAME} bytes")));
        }
        if token.len() > LONGEST_NAME {
            return Err(Error::invalid("token", format!("it has more than {LONGEST_NAME} bytes")));
        }
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::invalid("size", format!("a job has 1 to {MAX_RANKS} ranks, not {size}")));
        }
        if rank >= size {
            return Err(Error::invalid("rank", format!("rank {rank} is not in a job of {size}")));
        }
        let profile = if rank == 0 { profile } else { String::new() };
        if !profile.is_empty() {
            profile.parse::<Profile>().map_err(|refusal| Error::invalid("profile", refusal))?;
        }
        let limit = Some(timeout_ms.map_or(DEFAULT_TIMEOUT, Duration::from_millis)).filter(|limit| !limit.is_zero());
        let forced = Forced::parse(&algorithm)?;
        let (key, rank, started) = (JobKey { uid, name, token }, Rank(rank), Instant::now());
        let rendezvous = locate(self.network.as_deref(), rendezvous.trim()).await?;
        let preferences = Preferences { timeout: limit, forced, reproducible, rendezvous };

        if let Some(twin) = self.sessions.of_rank(&key, rendezvous, rank)
            && timeout(SUCCESSION, twin.ended()).await.is_err()
        {
            return Err(Error::invalid("rank", format!("duplicate: another process has joined as rank {rank}")));
        }

        let allowance = self.limits.of(uid);
        let permit = match borrows {
            true => allowance.descriptors(2 + self.lanes as u64).and(Err(out_of_descriptors())),
            // Its shared-memory socket, its pidfd and its doorbells.
            false => allowance.rank().and_then(|rank| Ok([rank, allowance.descriptors(2 + self.lanes as u64)?])),
        };
        let permit = permit.inspect_err(|error| {
            self.rendezvous.send(Event::Decline { key: key.clone(), rank, size, rendezvous, error: error.clone() });
        })?;
        let retry_for = limit.unwrap_or(Duration::MAX).min(2 * self.failure_timeout);
        loop {
            let (ticket, (reply, answer)) =
                (Ticket { rendezvous: &self.rendezvous, number: rand::random() }, oneshot::channel());
            let (key, profile) = (key.clone(), profile.clone());
            let joining = Joining { ticket: ticket.number, key, rank, size, rendezvous, profile, reply };
            self.rendezvous.send(Event::Join(joining));
            match ticket.wait(answer, limit, started).await {
                Err(error) if error.kind() == ErrorKind::Unreachable && started.elapsed() + RETRY < retry_for => {
                    sleep(RETRY).await
                }
                Err(error) if error.kind() == ErrorKind::Unreachable => {
                    let peer = rendezvous.map(|address| address.to_string()).unwrap_or_default();
                    let message =
                        format!("cannot reach the rendezvous: {error} (`muster doctor {peer}` looks into it)");
                    return Err(Error::new(ErrorKind::Unreachable, message));
                }
                outcome => return outcome.map(|place| self.sessions.open(place, preferences, permit)),
            }
        }
    }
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
async fn locate(network: Option<&Network>, name: &str) -> Result<Option<PeerId>> {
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
