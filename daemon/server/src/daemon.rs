//! Starts and stops a daemon's threads.

use std::{
    net::{SocketAddr, TcpListener},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use dashmap::DashMap;
use muster_api::{Error, Result, v1::ProbeReply};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::{oneshot, watch},
};

use crate::{
    Config,
    lane::{self, LaneHandle},
    job::limits::Limits,
    service::listeners::Listeners,
    net::{link, transport::Network},
    job::JobLog,
    observe::{Queries, serve_metrics},
    rendezvous::{self, RendezvousHandle},
    service,
    service::session::Session,
};

/// What all of a daemon's threads share.
pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) network: Option<Arc<Network>>,
    pub(crate) lanes: Vec<LaneHandle>,
    pub(crate) rendezvous: RendezvousHandle,
    pub(crate) sessions: DashMap<u64, Arc<Session>>,
    /// Threads for large combines, if the daemon may use several.
    pub(crate) combiners: Option<rayon::ThreadPool>,
    pub(crate) limits: Arc<Limits>,
    pub(crate) log: Arc<JobLog>,
    pub(crate) queries: Queries,
    /// Whether new jobs are refused.
    pub(crate) draining: watch::Sender<bool>,
}

impl Shared {
    pub(crate) fn address(&self) -> Option<SocketAddr> {
        self.network.as_ref().map(|network| network.address())
    }
}

/// A running daemon. Dropping it stops it and removes its sockets.
pub struct Daemon {
    shared: Arc<Shared>,
    control: Handle,
    stop: Option<oneshot::Sender<()>>,
    threads: Vec<JoinHandle<()>>,
    listeners: Listeners,
}

fn runtime() -> Result<Runtime> {
    Builder::new_current_thread().enable_all().build().map_err(|cause| Error::system("start a runtime", cause))
}

fn spawn(name: String, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().name(name).spawn(body).map_err(|cause| Error::system("start a thread", cause))
}

fn listen_for_scrapers(address: SocketAddr) -> Result<tokio::net::TcpListener> {
    let listen = || {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        tracing::info!(address = %listener.local_addr()?, "serving metrics");
        tokio::net::TcpListener::from_std(listener)
    };
    listen().map_err(|cause| Error::system(&format!("serve metrics on {address}"), cause))
}

impl Daemon {
    /// Starts a daemon on threads of its own. Its socket appears, and this returns, when it is ready.
    pub fn start(config: Config) -> Result<Daemon> {
        config.check()?;
        // Runtimes may be neither entered nor dropped inside the caller's, if it has one.
        let started = thread::scope(|scope| scope.spawn(|| Daemon::start_here(config)).join());
        started.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn start_here(config: Config) -> Result<Daemon> {
        let (listeners, sockets) = Listeners::bind(&config.socket)?;
        let runtimes = (0..config.threads).map(|_| runtime()).collect::<Result<Vec<_>>>()?;
        let network = {
            let _first_lane = runtimes[0].enter();
            config.key.as_ref().map(|key| Network::bind(&config, key).map(Arc::new)).transpose()?
        };
        let combiners = (config.threads > 1).then(|| {
            rayon::ThreadPoolBuilder::new()
                .num_threads(config.threads)
                .thread_name(|n| format!("muster-combine-{n}"))
                .build()
        });
        let combiners = combiners.transpose().map_err(|cause| Error::system("start a thread", cause))?;
        let (lanes, inboxes): (Vec<_>, Vec<_>) = (0..config.threads).map(|_| LaneHandle::new()).unzip();
        let (desk, events) = RendezvousHandle::new();
        let shared = Arc::new(Shared {
            limits: Limits::new(config.max_ranks, config.max_boards),
            config,
            network,
            lanes,
            rendezvous: desk,
            sessions: DashMap::new(),
            combiners,
            log: Arc::default(),
            queries: Queries::new(),
            draining: watch::Sender::new(false),
        });

        let (stop, stopped) = oneshot::channel::<()>();
        let control = runtime()?;
        let mut daemon = Daemon {
            shared: shared.clone(),
            control: control.handle().clone(),
            stop: Some(stop),
            threads: Vec::new(),
            listeners,
        };
        let links = link::setups(shared.network.clone(), shared.config.threads, shared.config.failure_timeout);
        for (index, ((runtime, inbox), links)) in runtimes.into_iter().zip(inboxes).zip(links).enumerate() {
            let shared = shared.clone();
            daemon.threads.push(spawn(format!("muster-lane-{index}"), move || {
                runtime.block_on(lane::run(shared, index, inbox, links))
            })?);
        }
        let serving = {
            let _inside = control.enter();
            if let Some(address) = shared.config.metrics {
                tokio::spawn(serve_metrics(shared.clone(), listen_for_scrapers(address)?));
            }
            service::serve(shared.clone(), sockets)?
        };
        daemon.threads.push(spawn("muster-control".into(), move || {
            control.block_on(async {
                tokio::select! {
                    () = serving => {}
                    () = rendezvous::run(shared, events) => {}
                    _ = stopped => {}
                }
            });
        })?);
        daemon.listeners.publish()?;
        let Config { socket, threads, .. } = &daemon.shared.config;
        match daemon.address() {
            Some(address) => tracing::info!(?socket, %address, threads, "ready"),
            None => tracing::info!(?socket, threads, "ready for jobs on this node alone, since it has no key"),
        }
        Ok(daemon)
    }

    /// Where other daemons reach it, if it has a network port.
    pub fn address(&self) -> Option<SocketAddr> {
        self.shared.address()
    }

    /// Refuses new jobs from now on, and those that are still joining. Running ones go on.
    pub fn drain(&self) {
        self.shared.draining.send_replace(true);
        self.shared.rendezvous.send(rendezvous::Event::Drain);
    }

    /// How it stands, if each of its threads answers within `limit`.
    pub fn probe(&self, limit: Duration) -> Option<ProbeReply> {
        let (shared, (reply, answer)) = (self.shared.clone(), mpsc::channel());
        self.control.spawn(async move { reply.send(service::probe(&shared).await) });
        answer.recv_timeout(limit).ok()?.ok()
    }

    /// Whether all its threads are alive.
    pub fn is_running(&self) -> bool {
        self.threads.iter().all(|thread| !thread.is_finished())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // The lanes go first, so that ranks hear of a lost daemon and not of each other's deaths.
        self.shared.lanes.iter().for_each(LaneHandle::stop);
        drop(self.stop.take());
        for thread in self.threads.drain(..) {
            // A thread that panicked has said so already.
            let _ = thread.join();
        }
        self.shared.sessions.clear();
    }
}
