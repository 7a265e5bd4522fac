//! Finds the links that hold a job back: those that are full at a rate, or in use at a distance, which stands out.

use std::collections::HashMap;

use muster_api::v1::Traffic;

/// A link is slow if another is so many times as fast, or in any case under 250 Mbit/s, which is no cluster's rate.
const CONTRAST: f64 = 5.0;
const LEAST_RATE: f64 = 250e6 / 8.0;
/// A link is far if its round trip is over the first of these and stands out, or in any case over the second.
const FAR_US: (u64, u64) = (1000, 10_000);
/// The share of the time for which a link must be busy, and ranks must be in calls.
pub(super) const LEAST_SHARE: f32 = 0.15;
/// A link that was never seen to be busy counts as busy for this share.
const UNSEEN: f32 = 0.05;
/// More bytes a second than heartbeats make.
const IN_USE: u64 = 1000;
const MOST_SLOW: usize = 64;

pub(super) fn is_slow(rate: f64, best: f64) -> bool {
    rate < LEAST_RATE.max(best / CONTRAST)
}

/// Of what each node has sent to each other, the slowest that the network itself holds up.
pub(super) fn full(links: &[Traffic]) -> Vec<Traffic> {
    // A receiver that leaves data unread is what the sender waits for.
    let unread: HashMap<_, _> = links.iter().map(|it| ((&it.peer, &it.node, &it.local_address), it.unread)).collect();
    let is_full = |link: &&Traffic| {
        link.busy - unread.get(&(&link.node, &link.peer, &link.remote_address)).unwrap_or(&0.0) >= LEAST_SHARE
    };
    // Links share their hosts' interfaces.
    let (mut sent, mut received) = (HashMap::<_, f64>::new(), HashMap::<_, f64>::new());
    for link in links.iter().filter(|link| link.busy >= LEAST_SHARE) {
        *sent.entry(&link.node).or_default() += link.rate as f64;
        *received.entry(&link.peer).or_default() += link.rate as f64;
    }
    let full = links.iter().filter(|link| link.busy >= LEAST_SHARE).filter(is_full);
    let mut full: Vec<_> = full.map(|it| (sent[&it.node].max(received[&it.peer]) / f64::from(it.busy), it)).collect();
    full.sort_by(|a, b| a.0.total_cmp(&b.0));
    let best = links.iter().map(|link| link.rate as f64 / f64::from(link.busy.max(UNSEEN))).fold(0.0, f64::max);
    let slow = full.iter().filter(|&&(rate, _)| is_slow(rate, best) && rate <= 2.0 * full[0].0);
    slow.take(MOST_SLOW).map(|&(_, link)| link.clone()).collect()
}

pub(super) fn far(links: &[Traffic]) -> Vec<Traffic> {
    let nearest = links.iter().map(|link| link.least_round_trip_us).min().unwrap_or(0);
    let limit = ((nearest as f64 * CONTRAST) as u64).clamp(FAR_US.0, FAR_US.1);
    links
        .iter()
        .filter(|link| link.rate > IN_USE && link.least_round_trip_us > limit)
        .take(MOST_SLOW)
        .cloned()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each link has its two nodes, its Mbit/s, and its shares of the time busy and unread.
    fn slow(links: &[(&str, u64, f32, f32)]) -> Vec<String> {
        let link = |&(ends, rate, busy, unread): &(&str, u64, f32, f32)| {
            let (node, peer) = (ends[..1].into(), ends[1..].into());
            Traffic { node, peer, rate: rate * 125_000, busy, unread, ..Traffic::default() }
        };
        full(&links.iter().map(link).collect::<Vec<_>>()).into_iter().map(|link| link.node + &link.peer).collect()
    }

    #[test]
    fn a_full_link_is_slow_only_if_its_rate_stands_out_and_its_receiver_keeps_up() {
        assert_eq!(slow(&[("ab", 19, 1.0, 0.0), ("ba", 0, 0.0, 0.0)]), ["ab"]);
        assert_eq!(slow(&[("ab", 19, 0.2, 0.0), ("bc", 19, 1.0, 0.0), ("ca", 19, 0.9, 0.0)]), ["bc", "ca"]);
        assert_eq!(slow(&[("ab", 950, 0.1, 0.0), ("bc", 950, 1.0, 0.0)]), ["bc"]);
        assert!(slow(&[("ab", 950, 1.0, 0.0), ("ba", 950, 0.9, 0.0)]).is_empty());
        assert!(slow(&[("ab", 150, 1.0, 0.0), ("ac", 150, 1.0, 0.0), ("ad", 150, 1.0, 0.0)]).is_empty());
        assert!(slow(&[("ab", 19, 0.8, 0.0), ("ba", 19, 0.0, 0.8)]).is_empty());
    }

    #[test]
    fn a_link_is_far_if_it_is_in_use_and_its_round_trip_stands_out() {
        let link = |(rate, least_round_trip_us)| Traffic { rate, least_round_trip_us, ..Traffic::default() };
        let count = |links: [(u64, u64); 2]| far(&links.map(link)).len();
        let cases = [[(9000, 30), (9000, 4000)], [(9000, 30), (50, 4000)], [(9000, 4000); 2], [(9000, 40_000); 2]];
        assert_eq!(cases.map(count), [1, 0, 0, 2]);
    }
}
