//! A request's watermarks, as a signal handler may use them: with no lock and no allocation.

use std::{sync::Arc, time::Duration};

use super::{commands::CommandQueue, heartbeat::HeartbeatMonitor};
use crate::wait::WATCH;

pub(crate) struct Watermarks {
    pub(super) queue: Arc<CommandQueue>,
    pub(super) lane: usize,
    pub(super) slot: u32,
    pub(super) timeout: Option<Duration>,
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
        let Watermarks { queue, lane, timeout, .. } = self;
        let (slot, mut heartbeat, mut armed) = (queue.rings.slot(self.slot), HeartbeatMonitor::new(*timeout), None);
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
            if queue.is_lost(*lane, &mut heartbeat) {
                return None;
            }
            queue.rings.event().wait(armed, WATCH);
        }
    }
}
