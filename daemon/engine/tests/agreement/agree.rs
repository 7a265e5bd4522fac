//! Every rank agrees a few times, and then shrinks. Now and then one shrinks early.

use std::{cell::RefCell, collections::HashMap};

use muster_api::{ErrorKind, Vote};

use crate::{
    cluster::{Cluster, Event, FIRST},
    for_seeds,
    process::run,
    shrink::the_group,
};

/// Panics if two ranks get different answers, or one that is not the AND of their flags. Returns whether any call failed.
fn agree(mut cluster: Cluster, strike: impl FnOnce(&mut Cluster)) -> bool {
    cluster.span = 20_000;
    strike(&mut cluster);
    let (decisions, has_failed) = (RefCell::new(HashMap::new()), RefCell::new(false));
    let answers = run(&cluster.into(), async |process| {
        for number in (0..4).take_while(|_| process.chance(0.95)) {
            process.dawdle().await;
            let flag = process.chance(0.9);
            match process.vote(FIRST, Vote::Flag(flag)).await {
                Ok(decision) => {
                    assert_eq!((decision.number, decision.votes[process.number]), (number, Some(Vote::Flag(flag))));
                    assert!(flag || !decision.is_unanimous());
                    assert_eq!(*decisions.borrow_mut().entry(number).or_insert(decision.clone()), decision);
                }
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
                    has_failed.replace(true);
                }
            }
        }
        process.shrink(FIRST).await
    });
    the_group(answers.iter().map(Option::as_ref));
    has_failed.take() || answers.iter().flatten().any(Result::is_err)
}

#[test]
fn while_most_nodes_live_every_living_rank_is_counted_and_gets_the_same_answers() {
    for_seeds(0..500, |random| {
        assert!(!agree(Cluster::new(random, 2..=6), |cluster| {
            let (ranks, hosts) = (cluster.hosts.len(), cluster.host_count());
            cluster.strike(3, ranks, |rank, _| Event::Kill(rank));
            cluster.strike((hosts - 1) / 2, hosts, |host, _| Event::KillHost(host));
        }));
    });
}

#[test]
fn whatever_dies_and_whichever_links_are_lost_nobody_hangs_or_gets_another_answer() {
    for_seeds(0..1000, |random| _ = agree(Cluster::new(random, 2..=6), Cluster::strike_anything));
}
