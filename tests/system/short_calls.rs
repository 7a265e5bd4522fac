//! Short calls over direct links that ranks may leave early or not block in, and the daemons' copies of them.

use std::{collections::VecDeque, sync::mpsc, thread, time::Duration};

use muster::{
    Dtype,
    ErrorKind::{Mismatch, RankFailed, Timeout},
    Group, Kind,
    Reduction::Sum,
    raw::{Call, Pending, Side},
};
use rand::prelude::*;
use rustix::process::Signal;

use crate::{
    direct::connect,
    harness::{Cluster, Running, assert_same, fails, may_reset_connections, until},
};

const KINDS: [Kind; 11] = {
    use Kind::*;
    [Barrier, Broadcast, Reduce, Gather, Scatter, Scan, Exscan, Allreduce, Allgather, ReduceScatter, Alltoall]
};

/// One rank's side of a call, and the output that is due.
struct Trial {
    /// Dropped before its buffers.
    pending: Option<Pending>,
    call: Call<'static>,
    _input: Vec<u64>,
    output: Vec<u64>,
    right: Option<Vec<u64>>,
}

impl Trial {
    fn new(group: &Group, (kind, count, root): (Kind, usize, usize), salt: u64, in_place: bool) -> Trial {
        let (size, me, count) = (group.size(), group.rank(), if kind == Kind::Barrier { 0 } else { count });
        let value = |rank: usize, index: usize| salt * 1_000_003 + 70_001 * rank as u64 + index as u64;
        let sums = |ranks, from| (from..from + count).map(|at| (0..ranks).map(|rank| value(rank, at)).sum()).collect();
        let from_each = |from| (0..size * count).map(|at| value(at / count, from + at % count)).collect();
        let from_root = |from| (from..from + count).map(|at| value(root, at)).collect();
        let right: Option<Vec<u64>> = match kind {
            Kind::Broadcast => (me != root).then(|| from_root(0)),
            Kind::Reduce => (me == root).then(|| sums(size, 0)),
            Kind::Gather => (me == root).then(|| from_each(0)),
            Kind::Scatter => Some(from_root(me * count)),
            Kind::Scan => Some(sums(me + 1, 0)),
            Kind::Exscan => (me > 0).then(|| sums(me, 0)),
            Kind::Allgather => Some(from_each(0)),
            Kind::ReduceScatter => Some(sums(size, me * count)),
            Kind::Alltoall => Some(from_each(me * count)),
            _ => Some(sums(size, 0)),
        };
        let input: Vec<_> =
            (0..if kind.splits_input() { size * count } else { count }).map(|at| value(me, at)).collect();
        let in_place = in_place && right.as_ref().is_some_and(|it| it.len() == input.len());
        let mut output = if in_place { input.clone() } else { vec![0; right.as_ref().map_or(0, Vec::len)] };
        let mut call = Call::new(kind, if kind == Kind::Barrier { Dtype::U8 } else { Dtype::U64 }, count as u64);
        (call.reduction, call.root) = (kind.reduces().then_some(Sum), if kind.has_root() { root as u32 } else { 0 });
        call.output = Side::new(output.as_mut_ptr().cast(), 8 * output.len());
        call.input = if in_place { call.output } else { Side::new(input.as_ptr().cast(), 8 * input.len()) };
        Trial { pending: None, call, _input: input, output, right }
    }

    fn check(&self) {
        if let Some(right) = &self.right {
            assert_same(&self.output, right, (self.call.kind, self.call.count));
        }
    }

    fn run(self, group: &Group) -> muster::Result<()> {
        // SAFETY: the trial owns the buffers.
        unsafe { group.run(&self.call, None) }.map(|_| self.check())
    }

    fn post(mut self, group: &Group) -> muster::Result<Trial> {
        // SAFETY: the trial owns the buffers, and the request with them.
        self.pending = Some(unsafe { group.post(&self.call) }?);
        Ok(self)
    }

    fn wait(mut self) -> muster::Result<()> {
        self.pending.as_mut().unwrap().wait().map(|_| self.check())
    }

