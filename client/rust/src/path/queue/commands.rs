//! The rank's end of its rings: slots, doorbells and answers.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use muster_api::{Error, ErrorKind, Received, Result, v1};
use muster_shm::{
    EventCount, LEAVE_LIMIT, Lease,
    broadcast_cache::BroadcastCache,
    rings::{Command, MAX_LANES, QUIET, Rings, SLOTS},
};
use parking_lot::{Mutex, MutexGuard};

use super::{
    detached::{Detached, DetachedCalls, MOST_DETACHED, Until},
    heartbeat::HeartbeatMonitor,
    neighbours::Neighbours,
    pulse::Pulse,
    tail::Tail,
};
use crate::{
    errors::{daemon_lost, has_left, tell_user},
    path::member::Deferred,
    session::{Session, shm_socket::ShmSocket},
    wait::{Idle, Poll, Work, answer},
};

/// Slots that operations leave free, so that a rank at its limit can still abort, free and leave.
const SPARE_SLOTS: usize = 2 * MAX_LANES;

/// Quiet commands may take up this share of the arena.
const QUIET_SHARE: u64 = 16;

pub(super) struct Lane {
    doorbell: OwnedFd,
    pub(super) cache: BroadcastCache,
    /// Whether the rank has left a collective to it without waiting, and so may not have heard of a mismatch.
    pub(super) has_detached_collectives: AtomicBool,
}

struct State {
    free: Vec<u32>,
    /// Slots from here on were never used, so their pages take no memory.
    fresh: u32,
    tails: [Tail; MAX_LANES],
    detached: DetachedCalls,
    /// The daemon reads nothing after a `Leave`, so a later command would never be answered.
    is_leaving: bool,
}

pub(crate) struct CommandQueue {
    pub(super) session: Arc<Session>,
    pub(super) rings: Arc<Rings>,
    _pulse: Pulse,
    pub(crate) socket: Arc<ShmSocket>,
    pub(crate) neighbours: Neighbours,
    pub(super) lanes: Vec<Lane>,
    state: Mutex<State>,
    any_detached: AtomicBool,
}

impl State {
    fn slots_in_use(&self) -> usize {
        self.fresh as usize - self.free.len()
    }
}

impl CommandQueue {
    pub(crate) fn attach(session: &Arc<Session>, joined: &v1::JoinReply) -> Result<CommandQueue> {
        let (rings, fd) = Rings::create().map(|(rings, fd)| (Arc::new(rings), fd))?;
        let (socket, mut doorbells) =
            ShmSocket::attach(&session.options.socket, joined.session, &session.arena, Some(fd.as_fd()))?;
        if doorbells.is_empty() || doorbells.len() != 2 * joined.lanes as usize {
            return Err(Error::system("receive the daemon's descriptors", "too many files are open"));
        }
        let caches = doorbells.split_off(joined.lanes as usize);
        let lane = |(doorbell, cache)| {
            Ok(Lane {
                doorbell,
                cache: BroadcastCache::open(&cache)?,
                has_detached_collectives: AtomicBool::new(false),
            })
        };
        let (free, detached, tails) =
            (Vec::with_capacity(MOST_DETACHED), Default::default(), [Tail::default(); MAX_LANES]);
        Ok(CommandQueue {
            session: session.clone(),
            _pulse: Pulse::start(rings.clone(), session.timer.clone()),
            rings,
            socket,
            neighbours: Neighbours::default(),
            lanes: doorbells.into_iter().zip(caches).map(lane).collect::<Result<_>>()?,
            state: Mutex::new(State { free, fresh: 0, tails, detached, is_leaving: false }),
            any_detached: AtomicBool::new(false),
        })
    }

    pub(crate) fn has_detached_collectives(&self) -> bool {
        self.lanes.iter().any(|lane| lane.has_detached_collectives.load(Relaxed))
    }

