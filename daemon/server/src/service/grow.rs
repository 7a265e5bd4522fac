//! The `GrowGroup` call, in which the daemon takes the [steps](muster_api::grow) that a native client takes itself.

use std::{
    future::ready,
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{
    Decision, GroupId, Result, Vote,
    grow::{self, Hosts, Member},
    link::{JobKey, Terms},
    v1::{self, Generation},
};
use prost::Message;
use scopeguard::ScopeGuard;

use super::{
    caller::Caller,
    groups::vote,
    join::stream,
    joiner::{Joiner, Provisional},
    newcomers,
    reply::Replies,
    session::Session,
};
use crate::rendezvous::Joining;

struct Grower<'a> {
    joiner: &'a Joiner,
    session: Arc<Session>,
    group: GroupId,
    joining: Joining,
    hosts: Hosts,
    started: Instant,
    limit: Option<Duration>,
}

impl Member for Grower<'_> {
    type World = Provisional;

    async fn find_newcomers(&mut self) -> Result<u32> {
        if !self.hosts.counts {
            return Ok(0);
        }
        let Joining { key, rank, preferences, .. } = &self.joining;
        let other = preferences.rendezvous.filter(|_| rank.0 == 0);
        newcomers::count(&self.joiner.rendezvous, key.clone(), ready(other), &self.hosts.addresses).await
    }

    async fn vote(&mut self, cast: Vote) -> Result<Decision> {
        vote(&self.session, self.group.0, cast, self.limit).await
    }

    async fn join(&mut self, size: u32, generation: Generation) -> Result<Provisional> {
        self.joining.size = size;
        self.joiner.invite_and_join(&self.joining, Generation { coordinator: self.hosts.first(), ..generation }).await
    }

    async fn admit(&mut self, world: &Provisional) {
        let _shows_later = vote(world, 0, Vote::Flag(true), self.limit).await;
    }

    async fn pause(&mut self, time: Duration) -> Result<()> {
        tokio::time::sleep(time).await;
        Ok(())
    }

    fn expired(&self) -> Option<Duration> {
        self.limit.filter(|&limit| self.started.elapsed() >= limit)
    }
}

pub(super) async fn grow(
    joiner: &Joiner,
    caller: Caller,
    request: v1::GrowGroupRequest,
) -> Result<Replies<v1::JoinReply>> {
    let session = joiner.sessions.find(request.session, caller.uid)?;
    let (job, preferences) = (session.job.clone(), session.preferences);
    let (group, rank, hosts) = {
        let mut calls = session.calls.lock();
        let place = session.membership(&mut calls, request.group)?;
        let addresses = job.address_texts();
        (place.id, place.rank, Hosts::new(place, |rank| &addresses[job.nodes[rank.index()].index()]))
    };
    let profile = Terms::decode(&job.terms[..]).ok().filter(|_| rank.0 == 0).unwrap_or_default().profile;
    let key = JobKey { generation: 0, ..job.key.clone() };
    let (location, uses_reserve) = (job.table.location(job.here).cloned().unwrap_or_default(), caller.uses_reserve);
    let joining = Joining { key, rank, size: 0, preferences, profile, location, uses_reserve, can_rejoin: false };
    let limit = session.time_limit(request.timeout_ms);
    let mut grower = Grower { joiner, session, group, joining, hosts, started: Instant::now(), limit };
    Ok(match grow::grow(&mut grower, group, rank.0, request.at_least).await? {
        Some(world) => stream(&caller, ScopeGuard::into_inner(world)),
        None => Box::pin(tokio_stream::empty()),
    })
}
