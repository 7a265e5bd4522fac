//! A result or an error that no call waits for still arrives, and a refused call shifts no order.

use std::{
    process,
    sync::{Arc, OnceLock},
    time::Duration,
};

use muster::{
    Dtype,
    ErrorKind::{Mismatch, Timeout},
    Kind,
    Reduction::Sum,
    raw::{Call, Side},
};

use crate::harness::{Cluster, assert_same, fails, on_several_nodes_and_on_one, refused, until};

#[test]
fn a_collective_that_only_one_rank_had_refused_fails_the_next_and_gives_no_old_data() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            let (rank, mut all) = (world.rank() as u32, [0; 4]);
            let error = if rank == 0 {
                refused(world.gather(&mut all[..3], &[100], 0), "output");
                fails(world.gather(&mut all, &[200], 0), Mismatch)
            } else {
                let gathered = [100, 200].into_iter().try_for_each(|base| world.gather(&mut [], &[base + rank], 0));
                fails(gathered.and_then(|()| world.barrier()), Mismatch)
            };
            assert!(error.ranks() == [0] && error.to_string().contains("refused"), "{error}");
            assert_eq!(all[1..], [0; 3]);
            world.meet("failed", world.everyone());
        });
    });
}

#[test]
fn a_detached_request_has_its_result_after_a_barrier() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            for len in [1, 700_000] {
                let (mut data, outcome) = (vec![1_u32; len], Arc::new(OnceLock::new()));
                let side = Side::new(data.as_mut_ptr().cast(), 4 * len);
                let call = Call::new(Kind::Allreduce, Dtype::U32, len as u64);
                let (call, told) = (Call { reduction: Some(Sum), input: side, output: side, ..call }, outcome.clone());
                // SAFETY: `data` is left alone until `finish` has been called.
                unsafe { world.post(&call).unwrap().detach(move |received| told.set(received).unwrap()) };
                world.barrier().unwrap();
                assert!(outcome.get().unwrap().is_ok());
                assert_same(&data, &vec![4; len], "the sum");
            }
        });
    });
}

#[test]
fn a_pending_receive_and_a_later_send_fail_with_their_group() {
    on_several_nodes_and_on_one(|job| {
        job.run_each_way(|world| {
            let receive = world.irecv(vec![0_u8], Some((world.rank() + 1) % 4), None).unwrap();
            world.barrier().unwrap();
            fails(world.allreduce(&mut vec![1; 1 + world.rank()], Sum), Mismatch);
            fails(receive.wait(), Mismatch);
            fails(world.send(&[1_u8], 0, 0), Mismatch);
            world.meet("failed", world.everyone());
        });
    });
}

#[test]
fn ranks_that_each_end_with_a_broadcast_from_themselves_do_not_all_exit_well() {
    let cluster = Cluster::start(2);
    for placement in [[0, 1], [0, 0]] {
        for ending in ["drop", "leave", "exit", "subgroup"] {
            let mut running = cluster.job(&placement).argument(ending).start(|world| {
                let (ending, own) = (world.argument::<String>(), world.duplicate().unwrap());
                let group = if ending == "subgroup" { &own } else { &**world };
                world.barrier().unwrap();
                if let Err(failed) = group.ibroadcast(vec![1], world.rank()) {
                    panic!("{failed}");
                }
                match &*ending {
                    "leave" => drop(world.leave()),
                    "exit" => process::exit(0),
                    _ => {}
                }
            });
            until("both have ended", || running.ranks.iter_mut().all(|rank| rank.ended().is_some()));
            let mut has_told = |rank: usize| {
                let rank = &mut running.ranks[rank];
                !rank.ended().unwrap().success() && ["root 0", "root 1"].iter().all(|it| rank.output().contains(it))
            };
            assert!(has_told(0) || has_told(1), "{ending} on {placement:?}");
        }
    }
}

#[test]
fn a_clone_may_have_a_deadline_of_its_own() {
    on_several_nodes_and_on_one(|job| {
        job.env("MUSTER_TIMEOUT", "none").run_each_way(|world| {
            let groups = [(); 2].map(|()| world.duplicate().unwrap().with_timeout(Some(Duration::from_millis(50))));
            world.barrier().unwrap();
            if world.rank() == 0 {
                let posted = groups[0].ibarrier().unwrap();
                fails(groups[1].barrier(), Timeout);
                fails(posted.wait(), Timeout);
            }
            world.assert_works(world);
        });
    });
}
