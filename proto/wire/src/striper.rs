//! Deals a link's bulk data to its subflows, each piece to the one that will deliver it first.
//!
//! So all their queues take equally long to drain: they end together, pieces arrive nearly in order, and a subflow
//! that is too slow to help is left idle. Rates come from how fast the queues are seen to shrink.

use std::time::{Duration, Instant};

/// The piece of the fastest subflow. A slower one gets what takes it as long, but no less than the least.
const PIECE: f64 = (64 << 10) as f64;
const LEAST_PIECE: f64 = (16 << 10) as f64;
/// A queue of one jumbo frame counts as empty, since the peer may put off acknowledging that.
const TAIL: u64 = 9 << 10;
/// Each look costs a system call for each subflow.
const LOOK_EVERY: Duration = Duration::from_micros(100);
/// A rate is the mean over about this long, and four round trips.
const MEMORY: Duration = Duration::from_millis(40);
/// A subflow that is so many times slower than the fastest would add less than it delays.
const USELESS: f64 = 16.0;
/// An idle subflow is tried again after this many times as long as a piece would take, which bounds what that costs.
const RETRY_AFTER: f64 = 20.0;

/// How a subflow that has a connection stands.
#[derive(Clone, Copy)]
pub struct Load {
    /// The bytes that it has ever been given.
    pub sealed: u64,
    /// Those of them that have not reached the other host.
    pub queued: u64,
}

#[derive(Clone, Copy)]
struct Meter {
    is_usable: bool,
    delivered: u64,
    /// As last seen, with what it has been given since.
    queued: u64,
    /// What it has lately delivered, and in how many seconds of having a queue.
    bytes: f64,
    seconds: f64,
    last_used: Instant,
}

impl Meter {
    /// The first rate is a guess of so little weight that any measurement outweighs it.
    fn new(now: Instant) -> Meter {
        Meter { is_usable: false, delivered: 0, queued: 0, bytes: PIECE, seconds: 1e-3, last_used: now }
    }

    fn rate(&self) -> f64 {
        self.bytes / self.seconds
    }

    /// Returns whether its queue has lasted.
    fn note(&mut self, load: Option<Load>, elapsed: f64, memory: f64) -> bool {
        self.is_usable = load.is_some();
        let Some(Load { sealed, queued }) = load else {
            self.queued = 0;
            return false;
        };
        let bytes = sealed.saturating_sub(queued).saturating_sub(self.delivered);
        let has_lasted = bytes + TAIL < self.queued;
        if self.queued > TAIL {
            // A queue that has run dry shows only that the rate is no lower.
            self.seconds += if has_lasted { elapsed } else { elapsed.min(bytes as f64 / self.rate()) };
            self.bytes += bytes as f64;
            // Only deliveries age the past, so that one stall does not wipe it out.
            if bytes > 0 && self.seconds > memory && self.bytes > 2.0 * LEAST_PIECE {
                (self.bytes, self.seconds) = (self.bytes / 2.0, self.seconds / 2.0);
            }
        }
        (self.delivered, self.queued) = (self.delivered + bytes, queued);
        has_lasted
    }
}

/// The rates and queues of one link's subflows, in the direction in which this end sends.
#[derive(Default)]
pub struct Striper {
    meters: Vec<Meter>,
    looked: Option<Instant>,
    routes: usize,
    round_trip: Duration,
}

impl Striper {
    /// For a link with so many routes, and this round trip.
    pub fn new(routes: usize, round_trip: Duration) -> Striper {
        Striper { routes, round_trip, ..Striper::default() }
    }

