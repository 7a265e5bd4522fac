//! Forming groups.

use muster::Reduction;

use crate::{
    harness::{Cluster, WAYS, on_several_nodes_and_on_one},
    reference::{check, short},
};

#[test]
fn a_split_orders_each_color_by_key_and_leaves_out_ranks_without_one() {
    Cluster::start(3).job(&[0, 1, 0, 2, 0, 1]).ways(&WAYS).run(|world| {
        let rank = world.rank();
        let color = (rank != 5).then_some(rank as u32 % 2);
        let Some(half) = world.split(color, [9, 4, -1, 4, 3, 0][rank]).unwrap() else { return assert_eq!(rank, 5) };
        // The even ranks share a node, and the odd ones tie on their key.
        let members: &[usize] = [&[2, 4, 0][..], &[1, 3]][rank % 2];
        assert_eq!((&half.world_ranks()[..], members[half.rank()]), (members, rank));
        assert_eq!(half.nodes().iter().all(|&node| node == half.nodes()[0]), rank % 2 == 0);
        check(&half, short());
        let alone = half.split(Some(half.rank() as u32), 0).unwrap().unwrap();
        assert_eq!(alone.world_ranks(), [rank]);
        world.assert_works(&alone);
        half.close().unwrap();
    });
}

#[test]
fn a_duplicate_has_an_order_of_its_own() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            let groups = [(**world).clone(), world.duplicate().unwrap()];
            let post =
                |which: usize| (which, groups[which].iallreduce(vec![which as i32 + 1], Reduction::Sum).unwrap());
            for (which, request) in [post(world.rank() % 2), post(1 - world.rank() % 2)] {
                assert_eq!(request.wait().unwrap(), [4 * (which as i32 + 1)]);
            }
        });
    });
}

#[test]
fn a_subgroup_forms_in_the_order_of_its_list_without_waiting_for_anyone() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            let members = [3, 0, 2];
            let Some(place) = members.iter().position(|&rank| rank == world.rank()) else { return };
            world.follow("formed", members[..place].iter().copied());
            let group = world.subgroup(&members).unwrap();
            world.reach("formed");
            let mut order = [0; 3];
            group.allgather(&mut order, &[world.rank() as u8]).unwrap();
            assert_eq!((order, group.rank()), ([3, 0, 2], place));
            if place > 0 {
                let inner = group.subgroup(&[2, 1]).unwrap();
                assert_eq!(inner.world_ranks(), [2, 0]);
                world.assert_works(&inner);
            }
        });
    });
}

#[test]
fn keys_tell_groups_apart_whatever_the_order_of_forming() {
    on_several_nodes_and_on_one(|job| {
        job.ways(&WAYS).run(|world| {
            let mut groups = [world.rank() as u64 % 2, 1 - world.rank() as u64 % 2]
                .map(|key| (key, world.subgroup_with_key(&[0, 1, 2, 3], key).unwrap()));
            groups.sort_by_key(|&(key, _)| key);
            groups.iter().for_each(|(_, group)| world.assert_works(group));
        });
    });
}

#[test]
fn a_key_that_is_used_again_gives_a_fresh_group() {
    on_several_nodes_and_on_one(|job| {
        job.ways(&WAYS).run(|world| {
            let mut kept = Vec::new();
            for round in 0..4_u32 {
                let group = world.subgroup_with_key(&[0, 1, 2, 3], 7).unwrap();
                // First the receivers are late, which leaves the data in the broadcast cache, and then the root is.
                let early = if round % 2 == 0 { 0..1 } else { 1..4 };
                if !early.contains(&world.rank()) {
                    world.follow(format!("posted {round}"), early);
                }
                let request = group.ibroadcast(vec![if world.rank() == 0 { round } else { 99 }], 0).unwrap();
                world.reach(format!("posted {round}"));
                assert_eq!(request.wait().unwrap(), [round]);
                // The last round's key belongs to a group that is still open.
                if round < 2 {
                    group.close().unwrap()
                } else {
                    kept.push(group)
                }
                world.barrier().unwrap();
            }
        });
    });
}

#[test]
fn hundreds_of_groups_come_and_go() {
    on_several_nodes_and_on_one(|job| {
        job.run(|world| {
            for _ in 0..3 {
                let groups: Vec<_> = (0..100).map(|_| world.duplicate().unwrap()).collect();
                groups.iter().for_each(|group| world.assert_works(group));
            }
        });
    });
}
