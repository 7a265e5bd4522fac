//! A progress thread. It polls rings and links while there is work, and for a moment after; then it sleeps in epoll.

use std::{
    future::poll_fn,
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
    link::{Inquiry, Rendezvous, control::Message},
};
use muster_engine::{Pool, TICK};
use muster_shm::{Backoff, Clock, Spread};
use rayon::prelude::*;
use tokio::{
    sync::{Barrier, mpsc},
    task::{unconstrained, yield_now},
    time::{Sleep, sleep_until},
};

use super::{groups::Groups, job::LaneJob, jobs::Jobs, shutdown};
use crate::{
    job::Job,
    net::{
        link::{self, Change, Event, Links, Outbox},
        transport::PeerId,
    },
};

/// The kernel moves a polling thread to a free core within a few ticks, but stacks sleeping ones on their wakers.
const SHARED_AFTER: Duration = Duration::from_millis(16);

pub(crate) type Task = Box<dyn FnOnce(&mut Lane) + Send>;

/// What a lane's links bring for the control thread.
pub(crate) enum Inbound {
    Rendezvous(PeerId, Rendezvous),
    Inquiry(PeerId, Inquiry),
    Lost(PeerId, Error),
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
    jobs: Jobs,
    links: Links,
    pool: Rc<Pool>,
    spread: Option<Rc<Spread>>,
    /// Links, jobs and ticks go by this, so that a stop of the daemon is held against nobody.
    clock: Clock,
    next_tick: Instant,
    /// Present once it is to stop. All lanes then meet there.
    stopped: Option<Arc<Barrier>>,
}

pub(crate) async fn run(Setup { index, inbox, links, combiners, control, bandwidth }: Setup) {
    let (pool, waker) = (Rc::<Pool>::default(), poll_fn(|context| Poll::Ready(context.waker().clone())).await);
    let spread = combiners.map(|threads| {
        Rc::new(move |count: usize, task: &(dyn Fn(usize) + Sync)| {
            threads.install(|| (0..count).into_par_iter().for_each(task));
        }) as Rc<Spread>
    });
    let links = Links::new(links, waker, pool.clone());
    let (jobs, clock, next_tick) = (Jobs::default(), Clock::default(), Instant::now());
    let lane = Lane { control, bandwidth, index, inbox, jobs, links, pool, spread, clock, next_tick, stopped: None };
    // The lane shares out its own time, so tokio need not.
    unconstrained(lane.serve()).await;
}

impl Lane {
    async fn serve(mut self) {
        let (mut backoff, mut timer) = (Backoff::new(), pin!(sleep_until(self.next_tick.into())));
        while self.stopped.is_none() {
            let now = Instant::now();
            if poll_fn(|context| Poll::Ready(self.poll(context, now))).await {
                backoff.reset();
            } else {
                self.jobs.each(LaneJob::cache_broadcasts);
                if !backoff.poll_if_alone(now, SHARED_AFTER) {
                    self.sleep(timer.as_mut()).await;
                    backoff.reset();
                }
            }
            // Lets the runtime look at epoll, and run its other tasks.
            yield_now().await;
        }
        if let Some(all) = self.stopped.take() {
            shutdown::announce(&mut self.jobs, &mut self.links, &all).await;
        }
    }

    async fn sleep(&mut self, mut timer: Pin<&mut Sleep>) {
        poll_fn(|context| {
            loop {
                // A rank that rings a doorbell clears its flag, so they are set again after every wake.
                self.jobs.running.values().for_each(|job| job.queues.prepare_sleep(context));
                if self.poll(context, Instant::now()) {
                    return Poll::Ready(());
                }
                if self.jobs.running.is_empty() && self.links.is_empty() {
                    return Poll::Pending;
                }
                let next_tick = self.clock.to_real(self.next_tick).into();
                if timer.deadline() != next_tick {
                    timer.as_mut().reset(next_tick);
                }
                std::task::ready!(timer.as_mut().poll(context));
            }
        })
        .await;
        self.jobs.running.values().for_each(|job| job.queues.end_sleep());
    }

