//! The rank's end of its rings: slots, doorbells, and the memory of calls that have already returned.

pub(super) mod operation;
pub(super) mod watermarks;

use std::{
    collections::{HashMap, VecDeque},
    mem,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use muster_api::{Blocks, Error, ErrorKind, Extent, GroupId, Membership, Received, Result, Signature, v1};
use muster_shm::{
    Arena, EventCount, LEAVE_BUDGET, LEAVE_LIMIT, Lease, Mapping, WHOLE,
    board::Board,
    rings::{Command, Forecast, MAX_LANES, Rings, SLOTS},
    shelf::Shelf,
};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    Options,
    api::group::Deferred,
    session::{
        GRACE, has_left,
        shm_socket::{ShmSocket, daemon_lost},
    },
    wait::{Idle, Poll, Work, wait},
};

/// How many operations a rank may leave behind before it must wait for one: back-pressure.
const MOST_LEFT: usize = 1024;
/// Slots that operations leave free, so that a rank at its limit can still abort, free and leave.
const SPARE_SLOTS: usize = 2 * MAX_LANES;

struct Lane {
    doorbell: OwnedFd,
    shelf: Shelf,
}

/// When memory that a call left behind is free again.
pub(super) enum Until {
    Answered(u32),
    FinishedByAll(Arc<Board>, u64),
}

/// What a call that has returned still needs.
pub(super) struct Detached {
    pub(super) until: Until,
    pub(super) leases: [Option<Lease>; 2],
    pub(super) keep: Option<Box<dyn Send>>,
    /// Where a failure goes.
    pub(super) report: Option<Arc<Deferred>>,
}

impl Detached {
    fn bytes(&self) -> u64 {
        self.leases.iter().flatten().map(|lease| lease.extent().len).sum()
    }
}

struct State {
    free: Vec<u32>,
    /// Slots from here on were never used, so their pages take no memory.
    fresh: u32,
    positions: [u32; MAX_LANES],
    left: VecDeque<Detached>,
    left_bytes: u64,
    spent: Spent,
    /// The daemon reads nothing after a `Leave`, so a later command would never be answered.
    is_leaving: bool,
}

/// What settled things held, on its way back.
#[derive(Default)]
struct Spent {
    slots: Vec<u32>,
    bytes: u64,
    kept: Vec<Box<dyn Send>>,
}

pub(crate) struct CommandQueue {
    pub(super) rings: Rings,
    pub(super) arena: Arc<Arena>,
    pub(super) socket: Arc<ShmSocket>,
    pub(super) timeout: Option<Duration>,
    /// Neighbours' segments, by their memories' ids and their numbers.
    pub(super) memories: Mutex<HashMap<(u32, u32), Arc<Mapping>>>,
    lanes: Vec<Lane>,
    state: Mutex<State>,
    anything_left: AtomicBool,
}

impl CommandQueue {
    pub(super) fn attach(options: &Options, joined: &v1::JoinReply, arena: &Arc<Arena>) -> Result<CommandQueue> {
        let (rings, fd) = Rings::create()?;
        let (socket, mut doorbells) = ShmSocket::attach(&options.socket, joined.session, arena, Some(fd.as_fd()))?;
        if doorbells.is_empty() || doorbells.len() != 2 * joined.lanes as usize {
            return Err(Error::system("receive the daemon's descriptors", "too many files are open"));
        }
        let shelves = doorbells.split_off(joined.lanes as usize);
        let lane = |(doorbell, shelf)| Ok(Lane { doorbell, shelf: Shelf::open(&shelf)? });
        let state = State {
            free: Vec::new(),
            fresh: 0,
            positions: [0; MAX_LANES],
            left: VecDeque::new(),
            left_bytes: 0,
            spent: Spent::default(),
            is_leaving: false,
        };
        Ok(CommandQueue {
            rings,
            arena: arena.clone(),
            socket,
            timeout: options.timeout,
            memories: Mutex::default(),
            lanes: doorbells.into_iter().zip(shelves).map(lane).collect::<Result<_>>()?,
            state: Mutex::new(state),
            anything_left: AtomicBool::new(false),
        })
    }

    #[inline]
    pub(super) fn lane(&self, group: GroupId) -> usize {
        if self.lanes.len() == 1 { 0 } else { group.lane(self.lanes.len()) }
    }

