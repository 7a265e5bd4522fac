//! Measures a node's bandwidth from the traffic that it has anyway.
//!
//! While frames are waiting to be written, the links take them as fast as they can. A busy machine, a slow
//! receiver or another lane's traffic only ever lowers that rate, so the best of the recent samples counts.

use std::time::Instant;

/// The start of a backlog only fills the queues on the way.
const FILLING: u64 = 1 << 20;
/// So much that a shaper's burst is a small part.
const SAMPLE: u64 = 2 << 20;
const LEAST_SAMPLES: usize = 4;
const KEPT_SAMPLES: usize = 32;

#[derive(Default)]
pub(super) struct Gauge {
    /// Written since the sample began, or else since the backlog did.
    bytes: u64,
    began: Option<Instant>,
    rates: [u64; KEPT_SAMPLES],
    samples: usize,
}

impl Gauge {
    /// Notes that the links took `bytes`, and whether more is `waiting`. Now and then it returns the bytes a second.
    #[inline]
    pub(super) fn wrote(&mut self, bytes: u64, waiting: bool, now: impl FnOnce() -> Instant) -> Option<u64> {
        if !waiting {
            (self.bytes, self.began) = (0, None);
            return None;
        }
        self.bytes += bytes;
        if self.bytes < if self.began.is_some() { SAMPLE } else { FILLING } {
            return None;
        }
        let (now, bytes) = (now(), std::mem::take(&mut self.bytes));
        let seconds = now.duration_since(self.began.replace(now)?).as_secs_f64();
        self.rates[self.samples % KEPT_SAMPLES] = (bytes as f64 / seconds.max(1e-6)) as u64;
        self.samples += 1;
        self.rates.into_iter().max().filter(|_| self.samples >= LEAST_SAMPLES)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The last answer to a backlog of `mib` MiB, in writes of 64 KiB that are `pause` apart.
    fn backlog(gauge: &mut Gauge, mib: u32, pause: Duration) -> Option<u64> {
        let start = Instant::now();
        let answers = (0..16 * mib).filter_map(|write| gauge.wrote(64 << 10, true, || start + pause * write));
        let last = answers.fold(None, |_, rate| Some(rate));
        assert_eq!(gauge.wrote(0, false, Instant::now), None);
        last
    }

    #[test]
    fn short_bursts_say_nothing_and_a_slow_spell_counts_only_once_it_lasts() {
        let (gauge, [fast, slow]) = (&mut Gauge::default(), [1, 8].map(Duration::from_millis));
        assert!((0..100).all(|_| backlog(gauge, 2, Duration::ZERO).is_none()));
        assert_eq!(backlog(gauge, 3, slow), None);
        assert_eq!(backlog(gauge, 9, fast), Some(65_536_000));
        assert_eq!(backlog(gauge, 41, slow), Some(65_536_000));
        assert_eq!(backlog(gauge, 41, slow), Some(8_192_000));
    }
}
