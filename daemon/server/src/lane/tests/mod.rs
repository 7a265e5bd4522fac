//! Real lanes, with their rings, engines and boards, on a simulated cluster. Every run is made from one seed, which a failure prints;
//! `MUSTER_SEED=N` repeats that run alone and traces it.

mod bypass;
mod cluster;
mod commands;
mod exchanges;
mod faults;
mod flight;
mod garbage;
mod link;
mod network;
mod node;
mod operation;
mod outlasting;
mod results;
mod script;

use std::{env, ops::Range, panic};

use rand::{SeedableRng, rngs::SmallRng};

fn chosen_seed() -> Option<u64> {
    env::var("MUSTER_SEED").ok().map(|seed| seed.parse().expect("MUSTER_SEED is a number"))
}

fn for_seeds(seeds: Range<u64>, run: impl Fn(&mut SmallRng) + panic::RefUnwindSafe) {
    let seeds = chosen_seed().map_or(seeds, |seed| seed..seed + 1);
    let fails = |&seed: &u64| panic::catch_unwind(|| run(&mut SmallRng::seed_from_u64(seed))).is_err();
    let failed: Vec<u64> = seeds.filter(fails).take(5).collect();
    assert!(failed.is_empty(), "failed with seeds {failed:?}: repeat one with MUSTER_SEED");
}
