//! The `FormGroup`, `ShrinkGroup` and `AgreeGroup` calls.

use std::{sync::Arc, time::Duration};

use muster_api::{Blocks, Decision, Extent, Membership, Result, Vote, v1};
use muster_shm::WHOLE;
use scopeguard::{ScopeGuard, guard};

use super::{cancel, operation::Operation, session::Session};
use crate::lane::{Groups, GrpcRequest, stopping};

/// The reply is to be taken out of its guard once the caller will get it. A group whose id the caller never learns
/// fails, so that its other members do not wait for that rank.
pub(super) async fn form(
    session: Arc<Session>,
    parent: u64,
    ranks: &[u32],
    key: Option<u64>,
) -> Result<ScopeGuard<v1::FormGroupReply, impl FnOnce(v1::FormGroupReply) + use<>>> {
    let (parent, formed) = {
        let mut calls = session.calls.lock();
        let parent = session.membership(&mut calls, parent)?;
        (parent.id, parent.form(ranks, key)?)
    };
    let (rank, group, members) = (session.rank, formed.id, formed.members.clone());
    let abandoned = session.clone();
    let reply = guard(v1::FormGroupReply { group: group.0, rank: formed.rank.0 }, move |_| {
        abandoned.calls.lock().groups.remove(&group);
        drop(abandoned.on_group(group, move |job| job.abort(rank, group).and(job.free(rank, group))));
        // The call has its place in the parent's count of groups, which a second try would shift.
        if key.is_none() {
            cancel::abort(&abandoned, parent);
        }
    });
    if let Err(error) = session.on_group(group, move |job| job.form_from_grpc(rank, group, members)).await {
        ScopeGuard::into_inner(reply);
        return Err(error);
    }
    session.calls.lock().groups.insert(group, formed);
    Ok(reply)
}

pub(super) async fn shrink(session: Arc<Session>, group: u64) -> Result<v1::ShrinkGroupReply> {
    let operation = Operation::on_group(session.clone(), group)?;
    // The others count on this rank from now on, so a caller that gives up must not stop the rest.
    let formed = tokio::spawn(async move {
        let ranks = Membership::survivors(&cast(&operation, Vote::Shrink, None).await?.1);
        form(session, group, &ranks, Some(Membership::SHRINK_KEY)).await.map(|reply| (reply, ranks))
    });
    let (reply, ranks) = formed.await.map_err(|_| stopping())??;
    let v1::FormGroupReply { group, rank } = ScopeGuard::into_inner(reply);
    Ok(v1::ShrinkGroupReply { group, rank, ranks })
}

/// Takes part in a group's next agreement. The vote stands even if this is dropped.
pub(super) async fn vote(session: &Arc<Session>, group: u64, vote: Vote, limit: Option<Duration>) -> Result<Decision> {
    let (number, words) = cast(&Operation::on_group(session.clone(), group)?, vote, limit).await?;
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
