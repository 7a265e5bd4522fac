//! The one loop in which a rank waits.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use muster_api::Result;
use muster_shm::{Backoff, Clock, EventCount};
use scopeguard::{ScopeGuard, guard};

use crate::errors::stopped_waiting;

/// Called from a waiting thread about every millisecond at first, and every ten in a long wait, so
/// that a binding can answer signals or keep another library moving. It returns whether to wait on.
pub type Idle<'a> = Option<&'a mut dyn FnMut() -> bool>;

const SOONEST_IDLE: Duration = Duration::from_millis(1);
const LATEST_IDLE: Duration = Duration::from_millis(10);
/// How often a sleeper looks whether its daemon lives and its deadline holds.
pub(crate) const WATCH: Duration = Duration::from_millis(100);
/// The daemon enforces deadlines. A rank gives up by itself only on a daemon that is this much later.
pub(crate) const GRACE: Duration = Duration::from_secs(10);
/// Work that keeps moving reads the clock only this seldom.
const MOVES_PER_LOOK: u32 = 64;

/// What one attempt at some work achieved.
pub(crate) enum Poll<T> {
    Done(T),
    Moved,
    Stalled,
}

/// Something to wait for.
pub(crate) trait Work {
    type Output;

    /// Whether a yield can run those that it waits for, if they need this core: ranks of the same node.
    fn is_among_ranks(&self) -> bool {
        false
    }

    fn poll(&mut self) -> Result<Poll<Self::Output>>;

    /// Notified when polling again may help.
    fn event(&self) -> &EventCount;

    /// Announces a sleep, after which the work is polled once more.
    fn arm(&self) -> u32 {
        self.event().arm()
    }

    /// Returns when polling again may help, after `limit`, or on a signal.
    fn sleep(&self, armed: u32, limit: Duration) {
        self.event().wait(armed, limit);
    }

    /// Called now and then, to notice what notifies no event. `waited` leaves out any time in which the process was
    /// stopped.
    fn watch(&mut self, waited: Duration) -> Result<()>;
}

thread_local! {
    static BACKOFF: Cell<Backoff> = const { Cell::new(Backoff::new()) };
    static IDLE_WITHIN: Cell<Option<Duration>> = const { Cell::new(None) };
}

/// Has this thread's next wait, or the one whose [`Idle`] callback is running, call that callback within `limit`, once.
/// With zero it yields the core instead of sleeping.
pub fn idle_within(limit: Duration) {
    IDLE_WITHIN.set(Some(limit));
}

/// Polls for as long as the work moves.
#[inline]
pub(crate) fn poll_now<W: Work>(work: &mut W) -> Result<Option<W::Output>> {
    loop {
        match work.poll()? {
            Poll::Done(output) => return Ok(Some(output)),
            Poll::Moved => {}
            Poll::Stalled => return Ok(None),
        }
    }
}

/// As [`poll_now`], and notices what notifies no event.
pub(crate) fn test<W: Work>(work: &mut W) -> Result<Option<W::Output>> {
    poll_now(work)?.map_or_else(|| work.watch(Duration::ZERO).map(|()| None), |output| Ok(Some(output)))
}

/// As [`wait`], for work that cannot be left unfinished: if `idle` stops the wait, or panics, `cancel` ends it.
#[inline]
pub(crate) fn finish<W: Work>(work: &mut W, idle: &mut Idle, cancel: impl FnOnce(&mut W)) -> Result<Option<W::Output>> {
    let mut unfinished = guard(work, cancel);
    let outcome = wait(&mut **unfinished, idle, None);
    if !matches!(outcome, Ok(None)) {
        ScopeGuard::into_inner(unfinished);
    }
    outcome
}

/// As [`wait`], where it is an error if `idle` stops the wait. The work goes on.
pub(crate) fn answer<W: Work>(work: &mut W, idle: &mut Idle) -> Result<W::Output> {
    wait(work, idle, None)?.ok_or_else(stopped_waiting)
}

/// Polls, then sleeps, until the work is done. Returns `None` if `idle` or `limit` ended the wait.
#[inline]
pub(crate) fn wait<W: Work>(work: &mut W, idle: &mut Idle, limit: Option<Duration>) -> Result<Option<W::Output>> {
    let mut backoff = guard(BACKOFF.get(), |mut backoff| {
        backoff.reset();
        BACKOFF.set(backoff);
    });
    let (mut start, mut moves, mut armed) = (None, 0_u32, None);
    let (mut next_idle, mut next_watch, mut clock) = (SOONEST_IDLE, WATCH, Clock::default());
    loop {
        let was_armed = armed.take();
        let stalled = match work.poll()? {
            Poll::Done(output) => return Ok(Some(output)),
            Poll::Moved => {
                backoff.reset();
                moves = moves.wrapping_add(1);
                if moves % MOVES_PER_LOOK != 0 {
                    continue;
                }
                false
            }
            Poll::Stalled if backoff.spin() => continue,
            Poll::Stalled => true,
        };
        let now = Instant::now();
        if start.is_none() && idle.is_some() {
            next_idle = IDLE_WITHIN.take().unwrap_or(next_idle);
        }
        let began = *start.get_or_insert(now);
        let waited = clock.read(now, began + next_watch) - began;
        if waited >= next_watch {
            next_watch = waited + WATCH;
            work.watch(waited)?;
        }
        if let Some(idle) = idle.as_mut().filter(|_| waited >= next_idle) {
            if !idle() {
                return Ok(None);
            }
            next_idle = waited + IDLE_WITHIN.take().unwrap_or((waited / 32).clamp(SOONEST_IDLE, LATEST_IDLE));
        }
        if limit.is_some_and(|limit| waited >= limit) {
            return Ok(None);
        }
        match was_armed {
            _ if !stalled => {}
            _ if idle.is_some() && next_idle == waited => std::thread::yield_now(),
            Some(armed) => {
                let wake = if idle.is_some() { next_idle.min(next_watch) } else { next_watch };
                work.sleep(armed, wake.min(limit.unwrap_or(wake)) - waited);
            }
            None if work.is_among_ranks() && backoff.give_way(now) => {}
            None if !work.is_among_ranks() && backoff.poll_if_alone(now, Duration::ZERO) => {}
            None => armed = Some(work.arm()),
        }
    }
}
