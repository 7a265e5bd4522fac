//! Ranks agree, shrink and grow while ranks die, hosts die or stop, and links are lost. No data moves, so this has a
//! cluster of its own, in which any number of faults may strike and each link is lost by itself.

mod agree;
mod cluster;
mod grow;
mod process;
mod shrink;

use std::{env, ops::Range, panic};

use rand::{SeedableRng, rngs::SmallRng};

/// `MUSTER_SEED=N` repeats one run alone, and prints its events.
fn chosen_seed() -> Option<u64> {
    env::var("MUSTER_SEED").ok().map(|seed| seed.parse().expect("MUSTER_SEED is a number"))
}

fn for_seeds(seeds: Range<u64>, mut run: impl FnMut(SmallRng)) {
    for seed in chosen_seed().map_or(seeds, |seed| seed..seed + 1) {
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| run(SmallRng::seed_from_u64(seed))));
        assert!(outcome.is_ok(), "failed with MUSTER_SEED={seed}");
    }
}
