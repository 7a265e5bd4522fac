//! Makes a daemon's parts, hands each what it needs, and starts and stops their threads.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    os::fd::OwnedFd,
    sync::{Arc, Weak, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use muster_api::{
    Error, Result,
    link::{Inquiry, control::Message, inquiry::Part, to_predecessor::Message as ToPredecessor},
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
    config::{Changes, Config},
    handover::{Inheritance, Lineage, Role, TakeOver},
    job::{JobLog, limits::Limits},
    lane::{self, Inbound, Lanes},
    net::{link, transport::Network},
    observe::{Metrics, Queries},
    rendezvous::{RendezvousHandle, Resources},
    service::{self, Listeners, Reporter},
};

/// The last of a daemon's threads.
const CONTROL_THREAD: &str = "muster-control";
/// How long a daemon that stops waits for each predecessor to let go of the port.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// A running daemon. Dropping it stops it and, unless it has been replaced, stops its predecessors and removes its sockets.
pub struct Daemon {
    config: watch::Sender<Config>,
    /// The daemon's threads own it, so that the port closes with them.
    network: Weak<Network>,
    limits: Arc<Limits>,
    reporter: Reporter,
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

/// Also gives a second descriptor, for a successor.
fn listen_for_scrapers(
    address: SocketAddr,
    inherited: Option<TcpListener>,
) -> Result<(tokio::net::TcpListener, OwnedFd)> {
    let listen = || {
        let listener = inherited.map_or_else(|| TcpListener::bind(address), Ok)?;
        listener.set_nonblocking(true)?;
        tracing::info!(address = %listener.local_addr()?, "serving metrics");
        io::Result::Ok((tokio::net::TcpListener::from_std(listener.try_clone()?)?, listener.into()))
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
            Inbound::Rendezvous(from, message) => rendezvous.hear(from, message),
            Inbound::Lost(address, error) => rendezvous.send(move |it| it.lost(address, &error)),
            Inbound::Inquiry(from, inquiry) => queries.hear(from, inquiry),
        }
    }
}

impl Daemon {
    /// Starts a daemon on threads of its own. Its socket appears, and this returns, when it is ready.
    pub fn start(config: Config) -> Result<Daemon> {
        config.check()?;
        let daemon = Daemon::assemble(config, Lineage::fresh(), Inheritance::default())?;
        daemon.log_ready();
        Ok(daemon)
    }

    /// As [`Daemon::start`], but replaces any daemon that holds the same socket. That one serves its running jobs to
    /// their end, and does not exit before `announce` has returned. After an error it goes on as before.
    pub fn take_over(config: Config, announce: impl FnOnce()) -> Result<Daemon> {
        config.check()?;
        let Some((take_over, inheritance)) = TakeOver::begin(&config)? else {
            return Daemon::start(config).inspect(|_| announce());
        };
        let daemon = Daemon::assemble(config, take_over.lineage.clone(), inheritance)?;
        take_over.commit()?;
        daemon.share_key();
        announce();
        tracing::info!("took over from the daemon that was running");
        daemon.log_ready();
        Ok(daemon)
    }

    fn assemble(config: Config, lineage: Arc<Lineage>, inheritance: Inheritance) -> Result<Daemon> {
        // Runtimes may be neither entered nor dropped inside the caller's, if it has one.
        let started = thread::scope(|scope| scope.spawn(|| Daemon::assemble_here(config, lineage, inheritance)).join());
        started.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn assemble_here(config: Config, lineage: Arc<Lineage>, inheritance: Inheritance) -> Result<Daemon> {
        let (listeners, sockets) = match inheritance.local {
            Some(local) => (Listeners::inherit(&config.socket), local),
            None => Listeners::bind(&config.socket)?,
        };
        let runtimes = (0..config.threads).map(|_| runtime()).collect::<Result<Vec<_>>>()?;
        let network = {
            let _first_lane = runtimes[0].enter();
            let open = |key| Network::open(&config, key, lineage.clone(), inheritance.ports).map(Arc::new);
            config.key.as_ref().map(open).transpose()?
        };
        let (limits, (lanes, inboxes)) = (Limits::new(config.max_ranks, config.max_boards), Lanes::new(config.threads));
        let (config_now, bandwidth, announcer) = (watch::Sender::new(config.clone()), Arc::default(), lanes.clone());
        let log =
            JobLog::new(move |to, job| announcer.tell(to, Message::Inquiry(Inquiry { part: Some(Part::Failed(job)) })));
        let resources = Resources {
            config: config_now.subscribe(),
            limits: limits.clone(),
            log: log.clone(),
            bandwidth: Arc::clone(&bandwidth),
        };
        let (rendezvous, starting_jobs) =
            RendezvousHandle::new(network.as_ref().map(|it| it.id()), lanes.clone(), resources);
        let meters = network.as_ref().map(|network| network.meters.clone()).unwrap_or_default();
        let queries = Queries::new(lanes.clone(), log.clone(), meters.clone());
        let reporter = Reporter {
            lineage: lineage.clone(),
            address: network.as_ref().map(|network| network.address()),
            lanes: lanes.clone(),
            rendezvous: rendezvous.clone(),
            queries: queries.clone(),
            log: log.clone(),
            draining: watch::Sender::new(false),
        };
        let ((stop, stopped), control) = (oneshot::channel::<()>(), runtime()?);
        let mut daemon = Daemon {
            config: config_now,
            network: network.as_ref().map_or_else(Weak::new, Arc::downgrade),
            limits: limits.clone(),
            reporter: reporter.clone(),
            control: control.handle().clone(),
            stop: Some(stop),
            threads: Vec::new(),
            listeners,
        };

        let (combiners, (to_control, inbound)) = (combiners(config.threads)?, unbounded_channel());
        let links = link::setups(network.clone(), config.threads, config.failure_timeout);
        for (index, ((runtime, inbox), links)) in runtimes.into_iter().zip(inboxes).zip(links).enumerate() {
            let (combiners, control, bandwidth) = (combiners.clone(), to_control.clone(), Arc::clone(&bandwidth));
            let setup = lane::Setup { index, inbox, links, combiners, control, bandwidth };
            daemon.threads.push(spawn(format!("muster-lane-{index}"), move || runtime.block_on(lane::run(setup)))?);
        }

        let serving = {
            let _inside = control.enter();
            let scrapers = config.metrics.map(|address| listen_for_scrapers(address, inheritance.metrics));
            let (scrapers, metrics) = scrapers.transpose()?.unzip();
            if let Some(scrapers) = scrapers {
                tokio::spawn(Metrics { lanes, limits: limits.clone(), log, meters }.serve(scrapers, lineage));
            }
            let config = daemon.config.subscribe();
            service::serve(service::Setup { config, metrics, network, limits, reporter }, sockets)?
        };
        daemon.threads.push(spawn(CONTROL_THREAD.into(), move || {
            control.block_on(async {
                tokio::select! {
                    () = serving => {}
                    () = route(inbound, rendezvous, queries) => {}
                    () = starting_jobs => {}
                    _ = stopped => {}
                }
            });
        })?);
        daemon.listeners.publish()?;
        Ok(daemon)
    }

    fn log_ready(&self) {
        let Config { socket, threads, .. } = &*self.config.borrow();
        match self.address() {
            Some(address) => tracing::info!(?socket, %address, threads, "ready"),
            None => tracing::info!(?socket, threads, "ready for jobs on this node alone, since it has no key"),
        }
    }

    /// Takes from `new` the settings that a running daemon can change. After an error nothing has changed.
    pub fn reload(&self, new: Config) -> Result<Changes> {
        new.check()?;
        let mut config = self.config.borrow().clone();
        let changes = config.update(new);
        if let Some((network, key)) = self.network.upgrade().zip(config.key.as_ref()) {
            network.set_key(key)?;
        }
        self.limits.set(config.max_ranks, config.max_boards);
        self.config.send_replace(config);
        self.share_key();
        Ok(changes)
    }

    /// Predecessors use the keys of the daemon that holds the port, so that a rotation covers their links too.
    fn share_key(&self) {
        let Some(key) = self.config.borrow().key.clone().filter(|_| self.reporter.lineage.is_holding()) else { return };
        for predecessor in self.reporter.lineage.predecessors() {
            if let Err(cause) = predecessor.tell(ToPredecessor::Keys(key.secrets().concat().into()), &[]) {
                tracing::warn!("cannot give the keys to an earlier daemon: {cause}");
            }
        }
    }

    /// See [`Config::drain_timeout`].
    pub fn drain_timeout(&self) -> Duration {
        self.config.borrow().drain_timeout
    }

    /// Whether it still holds its sockets, and if not, when it should stop.
    pub fn role(&self) -> Role {
        *self.reporter.lineage.role.borrow()
    }

    /// Stops it alone: the sockets stay, and so do the other daemons that listen on them.
    pub fn retire(self) {
        self.reporter.lineage.role.send_replace(Role::Dismissed);
    }

    /// Where other daemons reach it, if it has a network port.
    pub fn address(&self) -> Option<SocketAddr> {
        self.reporter.address
    }

    /// Refuses new jobs from now on, and those that are still joining. Running ones go on.
    pub fn drain(&self) {
        self.reporter.draining.send_replace(true);
        self.reporter.rendezvous.send(|it| it.drain());
    }

    /// How it stands, if each of its threads answers within `limit`.
    pub fn probe(&self, limit: Duration) -> Option<ProbeReply> {
        let reporter = self.reporter.clone();
        self.run_within(limit, async move { reporter.probe().await })?.ok()
    }

    /// Has the control thread run `task`, and waits for it no longer than `limit`.
    fn run_within<T: Send + 'static>(
        &self,
        limit: Duration,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = mpsc::channel();
        self.control.spawn(async move { reply.send(task.await) });
        answer.recv_timeout(limit).ok()
    }

    /// Whether all its threads are alive.
    pub fn is_running(&self) -> bool {
        self.threads.iter().all(|thread| !thread.is_finished())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let has_failed = !self.is_running() || thread::panicking();
        let tracer = self.reporter.queries.tracer.clone();
        if tracer.is_busy() {
            // Whatever has not been collected by then is left out.
            self.run_within(STOP_TIMEOUT, async move { tracer.stop().await });
        }
        // The lanes go first, so that ranks hear of a lost daemon and not of each other's deaths.
        self.reporter.lanes.stop();
        for thread in self.threads.drain(..) {
            if thread.thread().name() == Some(CONTROL_THREAD) {
                drop(self.stop.take());
            }
            // A thread that panicked has said so already.
            let _ = thread.join();
        }
        // If it has failed, the newest predecessor takes the sockets back.
        let predecessors = self.reporter.lineage.predecessors();
        self.listeners.is_last = self.role() == Role::Holding && (predecessors.is_empty() || !has_failed);
        if self.listeners.is_last {
            // One that is not told now goes on as it would after a crash.
            predecessors.iter().for_each(|predecessor| _ = predecessor.tell(ToPredecessor::Stop(true), &[]));
            predecessors.iter().for_each(|predecessor| _ = predecessor.await_end(STOP_TIMEOUT));
        }
    }
}