    /// Puts a command on a lane's ring, without waking the lane, and returns its slot.
    pub(super) fn submit(&self, lane: usize, command: &Command, input_ready: u64) -> Result<u32> {
        self.put(lane, command, input_ready, None).map(|(slot, _)| slot)
    }

    /// As [`CommandQueue::submit`], for a command that even a running lane leaves for up to two ticks, until the next
    /// ordinary command, or until a redirect of its operation. Also returns its position on the ring.
    pub(super) fn submit_quietly(&self, lane: usize, command: &Command, weight: u64) -> Result<(u32, u32)> {
        self.put(lane, command, u64::MAX, Some(weight))
    }

    /// Has the lane take the quiet command at `position` now, and those before it.
    pub(super) fn reveal(&self, lane: usize, position: u32) {
        self.reveal_each(lane, self.state.lock().tails[lane].reveal_through(position));
        // A command that has revealed it earlier may have left the lane asleep.
        self.wake(lane);
    }

    /// Returns whether there were any.
    #[inline]
    fn reveal_each(&self, lane: usize, positions: impl Iterator<Item = u32>) -> bool {
        positions.map(|position| self.rings.reveal(lane, position)).count() > 0
    }

    /// A command with a `weight` is quiet.
    #[inline]
    fn put(&self, lane: usize, command: &Command, input_ready: u64, weight: Option<u64>) -> Result<(u32, u32)> {
        self.session.check_daemon()?;
        let limit = if matches!(command, Command::Post { .. }) { SLOTS - SPARE_SLOTS } else { SLOTS };
        let mut state = self.state.lock();
        if state.slots_in_use() >= limit {
            MutexGuard::unlocked(&mut state, || self.reap_all());
            if state.slots_in_use() >= limit {
                let message = format!("{limit} requests are in flight: wait for some first");
                return Err(Error::new(ErrorKind::Limit, message));
            }
        }
        if matches!(command, Command::Leave { .. }) {
            state.is_leaving = true;
        } else if state.is_leaving {
            return Err(has_left());
        }
        let slot = state.free.pop().unwrap_or_else(|| {
            state.fresh += 1;
            state.fresh - 1
        });
        self.rings.slot(slot).fill(command, input_ready);
        let (position, due) = state.tails[lane].push(weight);
        let has_revealed = self.reveal_each(lane, due);
        self.rings.submit(lane, position, if weight.is_some() { slot | QUIET } else { slot });
        if weight.is_some() && has_revealed {
            self.wake(lane);
        }
        Ok((slot, position))
    }

    /// Makes sure that the lane sees what has been written so far.
    #[inline]
    pub(crate) fn wake(&self, lane: usize) {
        if self.rings.claim_wake(lane) {
            // An eventfd refuses a write only after 2^64 of them.
            let _ = rustix::io::write(&self.lanes[lane].doorbell, &1_u64.to_ne_bytes());
        }
    }

    /// Takes back the slot of a request that has been answered.
    pub(super) fn release(&self, slot: u32) {
        self.state.lock().free.push(slot);
    }

    /// Gives a command whose answer nobody waits for.
    pub(crate) fn tell(
        &self,
        lane: usize,
        command: &Command,
        lease: Option<Lease>,
        report: Option<Arc<Deferred>>,
    ) -> Result<()> {
        let slot = self.submit(lane, command, 0)?;
        self.detach(Detached { leases: [lease, None], report, ..Detached::new(Until::Answered(slot)) });
        self.wake(lane);
        Ok(())
    }

    /// Gives a command, and waits for the answer.
    pub(crate) fn ask(&self, lane: usize, command: &Command) -> Result<Received> {
        self.ask_with(lane, command, &mut None, &mut None)
    }

    /// As [`CommandQueue::ask`]. Unless there was an answer, `lease` is taken, and kept until there is.
    pub(super) fn ask_with(
        &self,
        lane: usize,
        command: &Command,
        lease: &mut Option<Lease>,
        idle: &mut Idle,
    ) -> Result<Received> {
        let slot = self.submit(lane, command, 0)?;
        self.wake(lane);
        let heartbeat = HeartbeatMonitor::new(self.session.options.timeout);
        answer(&mut PendingCommand { queue: self, lane, slot, lease, heartbeat }, idle)
    }

