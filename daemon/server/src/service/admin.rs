//! The `Admin` service.

use std::{collections::HashSet, sync::Arc};

use muster_api::{
    Result,
    v1::{self, admin_server::Admin},
};
use tokio::sync::{Mutex, oneshot};
use tonic::{Request, Response};

use super::Answer;
use crate::{daemon::Shared, observe::examine, rendezvous::Event, service::session::stopping};

/// Passes through the desk and every lane, so an answer shows that none of them is stuck.
pub(crate) async fn probe(shared: &Shared) -> Result<v1::ProbeReply> {
    // In the order that a job takes, so that one which starts meanwhile is not missed.
    let (reply, joining) = oneshot::channel();
    shared.rendezvous.send(Event::Keys(reply));
    let mut keys: HashSet<_> = joining.await.map_err(|_| stopping())?.into_iter().collect();
    for lane in &shared.lanes {
        keys.extend(lane.call(|lane| lane.jobs()).await?.iter().map(|job| job.key.clone()));
    }
    Ok(v1::ProbeReply { draining: *shared.draining.borrow(), jobs: keys.len() as u32 })
}

pub(super) struct Service {
    shared: Arc<Shared>,
    /// One examination at a time, so that they cannot use up descriptors.
    turn: Mutex<()>,
}

impl Service {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Service { shared, turn: Mutex::new(()) }
    }
}

#[tonic::async_trait]
impl Admin for Service {
    async fn probe(&self, _: Request<v1::ProbeRequest>) -> Answer<v1::ProbeReply> {
        Ok(Response::new(probe(&self.shared).await?))
    }

    async fn examine(&self, request: Request<v1::ExamineRequest>) -> Answer<v1::ExamineReply> {
        let _turn = self.turn.lock().await;
        let findings = examine::running(&self.shared, &request.get_ref().peers).await?;
        Ok(Response::new(v1::ExamineReply { findings }))
    }
}
