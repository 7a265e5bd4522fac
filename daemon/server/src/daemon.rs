//! Makes a daemon's parts, hands each what it needs, and starts and stops their threads.

use std::{
    net::{SocketAddr, TcpListener},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use muster_api::{
    Error, Result,
    link::{Inquiry, control::Message, inquiry::Part},
    v1::ProbeReply,
};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::{
        mpsc::{UnboundedReceiver, unbounded_channel},
        oneshot, watch,
    },
};

use crate::{
    config::Config,
    job::{JobLog, limits::Limits},
    lane::{self, Inbound, Lanes},
    net::{link, transport::Network},
    observe::{Metrics, Queries},
    rendezvous::{self, Event, Messenger, Participant, RendezvousHandle},
    service::{self, Listeners, Prober, Reporter},
};

/// A running daemon. Dropping it stops it and removes its sockets.
pub struct Daemon {
    address: Option<SocketAddr>,
    prober: Prober,
    draining: watch::Sender<bool>,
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

/// Threads for large combines, if the daemon may use several.
fn combiners(threads: usize) -> Result<Option<Arc<rayon::ThreadPool>>> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(|n| format!("muster-combine-{n}"));
    (threads > 1)
        .then(|| pool.build().map(Arc::new))
        .transpose()
        .map_err(|cause| Error::system("start a thread", cause))
}

/// Passes on what the lanes have heard for the control thread.
async fn route(mut inbound: UnboundedReceiver<Inbound>, rendezvous: RendezvousHandle, queries: Arc<Queries>) {
    while let Some(news) = inbound.recv().await {
        match news {
            Inbound::Rendezvous(from, message) => rendezvous.send(Event::Heard { from: Some(from), message }),
            Inbound::Lost(address, error) => rendezvous.send(Event::Lost { address, error }),
            Inbound::Inquiry(from, inquiry) => queries.hear(from, inquiry),
        }
    }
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
        let (config, address) = (Arc::new(config), network.as_ref().map(|network| network.address()));
        let ((lanes, inboxes), (rendezvous, events)) = (Lanes::new(config.threads), RendezvousHandle::new());
        let (draining, (stop, stopped), control) = (watch::Sender::new(false), oneshot::channel::<()>(), runtime()?);
        let prober = Prober { lanes: lanes.clone(), rendezvous: rendezvous.clone(), draining: draining.subscribe() };
        let mut daemon = Daemon {
            address,
            prober: prober.clone(),
            draining,
            control: control.handle().clone(),
            stop: Some(stop),
            threads: Vec::new(),
            listeners,
        };

        let (combiners, bandwidth, (to_control, inbound)) =
            (combiners(config.threads)?, Arc::default(), unbounded_channel());
        let links = link::setups(network.clone(), config.threads, config.failure_timeout);
        for (index, ((runtime, inbox), links)) in runtimes.into_iter().zip(inboxes).zip(links).enumerate() {
            let (combiners, control, bandwidth) = (combiners.clone(), to_control.clone(), Arc::clone(&bandwidth));
            let setup = lane::Setup { index, inbox, links, combiners, control, bandwidth };
            daemon.threads.push(spawn(format!("muster-lane-{index}"), move || runtime.block_on(lane::run(setup)))?);
        }

        let (limits, announcer) = (Limits::new(config.max_ranks, config.max_boards), lanes.clone());
        let log =
            JobLog::new(move |to, job| announcer.tell(to, Message::Inquiry(Inquiry { part: Some(Part::Failed(job)) })));
        let (queries, (messenger, own)) = (
            Queries::new(lanes.clone(), log.clone()),
            Messenger::new(network.as_ref().map(|network| network.id()), lanes.clone()),
        );
        let participant = Participant::new(messenger.clone(), config.clone(), limits.clone(), log.clone(), bandwidth);
        let routing = route(inbound, rendezvous.clone(), queries.clone());
        let serving = {
            let _inside = control.enter();
            if let Some(address) = config.metrics {
                let metrics = Metrics { lanes: lanes.clone(), limits: limits.clone(), log: log.clone() };
                tokio::spawn(metrics.serve(listen_for_scrapers(address)?));
            }
            let reporter = Reporter { address, lanes, rendezvous, queries, log };
            service::serve(service::Setup { config: config.clone(), network, limits, prober, reporter }, sockets)?
        };
        daemon.threads.push(spawn("muster-control".into(), move || {
            control.block_on(async {
                tokio::select! {
                    () = serving => {}
                    () = routing => {}
                    () = rendezvous::run(participant, messenger, own, events) => {}
                    _ = stopped => {}
                }
            });
        })?);
        daemon.listeners.publish()?;
        let Config { socket, threads, .. } = &*config;
        match address {
            Some(address) => tracing::info!(?socket, %address, threads, "ready"),
            None => tracing::info!(?socket, threads, "ready for jobs on this node alone, since it has no key"),
        }
        Ok(daemon)
    }

    /// Where other daemons reach it, if it has a network port.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// Refuses new jobs from now on, and those that are still joining. Running ones go on.
    pub fn drain(&self) {
        self.draining.send_replace(true);
        self.prober.rendezvous.send(Event::Drain);
    }

    /// How it stands, if each of its threads answers within `limit`.
    pub fn probe(&self, limit: Duration) -> Option<ProbeReply> {
        let (prober, (reply, answer)) = (self.prober.clone(), mpsc::channel());
        self.control.spawn(async move { reply.send(prober.probe().await) });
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
        self.prober.lanes.stop();
        drop(self.stop.take());
        for thread in self.threads.drain(..) {
            // A thread that panicked has said so already.
            let _ = thread.join();
        }
    }
}
