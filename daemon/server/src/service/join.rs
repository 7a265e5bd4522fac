//! The `Join` call.

use std::{sync::Arc, time::Duration};

use muster_api::{DEFAULT_TIMEOUT, Error, ErrorKind, MAX_RANKS, PROTOCOL_VERSION, Rank, Result, link::JobKey, v1};
use muster_schedule::{Forced, profile::Profile};
use rustix::process::{PidfdFlags, pidfd_open};
use scopeguard::ScopeGuard;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{
    caller::Caller,
    joiner::{Joiner, locate},
    newcomers,
    reply::Replies,
    session::Session,
};
use crate::{
    job::Preferences,
    rendezvous::Joining,
    watched::{death, watch},
};

const LONGEST_NAME: usize = 1024;

pub(super) async fn join(joiner: &Joiner, caller: Caller, request: v1::JoinRequest) -> Result<Replies<v1::JoinReply>> {
    let (name, rank, size) = (request.job.chars().take(80).collect::<String>(), request.rank, request.size);
    let can_rejoin = request.can_rejoin;
    let session = admit(joiner, &caller, request).await.map_err(|error| {
        if !can_rejoin || error.kind() != ErrorKind::DaemonLost {
            let error = error.to_string();
            tracing::warn!(job = name, uid = caller.uid, rank, size, error, "a rank could not join");
        }
        error.context(format_args!("join job {name:?}"))
    })?;
    Ok(stream(&caller, session))
}

/// The one reply, on the stream that keeps the rank alive.
pub(super) fn stream(caller: &Caller, session: Arc<Session>) -> Replies<v1::JoinReply> {
    let pidfd = caller.pid.and_then(|pid| watch(pidfd_open(pid, PidfdFlags::empty()).ok()?).ok());
    let job = &session.job;
    let nodes = job.nodes.iter().map(|node| node.0).collect();
    let reply = v1::JoinReply {
        session: session.id,
        world: job.id.0,
        nodes,
        lanes: job.lanes() as u32,
        terms: job.terms.clone().into(),
        rank: session.rank.0,
        addresses: job.address_texts(),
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
    Box::pin(ReceiverStream::new(replies))
}

async fn admit(joiner: &Joiner, caller: &Caller, request: v1::JoinRequest) -> Result<Arc<Session>> {
    let v1::JoinRequest { job: name, rank, size, token, newcomer, generation, can_rejoin, .. } = request;
    if let Some(theirs) = request.protocol_version.filter(|&theirs| theirs != PROTOCOL_VERSION) {
        let versions = format!("this client speaks protocol version {theirs} and the daemon {PROTOCOL_VERSION}");
        return Err(Error::new(ErrorKind::Refused, format!("{versions}: use one release for both")));
    }
    if name.is_empty() || name.len() > LONGEST_NAME {
        return Err(Error::invalid("job", format!("a name has 1 to {LONGEST_NAME} bytes")));
    }
    if token.len() > LONGEST_NAME {
        return Err(Error::invalid("token", format!("it has more than {LONGEST_NAME} bytes")));
    }
    if !newcomer && !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::invalid("size", format!("a job has 1 to {MAX_RANKS} ranks, not {size}")));
    }
    if !newcomer && rank >= size {
        return Err(Error::invalid("rank", format!("rank {rank} is not in a job of {size}")));
    }
    let profile = if rank == 0 && !newcomer { request.profile } else { String::new() };
    if !profile.is_empty() {
        profile.parse::<Profile>().map_err(|refusal| Error::invalid("profile", refusal))?;
    }
    let location = request.location.parse().map_err(|reason| Error::invalid("location", reason))?;
    let limit =
        Some(request.timeout_ms.map_or(DEFAULT_TIMEOUT, Duration::from_millis)).filter(|limit| !limit.is_zero());
    let forced = Forced::parse(&request.algorithm)?;
    let rendezvous = match locate(joiner.network.as_deref(), request.rendezvous.trim()).await {
        // A job that grows may have lost its rendezvous host, and the name with it.
        Err(_) if generation.is_some() => None,
        located => located?,
    };
    let joining = Joining {
        key: JobKey { uid: caller.uid, name, token, generation: 0 },
        rank: Rank(rank),
        size,
        preferences: Preferences { timeout: limit, forced, reproducible: request.reproducible, rendezvous },
        profile,
        location,
        uses_reserve: caller.uses_reserve,
        can_rejoin,
    };
    match generation {
        _ if newcomer => newcomers::admit(joiner, joining).await,
        Some(generation) => joiner.invite_and_join(&joining, generation).await.map(ScopeGuard::into_inner),
        None => joiner.join(&joining).await,
    }
}
