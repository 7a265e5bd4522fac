//! Decides when a silent link is asked for a heartbeat, and when it is given up.

use std::time::{Duration, Instant};

/// A silent link is asked after this share of the failure timeout.
const SHARE: u32 = 5;

/// How often to [check](HeartbeatMonitor::check).
pub(super) fn interval(timeout: Duration) -> Duration {
    timeout / (4 * SHARE)
}

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Wait,
    Ask,
    Dead,
}

pub(super) enum HeartbeatMonitor {
    Opening(Instant),
    Heard(Instant),
    Asked(Instant),
}

impl HeartbeatMonitor {
    /// The time for an answer runs from the question, so a pause of this daemon is not held against the other.
    pub(super) fn check(&mut self, now: Instant, timeout: Duration) -> Verdict {
        let pause = timeout / SHARE;
        match *self {
            // A handshake fails with a better reason at the timeout, so this waits longer.
            Self::Opening(since) if now >= since + timeout + pause => Verdict::Dead,
            Self::Asked(since) if now >= since + timeout - pause => Verdict::Dead,
            Self::Heard(since) if now >= since + pause => {
                *self = Self::Asked(now);
                Verdict::Ask
            }
            _ => Verdict::Wait,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    #[test]
    fn a_silent_link_is_asked_once_and_always_gets_time_to_answer() {
        let start = Instant::now();
        let verdicts = |mut monitor: HeartbeatMonitor, times: [u64; 4]| {
            times.map(|ms| monitor.check(start + Duration::from_millis(ms), Duration::from_secs(5)))
        };
        assert_eq!(verdicts(HeartbeatMonitor::Heard(start), [999, 1000, 4999, 5000]), [Wait, Ask, Wait, Dead]);
        assert_eq!(verdicts(HeartbeatMonitor::Heard(start), [0, 60_000, 63_999, 64_000]), [Wait, Ask, Wait, Dead]);
        assert_eq!(verdicts(HeartbeatMonitor::Opening(start), [0, 1000, 5999, 6000]), [Wait, Wait, Wait, Dead]);
    }
}
