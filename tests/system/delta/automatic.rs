//! Automatic mode: unmodified loops, whose progress page faults reveal.

use std::{
    hint::black_box,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use muster::{
    Dtype,
    ErrorKind::{Aborted, DaemonLost, RankFailed},
    Kind,
    Reduction::Sum,
    raw::{Call, Pending, Side},
};

use super::{HALF, LEN, mark_to, sums, value, values};
use crate::harness::{Cluster, Rank, assert_same, fails, on_several_nodes_and_on_one, refused};

/// In elements: some pages.
const INCREMENT: usize = 8192;

/// A store that the compiler leaves where it is.
fn store(element: &mut u32, value: u32) {
    // SAFETY: a reference is valid for writes.
    unsafe { ptr::write_volatile(element, value) }
}

#[test]
fn plain_loops_form_a_pipeline() {
    on_several_nodes_and_on_one(|job| {
        job.run(|world| {
            let (rank, data) = (world.rank(), || world.alloc::<u32>(LEN).unwrap());
            let mut receive = (rank > 0).then(|| world.delta_recv(data(), Some(rank - 1), None).unwrap());
            let mut send = (rank < 3).then(|| world.delta_send(data(), rank + 1, 0).unwrap());
            send.iter_mut().chain(&mut receive).for_each(|delta| delta.set_increment(INCREMENT).unwrap());
            let first = |y: &mut [u32]| {
                for (index, y) in y.iter_mut().enumerate() {
                    if index == 2 * HALF {
                        world.follow("half", [3]);
                    }
                    store(y, value(0, index));
                }
            };
            let add_one = |x: &[u32], y: &mut [u32]| y.iter_mut().zip(x).for_each(|(y, x)| *y = x.wrapping_add(1));
            let last = |x: &[u32]| {
                for (index, x) in x.iter().enumerate() {
                    assert_eq!(*x, value(0, index).wrapping_add(2), "element {index}");
                    if index == HALF {
                        world.reach("half");
                    }
                }
            };
            // SAFETY: the loops go from front to back.
            let outcome = unsafe {
                match (&mut receive, &mut send) {
                    (None, Some(send)) => send.write_automatically(first),
                    (Some(receive), None) => receive.read_automatically(last),
                    (Some(receive), Some(send)) => {
                        receive.read_automatically(|x| send.write_automatically(|y| add_one(x, y))).flatten()
                    }
                    (None, None) => unreachable!(),
                }
            };
            outcome.unwrap();
            receive.into_iter().chain(send).for_each(|delta| _ = delta.wait().unwrap());

            // In place, one buffer is written and then read. A loop that goes backwards only loses the overlap.
            for (len, backwards) in [(LEN, false), (LEN, rank == 1), (3000, false), (10, false), (0, false)] {
                let mut sum = world.delta_allreduce(world.alloc::<u32>(len).unwrap(), Sum).unwrap();
                sum.set_increment(INCREMENT).unwrap();
                let place = |step| if backwards { len - 1 - step } else { step };
                let fill =
                    |x: &mut [u32]| (0..len).map(place).for_each(|index| store(&mut x[index], value(rank, index)));
                // SAFETY: nothing that was sent is touched again before it is read.
                let seen =
                    unsafe { sum.write_automatically(fill).and_then(|()| sum.read_automatically(<[u32]>::to_vec)) };
                assert_same(&seen.unwrap(), &sums(4, len), (len, backwards));
                sum.wait().unwrap();
            }
            let mut ordinary = world.delta_broadcast(vec![0_u8; 1], 0).unwrap();
            // SAFETY: neither loop does anything.
            refused(
                unsafe {
                    if rank == 0 { ordinary.write_automatically(|_| ()) } else { ordinary.read_automatically(|_| ()) }
                },
                "buffer",
            );
            ordinary.ready(1).unwrap();
            ordinary.wait().unwrap();
        });
    });
}

/// A send from rank 0 to rank 1 of `data`, which is a slice of an arena buffer.
fn message(world: &Rank, data: &mut [u32]) -> Pending {
    let (side, rank) = (Side::new(data.as_mut_ptr().cast(), size_of_val(data)), world.rank());
    let call = Call::new([Kind::Send, Kind::Recv][rank], Dtype::U32, data.len() as u64);
    // SAFETY: the callers keep `data` until the operation has ended.
    let mut pending =
        unsafe { world.post_delta(&Call { root: 1 - rank as u32, input: side, output: side, ..call }) }.unwrap();
    pending.set_increment(INCREMENT as u64).unwrap();
    pending
}

#[test]
fn a_write_to_what_was_sent_is_an_error_at_both_ends() {
    let cluster = Cluster::start(2);
    // The slice starts inside a page, which cannot be protected.
    for late in [None, Some(3), Some(5000)] {
        cluster.job(&[0, 1]).argument(late).run(|world| {
            let (late, mut buffer) = (world.argument::<Option<usize>>(), world.alloc::<u32>(LEN + 200).unwrap());
            let data = &mut buffer[100..100 + LEN];
            let mut pending = message(world, data);
            if world.rank() == 0 {
                // SAFETY: the daemon only reads the buffer.
                unsafe { pending.begin_writing() }.unwrap();
                refused(pending.ready(1), "request");
                data.iter_mut().enumerate().for_each(|(index, x)| store(x, value(0, index)));
                // Reading back is no mistake, and neither is going back by less than an increment.
                assert_eq!(black_box(data[5000]), value(0, 5000));
                store(&mut data[LEN - INCREMENT], value(0, LEN - INCREMENT));
                if let Some(index) = late {
                    store(&mut data[index], !value(0, index));
                }
                match late {
                    None => pending.end_writing().unwrap(),
                    Some(index) => {
                        let outcome = pending.end_writing();
                        assert!(format!("{outcome:?}").contains(&format!("element {index} ")), "{outcome:?}");
                        refused(outcome, "buffer");
                    }
                }
            } else {
                // SAFETY: nothing else handles faults.
                let outcome = unsafe { pending.begin_reading(None) }.and_then(|_| {
                    let ends = (black_box(data[LEN - 1]), black_box(data[0]));
                    pending.end_reading().map(|()| ends)
                });
                match late {
                    None => assert_eq!(outcome, Ok((value(0, LEN - 1), value(0, 0)))),
                    Some(_) => _ = fails(outcome, Aborted),
                }
            }
            assert_eq!(pending.wait().is_ok(), late.is_none());
            assert!(late.is_some() || *data == values(0, LEN));
            world.meet("ended", 0..2);
        });
    }
}

#[test]
fn a_loop_whose_source_dies_passes_no_junk_on() {
    let cluster = Cluster::start(3);
    for victim in ["rank", "daemon"] {
        let mut running = cluster.job(&[0, 1, 2]).argument(victim).start(|world| {
            let (data, onward) = (|| world.alloc::<u32>(LEN).unwrap(), world.duplicate().unwrap());
            let lost_daemon = world.argument::<String>() == "daemon";
            if world.rank() == 0 {
                let mut send = world.delta_send(data(), 1, 0).unwrap();
                mark_to(&mut send, 0, HALF);
                world.await_death();
            } else if world.rank() == 1 {
                let mut receive = world.delta_recv(data(), Some(0), None).unwrap();
                let mut send = onward.delta_send(data(), 2, 0).unwrap();
                send.set_increment(INCREMENT).unwrap();
                let copy = |x: &[u32], y: &mut [u32]| y.iter_mut().zip(x).for_each(|(y, x)| store(y, *x));
                // SAFETY: the loop goes from front to back.
                let outcome =
                    unsafe { receive.read_automatically(|x| send.write_automatically(|y| copy(x, y)).unwrap_err()) };
                fails(outcome, if lost_daemon { DaemonLost } else { RankFailed });
                fails(send.wait(), Aborted);
            } else {
                let mut receive = onward.delta_recv(data(), Some(1), None).unwrap();
                let check = |start, part: &[u32]| {
                    assert!(part.iter().zip(start..).all(|(&x, index)| x == value(0, index)), "junk from {start} on");
                    if start > HALF / 2 {
                        world.reach("started");
                    }
                };
                fails(receive.consume(check), if lost_daemon { RankFailed } else { Aborted });
            }
            world.meet("failed", 1..3);
        });
        running.follow("started", [2]);
        if victim == "daemon" {
            cluster.kill(1);
            running.follow("failed", 1..3);
        }
        running.kill(0);
        running.finish();
    }
}

#[test]
fn a_fault_that_is_not_ours_reaches_the_handler_of_the_program() {
    static FAULTS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn own_handler(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        FAULTS.fetch_add(1, Relaxed);
        // SAFETY: the address is the start of the test's own mapping.
        unsafe { libc::mprotect((*info).si_addr(), 1, libc::PROT_WRITE) };
    }
    Cluster::start(1).job(&[0, 0]).run(|world| {
        let mut data = world.alloc::<u32>(LEN).unwrap();
        let mut pending = message(world, &mut data);
        if world.rank() == 1 {
            pending.wait().unwrap();
            return assert_same(&data, &values(0, LEN), "the message");
        }
        // SAFETY: system calls with valid arguments, and stores to memory that is mapped.
        unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let foreign = libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, flags, -1, 0).cast::<u8>();
            let mut action: libc::sigaction = std::mem::zeroed();
            let own = own_handler as extern "C" fn(_, _, _) as usize;

            // With no handler of its own, a process ends as it would have.
            libc::signal(libc::SIGSEGV, libc::SIG_DFL);
            let alone = world.subgroup(&[0]).unwrap();
            let mut other = alone.delta_broadcast(world.alloc::<u32>(LEN).unwrap(), 0).unwrap();
            let crash = |_: &mut [u32]| {
                let (child, mut status) = (libc::fork(), 0);
                if child == 0 {
                    libc::prctl(libc::PR_SET_DUMPABLE, 0);
                    foreign.write_volatile(1);
                    libc::_exit(0);
                }
                libc::waitpid(child, &raw mut status, 0);
                libc::WTERMSIG(status)
            };
            assert_eq!(other.write_automatically(crash), Ok(libc::SIGSEGV));
            other.wait().unwrap();

            (action.sa_sigaction, action.sa_flags) = (own, libc::SA_SIGINFO);
            libc::sigaction(libc::SIGSEGV, &raw const action, ptr::null_mut());
            pending.begin_writing().unwrap();
            data[..HALF].iter_mut().enumerate().for_each(|(index, x)| store(x, value(0, index)));
            foreign.write_volatile(1);
            data.iter_mut().enumerate().skip(HALF).for_each(|(index, x)| store(x, value(0, index)));
            pending.end_writing().unwrap();
            assert_eq!(FAULTS.load(Relaxed), 1);
            libc::sigaction(libc::SIGSEGV, ptr::null(), &raw mut action);
            assert_eq!(action.sa_sigaction, own, "the handler is put back");
        }
        pending.wait().unwrap();
    });
}
