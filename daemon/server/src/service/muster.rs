//! The `Muster` service.

use std::sync::Arc;

use muster_api::{
    Error, ErrorKind, Result, Vote,
    v1::{self, muster_server::Muster},
};
use scopeguard::ScopeGuard;
use tonic::{Request, Response, Streaming};

use super::{
    caller::Caller,
    cancel::time_allowed,
    groups::{form, shrink, vote},
    grow::grow,
    join::join,
    joiner::Joiner,
    relay,
    reply::{Answer, Replies},
    run::run,
    session::Sessions,
    status::Reporter,
    transfer::transfer,
};

fn caller<T>(request: &Request<T>) -> Result<Caller> {
    request.extensions().get().cloned().ok_or_else(|| Error::new(ErrorKind::Refused, "the caller's uid is unknown"))
}

pub(super) fn uid<T>(request: &Request<T>) -> Result<u32> {
    caller(request).map(|caller| caller.uid)
}

pub(super) struct Service {
    pub(super) sessions: Arc<Sessions>,
    pub(super) joiner: Joiner,
    pub(super) reporter: Reporter,
}

/// The session that a call names. If it is a predecessor's, this returns that one's answer from the function.
macro_rules! session_or_relay {
    ($service:ident, $call:ident, $request:ident) => {{
        let (session, uid) = ($request.get_ref().session, uid(&$request)?);
        match relay::owner(&$service.sessions.lineage, session, uid).await? {
            Some(mut owner) => return owner.$call($request).await,
            None => $service.sessions.find(session, uid)?,
        }
    }};
}

#[tonic::async_trait]
impl Muster for Service {
    type JoinStream = Replies<v1::JoinReply>;
    type GrowGroupStream = Replies<v1::JoinReply>;
    type RunStream = Replies<v1::RunReply>;
    type TransferStream = Replies<v1::RunReply>;

    async fn join(&self, request: Request<v1::JoinRequest>) -> Answer<Self::JoinStream> {
        Ok(Response::new(join(&self.joiner, caller(&request)?, request.into_inner()).await?))
    }

    async fn leave(&self, request: Request<v1::LeaveRequest>) -> Answer<v1::LeaveReply> {
        let session = session_or_relay!(self, leave, request);
        let (rank, mut outcome) = (session.rank, Ok(()));
        let answers: Vec<_> =
            (0..session.job.lanes()).map(|lane| session.on_lane(lane, move |job| job.rank_gone(rank, false))).collect();
        session.end();
        for answer in answers {
            outcome = outcome.and(answer.await);
        }
        Ok(outcome.map(|()| Response::new(v1::LeaveReply {}))?)
    }

    async fn form_group(&self, request: Request<v1::FormGroupRequest>) -> Answer<v1::FormGroupReply> {
        let session = session_or_relay!(self, form_group, request);
        let v1::FormGroupRequest { parent, ranks, key, .. } = request.into_inner();
        Ok(Response::new(ScopeGuard::into_inner(form(session, parent, &ranks, key).await?)))
    }

    async fn shrink_group(&self, request: Request<v1::GroupRequest>) -> Answer<v1::ShrinkGroupReply> {
        let session = session_or_relay!(self, shrink_group, request);
        Ok(Response::new(shrink(session, request.get_ref().group).await?))
    }

    async fn agree_group(&self, request: Request<v1::AgreeGroupRequest>) -> Answer<v1::AgreeGroupReply> {
        let session = session_or_relay!(self, agree_group, request);
        let v1::AgreeGroupRequest { group, flag, timeout_ms, .. } = request.into_inner();
        let decision = vote(&session, group, Vote::Flag(flag), session.time_limit(timeout_ms)).await?;
        Ok(Response::new(v1::AgreeGroupReply { flag: decision.is_unanimous() }))
    }

    async fn grow_group(&self, request: Request<v1::GrowGroupRequest>) -> Answer<Self::GrowGroupStream> {
        if let Some(mut owner) = relay::owner(&self.sessions.lineage, request.get_ref().session, uid(&request)?).await?
        {
            return Ok(Response::new(Box::pin(owner.grow_group(request).await?.into_inner())));
        }
        Ok(Response::new(grow(&self.joiner, caller(&request)?, request.into_inner()).await?))
    }

    async fn free_group(&self, request: Request<v1::GroupRequest>) -> Answer<v1::GroupReply> {
        let session = session_or_relay!(self, free_group, request);
        let (rank, group) = (session.rank, session.membership(&mut session.calls.lock(), request.get_ref().group)?.id);
        session.calls.lock().groups.remove(&group);
        session.calls.lock().refused.remove(&group);
        let freed = session.on_group(group, move |job| job.free(rank, group)).await;
        let deferred = session.calls.lock().deferred.remove(&group);
        Ok(deferred.map_or(freed, Err).map(|()| Response::new(v1::GroupReply {}))?)
    }

    async fn abort_group(&self, request: Request<v1::GroupRequest>) -> Answer<v1::GroupReply> {
        let session = session_or_relay!(self, abort_group, request);
        let (rank, group) = (session.rank, session.membership(&mut session.calls.lock(), request.get_ref().group)?.id);
        session.on_group(group, move |job| job.abort(rank, group)).await?;
        Ok(Response::new(v1::GroupReply {}))
    }

    async fn run(&self, request: Request<v1::RunRequest>) -> Answer<Self::RunStream> {
        let session = request.get_ref().operation.as_ref().map_or(0, |operation| operation.session);
        if let Some(mut owner) = relay::owner(&self.sessions.lineage, session, uid(&request)?).await? {
            return Ok(Response::new(Box::pin(owner.run(request).await?.into_inner())));
        }
        let (caller, allowed) = (caller(&request)?, time_allowed(request.metadata()));
        Ok(Response::new(run(&self.sessions, caller, allowed, request.into_inner())?))
    }

    async fn transfer(&self, request: Request<Streaming<v1::TransferRequest>>) -> Answer<Self::TransferStream> {
        let (caller, allowed) = (caller(&request)?, time_allowed(request.metadata()));
        Ok(Response::new(transfer(self.sessions.clone(), caller, allowed, request.into_inner())))
    }

    async fn status(&self, request: Request<v1::StatusRequest>) -> Answer<v1::StatusReply> {
        if request.get_ref().brief {
            return Ok(Response::new(self.reporter.brief()));
        }
        Ok(Response::new(self.reporter.status(&caller(&request)?, &request.get_ref().job).await?))
    }
}
