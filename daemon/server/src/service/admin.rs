//! The `Admin` service.

use std::{collections::HashSet, sync::Arc};

use muster_api::{
    Result,
    v1::{self, admin_server::Admin},
};
use tokio::sync::{Mutex, watch};
use tonic::{Request, Response};

use super::reply::Answer;
use crate::{
    config::Config,
    lane::Lanes,
    net::transport::Network,
    observe::examine,
    rendezvous::{Event, RendezvousHandle},
};

#[derive(Clone)]
pub(crate) struct Prober {
    pub(crate) lanes: Lanes,
    pub(crate) rendezvous: RendezvousHandle,
    pub(crate) draining: watch::Receiver<bool>,
}

impl Prober {
    /// Passes through the rendezvous task and every lane, so an answer shows that none of them is stuck.
    pub(crate) async fn probe(&self) -> Result<v1::ProbeReply> {
        // In the order that a job takes, so that one which starts meanwhile is not missed.
        let mut keys: HashSet<_> = self.rendezvous.ask(Event::Keys).await?.into_iter().collect();
        keys.extend(self.lanes.call_each(|lane| lane.jobs()).await?.iter().flatten().map(|job| job.key.clone()));
        Ok(v1::ProbeReply { draining: *self.draining.borrow(), jobs: keys.len() as u32 })
    }
}

pub(super) struct Service {
    prober: Prober,
    config: Arc<Config>,
    network: Option<Arc<Network>>,
    /// One examination at a time, so that they cannot use up descriptors.
    examining: Mutex<()>,
}

impl Service {
    pub(super) fn new(prober: Prober, config: Arc<Config>, network: Option<Arc<Network>>) -> Self {
        Service { prober, config, network, examining: Mutex::new(()) }
    }
}

#[tonic::async_trait]
impl Admin for Service {
    async fn probe(&self, _: Request<v1::ProbeRequest>) -> Answer<v1::ProbeReply> {
        Ok(Response::new(self.prober.probe().await?))
    }

    async fn examine(&self, request: Request<v1::ExamineRequest>) -> Answer<v1::ExamineReply> {
        let _examining = self.examining.lock().await;
        let findings = examine::findings(&self.config, self.network.as_ref(), true, &request.get_ref().peers).await?;
        Ok(Response::new(v1::ExamineReply { findings }))
    }
}
