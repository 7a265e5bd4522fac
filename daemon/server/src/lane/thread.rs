//! A progress thread. It polls rings and links while there is work, and for a moment after; then it sleeps in epoll.

use std::{
    future::poll_fn,
    net::SocketAddr,
    pin::{Pin, pin},
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::{Duration, Instant},
};

use muster_api::{
    Error, GroupId, Result,
    link::{Inquiry, Notice, Rendezvous, Unknown, control::Message, notice::News},
};
use muster_engine::{FrameKind, Pool, TICK};
use muster_shm::{Backoff, Spread};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tokio::{
    sync::mpsc,
    task::{unconstrained, yield_now},
    time::{Sleep, sleep_until},
};

use super::job::LaneJob;
use crate::{
    job::Job,
    net::link::{self, Change, Event, Links, Outbox},
};

/// The kernel moves a polling thread to a free core within a few ticks, but stacks sleeping ones on their wakers.
const SHARED_AFTER: Duration = Duration::from_millis(16);

pub(crate) type Task = Box<dyn FnOnce(&mut Lane) + Send>;

/// What a lane's links bring for the control thread.
pub(crate) enum Inbound {
    Rendezvous(SocketAddr, Rendezvous),
    Inquiry(SocketAddr, Inquiry),
    Lost(SocketAddr, Error),
}

pub(crate) struct Setup {
    pub(crate) index: usize,
    pub(crate) inbox: mpsc::UnboundedReceiver<Task>,
    pub(crate) links: link::Setup,
    /// Threads for large combines, if the daemon may use several.
    pub(crate) combiners: Option<Arc<rayon::ThreadPool>>,
    pub(crate) control: mpsc::UnboundedSender<Inbound>,
    /// Where it leaves the bytes a second that it has measured, for the next jobs' terms.
    pub(crate) bandwidth: Arc<AtomicU64>,
}

pub(crate) struct Lane {
    control: mpsc::UnboundedSender<Inbound>,
    bandwidth: Arc<AtomicU64>,
    index: usize,
    inbox: mpsc::UnboundedReceiver<Task>,
    jobs: FxHashMap<GroupId, LaneJob>,
    links: Links,
    pool: Rc<Pool>,
    spread: Option<Rc<Spread>>,
    /// Probes for jobs that are not here, with who sent them.
    strays: Vec<(SocketAddr, Notice)>,
    next_tick: Instant,
    stopped: bool,
}

pub(crate) async fn run(Setup { index, inbox, links, combiners, control, bandwidth }: Setup) {
    let (pool, waker) = (Rc::<Pool>::default(), poll_fn(|context| Poll::Ready(context.waker().clone())).await);
    let spread = combiners.map(|threads| {
        Rc::new(move |count: usize, task: &(dyn Fn(usize) + Sync)| {
            threads.install(|| (0..count).into_par_iter().for_each(task));
        }) as Rc<Spread>
    });
    let links = Links::new(links, waker, pool.clone());
    let (jobs, strays, next_tick) = (FxHashMap::default(), Vec::new(), Instant::now());
    let lane = Lane { control, bandwidth, index, inbox, jobs, links, pool, spread, strays, next_tick, stopped: false };
    // The lane shares out its own time, so tokio need not.
    unconstrained(lane.serve()).await;
}

impl Lane {
    async fn serve(mut self) {
        let (mut backoff, mut timer) = (Backoff::new(), pin!(sleep_until(self.next_tick.into())));
        while !self.stopped {
            let now = Instant::now();
            if poll_fn(|context| Poll::Ready(self.poll(context, now))).await {
                backoff.reset();
            } else {
                self.jobs.values_mut().for_each(LaneJob::shelve);
                if !backoff.poll_if_alone(now, SHARED_AFTER) {
                    self.sleep(timer.as_mut()).await;
                    backoff.reset();
                }
            }
            // Lets the runtime look at epoll, and run its other tasks.
            yield_now().await;
        }
    }

    async fn sleep(&mut self, mut timer: Pin<&mut Sleep>) {
        poll_fn(|context| {
            loop {
                // A rank that rings a doorbell clears its flag, so they are set again after every wake.
                self.jobs.values().for_each(|job| job.queues.prepare_sleep(context));
                if self.poll(context, Instant::now()) {
                    return Poll::Ready(());
                }
                if self.jobs.is_empty() && self.links.is_empty() {
                    return Poll::Pending;
                }
                if timer.deadline() != self.next_tick.into() {
                    timer.as_mut().reset(self.next_tick.into());
                }
                std::task::ready!(timer.as_mut().poll(context));
            }
        })
        .await;
        self.jobs.values().for_each(|job| job.queues.end_sleep());
    }

