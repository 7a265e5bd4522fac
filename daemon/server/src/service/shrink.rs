//! The `ShrinkGroup` call.

use std::sync::Arc;

use muster_api::{Blocks, Extent, Membership, Result, v1};
use muster_shm::WHOLE;

use super::{cancel::Unanswered, form, operation::Operation};
use crate::{
    daemon::Shared,
    lane::{Handoff, LaneJob},
    service::session::stopping,
};

pub(super) async fn shrink(shared: &Shared, uid: u32, request: v1::GroupRequest) -> Result<v1::ShrinkGroupReply> {
    let operation = Operation::on_group(shared, uid, request.session, request.group)?;
    // The others count on this rank from now on, so a caller that gives up must not stop the rest.
    let (reply, mut unanswered) = tokio::spawn(agree(operation)).await.map_err(|_| stopping())??;
    unanswered.answered();
    Ok(reply)
}

async fn agree(operation: Operation) -> Result<(v1::ShrinkGroupReply, Unanswered)> {
    let (session, group) = (operation.session.clone(), operation.group);
    let flags = operation.stage(&Blocks::single(Extent { offset: 0, len: operation.size.into() }), WHOLE)?;
    let handoff = Handoff::new(0, [None, flags.lease]);
    let (caller, region, for_lane) = (Arc::clone(&session), flags.region.clone(), handoff.clone());
    let post = move |job: &mut LaneJob| {
        job.shrink_from_grpc(&caller, group, region, for_lane);
        Ok(())
    };
    session.on_lane(group.lane(session.job.lanes()), post).await?;
    let mut marks = handoff.marks.subscribe();
    let outcome = marks.wait_for(|marks| marks.outcome.is_some()).await.map(|marks| marks.outcome.clone());
    outcome.ok().flatten().ok_or_else(stopping)??;

    let ranks = Membership::survivors(&flags.region.span(0, 0..u64::MAX).to_vec());
    let (v1::FormGroupReply { group, rank }, unanswered) =
        form(&session, group.0, &ranks, Some(Membership::SHRINK_KEY)).await?;
    Ok((v1::ShrinkGroupReply { group, rank, ranks }, unanswered))
}