    pub(super) fn shelf(&self, group: GroupId) -> &Shelf {
        &self.lanes[self.lane(group)].shelf
    }

    /// Puts a command on a lane's ring, without waking the lane, and returns its slot.
    pub(super) fn submit(&self, lane: usize, command: &Command, input_ready: u64) -> Result<u32> {
        let limit = if matches!(command, Command::Post { .. }) { SLOTS - SPARE_SLOTS } else { SLOTS };
        let mut state = self.state.lock();
        if state.fresh as usize - state.free.len() >= limit {
            MutexGuard::unlocked(&mut state, || self.reap_all());
            if state.fresh as usize - state.free.len() >= limit {
                return Err(Error::new(
                    ErrorKind::Limit,
                    format!("{limit} requests are in flight: wait for some first"),
                ));
            }
        }
        if matches!(command, Command::Leave) {
            state.is_leaving = true;
        } else if state.is_leaving {
            return Err(has_left());
        }
        let slot = state.free.pop().unwrap_or_else(|| {
            state.fresh += 1;
            state.fresh - 1
        });
        self.rings.slot(slot).fill(command, input_ready);
        self.rings.submit(lane, state.positions[lane], slot);
        state.positions[lane] = state.positions[lane].wrapping_add(1);
        Ok(slot)
    }

