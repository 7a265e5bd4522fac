//! The `Muster` service.

use std::sync::Arc;

use muster_api::{
    Error, ErrorKind, GroupId, Result, Vote,
    v1::{self, muster_server::Muster},
};
use tonic::{Request, Response, Streaming};

use super::{
    caller::Caller,
    cancel::time_allowed,
    groups::{form, limit_of, shrink, vote},
    grow::grow,
    join::join,
    joiner::Joiner,
    relay,
    reply::{Answer, Replies},
    run::run,
    session::{Session, Sessions},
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

impl Service {
    fn group(&self, request: &Request<v1::GroupRequest>) -> Result<(Arc<Session>, GroupId)> {
        let session = self.sessions.find(request.get_ref().session, uid(request)?)?;
        let group = session.membership(&mut session.calls.lock(), request.get_ref().group)?.id;
        Ok((session, group))
    }
}

/// Returns a predecessor's answer to a call that names one of its sessions.
macro_rules! pass_on {
    ($service:ident, $call:ident, $request:ident) => {
        if let Some(mut owner) =
            relay::owner(&$service.sessions.lineage, $request.get_ref().session, uid(&$request)?).await?
        {
            return owner.$call($request).await;
        }
    };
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
        pass_on!(self, leave, request);
        let session = self.sessions.find(request.get_ref().session, uid(&request)?)?;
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
        pass_on!(self, form_group, request);
        let session = self.sessions.find(request.get_ref().session, uid(&request)?)?;
        let v1::FormGroupRequest { parent, ranks, key, .. } = request.into_inner();
        let (reply, mut unanswered) = form(&session, parent, &ranks, key).await?;
        unanswered.answered();
        Ok(Response::new(reply))
    }

    async fn shrink_group(&self, request: Request<v1::GroupRequest>) -> Answer<v1::ShrinkGroupReply> {
        pass_on!(self, shrink_group, request);
        Ok(Response::new(shrink(&self.sessions, uid(&request)?, request.into_inner()).await?))
    }

    async fn agree_group(&self, request: Request<v1::AgreeGroupRequest>) -> Answer<v1::AgreeGroupReply> {
        pass_on!(self, agree_group, request);
        let session = self.sessions.find(request.get_ref().session, uid(&request)?)?;
        let v1::AgreeGroupRequest { group, flag, timeout_ms, .. } = request.into_inner();
        let decision = vote(&session, group, Vote::Flag(flag), limit_of(timeout_ms, &session)).await?;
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
        pass_on!(self, free_group, request);
        let (session, group) = self.group(&request)?;
        let rank = session.rank;
        session.calls.lock().groups.remove(&group);
        session.calls.lock().refused.remove(&group);
        let freed = session.on_group(group, move |job| job.free(rank, group)).await;
        let deferred = session.calls.lock().deferred.remove(&group);
        Ok(deferred.map_or(freed, Err).map(|()| Response::new(v1::GroupReply {}))?)
    }

    async fn abort_group(&self, request: Request<v1::GroupRequest>) -> Answer<v1::GroupReply> {
        pass_on!(self, abort_group, request);
        let (session, group) = self.group(&request)?;
        let rank = session.rank;
        session.on_group(group, move |job| job.abort(rank, group)).await?;
        Ok(Response::new(v1::GroupReply {}))
    }

    async fn run(&self, request: Request<v1::RunRequest>) -> Answer<Self::RunStream> {
        let session = request.get_ref().operation.as_ref().map_or(0, |operation| operation.session);
        if let Some(mut owner) = relay::owner(&self.sessions.lineage, session, uid(&request)?).await? {
            return Ok(Response::new(Box::pin(owner.run(request).await?.into_inner())));
        }
        Ok(Response::new(run(
            &self.sessions,
            caller(&request)?,
            time_allowed(request.metadata()),
            request.into_inner(),
        )?))
    }

    async fn transfer(&self, request: Request<Streaming<v1::TransferRequest>>) -> Answer<Self::TransferStream> {
        Ok(Response::new(transfer(
            self.sessions.clone(),
            caller(&request)?,
            time_allowed(request.metadata()),
            request.into_inner(),
        )))
    }

    async fn status(&self, request: Request<v1::StatusRequest>) -> Answer<v1::StatusReply> {
        if request.get_ref().brief {
            return Ok(Response::new(self.reporter.brief()));
        }
        Ok(Response::new(self.reporter.status(&caller(&request)?, &request.get_ref().job).await?))
    }
}
