//! Relates another node's clock to this one's, as NTP does: the quickest exchange says the most.

/// An estimate grows worse by a nanosecond in so many, since clocks drift.
const DRIFT: i64 = 50_000;
const MOST_OFFSETS: usize = 4096;

/// Times are nanoseconds.
#[derive(Default)]
pub(super) struct Clock {
    /// What to add to the node's times, from each of them on.
    offsets: Vec<(i64, i64)>,
    /// How far off the last may be.
    pub(super) error: i64,
}

impl Clock {
    /// A question was `asked` and its answer `received` by this clock, and it was `heard` and `answered` by the node's.
    pub(super) fn note(&mut self, [asked, heard, answered, received]: [i64; 4]) {
        let (least, most) = (asked.wrapping_sub(heard), received.wrapping_sub(answered));
        let error = most.wrapping_sub(least) / 2;
        let aged = |&(since, _): &(i64, i64)| self.error.saturating_add(heard.wrapping_sub(since) / DRIFT);
        if self.offsets.last().is_none_or(|last| error <= aged(last)) {
            if self.offsets.len() == MOST_OFFSETS {
                self.offsets = self.offsets.iter().copied().step_by(2).collect();
            }
            self.offsets.push((heard, least.wrapping_add(error)));
            self.error = error;
        }
    }

    /// Lets the best estimate so far stand for all earlier times.
    pub(super) fn settle(&mut self) {
        self.offsets.drain(..self.offsets.len().saturating_sub(1));
    }

    pub(super) fn convert(&self, time: u64) -> i64 {
        let place = self.offsets.partition_point(|&(since, _)| since <= time as i64).saturating_sub(1);
        (time as i64).wrapping_add(self.offsets.get(place).map_or(0, |&(_, offset)| offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_exchange_is_ignored_until_the_clocks_may_have_drifted_further() {
        let (mut clock, hour) = (Clock::default(), 3_600_000_000_000);
        clock.note([100, 5110, 5120, 130]);
        clock.note([200, 5210, 5220, 9000]);
        assert_eq!([4000, 6000].map(|time| clock.convert(time)), [-1000, 1000]);
        clock.note([hour, hour + 9000, hour + 9000, hour + 2000]);
        assert_eq!([6000, hour as u64 + 10_000].map(|time| clock.convert(time)), [1000, hour + 2000]);
    }
}
