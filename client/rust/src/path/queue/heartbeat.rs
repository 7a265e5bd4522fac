//! When a rank gives up on its daemon.

use std::time::{Duration, Instant};

use muster_shm::{Clock, Deadline};

use crate::wait::GRACE;

/// A longer gap between two looks is taken for a stop of this process, which is not held against the daemon.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// Watches a lane's heartbeat during one request. A lane that runs keeps the deadline itself, so the rank gives up only
/// when that has long passed and the lane shows no sign of life. A signal handler may use it.
pub(crate) struct HeartbeatMonitor {
    timeout: Option<Duration>,
    /// From the first look on.
    watch: Option<Watch>,
}

struct Watch {
    clock: Clock,
    last_look: Instant,
    answer: Option<Deadline>,
    beat: Option<Deadline>,
}

impl HeartbeatMonitor {
    #[inline]
    pub(crate) fn new(timeout: Option<Duration>) -> Self {
        HeartbeatMonitor { timeout, watch: None }
    }

    pub(super) fn gives_up(&mut self, heartbeat: u64) -> bool {
        let (real, answer_within) = (Instant::now(), self.timeout.map(|limit| limit.saturating_add(GRACE)));
        let Watch { clock, last_look, answer, beat } = self.watch.get_or_insert_with(|| {
            let [answer, beat] = [answer_within, Some(GRACE)].map(|limit| Deadline::new(real, limit));
            Watch { clock: Clock::default(), last_look: real, answer, beat }
        });
        *last_look = clock.read(real, *last_look + LONGEST_GAP);
        let is_still = beat.as_mut().and_then(|beat| beat.expired(*last_look, heartbeat)).is_some();
        is_still && answer.is_some_and(|answer| answer.has_passed(*last_look))
    }
}
