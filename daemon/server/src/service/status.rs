//! The `Status` call.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use muster_api::{Result, v1};
use tokio::task::JoinSet;

use super::caller::Caller;
use crate::{
    job::JobLog,
    lane::Lanes,
    observe::Queries,
    rendezvous::{Event, RendezvousHandle},
};

pub(crate) struct Reporter {
    pub(crate) address: Option<SocketAddr>,
    pub(crate) lanes: Lanes,
    pub(crate) rendezvous: RendezvousHandle,
    pub(crate) queries: Arc<Queries>,
    pub(crate) log: Arc<JobLog>,
}

impl Reporter {
    /// Describes only the daemon.
    pub(super) fn brief(&self) -> v1::StatusReply {
        v1::StatusReply {
            version: env!("CARGO_PKG_VERSION").into(),
            address: self.address.map(|address| address.to_string()).unwrap_or_default(),
            threads: self.lanes.count() as u32,
            ..v1::StatusReply::default()
        }
    }

    /// A caller in another container sees only the job that it has `named`.
    pub(super) async fn status(&self, caller: &Caller, named: &str) -> Result<v1::StatusReply> {
        let (uid, is_contained) = (caller.uid, caller.is_in_other_container());
        let sees_all = uid == 0 || uid == rustix::process::geteuid().as_raw();
        let may_see = |owner: u32, name: &str| {
            if is_contained { owner == uid && name == named } else { sees_all || owner == uid }
        };

        let (mut links, mut running) = (Vec::new(), BTreeMap::new());
        for (its_links, its_jobs) in self.lanes.call_each(|lane| (lane.links().status(), lane.jobs())).await? {
            links.extend(its_links);
            running.extend(
                its_jobs.into_iter().filter(|job| may_see(job.key.uid, &job.key.name)).map(|job| (job.id.0, job)),
            );
        }
        links.sort_by(|a, b| (&a.peer, a.lane).cmp(&(&b.peer, b.lane)));
        let mut jobs = self.rendezvous.ask(Event::Status).await?;
        jobs.retain(|job| may_see(job.uid, &job.name));

        let mut queries = JoinSet::new();
        for (id, job) in running {
            let asker = self.queries.clone();
            queries.spawn(async move { (id, asker.status(&job).await) });
        }
        let answered = queries.join_all().await;
        let mut failed = self.log.failures();
        failed.retain(|(_, job)| may_see(job.uid, &job.name));
        for (id, mut job) in answered {
            job.failure = failed.extract_if(.., |(failed, _)| *failed == id).last().and_then(|(_, job)| job.failure);
            jobs.push(job);
        }
        jobs.sort_by(|a, b| (a.uid, &a.name).cmp(&(b.uid, &b.name)));
        jobs.iter_mut().for_each(|job| job.local_ranks.sort_unstable());
        Ok(v1::StatusReply { jobs, links, failed: failed.into_iter().map(|(_, job)| job).collect(), ..self.brief() })
    }
}
