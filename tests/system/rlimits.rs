//! Ranks and daemons under `ulimit -f`, `ulimit -v` and `mlockall`, and whose memory a rank's pages are.

use std::fs;

use muster::{ErrorKind::Limit, Group, Reduction::Sum};
use rustix::{
    mm::{MlockAllFlags, mlockall},
    process::{Resource, Rlimit, geteuid, setrlimit},
};

use crate::{
    footprint::{MIB, bytes},
    harness::{Cluster, fails, skip},
};

fn limit(resource: Resource, most: u64) {
    setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
}

fn own(field: &str) -> u64 {
    bytes(&fs::read_to_string("/proc/self/status").unwrap(), field)
}

/// Sums `len` bytes from ordinary and from shared memory, with and without blocking.
fn sum_each_way(world: &Group, len: u64) {
    let (mine, sum) = (vec![1_u8; len as usize], vec![world.size() as u8; len as usize]);
    assert!(world.iallreduce(mine.clone(), Sum).unwrap().wait().unwrap() == sum);
    let mut shared = world.alloc::<u8>(mine.len()).unwrap();
    shared.copy_from_slice(&mine);
    world.allreduce(&mut shared, Sum).unwrap();
    assert!(shared[..] == sum);
}

#[test]
fn ranks_and_daemons_under_a_file_size_limit_move_more_than_it() {
    // In blocks of 512 or 1024 bytes, as the shell has it: less than the rings, a broadcast cache or a board.
    let cluster = Cluster::by_scripts(None, &["ulimit -f 2048; exec \"$@\""; 2]);
    for placement in [[0, 0], [0, 1]] {
        cluster.job(&placement).unjoined().run_each_way(|rank| {
            limit(Resource::Fsize, MIB + 1);
            sum_each_way(rank, 5 * MIB);
            assert!(fails(rank.alloc::<u8>(300 << 20), Limit).to_string().contains("ulimit -f"));
            rank.assert_works(rank);
        });
    }
}

#[test]
fn an_arena_takes_address_space_only_for_what_is_in_use() {
    let cluster = Cluster::by_scripts(None, &["ulimit -v 2097152; exec \"$@\" --threads 1"]);
    cluster.job(&[0, 0]).run(|world| {
        limit(Resource::As, own("VmSize") + 400 * MIB);
        sum_each_way(world, 6 * MIB);
        // Together they are more than the rank may map, and more than the daemon.
        for len in [100, 200, 260, 280, 300] {
            world.allreduce(&mut world.alloc::<u8>(len << 20).unwrap()[..1], Sum).unwrap();
        }
        assert!(fails(world.alloc::<u8>(500 << 20), Limit).to_string().contains("ulimit -v"));
        world.assert_works(world);
    });
    cluster.job(&[0]).run(|world| {
        assert!(fails(world.alloc::<u8>(2 << 30), Limit).to_string().contains("the daemon's"));
        world.assert_works(world);
    });
}

#[test]
fn locking_all_memory_does_not_fill_shared_memory() {
    if !geteuid().is_root() {
        return skip("locking all memory needs root");
    }
    Cluster::start(1).job(&[0, 0]).unjoined().run(|rank| {
        mlockall(MlockAllFlags::FUTURE).unwrap();
        sum_each_way(rank, MIB);
        assert!(own("RssShmem") < 16 * MIB, "{} bytes", own("RssShmem"));
    });
}

#[test]
fn a_rank_is_the_first_to_touch_the_pages_that_its_daemon_will_write() {
    Cluster::start(1).job(&[0]).run(|world| {
        let receive = world.irecv(vec![0_u8; 40 << 20], None, None).unwrap();
        assert!(own("RssShmem") >= 40 * MIB, "{} bytes", own("RssShmem"));
        world.send(&[7_u8], 0, 0).unwrap();
        receive.wait().unwrap();
    });
}