    /// Does a bounded amount of whatever there is to do, and returns whether there was anything.
    fn poll(&mut self, context: &mut Context<'_>, real: Instant) -> bool {
        let mut busy = false;
        while let Poll::Ready(Some(task)) = self.inbox.poll_recv(context) {
            task(self);
            if self.stopped.is_some() {
                return true;
            }
            self.report_losses();
            busy = true;
        }
        // A task has read the clock itself, and time must not go back.
        let now = if busy { self.now() } else { self.clock.read(real, self.next_tick) };
        let Lane { control, jobs, links, .. } = self;
        busy |= links.read(now, |from, event| deliver(control, jobs, now, from, event));
        if now >= self.next_tick {
            self.tick(now);
        }
        // Before any job sends again, or it would dial a daemon whose frames it has lost.
        self.report_losses();
        let Lane { control, jobs, links, .. } = self;
        busy |= jobs.poll(now, links);
        if links.write(|from, event| deliver(control, jobs, now, from, event)) {
            busy = true;
            self.report_losses();
            self.jobs.each(|job| _ = job.advance(&mut self.links));
        }
        if busy && self.jobs.remove_ended() {
            self.trim_if_idle();
        }
        busy
    }

    fn now(&mut self) -> Instant {
        self.clock.read(Instant::now(), self.next_tick)
    }

    fn tick(&mut self, now: Instant) {
        self.links.is_shared =
            self.jobs.running.values().filter(|part| part.groups.job.addresses.len() > 1).count() > 1;
        self.links.tick(now);
        let silent = self.links.silent();
        self.jobs.each(|job| {
            job.tick(now);
            if let Some(silence) = job.warn_of_silence(now, &silent) {
                for &peer in job.groups.job.addresses.iter().flatten() {
                    if self.links.is_answering(peer) {
                        self.links.tell(peer, Message::Silence(silence.clone()));
                    }
                }
            }
        });
        let interval = self.links.tick_interval;
        self.next_tick = now + if self.jobs.running.is_empty() { interval } else { interval.min(TICK) };
    }

    #[inline]
    fn report_losses(&mut self) {
        while let Some(change) = self.links.next_change() {
            match change {
                Change::Opened(address, round_trip) => self.jobs.each(|job| job.note_round_trip(address, round_trip)),
                Change::Lost(address, error) => {
                    self.jobs.each(|job| job.node_lost(address, &error));
                    if self.index == 0 {
                        let _ = self.control.send(Inbound::Lost(address, error));
                    }
                }
                Change::Bandwidth(bandwidth) => self.bandwidth.store(bandwidth, Relaxed),
            }
        }
    }

    fn trim_if_idle(&mut self) {
        if self.jobs.running.is_empty() {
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
        let now = self.now();
        let mut part = LaneJob::new(Groups::new(now, job.clone(), self.index, self.pool.clone(), self.spread.clone())?);
        for &address in job.addresses.iter().flatten() {
            if let Some(round_trip) = self.links.round_trip(address) {
                part.note_round_trip(address, round_trip);
            }
        }
        self.jobs.running.entry(job.id).or_insert(part);
        self.next_tick = self.next_tick.min(now + TICK);
        Ok(())
    }

    pub(crate) fn job(&mut self, id: GroupId) -> Option<&mut LaneJob> {
        let now = self.now();
        self.jobs.get(now, id)
    }

    pub(crate) fn links(&mut self) -> &mut Links {
        let now = self.now();
        self.links.set_time(now);
        &mut self.links
    }

    pub(super) fn stop(&mut self, all: Arc<Barrier>) {
        self.stopped = Some(all);
    }

    pub(crate) fn jobs(&self) -> Vec<Arc<Job>> {
        self.jobs.running.values().map(|part| part.groups.job.clone()).collect()
    }

    pub(crate) fn credit_in_use(&self) -> u64 {
        self.jobs.running.values().map(|part| part.groups.engine.credit_in_use()).sum()
    }

    pub(crate) fn count_pending(&self) -> usize {
        self.jobs.running.values().map(|part| part.groups.pending().len()).sum()
    }
}

#[inline]
fn deliver(control: &mpsc::UnboundedSender<Inbound>, jobs: &mut Jobs, now: Instant, from: PeerId, event: Event) {
    let news = match jobs.deliver(now, from, event) {
        Some(Message::Rendezvous(message)) => Inbound::Rendezvous(from, message),
        Some(Message::Inquiry(inquiry)) => Inbound::Inquiry(from, inquiry),
        _ => return,
    };
    // The control thread is gone only when the daemon is stopping.
    let _ = control.send(news);
}
