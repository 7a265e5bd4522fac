//! Daemons and ranks that know where their nodes are.

use muster::Reduction::Sum;

use crate::{
    direct::until_direct,
    harness::{Cluster, assert_same},
    reference::{check, every_type, multi_slab, short},
};

#[test]
fn everything_is_right_in_unequal_racks_and_both_paths_give_the_same_bits() {
    let locations = ["a/1", "b", "a/2", "", "a/1"].map(|location| format!("exec \"$@\" --location '{location}'"));
    let cluster = Cluster::by_scripts(None, &locations.each_ref().map(String::as_str));
    let hierarchical =
        "allreduce=hierarchical,allgather=hierarchical,reduce_scatter=hierarchical,broadcast=double_tree";
    for forced in ["", hierarchical] {
        cluster.job(&[1, 0, 2, 3, 4, 0]).env("MUSTER_ALGORITHM", forced).argument(forced.is_empty()).run(|world| {
            let types = if world.argument() { every_type().into_iter().step_by(5).collect() } else { Vec::new() };
            let cases = [short(), multi_slab()].concat().into_iter().filter(|case| !case.dtype.is_half());
            check(world, cases.chain(types));
            let Ok(group) = world.subgroup(&[4, 0, 1, 5]) else { return };
            for count in [1, 70_001] {
                let mine: Vec<f32> = (0..count).map(|index| ((index * 7 + group.rank() * 13) as f32).sin()).collect();
                let bits = |sums: Vec<f32>| sums.into_iter().map(f32::to_bits).collect::<Vec<_>>();
                let by_daemon = bits(group.iallreduce(mine.clone(), Sum).unwrap().wait().unwrap());
                until_direct(&group, || {
                    let mut sums = mine.clone();
                    group.allreduce(&mut sums, Sum).unwrap();
                    assert_same(&bits(sums), &by_daemon, count);
                });
            }
        });
    }
}

#[test]
fn a_location_comes_from_the_daemons_settings_or_from_slurm_or_else_from_the_ranks() {
    const MESSAGE: usize = 1 << 20;
    let slurm = "SLURM_TOPOLOGY_ADDR_PATTERN=switch.switch.node SLURM_TOPOLOGY_ADDR=core";
    let scripts = [
        format!("{slurm}.west.n0 exec \"$@\""),
        format!("echo 'location = \"core/east\"' >east; {slurm}.west.n1 exec \"$@\" --config east"),
        "exec \"$@\"".to_owned(),
        "MUSTER_LOCATION=core/east exec \"$@\"".to_owned(),
    ];
    let cluster = Cluster::by_scripts(None, &scripts.each_ref().map(String::as_str));
    let job = cluster.job(&[0, 1, 2, 3]).env("MUSTER_ALGORITHM", "broadcast=chain");
    job.env("SLURM_TOPOLOGY_ADDR", "core.west.n2").env("SLURM_TOPOLOGY_ADDR_PATTERN", "switch.switch.node").run(
        |world| {
            world.broadcast(&mut vec![0_u8; MESSAGE], 0).unwrap();
            world.barrier().unwrap();
        },
    );
    let next = |node| {
        let link = cluster.status(node).links.into_iter().find(|link| link.sent_bytes >= MESSAGE as u64)?;
        (0..4).find(|&other| cluster.address(other) == link.peer)
    };
    assert_eq!([0, 1, 2, 3].map(next), [Some(2), Some(3), Some(1), None]);
}
