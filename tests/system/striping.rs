//! Several networks at once, and long paths. These tests need root.

use std::{thread, time::Duration};

use muster::Reduction::Sum;
use rustix::process::Signal;

use crate::{
    direct::connect,
    harness::{Cluster, Lab, Rank, Running, assert_same},
    resuming::await_rounds,
};

const MIB: u64 = 1 << 20;

/// Runs `test` for direct links, and for the daemons' links on each transport, with the flags that bring that about.
fn on_each_kind_of_link(test: fn(&[&str])) {
    let kinds: [&[&str]; 3] = [&[], &["--direct-links", "never"], &["--transport", "quic"]];
    thread::scope(|scope| kinds.map(|flags| scope.spawn(move || test(flags))).map(drop));
}

/// Allreduces 1 MiB until it is told to end. The argument says whether that must be over direct links.
fn sum_until_told(world: &Rank) {
    let (size, me, is_direct) = (world.size() as u64, world.rank() as u64, world.argument());
    if is_direct {
        connect(world);
    }
    for round in 0.. {
        let before = world.direct_calls();
        let mut data: Vec<u64> = (0..MIB / 8).map(|index| round + me * index).collect();
        data[0] = world.notes.has("end").into();
        world.allreduce(&mut data, Sum).unwrap();
        let sums: Vec<u64> = (1..MIB / 8).map(|index| size * round + size * (size - 1) / 2 * index).collect();
        assert_same(&data[1..], &sums, round);
        assert_eq!(world.direct_calls() > before, is_direct);
        if data[0] > 0 {
            break;
        }
        if me == 0 {
            world.notes.write("round", round);
        }
    }
}

/// The bytes that host 0 sends on each of two networks during some rounds.
fn traffic(cluster: &Cluster, running: &mut Running, rounds: u64) -> [u64; 2] {
    let sent = |network| cluster.lab().on_link("sent", 0, network).parse::<u64>().unwrap();
    let before = [0, 1].map(sent);
    await_rounds(running, rounds);
    [0, 1].map(|network| sent(network) - before[network])
}

#[test]
fn bulk_data_is_shared_between_unequal_links_by_their_rates() {
    on_each_kind_of_link(|flags| {
        let Some(lab) = Lab::up(2, "20mbit") else { return };
        let cluster = Cluster::in_lab(lab.and_network("80mbit"), flags);
        let mut running = cluster.job(&[0, 1]).argument(flags.is_empty()).start(sum_until_told);
        running.until("the slow link carries about a fifth", |running| {
            let [slow, fast] = traffic(&cluster, running, 4);
            (12..30).contains(&(100 * slow / (slow + fast)))
        });
        running.notes.tell("end");
        running.finish();
    });
}

#[test]
fn a_job_outlasts_either_link_being_unplugged_even_after_a_take_over_and_uses_it_again() {
    on_each_kind_of_link(|flags| {
        let Some(lab) = Lab::up(2, "100mbit") else { return };
        let cluster = Cluster::in_lab(lab.and_network("100mbit"), flags);
        let mut running = cluster.job(&[0, 1]).argument(flags.is_empty()).start(sum_until_told);
        let await_both = |running: &mut Running| {
            running
                .until("both links are used", |running| traffic(&cluster, running, 3).iter().all(|&sent| sent > MIB));
        };
        await_both(&mut running);
        let _old = [0, 1].map(|node| cluster.take_over(node));
        for network in [0, 1] {
            cluster.lab().on_link("cut", 1, network);
            await_rounds(&mut running, 4);
            cluster.lab().on_link("mend", 1, network);
            await_both(&mut running);
        }
        running.notes.tell("end");
        running.finish();
    });
}

#[test]
fn nodes_that_have_never_spoken_find_each_other_without_their_advertised_addresses() {
    let Some(lab) = Lab::up(3, "") else { return };
    let cluster = Cluster::in_lab(lab.and_network(""), &[]);
    let mut running = cluster.job(&[0, 1, 2]).start(|world| {
        world.reach("joined");
        world.notes.hear("cut");
        if world.rank() > 0 {
            let pair = world.subgroup(&[1, 2]).unwrap();
            world.assert_works(&pair);
            connect(&pair);
            world.reach("done");
        }
        world.notes.hear("mended");
    });
    running.follow("joined", 0..3);
    (1..3).for_each(|host| cluster.lab().cut(host));
    running.notes.tell("cut");
    running.follow("done", 1..3);
    (1..3).for_each(|host| cluster.lab().mend(host));
    running.notes.tell("mended");
    running.finish();
}

/// A rank that is stopped inside a broadcast has opened its windows, and nothing moves them on.
#[test]
fn an_operation_has_8_mib_under_way_on_a_near_link_and_more_on_a_long_path() {
    for (delay, least, most) in [("", 7, 9), ("10ms", 24, 25)] {
        let Some(lab) = Lab::with_delay(2, "", delay) else { return };
        let cluster = Cluster::in_lab(lab, &[]);
        let mut running = cluster.job(&[0, 1]).start(|world| {
            let sent: Vec<u64> = (0..3 * MIB).collect();
            let mut data = if world.rank() == 0 { sent.clone() } else { vec![0; sent.len()] };
            if world.rank() == 0 {
                world.notes.hear("stopped");
            }
            world.broadcast(&mut data, 0).unwrap();
            assert_same(&data, &sent, "the broadcast");
        });
        running.until("the receiver waits", |_| cluster.status(1).jobs.iter().any(|job| !job.pending.is_empty()));
        running.ranks[1].signal(Signal::STOP);
        running.until("it has stopped", |running| running.ranks[1].is_stopped());
        running.notes.tell("stopped");
        let received = || cluster.status(1).links.iter().map(|link| link.received_bytes).sum::<u64>();
        running.until("the windows are full", |_| received() >= least * MIB - MIB);
        thread::sleep(Duration::from_millis(100));
        assert!(received() < most * MIB, "{} bytes with a delay of {delay:?}", received());
        running.ranks[1].resume();
        running.finish();
    }
}
