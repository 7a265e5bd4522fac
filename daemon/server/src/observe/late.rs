//! Finds the ranks that hold a job back.
//!
//! Ranks that work in step take the same time for it. However a delay spreads among them, all who are held up spend it
//! in some call, and only the rank that caused it does not. So that one has the least share of its time in calls.

use std::collections::{BTreeMap, HashMap};

use muster_api::{
    link::{GroupReport, Period, RankReport},
    v1::LateRank,
};

/// Less of a job's time than this is lost to the usual jitter.
const LEAST_LAG: f32 = 0.025;
pub(super) const MOST_LATE: usize = 16;

/// By what share of one period each rank is late, where that is more than chance.
fn lags(periods: &HashMap<u32, &Period>, groups: &BTreeMap<u64, GroupReport>) -> HashMap<u32, f32> {
    // A rank is compared with the members of those of its groups in which somebody has waited.
    let mut awaited = HashMap::<u32, Vec<u64>>::new();
    for group in groups.values() {
        let members = || group.members.iter().filter(|member| periods.contains_key(member));
        if members().any(|member| periods[member].groups.contains(&group.group)) {
            members().for_each(|&member| awaited.entry(member).or_default().push(group.group));
        }
    }
    let mut usual = HashMap::new();
    let lag = |(rank, ids): (u32, Vec<u64>)| {
        // The median of the others, so that one rank which always waits, as a master does, accuses nobody.
        let &mut usual = usual.entry(ids).or_insert_with_key(|ids| {
            let peers = ids.iter().flat_map(|id| &groups[id].members);
            let peers: HashMap<_, _> = peers.filter_map(|peer| Some((peer, periods.get(peer)?.in_calls))).collect();
            let mut shares: Vec<f32> = peers.into_values().collect();
            shares.sort_unstable_by(f32::total_cmp);
            shares[shares.len() / 2]
        });
        let &Period { in_calls: own, samples, .. } = periods[&rank];
        let chance = ((usual * (1.0 - usual) + own * (1.0 - own)) / samples).sqrt();
        Some((rank, usual - own)).filter(|&(_, lag)| lag >= LEAST_LAG.max(usual / 20.0).max(2.0 * chance))
    };
    awaited.into_iter().filter_map(lag).collect()
}

/// The ranks that were late in both halves of the last seconds, or else of the last minute. The latest comes first.
pub(super) fn find(ranks: &HashMap<u32, RankReport>, groups: &BTreeMap<u64, GroupReport>) -> Vec<LateRank> {
    let periods = |place: usize| -> HashMap<u32, &Period> {
        ranks.iter().filter_map(|(&rank, report)| Some((rank, report.periods.get(place)?))).collect()
    };
    let in_both_halves = |first: usize| {
        let (periods, later) = (periods(first), lags(&periods(first + 1), groups));
        let late = lags(&periods, groups).into_iter().filter_map(|(rank, lag)| {
            let (share, seconds) = (lag.midpoint(*later.get(&rank)?), 2.0 * periods[&rank].seconds);
            Some(LateRank { rank, late_ms: (share * seconds * 1e3) as u64, share })
        });
        Some(late.collect::<Vec<_>>()).filter(|late| !late.is_empty())
    };
    let mut late = in_both_halves(0).or_else(|| in_both_halves(2)).unwrap_or_default();
    late.sort_by(|a, b| b.share.total_cmp(&a.share).then(a.rank.cmp(&b.rank)));
    // Nobody waits for a rank that comes well before the last.
    let most = late.first().map_or(0.0, |latest| latest.share);
    late.into_iter().filter(|rank| rank.share >= most / 2.0).take(MOST_LATE).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank has its share in calls in two periods, and has waited in each of `groups` that it is in.
    fn late(shares: &[[f32; 2]], groups: &[&[u32]]) -> Vec<u32> {
        let group = |(group, members): (u64, &&[u32])| {
            (group, GroupReport { group, members: members.to_vec(), ..GroupReport::default() })
        };
        let groups: BTreeMap<_, _> = (1..).zip(groups).map(group).collect();
        let period = |in_calls| Period { seconds: 2.0, in_calls, samples: 500.0, groups: vec![1, 2] };
        let report = |(rank, shares): (u32, &[f32; 2])| {
            (rank, RankReport { rank, periods: shares.map(period).to_vec(), collective: 0 })
        };
        find(&(0..).zip(shares).map(report).collect(), &groups).iter().map(|late| late.rank).collect()
    }

    #[test]
    fn a_rank_is_late_only_if_most_of_its_peers_keep_waiting_more_than_it_does() {
        let steady = |shares: [f32; 4], groups| late(&shares.map(|share| [share; 2]), groups);
        let world: &[&[u32]] = &[&[0, 1, 2, 3]];
        assert_eq!(steady([0.06, 0.06, 0.0, 0.06], world), [2]);
        assert_eq!(steady([0.5, 0.0, 0.1, 0.5], world), [1, 2], "a slow node");
        assert_eq!(steady([0.6, 0.0, 0.45, 0.6], world), [1], "a little more work is not what they wait for");
        assert_eq!(steady([0.5, 0.47, 0.52, 0.5], world), [], "chance");
        assert_eq!(steady([1.0, 0.0, 0.0, 0.0], world), [], "a master and its workers");
        assert_eq!(steady([0.9, 0.9, 0.1, 0.1], &[&[0, 1], &[2, 3]]), [], "two groups with nothing in common");
        assert_eq!(late(&[[0.0, 0.1], [1.0, 0.1]], &[&[0, 1]]), [], "a slow start");
    }
}
