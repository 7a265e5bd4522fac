//! Jobs that run while an operator changes their daemons, and check every result.

use muster::Reduction::{Max, Sum};

use crate::harness::{Cluster, Rank, Running, assert_same};

/// A blocking call, and a non-blocking one, which is the daemons' own work.
fn work(world: &Rank, round: u32) {
    let (size, len) = (world.size() as u32, if round.is_multiple_of(16) { 100_000 } else { 3 });
    let scaled = |scale: u32| (0..len).map(|index| scale * (round + index)).collect::<Vec<_>>();
    let (mut data, sums) = (scaled(world.rank() as u32 + 1), scaled(size * (size + 1) / 2));
    assert_same(&world.iallreduce(data.clone(), Sum).unwrap().wait().unwrap(), &sums, round);
    world.allreduce(&mut data, Sum).unwrap();
    assert_same(&data, &sums, round);
}

/// Works until [`finish`].
pub fn start_busy<'a>(cluster: &'a Cluster, placement: &[usize]) -> Running<'a> {
    let mut running = cluster.job(placement).start(|world| {
        world.reach("ready");
        for round in 0.. {
            work(world, round);
            let mut ends = [u32::from(world.notes.has("finish"))];
            world.allreduce(&mut ends, Max).unwrap();
            if ends == [1] {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });
    running.follow("ready", 0..placement.len());
    running
}

/// Joins, and makes its first calls at [`finish`]. So that is when its links open.
pub fn start_idle<'a>(cluster: &'a Cluster, placement: &[usize]) -> Running<'a> {
    let mut running = cluster.job(placement).start(|world| {
        world.reach("ready");
        world.notes.hear("finish");
        (0..20).for_each(|round| work(world, round));
    });
    running.follow("ready", 0..placement.len());
    running
}

pub fn finish(running: Running) {
    running.notes.tell("finish");
    running.finish();
}
