//! Decides when a silent link is asked for a heartbeat, dialled again, reported, and given up.

use std::time::{Duration, Instant};

/// How long a link may be silent before it is asked. The other steps come after multiples of this.
pub(super) fn pause(timeout: Duration) -> Duration {
    (timeout / 5).min(Duration::from_secs(1))
}

/// How often to [check](HeartbeatMonitor::check).
pub(super) fn interval(timeout: Duration) -> Duration {
    pause(timeout) / 4
}

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Wait,
    Ask,
    /// The connection may be lost with no sign of it, or be far into its back-off after an outage.
    Redial,
    Dead,
}

/// Its times are the lane's own, so a stop of this daemon is not held against the other.
pub(crate) struct HeartbeatMonitor {
    timeout: Duration,
    /// When the other daemon last sent bytes that were new.
    heard: Instant,
    /// The same, or when its kernel last answered while the daemon itself did not.
    answered: Instant,
    /// When the connection began, or last brought again what an earlier one had.
    connected: Instant,
    /// Whether it has been asked since it was last heard or connected.
    is_asked: bool,
}

impl HeartbeatMonitor {
    pub(crate) fn new(now: Instant, timeout: Duration) -> Self {
        HeartbeatMonitor { timeout, heard: now, answered: now, connected: now, is_asked: false }
    }

    #[inline]
    pub(crate) fn note_heard(&mut self, now: Instant) {
        (self.heard, self.answered, self.is_asked) = (now, now, false);
    }

    pub(crate) fn note_kernel_answer(&mut self, now: Instant) {
        self.answered = now;
    }

    /// A handshake is no sign of life: a path that drops only large packets lets it through.
    pub(crate) fn note_connected(&mut self, now: Instant) {
        (self.connected, self.is_asked) = (now, false);
    }

    /// A new connection begins with the record that the last one left unfinished. On a slow path that takes long, and
    /// dialling again would only begin it once more. But another route gets its chance before the link is given up.
    pub(super) fn note_repeated(&mut self, now: Instant, has_other_route: bool) {
        if !has_other_route || now < self.answered + self.timeout / 2 {
            self.connected = now;
        }
    }

    pub(super) fn is_heard_since_connected(&self) -> bool {
        self.heard > self.connected
    }

    pub(crate) fn check(&mut self, now: Instant) -> Verdict {
        let (pause, quiet) = (pause(self.timeout), now - self.heard.max(self.connected));
        if now >= self.answered + self.timeout {
            Verdict::Dead
        } else if quiet >= pause && !std::mem::replace(&mut self.is_asked, true) {
            Verdict::Ask
        } else if quiet >= 2 * pause {
            Verdict::Redial
        } else {
            Verdict::Wait
        }
    }

    /// Whether a question would have been answered by now.
    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        now >= self.heard + 2 * pause(self.timeout)
    }

    /// How long the daemon has been silent, once that is worth reporting. By then it is known whether its kernel answers.
    pub(super) fn silence(&self, now: Instant) -> Option<Duration> {
        Some(now - self.heard).filter(|&silence| silence >= pause(self.timeout) * 7 / 2)
    }

    pub(super) fn does_kernel_answer(&self, now: Instant) -> bool {
        self.answered > self.heard && now < self.answered + pause(self.timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    fn monitor() -> (HeartbeatMonitor, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        (HeartbeatMonitor::new(start, Duration::from_secs(30)), move |ms| start + Duration::from_millis(ms))
    }

    #[test]
    fn a_silent_link_is_asked_once_then_dialled_again_then_reported_and_at_last_given_up() {
        let (mut monitor, at) = monitor();
        let verdicts = [999, 1000, 1999, 2000, 29_999, 30_000].map(|ms| monitor.check(at(ms)));
        assert_eq!(verdicts, [Wait, Ask, Wait, Redial, Redial, Dead]);
        assert_eq!([3499, 3500].map(|ms| monitor.silence(at(ms)).is_some()), [false, true]);
    }

    #[test]
    fn repeated_bytes_put_off_a_redial_but_leave_time_for_another_route() {
        for (has_other_route, late) in [(false, Wait), (true, Redial)] {
            let (mut monitor, at) = monitor();
            let mut verdicts = (1..=20).map(|second| {
                monitor.note_repeated(at(1000 * second), has_other_route);
                monitor.check(at(1000 * second))
            });
            assert!(verdicts.by_ref().take(14).all(|verdict| verdict == Wait));
            assert_eq!(verdicts.collect::<Vec<_>>().pop(), Some(late));
        }
    }

    #[test]
    fn an_answer_of_the_kernel_puts_the_end_off_and_a_bare_handshake_does_not() {
        let (mut monitor, at) = monitor();
        monitor.note_kernel_answer(at(600_000));
        assert!(monitor.silence(at(600_000)).is_some() && monitor.does_kernel_answer(at(600_000)));
        monitor.note_connected(at(629_500));
        assert_eq!([629_999, 630_000].map(|ms| monitor.check(at(ms))), [Wait, Dead]);
    }
}
