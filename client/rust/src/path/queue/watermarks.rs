//! A request's watermarks, as a signal handler may use them: with no lock and no allocation.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{CommandQueue, HeartbeatMonitor};
use crate::session::GRACE;

/// How often a sleeper looks whether its daemon lives.
const WATCH: Duration = Duration::from_millis(100);

pub(crate) struct Watermarks {
    pub(super) queue: Arc<CommandQueue>,
    pub(super) lane: usize,
    pub(super) slot: u32,
}

impl Watermarks {
    /// Gives the daemon the first `bytes` of an input that it uses where it lies.
    pub(crate) fn give(&self, bytes: u64) {
        self.queue.rings.slot(self.slot).mark(bytes, 0);
        self.queue.wake(self.lane);
    }

    /// Sleeps until `bytes` of the output are written, and returns how many are, or `u64::MAX` for
    /// all. Returns `None` if they never will be; polling the request then says why.
    pub(crate) fn await_output(&self, bytes: u64) -> Option<u64> {
        let Watermarks { queue, lane, .. } = self;
        let (slot, start, mut heartbeat, mut armed) =
            (queue.rings.slot(self.slot), Instant::now(), HeartbeatMonitor::default(), None);
        loop {
            match (slot.has_succeeded(), slot.daemon_marks().1) {
                (Some(succeeded), _) => return succeeded.then_some(u64::MAX),
                (None, ready) if ready >= bytes => return Some(ready),
                _ => {}
            }
            let Some(armed) = armed.take() else {
                slot.wake_at(u64::MAX, bytes);
                armed = Some(queue.rings.event().arm());
                continue;
            };
            let is_overdue = queue.timeout.is_some_and(|limit| start.elapsed() > limit.saturating_add(GRACE));
            if heartbeat.is_silent(queue, *lane) && is_overdue {
                queue.socket.shut();
            }
            if queue.socket.is_closed() {
                return None;
            }
            queue.rings.event().wait(armed, WATCH);
        }
    }
}
