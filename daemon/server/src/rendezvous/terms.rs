//! The terms of a job: what the rendezvous daemon makes of its nodes' offers, and hands out to all of them.

use std::{collections::BTreeSet, time::Duration};

use muster_api::{
    Error, ErrorKind, MOST_WIDENING, Result, WINDOW,
    link::{Facts, Offer, Terms},
};
use muster_schedule::Table;

use super::Machine;

/// A shorter round trip is within what the cost model assumes anyway, and mostly noise.
const LEAST_ROUND_TRIP: Duration = Duration::from_micros(100);
/// A measurement past these is a fluke, or no daemon's.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);
const BANDWIDTHS: std::ops::RangeInclusive<u64> = 100_000..=1_000_000_000_000;
/// The bytes a second that windows are made for until the links have been measured: 5 Gbit/s.
const UNMEASURED_RATE: u64 = 625_000_000;

/// Those from one of a job's nodes to the others in its location, and to the rest.
#[derive(Default)]
pub(super) struct RoundTrips {
    pub(super) near: Vec<Duration>,
    pub(super) far: Vec<Duration>,
}

/// Takes one offer from each node, and the round trips that are known between them.
pub(super) fn settle(offers: &[&Offer], round_trips: RoundTrips, profile: String) -> Terms {
    let machines = offers.iter().map(|offer| Machine::from_words(&offer.machine));
    let (sharers, cores) = Machine::most_crowded(machines);
    let [near, far] = [round_trips.near, round_trips.far].map(|times| median(times).unwrap_or_default());
    let [round_trip_us, uplink_round_trip_us] = [near, far.saturating_sub(near)].map(|time| {
        if time < LEAST_ROUND_TRIP { 0 } else { coarse(time.min(LONGEST_ROUND_TRIP).as_micros() as u64) as u32 }
    });
    let mut locations = Vec::from_iter(BTreeSet::from_iter(offers.iter().map(|offer| offer.location.clone())));
    if locations == [""] {
        locations.clear();
    }
    let location_of = offers.iter().filter_map(|offer| Some(locations.binary_search(&offer.location).ok()? as u32));
    let bandwidths = offers.iter().map(|offer| offer.bandwidth).filter(|bandwidth| BANDWIDTHS.contains(bandwidth));
    let facts = Facts {
        round_trip_us,
        uplink_round_trip_us,
        bandwidth: median(bandwidths.collect()).map_or(0, coarse),
        sharers,
        cores,
    };
    Terms {
        lanes: offers.iter().map(|offer| offer.lanes).min().unwrap_or(1),
        early_budget: offers.iter().map(|offer| offer.early_budget).min().unwrap_or(0),
        profile,
        facts: Some(facts),
        location_of: location_of.collect(),
        locations,
        widening: 0,
    }
}

/// Widens the windows until they hold what the links carry in four of the job's `longest` round trips. Grants go in
/// halves of a window, and a slab of an allreduce holds its place while it crosses the path there and back.
pub(super) fn widen(terms: Terms, longest: Duration) -> Terms {
    let rate = terms.facts.as_ref().map(|facts| facts.bandwidth).filter(|&rate| rate > 0).unwrap_or(UNMEASURED_RATE);
    let wanted = (4.0 * rate as f64 * longest.min(LONGEST_ROUND_TRIP).as_secs_f64()) as u64;
    Terms { widening: wanted.div_ceil(WINDOW).next_power_of_two().ilog2().min(MOST_WIDENING), ..terms }
}

/// What every node makes of the terms, which came over a link.
pub(super) fn table(terms: &Terms) -> Result<Table> {
    let refuse =
        |why| Error::new(ErrorKind::Refused, format!("the rendezvous daemon's decision table is wrong: {why}"));
    Table::from_terms(terms).map_err(refuse)
}

fn median<T: Ord + Copy>(mut values: Vec<T>) -> Option<T> {
    values.sort_unstable();
    values.get(values.len().saturating_sub(1) / 2).copied()
}

/// Rounds to three bits, so that noise seldom gives the next job another choice.
fn coarse(value: u64) -> u64 {
    let step = 1 << (value.max(4).ilog2() - 2);
    (value + step / 2) / step * step
}

#[cfg(test)]
mod tests {
    use muster_api::{Node, Rank};
    use muster_schedule::CostModel;

    use super::*;

    fn model(bandwidths: &[u64], round_trips_us: &[u64]) -> CostModel {
        let offers: Vec<Offer> = bandwidths.iter().map(|&bandwidth| Offer { bandwidth, ..Offer::default() }).collect();
        let near = round_trips_us.iter().copied().map(Duration::from_micros).collect();
        let round_trips = RoundTrips { near, far: Vec::new() };
        table(&settle(&offers.iter().collect::<Vec<_>>(), round_trips, String::new())).unwrap().model
    }

    #[test]
    fn the_model_follows_most_links_and_no_stray_one() {
        assert_eq!(model(&[0, 0, u64::MAX], &[20, 90_000, 60]), CostModel::default());
        let measured = model(&[0, 59_000_000, 61_000_000, 900_000], &[2010, 2090, 40]);
        assert_eq!((measured.bandwidth, measured.caution), (58_720_256.0, 1.0));
        assert_eq!(measured.latency, CostModel::default().latency + 1024e-6);
        for bandwidth in [*BANDWIDTHS.start(), *BANDWIDTHS.end()] {
            assert!(model(&[bandwidth], &[u64::MAX]).latency < 1.0);
        }
    }

    #[test]
    fn a_long_way_to_other_locations_counts_only_for_messages_that_go_there() {
        let offers = ["west", "", "east", "west"].map(|name| Offer { location: name.into(), ..Offer::default() });
        let [near, far] = [20, 80_000].map(|us| vec![Duration::from_micros(us)]);
        let table = table(&settle(&offers.each_ref(), RoundTrips { near, far }, String::new())).unwrap();
        assert_eq!(table.model.latency, CostModel::default().latency);
        assert!((0.039..0.042).contains(&table.model.uplink_latency), "{table:?}");
        assert_eq!(table.place((0..4).map(Node)).node_of(Rank(3)), Node(1));
    }

    #[test]
    fn windows_follow_rate_times_round_trip_between_what_near_links_have_and_a_bound() {
        let mib = |(mbit, round_trip_us): (u64, u64)| {
            let offer = Offer { bandwidth: mbit * 125_000, ..Offer::default() };
            let terms =
                widen(settle(&[&offer], RoundTrips::default(), String::new()), Duration::from_micros(round_trip_us));
            WINDOW << table(&terms).unwrap().widening >> 20
        };
        assert_eq!([(0, 0), (0, 1500), (500, 10_000), (100_000, 50), (10, 300_000)].map(mib), [4; 5]);
        assert_eq!([(500, 20_000), (500, 80_000), (10_000, 10_000), (100_000, 1000)].map(mib), [8, 32, 64, 64]);
        assert_eq!([(0, 80_000), (100_000, u64::MAX)].map(mib), [128; 2]);
        assert_eq!(table(&Terms { widening: u32::MAX, ..Terms::default() }).unwrap().widening, MOST_WIDENING);
    }

    #[test]
    fn terms_that_make_no_sense_are_refused() {
        let absurd = Facts { bandwidth: u64::MAX, ..Facts::default() };
        let profile = "version = 1\n[costs]\ngap-us = nan\n[end]".to_owned();
        for terms in [Terms { facts: Some(absurd), ..Terms::default() }, Terms { profile, ..Terms::default() }] {
            assert_eq!(table(&terms).unwrap_err().kind(), ErrorKind::Refused);
        }
    }
}
