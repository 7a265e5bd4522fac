//! Serves both sockets.

use std::{os::fd::OwnedFd, sync::Arc};

use muster_api::{
    Error, Result,
    v1::{admin_server::AdminServer, muster_server::MusterServer},
};
use tokio::{
    net::UnixListener,
    sync::{Mutex, mpsc, watch::Receiver},
};
use tonic_health::ServingStatus;

use super::{
    admin, attach, caller::connections, direct::DirectLinkService, handover, joiner::Joiner, listeners::Sockets,
    muster::Service, session::Sessions, shm, status::Reporter,
};
use crate::{
    config::{Config, Transport},
    job::limits::Limits,
    net::{direct::DirectLinks, transport::Network},
    watched::watch,
};

/// The counts of a million ranks, or 4 MiB of data with room to spare.
const LARGEST_MESSAGE: usize = 16 << 20;

pub(crate) struct Setup {
    pub(crate) config: Receiver<Config>,
    /// The socket for metrics, to hand to a successor.
    pub(crate) metrics: Option<OwnedFd>,
    pub(crate) network: Option<Arc<Network>>,
    pub(crate) limits: Arc<Limits>,
    pub(crate) reporter: Reporter,
}

/// Prepares to serve both sockets on the current runtime.
pub(crate) fn serve(setup: Setup, [grpc, shm]: Sockets) -> Result<impl Future<Output = ()> + use<>> {
    let Setup { config, metrics, network, limits, reporter } = setup;
    let Config { threads: lanes, failure_timeout, transport, direct_links, .. } = *config.borrow();
    let (lineage, mut draining) = (reporter.lineage.clone(), reporter.draining.subscribe());
    let failed = |cause: &dyn std::fmt::Display| Error::system("serve the socket", cause);
    let copy = |socket: &OwnedFd| socket.try_clone().map_err(|cause| failed(&cause));
    let local = [copy(&grpc)?, copy(&shm)?];
    let grpc = UnixListener::from_std(grpc.into()).map_err(|cause| failed(&cause))?;
    let shm = watch(shm).map_err(|cause| failed(&cause))?;

    // Direct links are TCP, which an operator who has chosen QUIC does not expect.
    let links = network.clone().filter(|_| transport == Transport::Tcp).map(DirectLinks::start);
    let direct = DirectLinkService::new(links, direct_links, &shm);
    let sessions = Sessions::new(reporter.lanes.clone(), lineage.clone());
    let ranks = attach::Service { sessions: sessions.clone(), direct, tracer: reporter.queries.tracer.clone() };
    let (relay, relayed) = mpsc::unbounded_channel();
    let handover = handover::Service {
        local,
        metrics,
        network: network.clone(),
        connections: relay,
        ranks,
        reporter: reporter.clone(),
    };
    let joiner = Joiner {
        sessions: sessions.clone(),
        limits: limits.clone(),
        rendezvous: reporter.rendezvous.clone(),
        network: network.clone(),
        lanes,
        failure_timeout,
    };
    let service = Service { sessions, joiner, reporter: reporter.clone() };
    let admin = admin::Service { reporter, config, network, examining: Mutex::new(()) };
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(muster_api::DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (health, health_service) = tonic_health::server::health_reporter();
    let router = tonic::transport::Server::builder()
        .initial_stream_window_size(4 << 20)
        .initial_connection_window_size(1 << 30)
        .max_frame_size(1 << 20)
        .max_concurrent_streams(None)
        .add_service(MusterServer::new(service).max_decoding_message_size(LARGEST_MESSAGE))
        .add_service(AdminServer::new(admin))
        .add_service(health_service)
        .add_service(reflection().build_v1().map_err(|cause| failed(&cause))?)
        .add_service(reflection().build_v1alpha().map_err(|cause| failed(&cause))?);
    Ok(async move {
        health.set_serving::<MusterServer<Service>>().await;
        tokio::spawn(async move {
            if draining.wait_for(|&draining| draining).await.is_ok() {
                health.set_not_serving::<MusterServer<Service>>().await;
                health.set_service_status("", ServingStatus::NotServing).await;
            }
        });
        tokio::select! {
            Err(cause) = router.serve_with_incoming(connections(grpc, limits.clone(), lineage, relayed)) => {
                tracing::error!("the gRPC service has stopped: {cause}");
            }
            () = shm::serve(shm, Arc::new(handover), limits, 4 * failure_timeout) => {}
        }
    })
}
