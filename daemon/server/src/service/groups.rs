//! The `FormGroup` and `ShrinkGroup` calls.

use std::sync::Arc;

use muster_api::{Blocks, Extent, Membership, Result, v1};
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
    let (reply, mut unanswered) = tokio::spawn(agree(operation)).await.map_err(|_| stopping())??;
    unanswered.answered();
    Ok(reply)
}

async fn agree(operation: Operation) -> Result<(v1::ShrinkGroupReply, Unanswered)> {
    let (session, group) = (operation.session.clone(), operation.group);
    let flags = operation.stage(&Blocks::single(Extent { offset: 0, len: operation.size.into() }), WHOLE)?;
    let shared = GrpcRequest::new(0, [None, flags.lease]);
    let (caller, region, for_lane) = (session.local_rank(), flags.region.clone(), shared.clone());
    let post = move |job: &mut Groups| {
        job.shrink_from_grpc(&caller, group, region, for_lane);
        Ok(())
    };
    session.on_group(group, post).await?;
    let mut marks = shared.marks.subscribe();
    let outcome = marks.wait_for(|marks| marks.outcome.is_some()).await.map(|marks| marks.outcome.clone());
    outcome.ok().flatten().ok_or_else(stopping)??;

    let ranks = Membership::survivors(&flags.region.span(0, 0..u64::MAX).to_vec());
    let (v1::FormGroupReply { group, rank }, unanswered) =
        form(&session, group.0, &ranks, Some(Membership::SHRINK_KEY)).await?;
    Ok((v1::ShrinkGroupReply { group, rank, ranks }, unanswered))
}