    /// Unlike a wait, this never sleeps.
    fn poll(mut self) -> muster::Result<()> {
        while self.pending.as_mut().unwrap().test()?.is_none() {
            thread::yield_now();
        }
        self.wait()
    }
}

/// Makes seeded calls. All ranks draw the same numbers, and each looks at its own.
fn call_at_random(group: &Group, random: &mut StdRng, rounds: u64) -> muster::Result<()> {
    let (size, me, mut pending) = (group.size(), group.rank(), VecDeque::new());
    let (mut kinds, mut habits) = (Vec::new(), Vec::new());
    for round in 0..rounds {
        // Runs are long enough for reports to be sent, and mostly of calls that all ranks make alike.
        if round % 100 == 0 {
            let (count, usual) = (random.random_range(1..4), random.random_range(0..4));
            kinds = KINDS.choose_multiple(random, count).copied().collect();
            habits =
                (0..size).map(|_| if random.random_bool(0.85) { usual } else { random.random_range(0..5) }).collect();
        }
        let count = *[1, 1, 1, 1, 7, 7, 600, 8192 / (size - 1), 9000].choose(random).unwrap();
        let shape = (*kinds.choose(random).unwrap(), count, random.random_range(0..size));
        let trial = Trial::new(group, shape, round, random.random());
        if random.random_range(0..50 * size) == me {
            thread::sleep(Duration::from_micros(900));
        }
        match habits[me] {
            0 => trial.run(group)?,
            1 => trial.post(group)?.wait()?,
            2 => trial.post(group)?.poll()?,
            3 => pending.push_back(trial.post(group)?),
            _ => drop(trial.post(group)?),
        }
        // Out of order, and the last stay pending through calls of other habits.
        if pending.len() > 3 {
            pending.remove(round as usize % 4).unwrap().wait()?;
        }
    }
    pending.into_iter().try_for_each(Trial::wait)
}

#[test]
fn seeded_runs_of_mixed_calls_give_the_right_results_until_they_name_a_killed_rank() {
    let cluster = Cluster::start(4);
    for seed in 0..8 {
        let placement = [&[0, 1][..], &[0, 1, 2], &[0, 1, 2, 3], &[0, 1, 1, 2, 1]][seed % 4];
        let victim = seed / 2 % placement.len();
        let mut running = cluster.job(placement).argument((seed, victim)).start(|world| {
            let (seed, victim): (u64, u32) = world.argument();
            let mut random = StdRng::seed_from_u64(seed);
            connect(world);
            call_at_random(world, &mut random, 800).unwrap();
            world.reach("mixed");
            assert_eq!(fails(call_at_random(world, &mut random, u64::MAX), RankFailed).ranks(), [victim]);
        });
        running.follow("mixed", 0..placement.len());
        running.kill(victim);
        running.finish();
    }
}

#[test]
fn seeded_runs_of_mixed_calls_outlast_resets() {
    if !may_reset_connections() {
        return;
    }
    let cluster = Cluster::start(3);
    let mut running = cluster.job(&[0, 1, 2]).start(|world| {
        let mut random = StdRng::seed_from_u64(1);
        connect(world);
        for round in 0..8 {
            world.reach(round);
            call_at_random(world, &mut random, 300).unwrap();
        }
        world.barrier().unwrap();
        world.notes.hear("reset");
    });
    for round in 0..8 {
        running.follow(&round.to_string(), [round % 3]);
        running.ranks[round % 3].reset_connections();
    }
    running.notes.tell("reset");
    running.finish();
}

#[test]
fn copies_leave_most_of_a_small_arena_to_the_program() {
    Cluster::start(2).job(&[0, 1]).env("MUSTER_ARENA_SIZE", "1M").run(|world| {
        connect(world);
        for step in 0..300 {
            world.broadcast(&mut [0_u64; 1000], step % 2).unwrap();
            drop(world.alloc::<u8>(512 << 10).unwrap());
        }
    });
}

