//! When a rank gives up on its daemon.

use std::time::{Duration, Instant};

use muster_shm::Deadline;

use crate::wait::GRACE;

/// Watches a lane's heartbeat during one request. A lane that runs keeps the deadline itself, so the rank gives up only
/// when that has long passed and the lane shows no sign of life. A signal handler may use it.
pub(crate) struct HeartbeatMonitor {
    timeout: Option<Duration>,
    /// Those of the request and of the next beat, from the first look on.
    deadlines: Option<[Deadline; 2]>,
}

impl HeartbeatMonitor {
    #[inline]
    pub(crate) fn new(timeout: Option<Duration>) -> Self {
        HeartbeatMonitor { timeout, deadlines: None }
    }

    pub(super) fn gives_up(&mut self, heartbeat: u64) -> bool {
        let (now, patience) = (Instant::now(), self.timeout.map(|limit| limit.saturating_add(GRACE)));
        let [answer, beat] = self.deadlines.get_or_insert([patience, Some(GRACE)].map(|it| Deadline::new(now, it)));
        beat.expired(now, heartbeat).and(answer.expired(now, 0)).is_some()
    }
}
