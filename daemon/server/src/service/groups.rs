//! The `FormGroup`, `ShrinkGroup` and `AgreeGroup` calls.

use std::{sync::Arc, time::Duration};

use muster_api::{Blocks, Decision, Extent, Membership, Result, Vote, v1};
use muster_shm::WHOLE;

use super::{
    cancel::{self, Unanswered},
    operation::Operation,
    session::{Session, Sessions},
};
use crate::lane::{Groups, GrpcRequest, stopping};

/// A group whose id the caller never learns fails, so that its other members do not wait for that rank.
pub(super) async fn form(
    session: &Arc<Session>,
    parent: u64,
    ranks: &[u32],
    key: Option<u64>,
) -> Result<(v1::FormGroupReply, Unanswered)> {
    let (parent, formed) = {
        let mut calls = session.calls.lock();
        let parent = session.membership(&mut calls, parent)?;
        (parent.id, parent.form(ranks, key)?)
    };
    let (rank, group, members) = (session.rank, formed.id, formed.members.clone());
    let abandoned = session.clone();
    let mut unanswered = Unanswered::new(move || {
        abandoned.calls.lock().groups.remove(&group);
        drop(abandoned.on_group(group, move |job| job.abort(rank, group).and(job.free(rank, group))));
        // The call has its place in the parent's count of groups, which a second try would shift.
        if key.is_none() {
            cancel::abort(&abandoned, parent);
        }
    });
    let outcome = session.on_group(group, move |job| job.form_from_grpc(rank, group, members)).await;
    outcome.inspect_err(|_| unanswered.answered())?;
    let reply = v1::FormGroupReply { group: group.0, rank: formed.rank.0 };
    session.calls.lock().groups.insert(group, formed);
    Ok((reply, unanswered))
}

pub(super) async fn shrink(sessions: &Sessions, uid: u32, request: v1::GroupRequest) -> Result<v1::ShrinkGroupReply> {
    let operation = Operation::on_group(sessions, uid, request.session, request.group)?;
    // The others count on this rank from now on, so a caller that gives up must not stop the rest.
    let (reply, mut unanswered) = tokio::spawn(form_survivors(operation)).await.map_err(|_| stopping())??;
    unanswered.answered();
    Ok(reply)
}

async fn form_survivors(operation: Operation) -> Result<(v1::ShrinkGroupReply, Unanswered)> {
    let ranks = Membership::survivors(&cast(&operation, Vote::Shrink, None).await?.1);
    let (v1::FormGroupReply { group, rank }, unanswered) =
        form(&operation.session, operation.group.0, &ranks, Some(Membership::SHRINK_KEY)).await?;
    Ok((v1::ShrinkGroupReply { group, rank, ranks }, unanswered))
}

/// The deadline of a call that may name its own.
pub(super) fn limit_of(timeout_ms: Option<u64>, session: &Session) -> Option<Duration> {
    timeout_ms.map(Duration::from_millis).or(session.local_rank().preferences.timeout).filter(|it| !it.is_zero())
}

/// Takes part in a group's next agreement. The vote stands even if this is dropped.
pub(super) async fn vote(session: &Arc<Session>, group: u64, vote: Vote, limit: Option<Duration>) -> Result<Decision> {
    let (number, words) = cast(&Operation::of(session.clone(), group)?, vote, limit).await?;
    Ok(Decision::from_bytes(number, &words))
}

/// Returns the agreement's number, and what the engine has written of its members.
async fn cast(operation: &Operation, vote: Vote, limit: Option<Duration>) -> Result<(u64, Vec<u8>)> {
    let (session, group) = (&operation.session, operation.group);
    let len = u64::from(operation.size) * if vote == Vote::Shrink { 1 } else { Vote::SIZE };
    let output = operation.stage(&Blocks::single(Extent { offset: 0, len }), WHOLE)?;
    let shared = GrpcRequest::new(0, [None, output.lease]);
    let (caller, region, for_lane) = (session.local_rank(), output.region.clone(), shared.clone());
    let post = move |job: &mut Groups| {
        job.vote_from_grpc(&caller, group, (vote, limit), region, for_lane);
        Ok(())
    };
    session.on_group(group, post).await?;
    let mut marks = shared.marks.subscribe();
    let outcome = marks.wait_for(|marks| marks.outcome.is_some()).await.map(|marks| marks.outcome.clone());
    let number = outcome.ok().flatten().ok_or_else(stopping)??.count;
    Ok((number, output.region.span(0, 0..u64::MAX).to_vec()))
}
