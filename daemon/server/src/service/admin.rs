//! The `Admin` service.

use std::{sync::Arc, time::Duration};

use muster_api::{
    Result,
    link::JobKey,
    v1::{self, admin_server::Admin},
};
use tokio::{
    sync::{Mutex, watch},
    time::timeout,
};
use tonic::{Request, Response};

use super::{joiner::locate, muster::uid, newcomers, reply::Answer, status::Reporter};
use crate::{config::Config, net::transport::Network, observe::examine};

/// How long a rendezvous daemon has to say who is missing.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Service {
    pub(super) reporter: Reporter,
    pub(super) config: watch::Receiver<Config>,
    pub(super) network: Option<Arc<Network>>,
    /// One examination at a time, so that they cannot use up descriptors.
    pub(super) examining: Mutex<()>,
}

#[tonic::async_trait]
impl Admin for Service {
    async fn probe(&self, _: Request<v1::ProbeRequest>) -> Answer<v1::ProbeReply> {
        Ok(Response::new(self.reporter.probe().await?))
    }

    async fn list_missing(&self, request: Request<v1::ListMissingRequest>) -> Answer<v1::ListMissingReply> {
        let (uid, v1::ListMissingRequest { job: name, token }) = (uid(&request)?, request.into_inner());
        let key = JobKey { uid, name, token, generation: 0 };
        let asked = self.reporter.rendezvous.ask(|it, reply| it.participant.list_missing(key, reply));
        let ranks = timeout(ANSWER_TIMEOUT, asked).await.ok().and_then(Result::ok).unwrap_or_default();
        Ok(Response::new(v1::ListMissingReply { ranks }))
    }

    async fn count_newcomers(&self, request: Request<v1::CountNewcomersRequest>) -> Answer<v1::CountNewcomersReply> {
        let uid = uid(&request)?;
        let v1::CountNewcomersRequest { job: name, token, rendezvous, counted } = request.into_inner();
        // A host that has gone may have taken its name with it.
        let other = async { locate(self.network.as_deref(), rendezvous.trim()).await.ok().flatten() };
        let key = JobKey { uid, name, token, generation: 0 };
        let newcomers = newcomers::count(&self.reporter.rendezvous, key, other, &counted).await?;
        Ok(Response::new(v1::CountNewcomersReply { newcomers }))
    }

    async fn examine(&self, request: Request<v1::ExamineRequest>) -> Answer<v1::ExamineReply> {
        let _examining = self.examining.lock().await;
        let config = self.config.borrow().clone();
        let findings = examine::findings(&config, self.network.as_ref(), true, &request.get_ref().peers).await?;
        Ok(Response::new(v1::ExamineReply { findings }))
    }
}
