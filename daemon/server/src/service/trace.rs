//! Serves a connection to the shared-memory socket that a rank has made for its job's trace.

use std::{os::fd::OwnedFd, sync::Arc};

use muster_api::{Error, Result, v1};
use muster_shm::trace::CallLog;

use super::session::Sessions;
use crate::job::limits::Claim;

/// Calls `accepted` with the socket for the trace's writer, on rank 0, and returns when the rank need wait no longer.
/// What `accepted` returns ends when the rank has finished, or has hung up.
pub(super) async fn serve<F: Future<Output = ()>>(
    sessions: &Sessions,
    uid: u32,
    (request, mut fds): (v1::StartTrace, Vec<OwnedFd>),
    accepted: impl FnOnce(Option<OwnedFd>) -> F,
) -> Result<()> {
    let session = sessions.find(request.session, uid)?;
    Claim::Newcomer.check()?;
    let fd = fds.pop().ok_or_else(|| Error::invalid("trace", "no descriptor came"))?;
    let (job, rank) = (Arc::clone(&session.job), session.rank);
    let _permits = (job.allowance.descriptors(1)?, job.allowance.shared_memory_of(&fd)?);
    let log = CallLog::open(&fd)?;
    drop((fd, fds));
    let stream = (rank.0 == 0).then(|| sessions.tracer.collect(&job, job.allowance.descriptors(1)?)).transpose()?;
    let finished = accepted(stream);
    let ended = async move {
        tokio::select! {
            () = finished => {}
            () = session.ended() => {}
        }
    };
    sessions.tracer.follow(job, rank, (log, request.epoch_ns), ended).await
}
