//! Every rank shrinks the world.

use std::{cell::RefCell, collections::BTreeSet, time::Duration};

use muster_api::{ErrorKind, Result};
use rand::prelude::*;

use crate::{
    cluster::{Cluster, Event, FIRST},
    for_seeds,
    process::run,
};

/// Panics on a disagreement, and returns the group if anyone got one.
pub fn the_group<'a>(answers: impl IntoIterator<Item = Option<&'a Result<Vec<usize>>>>) -> Option<Vec<usize>> {
    let mut groups = BTreeSet::new();
    for (process, answer) in answers.into_iter().enumerate() {
        match answer {
            Some(Ok(group)) => {
                assert!(group.contains(&process), "process {process} got {group:?}");
                groups.insert(group.clone());
            }
            Some(Err(error)) => assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}"),
            None => {}
        }
    }
    assert!(groups.len() <= 1, "the survivors disagree: {groups:?}");
    groups.pop_first()
}

/// Returns the group if anyone got one, and the processes that were refused.
fn shrink(cluster: Cluster) -> (Option<Vec<usize>>, Vec<usize>) {
    let called = RefCell::new(Vec::new());
    let answers = run(&cluster.into(), async |process| {
        process.dawdle().await;
        called.borrow_mut().push(process.number);
        process.shrink(FIRST).await
    });
    let group = the_group(answers.iter().map(Option::as_ref));
    assert!(group.iter().flatten().all(|member| called.borrow().contains(member)));
    (group, (0..answers.len()).filter(|&process| matches!(answers[process], Some(Err(_)))).collect())
}

/// The processes on the hosts that are `wanted`.
fn on_hosts(cluster: &Cluster, wanted: impl Fn(usize) -> bool) -> Vec<usize> {
    (0..cluster.hosts.len()).filter(|&process| wanted(cluster.hosts[process])).collect()
}

#[test]
fn while_most_nodes_live_every_living_rank_gets_the_one_group() {
    for_seeds(0..1000, |random| {
        let mut cluster = Cluster::new(random, 2..=6);
        let (ranks, hosts) = (cluster.hosts.len(), cluster.host_count());
        cluster.strike(3, ranks, |rank, _| Event::Kill(rank));
        cluster.strike((hosts - 1) / 2, hosts, |host, _| Event::KillHost(host));
        assert_eq!(shrink(cluster).1, []);
    });
}

#[test]
fn however_many_daemons_stop_in_good_order_every_living_rank_gets_the_one_group() {
    for_seeds(0..1000, |random| {
        let mut cluster = Cluster::new(random, 2..=6);
        let hosts = cluster.host_count();
        cluster.strike(hosts, hosts, |host, _| Event::Stop(host, Duration::from_millis(1)));
        assert_eq!(shrink(cluster).1, []);
    });
}

#[test]
fn the_second_of_two_goes_on_when_the_first_is_switched_off_after_its_ranks_have_left() {
    for_seeds(0..100, |random| {
        let mut cluster = Cluster::new(random, 2..=2);
        on_hosts(&cluster, |host| host == 0).into_iter().for_each(|rank| cluster.handle(Event::Exit(rank)));
        cluster.after(Duration::from_micros(500), Event::KillHost(0));
        let rest = on_hosts(&cluster, |host| host == 1);
        assert_eq!(shrink(cluster), (Some(rest), vec![]));
    });
}

#[test]
fn of_two_hosts_that_have_lost_each_other_exactly_one_goes_on_with_the_rest() {
    for_seeds(0..500, |random| {
        let mut cluster = Cluster::new(random, 2..=6);
        let mut pair: Vec<usize> = (0..cluster.host_count()).collect();
        pair.shuffle(&mut cluster.random);
        let (a, b) = (pair[0], pair[1]);
        // The failure that makes ranks shrink shows that one side knows, which may be the only one that has lost the other.
        if cluster.random.random() {
            cluster.handle(Event::Cut(a, b));
        }
        cluster.handle(Event::Lose(a, b));
        let without = |lost| (Some(on_hosts(&cluster, |host| host != lost)), on_hosts(&cluster, |host| host == lost));
        let right = [without(a), without(b)];
        let outcome = shrink(cluster);
        assert!(right.contains(&outcome), "{outcome:?}");
    });
}

#[test]
fn whatever_dies_and_whichever_links_are_lost_nobody_hangs_or_gets_another_group() {
    for_seeds(0..2000, |random| {
        let mut cluster = Cluster::new(random, 2..=6);
        cluster.strike_anything();
        shrink(cluster);
    });
}

#[test]
fn in_a_partition_only_the_larger_side_or_the_half_with_the_first_node_goes_on() {
    for_seeds(0..300, |random| {
        let mut cluster = Cluster::new(random, 2..=6);
        let count = cluster.host_count();
        let sides: Vec<bool> = (0..count).map(|_| cluster.random.random()).collect();
        for (a, b) in (0..count).flat_map(|a| (0..a).map(move |b| (a, b))).filter(|&(a, b)| sides[a] != sides[b]) {
            cluster.handle(Event::Cut(a, b));
        }
        let with_first = sides.iter().filter(|&&side| side == sides[0]).count();
        let winner = if 2 * with_first >= count { sides[0] } else { !sides[0] };
        let [winners, losers] = [winner, !winner].map(|side| on_hosts(&cluster, |host| sides[host] == side));
        assert_eq!(shrink(cluster), (Some(winners), losers));
    });
}
