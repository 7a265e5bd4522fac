//! With no fault, every call gives the sequential result.

use rand::rngs::SmallRng;

use super::{
    cluster::run,
    for_seeds,
    script::{Mix, Script},
};

fn succeeds(random: &mut SmallRng, mix: Mix) {
    let report = run(&Script::random(random, mix), random);
    assert_eq!(report.errors, []);
    assert!(report.flights.iter().all(|flight| flight.answer.is_some()));
}

#[test]
fn any_mix_of_operations_on_any_placement_gives_the_sequential_results() {
    for_seeds(0..500, |random| succeeds(random, Mix::ALL));
}

#[test]
fn a_hundred_operations_in_flight_do_not_disturb_each_other() {
    for_seeds(0..30, |random| succeeds(random, Mix { operations: 200, largest: 20_000, ..Mix::ALL }));
}

#[test]
fn buffers_longer_than_an_operations_window_pass_through() {
    for_seeds(0..25, |random| succeeds(random, Mix { operations: 4, largest: 2_500_000, ..Mix::ALL }));
}
