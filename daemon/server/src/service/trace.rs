//! Serves a connection to the shared-memory socket that a rank has made for its job's trace.

use std::{os::fd::OwnedFd, sync::Arc};

use muster_api::{Error, Result, v1};
use muster_shm::trace::CallLog;

use super::{
    packet::{receive, reply},
    session::Sessions,
};
use crate::{job::limits::Claim, observe::Tracer, watched::Watched};

/// Replies, on rank 0 with the socket for the trace's writer, and returns when the rank need wait no longer.
pub(super) async fn serve(
    sessions: &Sessions,
    tracer: &Arc<Tracer>,
    socket: &Watched,
    uid: u32,
    request: v1::StartTrace,
    mut fds: Vec<OwnedFd>,
) -> Result<()> {
    let session = sessions.find(request.session, uid)?;
    Claim::Newcomer.check()?;
    let fd = fds.pop().ok_or_else(|| Error::invalid("trace", "no descriptor came"))?;
    let (job, rank) = (session.job.clone(), session.rank);
    let _permits = (job.allowance.descriptors(1)?, job.allowance.shared_memory_of(&fd)?);
    let log = CallLog::open(&fd)?;
    drop((fd, fds));
    let stream = (rank.0 == 0).then(|| tracer.collect(&job, job.allowance.descriptors(1)?)).transpose()?;
    // If the rank has gone, the next read shows it.
    drop(reply(socket, Ok(Vec::from_iter(stream))));
    let ended = async move {
        tokio::select! {
            _ = receive::<v1::ShmRequest>(socket) => {}
            () = session.ended() => {}
        }
    };
    tracer.follow(job, rank, (log, request.epoch_ns), ended).await
}
