//! A newcomer's wait for a `grow`, and how members count those who wait.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{
    Error, ErrorKind, Rank, Result, Vote, grow,
    link::{Invite, JobKey},
};
use scopeguard::{ScopeGuard, defer};
use tokio::time::sleep;

use super::{
    groups::vote,
    joiner::{Joiner, RETRY, unreachable_rendezvous},
    session::Session,
};
use crate::{
    clock::timeout,
    rendezvous::{Joining, Newcomer, Peer, RendezvousHandle},
};

/// How long a rendezvous daemon has to say how many wait there.
const COUNT_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a newcomer tries generations that it cannot reach. Each try holds up the job.
const MOST_MISSES: u32 = 3;

/// Returns the newcomer's place in a generation that the members have committed to.
pub(super) async fn admit(joiner: &Joiner, joining: Joining) -> Result<Arc<Session>> {
    let Some(limit) = joining.preferences.timeout else { return try_generations(joiner, joining).await };
    let late = |_| Error::new(ErrorKind::Timeout, format!("no grow of the job let this newcomer in within {limit:?}"));
    timeout(limit, try_generations(joiner, joining)).await.map_err(late)?
}

async fn try_generations(joiner: &Joiner, mut joining: Joining) -> Result<Arc<Session>> {
    let mut misses = 0;
    loop {
        let Invite { size, generation, .. } = invitation(joiner, &joining).await?;
        let generation = generation.unwrap_or_default();
        (joining.rank, joining.size) = (Rank(generation.first_invited), size);
        match joiner.join_generation(joining.clone(), &generation).await {
            Ok(place) => {
                let decision = vote(&place, 0, Vote::Flag(true), None).await;
                if decision.is_ok_and(|decision| grow::is_admitted(&decision, generation.members)) {
                    return Ok(ScopeGuard::into_inner(place));
                }
            }
            Err(error) if error.kind() == ErrorKind::Unreachable && misses + 1 < MOST_MISSES => misses += 1,
            Err(error) if error.kind() == ErrorKind::Unreachable => return Err(error),
            // An error that names ranks is about others.
            Err(error) if grow::may_retry(&error) || !error.ranks().is_empty() => {}
            Err(error) => return Err(error),
        }
    }
}

/// Waits at the rendezvous daemon, or, while that cannot be reached and the job runs on this node, here.
async fn invitation(joiner: &Joiner, joining: &Joining) -> Result<Invite> {
    let (key, rendezvous) = (&joining.key, joining.preferences.rendezvous);
    let (_permits, mut failing_since) = (joiner.permits(joining)?, None);
    loop {
        let asked = Instant::now();
        let error = match wait_at(&joiner.rendezvous, key, rendezvous).await {
            Err(error) if error.kind() == ErrorKind::Unreachable => error,
            outcome => return outcome,
        };
        if joiner.sessions.has_job(key) {
            let job_leaves = async {
                while joiner.sessions.has_job(key) {
                    sleep(RETRY).await;
                }
            };
            tokio::select! {
                outcome = wait_at(&joiner.rendezvous, key, None) => return outcome,
                () = job_leaves => {}
            }
        }
        // A wait that outlasted any dial had reached the daemon, which has the usual time to come back.
        let limit = 2 * joiner.failure_timeout;
        failing_since.take_if(|_| asked.elapsed() > limit);
        if failing_since.get_or_insert_with(Instant::now).elapsed() > limit {
            let advice = "a newcomer may name any of the job's hosts instead";
            return Err(unreachable_rendezvous(rendezvous, &error).note(advice));
        }
        sleep(RETRY).await;
    }
}

async fn wait_at(rendezvous: &RendezvousHandle, key: &JobKey, waits_at: Peer) -> Result<Invite> {
    let (ticket, key) = (rand::random(), key.clone());
    defer!(rendezvous.send(move |it| it.waitlist.stop_waiting(ticket)));
    rendezvous.ask(move |it, reply| it.waitlist.wait(ticket, Newcomer { key, waits_at, reply })).await?
}

/// How many wait at this daemon, and at the `other` unless that has one of the addresses that others have `counted`.
pub(super) async fn count(
    rendezvous: &RendezvousHandle,
    key: JobKey,
    other: impl Future<Output = Peer>,
    counted: &[String],
) -> Result<u32> {
    let ask = |at| rendezvous.ask(move |it, reply| it.waitlist.count(&key, at, reply));
    let is_left = |peer: &Peer| peer.is_some_and(|peer| !counted.contains(&peer.to_string()));
    let elsewhere = async {
        let other = Some(other.await).filter(is_left)?;
        ask.clone()(other).await.ok().filter(|(from, _)| is_left(from))
    };
    let elsewhere = timeout(COUNT_TIMEOUT, elsewhere).await.ok().flatten().map_or(0, |(_, count)| count);
    Ok(ask(None).await?.1.saturating_add(elsewhere))
}
