//! Jobs that cannot start because one of their ranks was refused, kept for the ranks that are still to come.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use muster_api::{Error, link::JobKey};

/// A launcher starts its ranks within this time. Any longer, and a new job of the same name would often pay.
const KEPT_FOR: Duration = Duration::from_secs(10);
const MOST: usize = 4096;

struct Rejection {
    size: u32,
    told: HashSet<u32>,
    error: Error,
    until: Instant,
}

#[derive(Default)]
pub(super) struct RejectedJobs(HashMap<JobKey, Rejection>);

impl RejectedJobs {
    /// Notes that the ranks in `told` have had the `error` that is due to all.
    pub(super) fn add(&mut self, now: Instant, key: JobKey, size: u32, told: impl Iterator<Item = u32>, error: Error) {
        self.0.retain(|_, rejection| now < rejection.until);
        let mut told: HashSet<u32> = told.collect();
        if let Some(earlier) =
            self.0.remove(&key).filter(|rejection| rejection.size == size && rejection.told.is_disjoint(&told))
        {
            told.extend(earlier.told);
        }
        if told.len() < size as usize && self.0.len() < MOST {
            self.0.insert(key, Rejection { size, told, error, until: now + KEPT_FOR });
        }
    }

    /// The error that is due to a rank. One that comes a second time belongs to a new attempt.
    pub(super) fn error_for(&mut self, now: Instant, key: &JobKey, rank: u32, size: u32) -> Option<Error> {
        let rejection = self.0.get_mut(key)?;
        if now < rejection.until && rejection.size == size && rejection.told.insert(rank) {
            return Some(rejection.error.clone());
        }
        self.0.remove(key);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rank_is_told_once_and_a_new_attempt_is_spared() {
        let (now, key) = (Instant::now(), JobKey::default());
        let told = |refused: &[u32], after: Duration, size, comers: &[u32]| {
            let mut rejected = RejectedJobs::default();
            for &rank in refused {
                rejected.add(now, key.clone(), 4, [rank].into_iter(), Error::invalid("rank", "refused"));
            }
            comers.iter().map(|&rank| rejected.error_for(now + after, &key, rank, size).is_some()).collect::<Vec<_>>()
        };
        assert_eq!(told(&[2, 3], Duration::ZERO, 4, &[0, 1, 2, 3]), [true, true, false, false]);
        assert_eq!(told(&[3], Duration::ZERO, 4, &[0, 0, 1]), [true, false, false]);
        assert_eq!(told(&[3], Duration::ZERO, 5, &[0]), [false]);
        assert_eq!(told(&[3], KEPT_FOR, 4, &[0]), [false]);
    }
}