    /// Whether bulk data is on its way, so that there is something to [observe](Striper::observe).
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.meters.iter().any(|meter| meter.queued > TAIL)
    }

    /// Looks at the `count` subflows that may be used, unless it just has. One without a connection has no load. If all
    /// have one, and the link has had a queue ever since the last look, gives the bytes delivered and the time taken.
    pub fn observe(
        &mut self,
        now: Instant,
        count: usize,
        load: impl Fn(usize) -> Option<Load>,
    ) -> Option<(u64, Duration)> {
        let elapsed = self.looked.map_or(LOOK_EVERY, |looked| now.saturating_duration_since(looked));
        let is_same = count == self.meters.len();
        if elapsed < LOOK_EVERY && is_same {
            return None;
        }
        self.looked = Some(now);
        self.meters.truncate(count);
        while self.meters.len() < count {
            // A new subflow begins with the rate of the last on its route.
            let like = self.meters.len().checked_sub(self.routes.max(1)).map(|like| self.meters[like]);
            self.meters.push(like.map_or(Meter::new(now), |like| Meter { delivered: 0, queued: 0, ..like }));
        }
        let (mut bytes, mut has_lasted, memory) = (0, false, (MEMORY + 4 * self.round_trip).as_secs_f64());
        for (subflow, meter) in self.meters.iter_mut().enumerate() {
            let before = meter.delivered;
            has_lasted |= meter.note(load(subflow), elapsed.as_secs_f64(), memory);
            bytes += meter.delivered - before;
        }
        (has_lasted && is_same && self.meters.iter().all(|meter| meter.is_usable)).then_some((bytes, elapsed))
    }

    /// The subflow for the next piece, and the piece's size, which is no less than `least`. That subflow may be full,
    /// if waiting for it is better than using another.
    pub fn pick(&self, now: Instant, least: u64, is_full: impl Fn(usize) -> bool) -> (usize, u64) {
        let usable = || self.meters.iter().enumerate().filter(|(_, meter)| meter.is_usable);
        let fastest = usable().map(|(_, meter)| meter.rate()).fold(0.0, f64::max);
        let piece = |meter: &Meter| (PIECE * meter.rate() / fastest).max(LEAST_PIECE).max(least as f64);
        let finish = |meter: &Meter| (meter.queued as f64 + piece(meter)) / meter.rate();
        let sooner = |a: &(usize, &Meter), b: &(usize, &Meter)| finish(a.1).total_cmp(&finish(b.1));
        let round_trip = self.round_trip.as_secs_f64();
        // One that only waits for acknowledgements has not shown what it can carry.
        let helps = |(_, meter): &(usize, &Meter)| {
            meter.rate() * USELESS >= fastest || meter.rate() * 4.0 * round_trip >= LEAST_PIECE
        };
        let Some(best) = usable().filter(helps).min_by(sooner) else { return (0, least) };
        let with_room = || usable().filter(|&(subflow, _)| !is_full(subflow));
        let is_neglected = |meter: &Meter| {
            let idle = now.saturating_duration_since(meter.last_used).as_secs_f64();
            meter.queued <= TAIL && idle >= RETRY_AFTER * finish(meter) && best.1.queued as f64 >= 2.0 * PIECE
        };
        // On a long path a connection's window opens only if it is given more than its rate so far would earn it.
        let limit = finish(best.1) + round_trip;
        let (subflow, meter) = (with_room().find(|(_, meter)| is_neglected(meter)))
            .or_else(|| with_room().filter(helps).min_by(sooner).filter(|(_, meter)| finish(meter) <= limit))
            .unwrap_or(best);
        (subflow, piece(meter) as u64)
    }

    /// A subflow has been given `bytes`.
    pub fn gave(&mut self, now: Instant, subflow: usize, bytes: u64) {
        if let Some(meter) = self.meters.get_mut(subflow) {
            (meter.queued, meter.last_used) = (meter.queued + bytes, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two subflows whose sockets each take 256 KiB.
    struct Wires(Striper, Instant, [Load; 2]);

    impl Wires {
        /// How many times as long as both wires together would, it takes to deliver 16 MB at these MB/s.
        fn send(&mut self, rates: [u64; 2]) -> f64 {
            let (Wires(striper, now, loads), mut left) = (self, 16_000_000);
            let start = *now;
            while left > 0 || loads.iter().any(|load| load.queued > 0) {
                striper.observe(*now, 2, |subflow| Some(loads[subflow]));
                while left > 0 {
                    let is_full = |subflow: usize| loads[subflow].queued >= 256 << 10;
                    let (subflow, piece) = striper.pick(*now, 0, is_full);
                    if is_full(subflow) {
                        break;
                    }
                    let (load, piece) = (&mut loads[subflow], piece.min(left));
                    striper.gave(*now, subflow, piece);
                    (load.sealed, load.queued, left) = (load.sealed + piece, load.queued + piece, left - piece);
                }
                *now += Duration::from_micros(200);
                for (load, rate) in loads.iter_mut().zip(rates) {
                    load.queued = load.queued.saturating_sub(200 * rate);
                }
            }
            (*now - start).as_secs_f64() * (rates[0] + rates[1]) as f64 / 16.0
        }
    }

    #[test]
    fn wires_of_any_rates_end_together_and_a_change_of_rates_is_followed() {
        let mut wires = Wires(Striper::new(2, Duration::ZERO), Instant::now(), [Load { sealed: 0, queued: 0 }; 2]);
        for rates in [[60, 60], [60, 12], [6, 60], [120, 1], [60, 60], [1, 120], [300, 100]] {
            let times = [(); 12].map(|()| wires.send(rates));
            assert!(times[11] < 1.06, "{rates:?}: {times:?}");
        }
    }
}
