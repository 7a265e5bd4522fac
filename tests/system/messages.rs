//! Send and receive. In these jobs ranks 1 and 2 share a node.

use muster::{ErrorKind, Received};

use crate::harness::{assert_same, fails, on_several_nodes_and_on_one, refused};

fn message(mark: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index * 1000 + mark) as u32).collect()
}

#[test]
fn a_receive_takes_the_message_with_its_source_and_tag() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            let tags = [0, 7, i32::MAX as u32];
            if world.rank() != 1 {
                let sends = tags.map(|tag| world.isend(vec![world.rank() as u32, tag], 1, tag).unwrap());
                return sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
            }
            for (tag, source) in tags.into_iter().rev().flat_map(|tag| [3, 0, 2].map(|source| (tag, source))) {
                let mut data = [0; 2];
                let received = world.recv(&mut data, Some(source as usize), Some(tag)).unwrap();
                assert_eq!((data, received), ([source, tag], Received { source, tag, count: 2 }));
            }
        });
    });
}

#[test]
fn each_senders_messages_reach_a_receive_from_any_source_in_order() {
    // A short message must not overtake a long one.
    const LENGTHS: [usize; 8] = [300_000, 1, 0, 5000, 2, 70_000, 3, 1];
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            if world.rank() != 1 {
                let send = |nth: usize| world.isend(message(10 * world.rank() + nth, LENGTHS[nth]), 1, nth as u32);
                let sends: Vec<_> = (0..LENGTHS.len()).map(|nth| send(nth).unwrap()).collect();
                return sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
            }
            let (mut taken, mut data) = ([0; 4], vec![0; LENGTHS[0]]);
            for _ in 0..3 * LENGTHS.len() {
                let Received { source, tag, count } = world.recv(&mut data, None, None).unwrap();
                let (source, nth) = (source as usize, taken[source as usize]);
                assert_eq!(tag as usize, nth);
                assert_same(&data[..count as usize], &message(10 * source + nth, LENGTHS[nth]), (source, nth));
                taken[source] += 1;
            }
            assert_eq!(taken, [8, 0, 8, 8]);
        });
    });
}

#[test]
fn receives_that_wait_are_served_in_the_order_of_posting() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            let peer = world.rank() ^ 1;
            let wanted = [(Some(peer), Some(9)), (None, Some(3)), (Some(peer), None), (None, None)];
            let receives = wanted.map(|(source, tag)| world.irecv(vec![0_u8], source, tag).unwrap());
            world.meet("posted", [peer]);
            for (value, tag) in [(1_u8, 3), (2, 3), (3, 9), (4, 9)] {
                world.send(&[value], peer, tag).unwrap();
            }
            assert_eq!(receives.map(|receive| receive.wait().unwrap()[0]), [3, 1, 2, 4]);
        });
    });
}

#[test]
fn blocking_sends_to_everyone_and_to_oneself_may_all_precede_their_receives() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            for len in [1, 250_000] {
                for dest in world.everyone() {
                    world.send(&message(10 * world.rank() + dest, len), dest, 0).unwrap();
                }
                world.meet(format!("sent {len}"), world.everyone());
                for source in world.everyone() {
                    let mut data = vec![0; len];
                    world.recv(&mut data, Some(source), Some(0)).unwrap();
                    assert_same(&data, &message(10 * source + world.rank(), len), source);
                }
            }
        });
    });
}

#[test]
fn a_short_message_leaves_the_rest_of_the_buffer_alone() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            let (next, previous) = ((world.rank() + 1) % 4, (world.rank() + 3) % 4);
            for (len, room) in [(0, 4), (3, 4), (3, 1_200_000), (100_001, 200_000)] {
                let mut expected = message(previous, len);
                expected.resize(room, 7);
                let sends = [0, 1].map(|tag| world.isend(message(world.rank(), len), next, tag).unwrap());
                let mut data = vec![7; room];
                assert_eq!(world.recv(&mut data, None, Some(0)).unwrap().count, len as u64);
                assert_same(&data, &expected, "blocking");
                let (data, received) = world.irecv(vec![7; room], None, Some(1)).unwrap().wait_received().unwrap();
                assert_eq!(received.count, len as u64);
                assert_same(&data, &expected, "non-blocking");
                sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
            }
        });
    });
}

#[test]
fn a_message_that_is_too_long_fails_its_receive_alone_and_overruns_nothing() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            for (source, len) in [(0, 5), (2, 5), (0, 200_000), (2, 200_000)] {
                let group = world.duplicate().unwrap();
                let send = (world.rank() == source).then(|| group.isend(message(0, len), 1, 0).unwrap());
                if world.rank() == 1 {
                    let mut data = world.alloc::<u32>(len).unwrap();
                    refused(group.recv(&mut data[..len - 1], Some(source), None), "output");
                    assert_eq!(data[len - 1], 0);
                }
                send.map(muster::Request::wait).transpose().unwrap();
                world.assert_works(&group);
            }
        });
    });
}

#[test]
fn messages_stay_in_their_group_and_name_their_source_by_it() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            let (reversed, rank) = (world.subgroup(&[3, 2, 1, 0]).unwrap(), world.rank());
            let peer = rank ^ 1;
            world.send(&[1_u8], peer, 0).unwrap();
            reversed.send(&[2_u8], 3 - peer, 0).unwrap();
            world.assert_works(world);
            let mut data = [0_u8];
            assert_eq!((reversed.recv(&mut data, None, None).unwrap().source as usize, data), (3 - peer, [2]));
            assert_eq!((world.recv(&mut data, None, None).unwrap().source as usize, data), (peer, [1]));
        });
    });
}

#[test]
fn receives_from_ranks_that_have_closed_fail_even_if_those_have_receives_pending() {
    on_several_nodes_and_on_one(|job| {
        job.env("MUSTER_TIMEOUT", "none").run(|world| {
            let rank = world.rank();
            // In pairs, round a ring, from oneself, and from anyone.
            for source in [Some(rank ^ 1), Some((rank + 1) % 4), Some(rank), None] {
                let group = world.duplicate().unwrap();
                let receive = group.irecv(vec![0_u8], source, None).unwrap();
                world.barrier().unwrap();
                group.close().unwrap();
                fails(receive.wait(), ErrorKind::RankFailed);
            }
        });
    });
}

#[test]
fn a_rank_that_closes_with_a_receive_pending_gets_its_message_and_holds_up_nobody() {
    on_several_nodes_and_on_one(|job| {
        job.env("MUSTER_TIMEOUT", "none").run(|world| {
            let group = world.duplicate().unwrap();
            if world.rank() == 1 {
                let receive = group.irecv(vec![0; 300_000], Some(0), Some(1)).unwrap();
                group.close().unwrap();
                assert_same(&receive.wait().unwrap(), &message(5, 300_000), "the message");
            } else {
                assert_eq!(fails(group.barrier(), ErrorKind::RankFailed).ranks(), [1]);
                assert_eq!(fails(group.recv(&mut [0_u8], Some(1), None), ErrorKind::RankFailed).ranks(), [1]);
                // No receive will take this one.
                group.isend(message(4, 300_000), 1, 0).unwrap().wait().unwrap();
                world.meet("sent", [0, 2, 3]);
                if world.rank() == 0 {
                    group.send(&message(5, 300_000), 1, 1).unwrap();
                }
            }
            world.barrier().unwrap();
        });
    });
}
