//! The `Status` call.

use std::{collections::BTreeMap, sync::Arc};

use muster_api::{Result, v1};
use tokio::{sync::oneshot, task::JoinSet};

use super::caller::Caller;
use crate::{daemon::Shared, observe::query, rendezvous::Event, service::session::stopping};

/// Describes only the daemon.
pub(super) fn brief(shared: &Shared) -> v1::StatusReply {
    v1::StatusReply {
        version: env!("CARGO_PKG_VERSION").into(),
        address: shared.address().map(|address| address.to_string()).unwrap_or_default(),
        threads: shared.lanes.len() as u32,
        ..v1::StatusReply::default()
    }
}

/// A caller in another container sees only the job that it has `named`.
pub(super) async fn status(shared: &Arc<Shared>, caller: &Caller, named: &str) -> Result<v1::StatusReply> {
    let (uid, is_contained) = (caller.uid, caller.is_in_other_container());
    let sees_all = uid == 0 || uid == rustix::process::geteuid().as_raw();
    let may_see =
        |owner: u32, name: &str| if is_contained { owner == uid && name == named } else { sees_all || owner == uid };

    let (mut links, mut running) = (Vec::new(), BTreeMap::new());
    for lane in &shared.lanes {
        let (its_links, its_jobs) = lane.call(|lane| (lane.links().status(), lane.jobs())).await?;
        links.extend(its_links);
        running
            .extend(its_jobs.into_iter().filter(|job| may_see(job.key.uid, &job.key.name)).map(|job| (job.id.0, job)));
    }
    links.sort_by(|a, b| (&a.peer, a.lane).cmp(&(&b.peer, b.lane)));
    let (reply, joining) = oneshot::channel();
    shared.rendezvous.send(Event::Status(reply));
    let mut jobs = joining.await.map_err(|_| stopping())?;
    jobs.retain(|job| may_see(job.uid, &job.name));

    let mut queries = JoinSet::new();
    for (id, job) in running {
        let shared = shared.clone();
        queries.spawn(async move { (id, query(&shared, &job).await) });
    }
    let answered = queries.join_all().await;
    let mut failed = shared.log.failures();
    failed.retain(|(_, job)| may_see(job.uid, &job.name));
    for (id, mut job) in answered {
        job.failure = failed.extract_if(.., |(failed, _)| *failed == id).last().and_then(|(_, job)| job.failure);
        jobs.push(job);
    }
    jobs.sort_by(|a, b| (a.uid, &a.name).cmp(&(b.uid, &b.name)));
    jobs.iter_mut().for_each(|job| job.local_ranks.sort_unstable());
    Ok(v1::StatusReply { jobs, links, failed: failed.into_iter().map(|(_, job)| job).collect(), ..brief(shared) })
}