    /// Makes sure that the lane sees what has been written so far.
    #[inline]
    pub(super) fn wake(&self, lane: usize) {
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
    pub(super) fn tell(&self, group: GroupId, command: &Command, lease: Option<Lease>, wake: bool) -> Result<()> {
        let slot = self.submit(self.lane(group), command, 0)?;
        self.leave_behind(Detached { until: Until::Answered(slot), leases: [lease, None], keep: None, report: None });
        if wake {
            self.wake(self.lane(group));
        }
        Ok(())
    }

    /// Gives a command that the daemon answers at once.
    pub(super) fn ask(&self, group: GroupId, command: &Command) -> Result<()> {
        self.ask_lane(self.lane(group), command).map(drop)
    }

    pub(super) fn forecast(&self, group: GroupId, signature: Signature) -> Result<Forecast> {
        self.ask_lane(self.lane(group), &Command::Forecast { group, signature }).map(Forecast::from)
    }

    fn ask_lane(&self, lane: usize, command: &Command) -> Result<Received> {
        let slot = self.submit(lane, command, 0)?;
        self.wake(lane);
        wait(&mut Answer { queue: self, slot }, &mut None, None).map(Option::unwrap_or_default)
    }

    pub(super) fn form(&self, formed: &Membership) -> Result<()> {
        self.reap();
        let list = self.arena.store(formed.members.iter().map(|rank| rank.0))?;
        let command = Command::Form { group: formed.id, members: list.descriptor };
        if self.may_leave(0) { self.tell(formed.id, &command, list.lease, true) } else { self.ask(formed.id, &command) }
    }

    /// Returns `None` if `idle` ended the wait.
    pub(super) fn survivors(&self, group: GroupId, size: u32, mut idle: Idle) -> Result<Option<Vec<u32>>> {
        let flags = self.arena.stage(&Blocks::single(Extent { offset: 0, len: size.into() }), WHOLE)?;
        let command = Command::Shrink { group, flags: flags.descriptor };
        let slot = self.submit(self.lane(group), &command, 0)?;
        self.wake(self.lane(group));
        if wait(&mut Answer { queue: self, slot }, &mut idle, None)?.is_none() {
            self.leave_behind(Detached {
                until: Until::Answered(slot),
                leases: [flags.lease, None],
                keep: None,
                report: None,
            });
            return Ok(None);
        }
        Ok(Some(Membership::survivors(&flags.region.span(0, 0..u64::MAX).to_vec())))
    }

    pub(super) fn leave(&self) -> Result<()> {
        let answers: Vec<_> =
            (0..self.lanes.len()).map(|lane| self.ask_lane(lane, &Command::Leave).map(drop)).collect();
        let state = self.state.lock();
        let unwatched = state.left.iter().filter(|left| matches!(left.until, Until::Answered(_))).count();
        // A request that the program still holds gets its answer, for which it watches the socket.
        if state.fresh as usize == state.free.len() + unwatched {
            self.socket.hang_up();
        }
        answers.into_iter().collect()
    }

    /// Whether a call may leave `bytes` more behind.
    pub(super) fn may_leave(&self, bytes: u64) -> bool {
        let fits = |state: &State| state.left.len() < MOST_LEFT && state.left_bytes + bytes <= LEAVE_BUDGET;
        let mut state = self.state.lock();
        if bytes <= LEAVE_LIMIT && !fits(&state) {
            MutexGuard::unlocked(&mut state, || self.reap_all());
        }
        bytes <= LEAVE_LIMIT && fits(&state)
    }

    pub(super) fn leave_behind(&self, left: Detached) {
        let mut state = self.state.lock();
        state.left_bytes += left.bytes();
        state.left.push_back(left);
        self.anything_left.store(true, Relaxed);
    }

    /// Frees the oldest things left behind, as far as they are finished.
    #[inline]
    pub(super) fn reap(&self) {
        if self.anything_left.load(Relaxed) {
            self.reap_with(|state| {
                while state.left.front_mut().is_some_and(|left| self.settle(left, &mut state.spent)) {
                    state.left.pop_front();
                }
            });
        }
    }

    pub(super) fn reap_all(&self) {
        self.reap_with(|state| state.left.retain_mut(|left| !self.settle(left, &mut state.spent)));
    }

    fn reap_with(&self, reap: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        reap(&mut state);
        self.anything_left.store(!state.left.is_empty(), Relaxed);
        let State { spent, free, left_bytes, .. } = &mut *state;
        free.append(&mut spent.slots);
        *left_bytes -= mem::take(&mut spent.bytes);
        // What a program gave us to keep may call back into the queue when it is dropped.
        let kept = mem::take(&mut spent.kept);
        drop(state);
        drop(kept);
    }

    /// If `left` is no longer needed, moves what it holds to `spent` and returns true.
    fn settle(&self, left: &mut Detached, spent: &mut Spent) -> bool {
        let outcome = match &left.until {
            Until::Answered(slot) => {
                self.rings.outcome(*slot).inspect(|_| spent.slots.push(*slot)).map(|outcome| outcome.map(drop))
            }
            Until::FinishedByAll(board, sequence) if board.finished_by_all() > *sequence => Some(Ok(())),
            Until::FinishedByAll(board, sequence) => board.check(*sequence).err().map(Err),
        };
        let Some(outcome) = outcome else { return false };
        if let (Err(error), Some(report)) = (outcome, &left.report) {
            report.set(error);
        }
        spent.bytes += left.bytes();
        spent.kept.extend(left.keep.take());
        true
    }

    /// Fails if the daemon has gone, or should have answered within `limit` and has not.
    pub(super) fn watch(&self, waited: Duration, limit: Option<Duration>) -> Result<()> {
        if limit.is_some_and(|limit| waited > limit.saturating_add(GRACE)) {
            self.socket.hang_up();
            return Err(daemon_lost().context(format_args!("no answer in {} s", waited.as_secs())));
        }
        self.socket.check()
    }
}

/// Watches a lane's heartbeat. A lane that runs keeps the deadlines itself, and puts them off while data moves.
#[derive(Default)]
pub(super) struct HeartbeatMonitor(Option<(u64, Instant)>);

impl HeartbeatMonitor {
    /// Whether the lane has shown no sign of life for a long time, as far as calls of this have seen.
    pub(super) fn is_silent(&mut self, queue: &CommandQueue, lane: usize) -> bool {
        let beat = queue.rings.heartbeat(lane);
        let (_, since) = *self.0.insert(self.0.filter(|&(seen, _)| seen == beat).unwrap_or((beat, Instant::now())));
        since.elapsed() >= GRACE
    }
}

struct Answer<'a> {
    queue: &'a CommandQueue,
    slot: u32,
}

impl Work for Answer<'_> {
    type Output = Received;

    fn poll(&mut self) -> Result<Poll<Received>> {
        let Some(outcome) = self.queue.rings.outcome(self.slot) else { return Ok(Poll::Stalled) };
        self.queue.release(self.slot);
        outcome.map(Poll::Done)
    }

    fn event(&self) -> &EventCount {
        self.queue.rings.event()
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        self.queue.watch(waited, self.queue.timeout)
    }
}