/// Each rank has a daemon, which is stopped from when all have got to "connected" until they are "done".
fn finish_with_daemons_stopped(cluster: &Cluster, mut running: Running) {
    let all = 0..running.ranks.len();
    running.follow("connected", all.clone());
    all.clone().for_each(|node| cluster.daemon(node).signal(Signal::STOP));
    running.notes.tell("stopped");
    running.follow("done", all.clone());
    all.for_each(|node| cluster.daemon(node).resume());
    running.notes.tell("continued");
    running.finish();
}

#[test]
fn every_kind_needs_no_daemon_whether_it_blocks_or_not() {
    let cluster = Cluster::start(2);
    let running = cluster.job(&[0, 1]).start(|world| {
        connect(world);
        world.reach("connected");
        world.notes.hear("stopped");
        for (salt, kind) in (0..).zip(KINDS) {
            let trial = |root, in_place| Trial::new(world, (kind, 3, root), salt, in_place);
            let posted = [trial(0, false), trial(1, true)].map(|trial| trial.post(world).unwrap());
            trial(0, true).run(world).unwrap();
            posted.into_iter().rev().for_each(|trial| trial.poll().unwrap());
        }
        world.reach("done");
        world.notes.hear("continued");
    });
    finish_with_daemons_stopped(&cluster, running);
}

#[test]
fn the_daemons_skip_their_copies_even_if_no_blocking_call_waits_for_all_ranks() {
    const CALLS: u64 = 800;
    // The copies fit the arena's first segment, since a second takes a running daemon.
    const COUNT: usize = 200;
    for kind in ["broadcast", "allreduce"] {
        let cluster = Cluster::with_flags(2, &["--threads", "1"]);
        let running = cluster.job(&[0, 1]).argument(kind).start(|world| {
            let kind: Kind = world.argument::<String>().parse().unwrap();
            connect(world);
            world.reach("connected");
            world.notes.hear("stopped");
            for salt in 0..CALLS {
                Trial::new(world, (kind, COUNT, salt as usize % 2), salt, false).post(world).unwrap().poll().unwrap();
            }
            world.reach("done");
            world.notes.hear("continued");
        });
        finish_with_daemons_stopped(&cluster, running);
        until("the job has gone", || (0..2).all(|node| cluster.status(node).jobs.is_empty()));
        let sent: u64 = (0..2).flat_map(|node| cluster.status(node).links).map(|link| link.sent_bytes).sum();
        assert!(sent < CALLS * 8 * COUNT as u64 / 2, "the daemons sent {sent} bytes for {kind}");
    }
}

#[test]
fn a_copy_is_not_skipped_while_a_rank_that_its_sender_has_no_word_from_needs_it() {
    let cluster = Cluster::start(4);
    let job = cluster.job(&[0, 1, 2, 3]).env("MUSTER_ALGORITHM", "allreduce=recursive_doubling,broadcast=flat");
    let running = job.start(|world| {
        connect(world);
        until("a broadcast runs over direct links on all ranks", || {
            let before = world.direct_calls();
            world.broadcast(&mut [0_u64], 0).unwrap();
            let mut direct = [world.direct_calls() - before];
            world.allreduce(&mut direct, Sum).unwrap();
            direct == [4]
        });
        world.reach("connected");
        world.notes.hear("stopped");
        // Only the daemon can fill an arena buffer.
        let pending = (world.rank() == 3).then(|| world.ibroadcast(world.alloc::<u64>(1).unwrap(), 0).unwrap());
        if pending.is_none() {
            world.broadcast(&mut [7 + world.rank() as u64], 0).unwrap();
        }
        // Ranks 0 and 3 exchange nothing in it.
        world.allreduce(&mut [1_u32], Sum).unwrap();
        world.reach("done");
        world.notes.hear("continued");
        if let Some(pending) = pending {
            assert_eq!(pending.wait().unwrap()[..], [7]);
        }
    });
    finish_with_daemons_stopped(&cluster, running);
}

