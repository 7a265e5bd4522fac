//! Prometheus metrics. Anyone who reaches the port can read them, so no label names a job or a user.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use hyper::{Method, Request, Response, StatusCode, body::Incoming, header, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use muster_api::{Result, v1::Traffic};
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};

use crate::{
    handover::Lineage,
    job::{Counters, JobLog, Labelled, limits::Limits},
    lane::{Lanes, stopping},
    net::transport::Meters,
};

/// The most connections at a time, and how long each may last, so that they cannot use up descriptors.
const SCRAPERS: usize = 4;
const SCRAPE: Duration = Duration::from_secs(5);
/// A failed `accept` leaves its connection queued, so trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Clone)]
pub(crate) struct Metrics {
    pub(crate) lanes: Lanes,
    pub(crate) limits: Arc<Limits>,
    pub(crate) log: Arc<JobLog>,
    pub(crate) meters: Arc<Meters>,
}

fn register_traffic(registry: &mut Registry, traffic: &[Traffic]) {
    let labels = |it: &Traffic| {
        [("peer", it.peer.clone()), ("from", it.local_address.clone()), ("to", it.remote_address.clone())]
    };
    let mut gauge = |name, help, value: fn(&Traffic) -> f64| {
        let family = Family::<[(&'static str, String); 3], Gauge<f64, AtomicU64>>::default();
        traffic.iter().for_each(|it| _ = family.get_or_create(&labels(it)).set(value(it)));
        registry.register(name, help, family);
    };
    gauge("link_rate_bytes_per_second", "Sent in the last five seconds, direct links included", |it| it.rate as f64);
    gauge("link_busy_ratio", "Share of that time in which data waited for the network", |it| it.busy.into());
    gauge("link_round_trip_seconds", "Round trip, with its queues if the link is busy", |it| {
        it.round_trip_us as f64 / 1e6
    });
    let retransmissions = Labelled::<3>::default();
    traffic.iter().for_each(|it| _ = retransmissions.get_or_create(&labels(it)).inc_by(it.retransmissions));
    registry.register("link_retransmissions", "Packets that were sent again", retransmissions);
}

impl Metrics {
    async fn gather(&self) -> Result<String> {
        let (mut jobs, mut pending, mut early) = (BTreeMap::new(), 0, 0);
        let (sent, received) = (Labelled::<2>::default(), Labelled::<2>::default());
        let lanes = self
            .lanes
            .call_each(|lane| (lane.links().status(), lane.jobs(), lane.count_pending(), lane.credit_in_use()));
        for (links, its_jobs, its_pending, on_credit) in lanes.await? {
            jobs.extend(its_jobs.into_iter().map(|job| (job.id.0, job)));
            pending += its_pending;
            early += on_credit;
            for link in links {
                let labels = [("peer", link.peer), ("lane", link.lane.to_string())];
                sent.get_or_create(&labels).inc_by(link.sent_bytes);
                received.get_or_create(&labels).inc_by(link.received_bytes);
            }
        }
        early += jobs.values().map(|job| job.early_bytes()).sum::<u64>();
        let mut registry = Registry::with_prefix("muster");
        for (name, help, value) in [
            ("jobs", "Jobs that run on this node", jobs.len() as u64),
            ("ranks", "Ranks on this node, joining ones included", self.limits.ranks.used()),
            ("groups", "Groups that this node's ranks hold", jobs.values().map(|job| job.groups.used()).sum()),
            ("boards", "Boards of one-node groups", self.limits.boards.used()),
            ("pending_operations", "Operations that have not finished on this node", pending as u64),
            ("early_bytes", "Data that waits for late ranks", early),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let Counters { operations, board_operations, failures } = &self.log.counters;
        registry.register("operations", "Calls by this node's ranks, except on boards", operations.clone());
        registry.register("board_operations", "Collective calls finished on boards", board_operations.clone());
        registry.register("failures", "Jobs that have met a failure, by the kind of their first", failures.clone());
        registry.register("link_sent_bytes", "Bytes sent on an open link", sent);
        registry.register("link_received_bytes", "Bytes received on an open link", received);
        register_traffic(&mut registry, &self.meters.traffic());
        let mut text = String::new();
        encode(&mut text, &registry).map_err(|_| stopping())?;
        Ok(text)
    }

    async fn respond(&self, request: Request<Incoming>) -> Result<Response<String>, Infallible> {
        let wanted = matches!(*request.method(), Method::GET | Method::HEAD) && request.uri().path() == "/metrics";
        let (status, content_type, body) = if wanted {
            match self.gather().await {
                Ok(text) => (StatusCode::OK, CONTENT_TYPE, text),
                Err(error) => (StatusCode::SERVICE_UNAVAILABLE, "text/plain", format!("{error}\n")),
            }
        } else {
            (StatusCode::NOT_FOUND, "text/plain", "only GET /metrics is served here\n".to_owned())
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
        Ok(response)
    }

    pub(crate) async fn serve(self, listener: TcpListener, lineage: Arc<Lineage>) {
        let scrapers = Arc::new(Semaphore::new(SCRAPERS));
        while let Ok(permit) = scrapers.clone().acquire_owned().await {
            let Ok((stream, _)) = lineage.while_holding(|| listener.accept()).await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let metrics = self.clone();
            tokio::spawn(async move {
                let service = service_fn(|request| metrics.respond(request));
                let scrape = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
                // A scraper's mistakes are its own.
                let _ = timeout(SCRAPE, scrape).await;
                drop(permit);
            });
        }
    }
}
