//! Nothing writes to memory that the program has freed or has been given back.

use std::panic::{self, AssertUnwindSafe};

use muster::{
    Dtype,
    ErrorKind::{Aborted, DaemonLost},
    Kind,
    raw::{Call, Side},
};
use rustix::process::Signal;

use crate::harness::{Cluster, WAYS, assert_same, fails, on_several_nodes_and_on_one, until};

const LEN: usize = 50_000;

#[test]
fn a_buffer_that_is_freed_under_a_receive_is_reused_only_after_it() {
    on_several_nodes_and_on_one(|job| {
        for way in WAYS {
            job.ways(&[way]).run(|world| {
                if world.rank() != 1 {
                    world.barrier().unwrap();
                    return world.send(&[7_u8; LEN], 1, 0).and_then(|()| world.barrier()).unwrap();
                }
                let receive = |_| {
                    let old = world.alloc::<u8>(LEN).unwrap();
                    let call = Call::new(Kind::Recv, Dtype::U8, LEN as u64);
                    let call = Call { root: muster::raw::ANY, output: Side::new(old.as_raw(), LEN), ..call };
                    // SAFETY: a buffer of the arena may be freed under its operation.
                    (unsafe { world.post(&call) }.unwrap(), old.as_raw())
                };
                let (requests, addresses): (Vec<_>, Vec<_>) = (0..3).map(receive).unzip();
                let fresh = [(); 3].map(|()| world.alloc::<u8>(LEN).unwrap());
                world.barrier().unwrap();
                requests.into_iter().for_each(|mut request| _ = request.wait().unwrap());
                fresh.iter().for_each(|fresh| assert_same(fresh, &[0; LEN], "a new buffer"));
                let mut later = Vec::new();
                until("the memory is used again", || {
                    later.push(world.alloc::<u8>(LEN).unwrap());
                    addresses.contains(&later[later.len() - 1].as_raw())
                });
                world.barrier().unwrap();
            });
        }
    });
}

#[test]
fn a_panic_in_a_blocking_call_aborts_its_group() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            let group = world.duplicate().unwrap();
            world.barrier().unwrap();
            if world.rank() == 0 {
                // Unlike `panic!`, this does not run the harness's hook.
                let mut idle = || panic::resume_unwind(Box::new(()));
                assert!(
                    panic::catch_unwind(AssertUnwindSafe(|| group.split_with(Some(0), 0, Some(&mut idle)))).is_err()
                );
            }
            world.assert_works(world);
            fails(group.split(Some(0), 0), Aborted);
            world.assert_works(world);
        });
    });
}

#[test]
fn a_stopped_daemon_that_goes_on_writes_no_buffer_of_a_call_that_has_failed() {
    let cluster = Cluster::start(1);
    let mut running = cluster.job(&[0, 0]).start(|world| {
        world.barrier().unwrap();
        if world.rank() == 0 {
            world.send(&[7_u8; LEN], 1, 0).unwrap();
            let news = world.irecv(vec![0_u8], Some(1), None).unwrap();
            world.reach("ready");
            // The daemon takes what is on rank 1's ring before it tells others that the rank has gone.
            fails(news.wait(), muster::ErrorKind::RankFailed);
            return world.reach("continued");
        }
        let data = world.alloc::<u8>(LEN).unwrap();
        world.reach("ready");
        world.notes.hear("stopped");
        // The daemon finds the receive on the ring when it goes on, and has the message for it.
        let request = world.with_timeout(Some(Default::default())).irecv(data, Some(0), None).unwrap();
        let mut failed = request.wait().unwrap_err();
        assert_eq!(failed.error.kind(), DaemonLost);
        failed.buffers.fill(9);
        world.reach("failed");
        world.follow("continued", [0]);
        assert_same(&failed.buffers, &[9; LEN], "the buffer");
        fails(world.barrier(), DaemonLost);
    });
    running.follow("ready", 0..2);
    cluster.signal(0, Signal::STOP);
    until("the daemon has stopped", || cluster.daemon(0).is_stopped());
    running.notes.tell("stopped");
    running.follow("failed", [1]);
    cluster.daemon(0).resume();
    running.finish();
}