#[test]
fn one_thread_may_wait_for_requests_while_another_makes_blocking_calls() {
    Cluster::start(2).job(&[0, 1]).run(|world| {
        connect(world);
        let (give, take) = mpsc::sync_channel(8);
        thread::scope(|scope| {
            scope.spawn(|| take.into_iter().try_for_each(Trial::wait).unwrap());
            for (salt, kind) in (0..600).zip(KINDS.into_iter().cycle()) {
                let trial = |root| Trial::new(world, (kind, 5, root), salt, true);
                give.send(trial(0).post(world).unwrap()).unwrap();
                trial(1).run(world).unwrap();
            }
            drop(give);
        });
    });
}

#[test]
fn a_request_has_its_deadline_and_its_signature_compared_even_if_it_is_only_tested() {
    let cluster = Cluster::start(2);
    cluster.job(&[0, 1]).run(|world| {
        connect(world);
        let trial = Trial::new(world, (Kind::Allreduce, 1 + world.rank(), 0), 0, false);
        fails(trial.post(world).and_then(Trial::poll), Mismatch);
        world.meet("failed", world.everyone());
    });
    cluster.job(&[0, 1]).env("MUSTER_TIMEOUT", "3s").run(|world| {
        connect(world);
        if world.rank() == 0 {
            let trial = Trial::new(world, (Kind::Allreduce, 1, 0), 0, false);
            assert_eq!(fails(trial.post(world).and_then(Trial::poll), Timeout).ranks(), [1]);
        }
        world.meet("failed", world.everyone());
    });
}

#[test]
fn two_ranks_that_only_send_are_never_taken_to_agree() {
    Cluster::start(2).job(&[0, 1]).run(|world| {
        connect(world);
        fails((0..).try_for_each(|_: u64| world.broadcast(&mut [1_u32], world.rank())), Mismatch);
        world.meet("failed", world.everyone());
    });
}

#[test]
fn short_rooted_calls_need_no_daemon_and_their_senders_wait_for_nobody() {
    let cluster = Cluster::start(2);
    let running = cluster.job(&[0, 1]).start(|world| {
        connect(world);
        world.reach("connected");
        world.notes.hear("stopped");
        let me = world.rank() as u32;
        for round in 0..20 {
            let (mut data, mut sum) = ([round + me], [round + me]);
            world.broadcast(&mut data, 1).unwrap();
            world.reduce(&mut sum, Sum, 0).unwrap();
            assert_eq!((data, sum), ([round + 1], [[2 * round + 1, round + 1][me as usize]]));
        }
        world.reach("done");
        world.notes.hear("continued");
        // Far more than the sockets hold.
        if me == 1 {
            world.follow("sent", [0]);
        }
        for round in 0..900 {
            let mut data = [round + me; 4096];
            world.broadcast(&mut data, 0).unwrap();
            assert!(data == [round; 4096]);
        }
        world.reach("sent");
        connect(world);
    });
    finish_with_daemons_stopped(&cluster, running);
}

#[test]
fn a_short_broadcast_that_is_still_pending_gets_its_data_after_later_calls() {
    Cluster::start(2).job(&[0, 1]).run(|world| {
        connect(world);
        for round in 0..50 {
            let (mut data, pause) = (vec![round + world.rank() as u64], Duration::from_micros(20 * round));
            let pending = (world.rank() == 1).then(|| world.ibroadcast(data.clone(), 0).unwrap());
            if pending.is_none() {
                thread::sleep(pause);
                world.broadcast(&mut data, 0).unwrap();
            }
            (0..3).for_each(|_| world.allreduce(&mut [1_u32], Sum).unwrap());
            assert_eq!(pending.map_or(data, |pending| pending.wait().unwrap()), [round]);
        }
    });
}

#[test]
fn two_ranks_that_each_take_themselves_for_the_root_get_a_mismatch_by_their_next_call() {
    Cluster::start(2).job(&[0, 1]).run(|world| {
        connect(world);
        fails(world.broadcast(&mut [1_u32], world.rank()).and_then(|()| world.allreduce(&mut [1_u32], Sum)), Mismatch);
        world.meet("failed", world.everyone());
    });
}