    /// Does a bounded amount of whatever there is to do, and returns whether there was anything.
    fn poll(&mut self, context: &mut Context<'_>, now: Instant) -> bool {
        let mut busy = false;
        while let Poll::Ready(Some(task)) = self.inbox.poll_recv(context) {
            task(self);
            self.report_losses();
            busy = true;
        }
        let Lane { control, jobs, links, strays, .. } = self;
        busy |= links.read(now, |from, event| deliver(control, jobs, strays, now, from, event));
        if now >= self.next_tick {
            self.tick(now);
        }
        // Before any job sends again, or it would dial a daemon whose frames it has lost.
        self.report_losses();
        let Lane { control, jobs, links, strays, .. } = self;
        strays.drain(..).for_each(|(to, notice)| links.tell(to, Message::Notice(notice)));
        for job in jobs.values_mut() {
            busy |= job.poll(now, links);
        }
        if links.write(|from, event| deliver(control, jobs, strays, now, from, event)) {
            busy = true;
            self.report_losses();
            self.jobs.values_mut().for_each(|job| _ = job.advance(now, &mut self.links));
        }
        if busy && self.jobs.values().any(LaneJob::is_over) {
            self.remove_ended_jobs();
        }
        busy
    }

    fn tick(&mut self, now: Instant) {
        self.links.is_shared = self.jobs.values().filter(|part| part.job.addresses.len() > 1).count() > 1;
        self.links.tick(now);
        self.jobs.values_mut().for_each(|job| job.tick(now));
        self.next_tick =
            self.links.next_tick(now).min(if self.jobs.is_empty() { now + 100 * TICK } else { now + TICK });
    }

    #[inline]
    fn report_losses(&mut self) {
        while let Some(change) = self.links.next_change() {
            match change {
                Change::Opened(address, round_trip) => {
                    self.jobs.values_mut().for_each(|job| job.note_round_trip(address, round_trip))
                }
                Change::Lost(address, error) => {
                    self.jobs.values_mut().for_each(|job| job.node_lost(address, &error));
                    if self.index == 0 {
                        let _ = self.control.send(Inbound::Lost(address, error));
                    }
                }
                Change::Bandwidth(bandwidth) => self.bandwidth.store(bandwidth, Relaxed),
            }
        }
    }

    fn remove_ended_jobs(&mut self) {
        self.jobs.retain(|_, job| !job.is_over());
        if self.jobs.is_empty() {
            self.pool.trim();
            self.links.trim();
            // SAFETY: it has no preconditions. Without it glibc keeps what a large job left in its heaps.
            #[cfg(target_env = "gnu")]
            unsafe {
                libc::malloc_trim(0)
            };
        }
    }

    pub(crate) fn add_job(&mut self, job: Arc<Job>) -> Result<()> {
        let mut part = LaneJob::new(job.clone(), self.index, self.pool.clone(), self.spread.clone())?;
        for &address in job.addresses.iter().flatten() {
            self.links.round_trip(address).into_iter().for_each(|round_trip| part.note_round_trip(address, round_trip));
        }
        self.jobs.entry(job.id).or_insert(part);
        self.next_tick = self.next_tick.min(Instant::now() + TICK);
        Ok(())
    }

    pub(crate) fn job(&mut self, id: GroupId) -> Option<&mut LaneJob> {
        self.jobs.get_mut(&id)
    }

    pub(crate) fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    pub(super) fn stop(&mut self) {
        self.stopped = true;
    }

    pub(crate) fn jobs(&self) -> Vec<Arc<Job>> {
        self.jobs.values().map(|part| part.job.clone()).collect()
    }

    pub(crate) fn credit_in_use(&self) -> u64 {
        self.jobs.values().map(|part| part.engine.credit_in_use()).sum()
    }

    pub(crate) fn count_pending(&self) -> usize {
        self.jobs.values().map(|part| part.pending().len()).sum()
    }
}

#[inline]
fn deliver(
    control: &mpsc::UnboundedSender<Inbound>,
    jobs: &mut FxHashMap<GroupId, LaneJob>,
    strays: &mut Vec<(SocketAddr, Notice)>,
    now: Instant,
    from: SocketAddr,
    event: Event,
) {
    match event {
        Event::Frame(header, payload) => match jobs.get_mut(&GroupId(header.job)) {
            Some(job) => job.engine.handle_frame(now, &header, payload),
            None if header.kind() == Some(FrameKind::Probe) => {
                strays.push((
                    from,
                    Notice { job: header.job, node: header.message, group: 0, news: Some(News::Unknown(Unknown {})) },
                ));
            }
            None => {}
        },
        Event::Sent(job, receipt) => {
            jobs.get_mut(&GroupId(job)).into_iter().for_each(|job| job.engine.handle_sent(receipt))
        }
        Event::Control(Message::Notice(notice)) => {
            if let Some(job) = jobs.get_mut(&GroupId(notice.job)) {
                job.engine.handle_notice(notice);
            }
        }
        // The control thread is gone only when the daemon is stopping.
        Event::Control(Message::Rendezvous(message)) => _ = control.send(Inbound::Rendezvous(from, message)),
        Event::Control(Message::Inquiry(inquiry)) => _ = control.send(Inbound::Inquiry(from, inquiry)),
        Event::Control(Message::Hello(_) | Message::Heartbeat(_)) => {}
    }
}
