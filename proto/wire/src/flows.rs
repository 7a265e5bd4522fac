//! How many connections a link sends on: one for each route, and more where a single flow is the limit.
//!
//! Nothing tells a policer's cap on a flow from a full wire, except trying. So while data waits, the number is now and
//! then raised or halved, and the greater one stays only if it is clearly faster. What counts is the rate at which a
//! queue is served, so a link can tell even while the other hops of a ring hold its data back.

use std::time::Duration;

/// The most subflows of one link.
pub const MOST_SUBFLOWS: usize = 16;
/// A policer's drops make a flow's rate so unsteady that a second flow may not show. So the first step is to this many.
const FIRST_STEP: usize = 4;
/// Linux gives a socket a window of 4 MiB, which over this round trip is about 1 Gbit/s. Trials take long on such a
/// path, so it begins with one more flow for each, up to a limit.
const ROUND_TRIP_OF_A_FLOW: Duration = Duration::from_millis(25);
const MOST_AT_FIRST: usize = 4;
/// A sample lasts this long and eight round trips, and has so many bytes for each subflow that their bursts are little of it.
const SAMPLE_TIME: Duration = Duration::from_millis(200);
const SAMPLE_BYTES: u64 = 2 << 20;
const GAIN: f64 = 1.2;
/// A trial of more whose rate is the old one within this share has met the wire's limit, and ends so much sooner.
const SAME: f64 = 0.12;
const SOONER: Duration = Duration::from_millis(170);
/// The samples before a trial of more. Each costs a pipeline a little time, so one that fails makes the pause longer.
const FIRST_PAUSE: u32 = 4;
const LONGEST_PAUSE: u32 = 512;
/// The same where the rate has fallen to half the best.
const SHORT_PAUSE: u32 = 1;
/// The samples before a trial of fewer. A policer lets a burst through, so such a trial may well mislead.
const FEWER_AFTER: u32 = 128;
/// What is left of the best rate after each sample.
const DECAY: f64 = 0.98;

#[derive(Default)]
struct Sample {
    bytes: u64,
    time: Duration,
    /// The part of that in which the sockets would take no more.
    waited: Duration,
}

/// One link's number of subflows, in the direction in which this end sends.
pub struct Flows {
    routes: usize,
    /// On each route.
    flows: usize,
    least: usize,
    sample_time: Duration,
    sample: Sample,
    /// The number before the trial that is under way, and its rate.
    trial: Option<(usize, f64)>,
    best: f64,
    /// The samples until the next trial of more, and of fewer.
    until_more: u32,
    until_fewer: u32,
    pause: u32,
}

impl Flows {
    /// Links that are busy together share a wire, and more flows for one would only take from the others. So there are
    /// trials only while no more than this many of a node's links have data waiting.
    pub const MOST_RIVALS: usize = 3;

    /// For a link with so many routes, and this round trip.
    pub fn new(routes: usize, round_trip: Duration) -> Flows {
        let routes = routes.clamp(1, MOST_SUBFLOWS);
        let far = round_trip.div_duration_f64(ROUND_TRIP_OF_A_FLOW) as usize;
        let least = (1 + far).min(MOST_AT_FIRST).min(MOST_SUBFLOWS / routes);
        Flows {
            routes,
            flows: least,
            least,
            sample_time: SAMPLE_TIME + 8 * round_trip,
            sample: Default::default(),
            trial: None,
            best: 0.0,
            until_more: FIRST_PAUSE,
            until_fewer: FEWER_AFTER,
            pause: FIRST_PAUSE,
        }
    }

    /// How many subflows to send on.
    #[inline]
    pub fn wanted(&self) -> usize {
        self.routes * self.flows
    }

    /// Takes what [`Striper::observe`](crate::Striper::observe) has given, and whether data is `waiting` for the sockets.
    pub fn note(&mut self, (bytes, time): (u64, Duration), waiting: bool) {
        // A longer gap is a process that was stopped or away.
        let (time, sample) = (time.min(self.sample_time), &mut self.sample);
        (sample.bytes, sample.time) = (sample.bytes + bytes, sample.time + time);
        sample.waited += time * u32::from(waiting);
        let Sample { bytes, time, waited } = self.sample;
        let rate = bytes as f64 / time.as_secs_f64();
        let is_futile = self.trial.is_some_and(|(before, old)| before < self.flows && (rate - old).abs() < SAME * old);
        if time >= self.sample_time && bytes >= SAMPLE_BYTES * self.wanted() as u64
            || is_futile && time >= self.sample_time - SOONER
        {
            self.sample = Sample::default();
            self.judge(rate, 2 * waited >= time);
        }
    }

    fn judge(&mut self, rate: f64, is_held_up: bool) {
        self.best = rate.max(self.best * DECAY);
        match self.trial.take() {
            Some((fewer, old)) if fewer < self.flows && rate < GAIN * old => {
                self.pause = LONGEST_PAUSE.min(4 * self.pause);
                (self.flows, self.until_more) = (fewer, self.pause);
                return;
            }
            Some((fewer, _)) if fewer < self.flows => self.until_fewer = FEWER_AFTER,
            Some((more, old)) if old >= GAIN * rate => return self.flows = more,
            Some(_) => self.until_fewer = 0,
            None => {}
        }
        // A policer's burst may have hidden its cap from the last trial.
        if 2.0 * rate < self.best {
            self.until_more = self.until_more.min(SHORT_PAUSE);
        }
        let (more, before) = (FIRST_STEP.max(2 * self.flows).min(MOST_SUBFLOWS / self.routes), self.flows);
        if self.until_more == 0 && is_held_up && more > before {
            self.flows = more;
        } else if self.until_fewer == 0 && before > self.least {
            (self.flows, self.until_fewer) = (self.least.max(before / 2), FEWER_AFTER);
        }
        self.trial = (self.flows != before).then_some((before, rate));
        (self.until_more, self.until_fewer) = (self.until_more.saturating_sub(1), self.until_fewer.saturating_sub(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean number of subflows over two minutes on a wire of 100 MB/s, where one flow gets at most `cap` of those.
    fn mean(flows: &mut Flows, cap: u64) -> f64 {
        let step = |_| {
            flows.note(((cap * flows.wanted() as u64).min(100) * 10_000, Duration::from_millis(10)), true);
            flows.wanted() as f64
        };
        (0..12_000).map(step).sum::<f64>() / 12_000.0
    }

    #[test]
    fn there_are_as_many_flows_as_fill_the_wire_and_fewer_again_once_the_cap_has_gone() {
        for (cap, needed) in [(100, 1.0), (60, 2.0), (25, 4.0), (5, 16.0)] {
            let flows = &mut Flows::new(1, Duration::ZERO);
            assert_eq!([(); 2].map(|()| mean(flows, cap).round())[1], needed);
            assert_eq!([(); 4].map(|()| mean(flows, 100).round())[3], 1.0);
        }
    }

    #[test]
    fn a_long_path_begins_with_several_on_each_route() {
        let wanted = |(routes, ms)| Flows::new(routes, Duration::from_millis(ms)).wanted();
        assert_eq!([(1, 1), (2, 1), (1, 30), (2, 80), (8, 900)].map(wanted), [1, 2, 2, 8, 16]);
    }
}