    /// Closes the socket, unless the program still holds a request, which watches it while it waits for its answer.
    pub(super) fn hang_up_if_idle(&self) {
        let state = self.state.lock();
        if state.slots_in_use() == state.detached.slots() {
            self.socket.shut();
        }
    }

    /// Whether a call may return while `bytes` more are in use.
    pub(crate) fn may_detach(&self, bytes: u64) -> bool {
        let has_room = || self.state.lock().detached.has_room(bytes);
        bytes <= LEAVE_LIMIT
            && (has_room() || {
                self.reap_all();
                has_room()
            })
    }

    /// Whether a quiet command would find a slot, with so many `bytes` in use.
    pub(super) fn may_submit_quietly(&self, bytes: u64) -> bool {
        let state = self.state.lock();
        state.slots_in_use() < SLOTS / 2
            && state.detached.has_room(bytes)
            && state.detached.bytes() + bytes <= self.session.arena.limit() / QUIET_SHARE
    }

    pub(crate) fn detach(&self, call: Detached) {
        let mut state = self.state.lock();
        state.detached.push(call);
        self.any_detached.store(true, Relaxed);
    }

    /// Frees the oldest detached calls, as far as they are over.
    #[inline]
    pub(crate) fn reap(&self) {
        if self.any_detached.load(Relaxed) {
            self.reap_detached(false);
        }
    }

    pub(super) fn reap_all(&self) {
        self.reap_detached(true);
    }

    fn reap_detached(&self, all: bool) {
        let mut state = self.state.lock();
        let State { detached, free, .. } = &mut *state;
        let kept = detached.reap(&self.rings, free, all);
        self.any_detached.store(!detached.is_empty(), Relaxed);
        drop(state);
        drop(kept);
    }

    /// Whether the daemon has gone or is given up on. A signal handler may ask.
    pub(super) fn is_lost(&self, lane: usize, heartbeat: &mut HeartbeatMonitor) -> bool {
        if heartbeat.gives_up(self.rings.heartbeat(lane)) {
            self.socket.shut();
        }
        self.socket.is_closed()
    }

    /// Fails if the daemon [is lost](CommandQueue::is_lost), once it can no longer reach the program's buffers.
    pub(crate) fn watch(&self, lane: usize, heartbeat: &mut HeartbeatMonitor, waited: Duration) -> Result<()> {
        if let Some(warning) = self.rings.take_warning(lane) {
            tell_user(format_args!("rank {}: {warning}", self.session.rank.0));
        }
        let was_closed = self.socket.is_closed();
        if !self.is_lost(lane, heartbeat) {
            return Ok(());
        }
        self.session.lose_daemon();
        let error = daemon_lost();
        Err(if was_closed { error } else { error.context(format_args!("no answer in {} s", waited.as_secs())) })
    }
}

/// A command whose answer is waited for.
struct PendingCommand<'a> {
    queue: &'a CommandQueue,
    lane: usize,
    slot: u32,
    lease: &'a mut Option<Lease>,
    heartbeat: HeartbeatMonitor,
}

impl Work for PendingCommand<'_> {
    type Output = Received;

    fn poll(&mut self) -> Result<Poll<Received>> {
        self.queue.rings.outcome(self.slot).map_or(Ok(Poll::Stalled), |outcome| outcome.map(Poll::Done))
    }

    fn event(&self) -> &EventCount {
        self.queue.rings.event()
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        self.queue.watch(self.lane, &mut self.heartbeat, waited)
    }
}

impl Drop for PendingCommand<'_> {
    fn drop(&mut self) {
        if self.queue.rings.slot(self.slot).has_succeeded().is_some() {
            return self.queue.release(self.slot);
        }
        self.queue.detach(Detached { leases: [self.lease.take(), None], ..Detached::new(Until::Answered(self.slot)) });
    }
}
