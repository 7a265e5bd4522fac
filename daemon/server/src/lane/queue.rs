//! The daemon's end of the ranks' rings.

use std::{
    cell::Cell,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use muster_api::{Error, Rank};
use muster_shm::rings::{QUIET, Rings};
use tokio::sync::Notify;

use crate::{
    job::{LocalRank, memories::RankArena},
    watched::Watched,
};

/// How often ranks are shown that the lane runs, which lets them wait past their deadline for it.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// One rank's ring on this lane.
pub(super) struct CommandQueue {
    pub(super) rings: Arc<Rings>,
    pub(super) caller: LocalRank,
    pub(super) expelled: Arc<Notify>,
    pub(super) arena: RankArena,
    pub(super) lane: usize,
    pub(super) position: Cell<u32>,
    pub(super) in_flight: Cell<usize>,
    /// The rank's pulse at the last tick.
    pub(super) pulse: Cell<u64>,
    /// The position of the quiet command that the last tick has left.
    pub(super) passed_over: Cell<Option<u32>>,
}

impl CommandQueue {
    /// The slot of the next command, if there is one, and whether that may be left for later.
    #[inline]
    pub(super) fn peek(&self) -> Option<(u32, bool)> {
        self.rings.submitted(self.lane, self.position.get()).map(|entry| (entry & !QUIET, entry & QUIET != 0))
    }
}

/// The queues of a job's living ranks.
pub(super) struct CommandQueues {
    /// Each with its doorbell. That is never read, since the rank could make a read block; every
    /// write is an edge for epoll all the same.
    pub(super) open: Vec<(Rc<CommandQueue>, Watched)>,
    next_beat: Instant,
}

impl CommandQueues {
    pub(super) fn new(now: Instant) -> Self {
        CommandQueues { open: Vec::new(), next_beat: now }
    }

    pub(super) fn prepare_sleep(&self, context: &mut Context<'_>) {
        for (queue, doorbell) in &self.open {
            while let Poll::Ready(Ok(mut rung)) = doorbell.poll_read_ready(context) {
                rung.clear_ready();
            }
            queue.rings.set_asleep(queue.lane, true);
        }
    }

    pub(super) fn end_sleep(&self) {
        self.open.iter().for_each(|(queue, _)| queue.rings.set_asleep(queue.lane, false));
    }

    #[inline]
    pub(super) fn beat(&mut self, now: Instant) {
        if now >= self.next_beat {
            self.next_beat = now + HEARTBEAT;
            self.open.iter().for_each(|(queue, _)| queue.rings.beat(queue.lane));
        }
    }

    /// How many of the ranks have shown no pulse since the last call.
    pub(super) fn count_still(&self) -> usize {
        let is_still = |queue: &CommandQueue| {
            let pulse = queue.rings.pulse();
            queue.pulse.replace(pulse) == pulse && pulse != 0
        };
        self.open.iter().filter(|(queue, _)| is_still(queue)).count()
    }

    /// Has each rank that waits print `warning`, once. `None` withdraws the last one.
    pub(super) fn warn(&self, warning: Option<&Error>) {
        for (queue, _) in &self.open {
            match warning {
                Some(warning) => queue.rings.warn(queue.lane, warning),
                None => queue.rings.withdraw_warning(queue.lane),
            }
        }
    }

    pub(super) fn close(&mut self, rank: Rank) -> Option<Rc<CommandQueue>> {
        let place = self.open.iter().position(|(queue, _)| queue.caller.rank == rank)?;
        Some(self.open.swap_remove(place).0)
    }
}
