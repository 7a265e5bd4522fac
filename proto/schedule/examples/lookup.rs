//! Times the decision table of a profile: `cargo run --release --example lookup PROFILE`.

use std::{env, error::Error, fs, hint::black_box, time::Instant};

use muster_api::{Signature, link::Facts};
use muster_schedule::{
    Placement, Table,
    profile::{Profile, measured_call},
};

/// So many different calls that the processor cannot learn their order.
const CALLS: u64 = 1 << 14;

/// The median of nine rounds.
fn nanoseconds<T>(calls: &[Signature], ask: impl Fn(&Signature) -> T) -> f64 {
    let mut rounds = [0.0; 9].map(|_| {
        let start = Instant::now();
        calls.iter().for_each(|call| _ = black_box(ask(black_box(call))));
        start.elapsed().as_secs_f64() * 1e9 / calls.len() as f64
    });
    rounds.sort_by(f64::total_cmp);
    rounds[rounds.len() / 2]
}

fn main() -> Result<(), Box<dyn Error>> {
    let profile: Profile = fs::read_to_string(env::args().nth(1).ok_or("usage: lookup PROFILE")?)?.parse()?;
    let first = profile.tuned.first().ok_or("the profile has no rules")?;
    let (nodes, ranks) = (first.nodes, first.ranks);
    let series: Vec<_> = profile.tuned.iter().filter(|tuned| (tuned.nodes, tuned.ranks) == (nodes, ranks)).collect();
    let call = |nth: u64| {
        let mixed = nth.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let tuned = series[mixed as usize % series.len()];
        let largest = tuned.rules.last().map_or(0, |rule| rule.up_to.min(1 << 30));
        measured_call(tuned.kind, ranks, largest >> ((mixed >> 16) % 22))
    };
    let calls: Vec<Signature> = (0..CALLS).map(call).collect();
    let (table, untuned) = (Table::new(Some(&profile), &Facts::default()), Table::default());
    let [tuned, other] = [nodes, nodes + 1].map(|nodes| Placement::new((0..ranks.max(nodes)).map(|rank| rank % nodes)));
    assert!(calls.iter().any(|call| table.lookup(call, &tuned).is_some()));

    let few = &calls[..512];
    println!("{:8.0} ns  the algorithm, by a rule", nanoseconds(&calls, |call| table.lookup(call, &tuned)));
    println!("{:8.0} ns  with its slab and shape", nanoseconds(few, |call| table.choose(call, &tuned)));
    println!("{:8.0} ns  on a node more than was tuned", nanoseconds(few, |call| table.choose(call, &other)));
    println!("{:8.0} ns  with no profile", nanoseconds(few, |call| untuned.choose(call, &tuned)));
    Ok(())
}
