//! How much of the last minute each local rank has spent in calls.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use muster_api::{
    GroupId, Rank,
    link::{Period, RankReport},
};
use muster_engine::TICK;
use muster_shm::rings::{Activity, PULSE};

/// A sample is taken at every third tick, so these are about four seconds and a minute.
const RECENT: usize = 14;
const KEPT: usize = 200;
/// The minute is reported once it has so many, by when a slow start no longer fills it.
const LEAST_KEPT: usize = 70;
/// The usual tick of the clock with which ranks time their calls.
const RANK_TICK: Duration = Duration::from_millis(4);
const MOST_GROUPS: usize = 8;

#[derive(Default)]
pub(crate) struct History {
    samples: VecDeque<(Instant, Activity)>,
    /// Whether the rank times its calls itself. One that comes in by gRPC has only what the lanes have `seen`.
    is_own: bool,
    pub(crate) seen: Activity,
}

impl History {
    /// Takes the rank's `own` account, if it keeps one.
    pub(crate) fn note(&mut self, now: Instant, own: Option<Activity>) {
        if std::mem::replace(&mut self.is_own, own.is_some()) != own.is_some() {
            self.samples.clear();
        }
        if self.samples.back().is_none_or(|&(last, _)| now >= last + PULSE) {
            self.samples.drain(..self.samples.len().saturating_sub(KEPT));
            self.samples.push_back((now, own.unwrap_or(self.seen)));
        }
    }

    fn period(&self, first: usize, last: usize) -> Period {
        let ((start, before), (end, after)) = (self.samples[first], self.samples[last]);
        let seconds = |before: u32, after: u32| after.wrapping_sub(before) as f32 / 1e6;
        // The clock of a rank that is stopped stands still, and it is as late as one that computes.
        let least = (end - start).saturating_sub(PULSE + TICK).max(TICK).as_secs_f32();
        let length = seconds(before.clock_us, after.clock_us).max(least);
        let mut groups = Vec::new();
        for place in (first..last).rev() {
            let (before, after) = (self.samples[place].1, self.samples[place + 1].1);
            let has_waited = seconds(before.in_calls_us, after.in_calls_us) > RANK_TICK.as_secs_f32() / 2.0;
            if has_waited && groups.len() < MOST_GROUPS && !groups.contains(&after.group.0) {
                groups.push(after.group.0);
            }
        }
        let in_calls = (seconds(before.in_calls_us, after.in_calls_us) / length).min(1.0);
        let tick = if self.is_own { RANK_TICK } else { TICK };
        Period { seconds: length, in_calls, samples: length / tick.as_secs_f32(), groups }
    }

    pub(crate) fn report(&self, rank: Rank) -> Option<RankReport> {
        let last = self.samples.len().checked_sub(1).filter(|&last| last >= 4)?;
        let firsts = [Some(last.saturating_sub(RECENT)), (last >= LEAST_KEPT).then_some(0)].into_iter().flatten();
        let halves = |first: usize| [self.period(first, first.midpoint(last)), self.period(first.midpoint(last), last)];
        let (latest, is_running) = (self.samples[last].1, self.samples[last].1 != self.samples[last - 2].1);
        let GroupId(collective) = if latest.is_in_collective && is_running { latest.group } else { GroupId(0) };
        Some(RankReport { rank: rank.0, periods: firsts.flat_map(halves).collect(), collective })
    }
}
