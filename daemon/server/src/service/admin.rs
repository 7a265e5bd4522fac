//! The `Admin` service.

use std::{collections::HashSet, sync::Arc, time::Duration};

use muster_api::{
    Result,
    link::{JobKey, to_predecessor::Message},
    v1::{self, admin_server::Admin},
};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, timeout, timeout_at},
};
use tonic::{Request, Response};

use super::{joiner::locate, muster::uid, newcomers, reply::Answer};
use crate::{
    config::Config,
    handover::Lineage,
    lane::Lanes,
    net::transport::Network,
    observe::examine,
    rendezvous::{Event, RendezvousHandle},
};

/// How long a rendezvous daemon has to say who is missing.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a probe waits for a predecessor, whose troubles must not make this daemon look stuck.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Prober {
    pub(crate) lineage: Arc<Lineage>,
    pub(crate) lanes: Lanes,
    pub(crate) rendezvous: RendezvousHandle,
    pub(crate) draining: watch::Receiver<bool>,
}

impl Prober {
    /// The daemon that holds the sockets counts its predecessors' jobs too, and one for each that does not answer.
    pub(crate) async fn probe(&self) -> Result<v1::ProbeReply> {
        let (mut reply, deadline) = (self.probe_own().await?, Instant::now() + PREDECESSOR_TIMEOUT);
        for predecessor in self.lineage.predecessors().into_iter().filter(|_| self.lineage.is_holding()) {
            let theirs = timeout_at(deadline, predecessor.ask::<v1::ProbeReply>(Message::Probe(true))).await;
            reply.jobs += theirs.ok().and_then(Result::ok).map_or(1, |theirs| theirs.jobs);
        }
        Ok(reply)
    }

    /// Passes through the rendezvous task and every lane, so an answer shows that none of them is stuck.
    pub(super) async fn probe_own(&self) -> Result<v1::ProbeReply> {
        // In the order that a job takes, so that one which starts meanwhile is not missed.
        let mut keys: HashSet<_> = self.rendezvous.ask(Event::Keys).await?.into_iter().collect();
        keys.extend(self.lanes.call_each(|lane| lane.jobs()).await?.iter().flatten().map(|job| job.key.clone()));
        Ok(v1::ProbeReply { draining: *self.draining.borrow(), jobs: keys.len() as u32 })
    }
}

pub(super) struct Service {
    prober: Prober,
    config: watch::Receiver<Config>,
    network: Option<Arc<Network>>,
    /// One examination at a time, so that they cannot use up descriptors.
    examining: Mutex<()>,
}

impl Service {
    pub(super) fn new(prober: Prober, config: watch::Receiver<Config>, network: Option<Arc<Network>>) -> Self {
        Service { prober, config, network, examining: Mutex::new(()) }
    }
}

#[tonic::async_trait]
impl Admin for Service {
    async fn probe(&self, _: Request<v1::ProbeRequest>) -> Answer<v1::ProbeReply> {
        Ok(Response::new(self.prober.probe().await?))
    }

    async fn list_missing(&self, request: Request<v1::ListMissingRequest>) -> Answer<v1::ListMissingReply> {
        let (uid, v1::ListMissingRequest { job: name, token }) = (uid(&request)?, request.into_inner());
        let asked =
            self.prober.rendezvous.ask(|reply| Event::ListMissing(JobKey { uid, name, token, generation: 0 }, reply));
        let ranks = timeout(ANSWER_TIMEOUT, asked).await.ok().and_then(Result::ok).unwrap_or_default();
        Ok(Response::new(v1::ListMissingReply { ranks }))
    }

    async fn count_newcomers(&self, request: Request<v1::CountNewcomersRequest>) -> Answer<v1::CountNewcomersReply> {
        let uid = uid(&request)?;
        let v1::CountNewcomersRequest { job: name, token, rendezvous, counted } = request.into_inner();
        // A host that has gone may have taken its name with it.
        let other = async { locate(self.network.as_deref(), rendezvous.trim()).await.ok().flatten() };
        let key = JobKey { uid, name, token, generation: 0 };
        let newcomers = newcomers::count(&self.prober.rendezvous, key, other, &counted).await?;
        Ok(Response::new(v1::CountNewcomersReply { newcomers }))
    }

    async fn examine(&self, request: Request<v1::ExamineRequest>) -> Answer<v1::ExamineReply> {
        let _examining = self.examining.lock().await;
        let config = self.config.borrow().clone();
        let findings = examine::findings(&config, self.network.as_ref(), true, &request.get_ref().peers).await?;
        Ok(Response::new(v1::ExamineReply { findings }))
    }
}
