//! Calls whose caller has given up, by cancelling them or by letting their deadline pass.
//!
//! Such a caller cannot know what effect its call had, and may make it again. So the call is withdrawn, if it is a
//! receive that no message has matched, and otherwise fails its group.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use muster_api::GroupId;
use tokio::{runtime::Handle, time::timeout};
use tonic::metadata::MetadataMap;

use super::session::Session;
use crate::lane::GrpcRequest;

/// How long after a connection's end its rank may be found dead, which is what its peers should then hear.
const DEATH_NOTICED: Duration = Duration::from_millis(250);
/// How long an answer may take to reach the caller. One that would come after the caller's deadline is not sent.
const RETURN_TRIP: Duration = Duration::from_millis(20);

/// Fails a group, unless the rank has given up its place there.
pub(super) fn abort(session: &Session, group: GroupId) {
    let rank = session.rank;
    drop(session.on_group(group, move |job| job.abort(rank, group)));
}

/// Withdraws an operation, or else fails its group.
pub(super) fn abandon(session: Arc<Session>, group: GroupId, shared: Arc<GrpcRequest>, connection: &Weak<()>) {
    let (rank, is_alive) = (session.rank, connection.strong_count() > 0);
    let withdrawn = session.on_group(group, move |job| {
        let withdrawn = job.withdraw(group, &shared);
        if is_alive && !withdrawn { job.abort(rank, group).map(|()| true) } else { Ok(withdrawn) }
    });
    let Some(runtime) = Handle::try_current().ok().filter(|_| !is_alive) else { return };
    runtime.spawn(async move {
        if withdrawn.await == Ok(false) {
            // A call on a new connection need not wait to show that the rank lives.
            session.calls.lock().abandoned.insert(group);
            let lives = timeout(DEATH_NOTICED, session.ended()).await.is_err();
            if lives && session.calls.lock().abandoned.remove(&group) {
                abort(&session, group);
            }
        }
    });
}

/// How long the daemon may work on a call that has a deadline. tonic keeps it only until a stream of replies begins.
pub(super) fn time_allowed(metadata: &MetadataMap) -> Option<Duration> {
    let text = metadata.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at(text.len().checked_sub(1)?);
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    let limit = unit * count.parse().ok()?;
    Some(limit - RETURN_TRIP.min(limit / 8))
}
