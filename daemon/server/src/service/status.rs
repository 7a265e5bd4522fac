//! The `Status` and `Probe` calls, which cover the daemon's predecessors too.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use muster_api::{
    Result,
    link::{Viewer, to_predecessor::Message},
    v1,
};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, timeout, timeout_at},
};

use super::caller::Caller;
use crate::{handover::Lineage, job::JobLog, lane::Lanes, observe::Queries, rendezvous::RendezvousHandle};

/// How long a predecessor has, which may itself wait for silent nodes.
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a probe waits for a predecessor, whose troubles must not make this daemon look stuck.
const PROBE_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Reporter {
    pub(crate) lineage: Arc<Lineage>,
    pub(crate) address: Option<SocketAddr>,
    pub(crate) lanes: Lanes,
    pub(crate) rendezvous: RendezvousHandle,
    pub(crate) queries: Arc<Queries>,
    pub(crate) log: Arc<JobLog>,
    pub(crate) draining: watch::Sender<bool>,
}

impl Reporter {
    /// The daemon that holds the sockets counts its predecessors' jobs too, and one for each that does not answer.
    pub(crate) async fn probe(&self) -> Result<v1::ProbeReply> {
        let (mut reply, deadline) = (self.own_probe().await?, Instant::now() + PROBE_TIMEOUT);
        for predecessor in self.lineage.predecessors().into_iter().filter(|_| self.lineage.is_holding()) {
            let theirs = timeout_at(deadline, predecessor.ask::<v1::ProbeReply>(Message::Probe(true))).await;
            reply.jobs += theirs.ok().and_then(Result::ok).map_or(1, |theirs| theirs.jobs);
        }
        Ok(reply)
    }

    /// Passes through the rendezvous task and every lane, so an answer shows that none of them is stuck.
    pub(super) async fn own_probe(&self) -> Result<v1::ProbeReply> {
        // In the order that a job takes, so that one which starts meanwhile is not missed.
        let mut keys = self.rendezvous.ask(|it, reply| _ = reply.send(it.keys())).await?;
        keys.extend(self.lanes.call_each(|lane| lane.jobs()).await?.iter().flatten().map(|job| job.key.clone()));
        Ok(v1::ProbeReply { draining: *self.draining.borrow(), jobs: keys.len() as u32 })
    }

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
        let viewer = Viewer { uid: caller.uid, is_contained: caller.is_in_other_container(), job: named.to_owned() };
        let mut asked = JoinSet::new();
        for predecessor in self.lineage.predecessors() {
            let question = Message::Status(viewer.clone());
            asked.spawn(async move { timeout(STATUS_TIMEOUT, predecessor.ask::<v1::StatusReply>(question)).await });
        }
        let mut status = v1::StatusReply { predecessors: asked.len() as u32, ..self.own_status(&viewer).await? };
        for theirs in asked.join_all().await.into_iter().flatten().flatten() {
            status.jobs.extend(theirs.jobs);
            status.links.extend(theirs.links);
            status.traffic.extend(theirs.traffic);
            status.failed.extend(theirs.failed);
        }
        status.jobs.sort_by(|a, b| (a.uid, &a.name).cmp(&(b.uid, &b.name)));
        status.links.sort_by(|a, b| (&a.peer, a.lane).cmp(&(&b.peer, b.lane)));
        status.failed.sort_by_key(|job| job.failure.as_ref().map(|failure| failure.ago_ms));
        Ok(status)
    }

    /// Leaves out the predecessors.
    pub(super) async fn own_status(&self, viewer: &Viewer) -> Result<v1::StatusReply> {
        let &Viewer { uid, is_contained, job: ref named } = viewer;
        let sees_all = uid == 0 || uid == rustix::process::geteuid().as_raw();
        let may_see = |owner: u32, name: &str| {
            if is_contained { owner == uid && name == named } else { sees_all || owner == uid }
        };

        let running = self.lanes.call_each(|lane| lane.jobs()).await?.into_iter().flatten();
        let running: BTreeMap<_, _> =
            running.filter(|it| may_see(it.key.uid, &it.key.name)).map(|it| (it.id.0, it)).collect();
        let mut jobs = self.rendezvous.ask(|it, reply| _ = reply.send(it.participant.status())).await?;
        jobs.retain(|job| may_see(job.uid, &job.name));

        let mut queries = JoinSet::new();
        for (id, job) in running {
            let asker = self.queries.clone();
            queries.spawn(async move { (id, asker.status(&job).await) });
        }
        let answered = queries.join_all().await;
        // Only now, since a silent node has held the queries up.
        let links = self.lanes.call_each(|lane| lane.links().status()).await?.concat();
        let mut failed = self.log.failures();
        failed.retain(|(_, job)| may_see(job.uid, &job.name));
        for (id, mut job) in answered {
            job.failure = failed.extract_if(.., |(failed, _)| *failed == id).last().and_then(|(_, job)| job.failure);
            jobs.push(job);
        }
        jobs.iter_mut().for_each(|job| job.local_ranks.sort_unstable());
        let (brief, failed) = (self.brief(), failed.into_iter().map(|(_, job)| job).collect());
        let traffic = self.queries.traffic(&brief.address).collect();
        Ok(v1::StatusReply { jobs, links, failed, traffic, ..brief })
    }
}
