//! Keeps a busy TCP connection from queueing much in its host, where other jobs' short messages wait behind it.
//!
//! Linux lets a socket queue in the interface what its pacing rate sends in a millisecond. With Reno and Cubic that
//! rate grows with the queue, to many times the wire's. So it is capped a little above what the connection achieves.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::tcp;

/// Room to speed up, from one sample to the next.
const HEADROOM: f64 = 1.5;
/// A cap falls no faster than this, since a busy machine often makes one sample low.
const DECAY: f64 = 0.9;
/// It outlasts the pauses between a job's operations.
const HOLD: Duration = Duration::from_secs(1);
/// The kernel counts busy time in ticks, so a shorter sample says little.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(40);
/// A connection fills its path if it was busy for this share of a sample, and carried this much...
const BUSY_SHARE: f64 = 0.8;
const LEAST_BYTES: u64 = 256 << 10;
/// ...and its round trip is so much longer than the least.
const QUEUED: Duration = Duration::from_millis(1);

/// The kernel's counts at one time.
#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    delivered: u64,
    busy: Duration,
    queued: Duration,
}

/// One socket's cap. A job that has the node to itself gets none, since a long queue rides out a late daemon.
#[derive(Default)]
pub struct Throttle {
    last: Option<Sample>,
    /// The bytes a second, and when the connection last filled its path.
    cap: Option<(u32, Instant)>,
}

impl Throttle {
    /// The cap in bytes a second, while there is one.
    pub fn cap(&self) -> Option<u32> {
        self.cap.map(|(cap, _)| cap)
    }

    fn note(&mut self, sample: Option<Sample>) {
        let Some((before, after)) = std::mem::replace(&mut self.last, sample).zip(sample) else {
            return self.cap = None;
        };
        let (time, bytes) = (after.at - before.at, after.delivered.saturating_sub(before.delivered));
        let was_busy = after.busy.saturating_sub(before.busy) >= time.mul_f64(BUSY_SHARE);
        let (wanted, old) = (HEADROOM * bytes as f64 / time.as_secs_f64(), f64::from(self.cap().unwrap_or(0)));
        self.cap = match self.cap {
            _ if was_busy && bytes >= LEAST_BYTES && after.queued >= QUEUED => {
                Some((wanted.max(old * DECAY) as u32, after.at))
            }
            Some((_, since)) if after.at < since + HOLD => Some((wanted.max(old) as u32, since)),
            _ => None,
        };
    }

    /// To be called about ten times a second, with whether several jobs use the network. Returns the new cap.
    pub fn adjust(&mut self, socket: BorrowedFd<'_>, now: Instant, is_shared: bool) -> Option<u32> {
        if is_shared && self.last.is_some_and(|last| now < last.at + SHORTEST_SAMPLE) {
            return self.cap();
        }
        let sample = is_shared.then(|| tcp::info(socket)).flatten().map(|info| Sample {
            at: now,
            delivered: info.tcpi_bytes_acked,
            busy: Duration::from_micros(info.tcpi_busy_time),
            queued: Duration::from_micros(info.tcpi_rtt.saturating_sub(info.tcpi_min_rtt).into()),
        });
        let before = self.cap();
        self.note(sample);
        let cap = self.cap();
        if cap != before {
            // A kernel that refuses leaves the queue long, and the link right.
            let _ = tcp::set_option(socket, libc::SOL_SOCKET, libc::SO_MAX_PACING_RATE, cap.unwrap_or(u32::MAX));
        }
        cap
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cap in MB/s after each of some samples, 250 ms apart: their MB/s, and their milliseconds busy and queued.
    fn caps<const N: usize>(samples: [(u64, u64, u64); N]) -> [Option<u32>; N] {
        let mut sample = Sample { at: Instant::now(), delivered: 7, busy: Duration::ZERO, queued: Duration::ZERO };
        let mut throttle = Throttle { last: Some(sample), cap: None };
        samples.map(|(rate, busy, queued)| {
            let [time, busy, queued] = [250, busy, queued].map(Duration::from_millis);
            let delivered = sample.delivered + rate * 250_000;
            sample = Sample { at: sample.at + time, delivered, busy: sample.busy + busy, queued };
            throttle.note(Some(sample));
            throttle.cap().map(|cap| cap / 1_000_000)
        })
    }

    #[test]
    fn only_a_connection_that_was_busy_throughout_and_queues_is_capped() {
        assert_eq!(caps([(60, 100, 9), (60, 250, 0), (1, 250, 9), (60, 250, 9)]), [None, None, None, Some(90)]);
    }

    #[test]
    fn a_cap_falls_slowly_rises_with_the_rate_and_ends_with_the_queue() {
        let samples = [(60, 250, 9), (10, 250, 9), (0, 0, 0), (80, 250, 0), (120, 250, 0), (180, 250, 0)];
        assert_eq!(caps(samples), [Some(90), Some(81), Some(81), Some(120), Some(180), None]);
    }
}
