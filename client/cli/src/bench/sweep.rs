//! `muster bench --delta`: computing and then calling, against delta calls at several increments.

use std::{
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use muster::{
    Buffer, Group,
    Kind::{self, *},
    Reduction::Sum,
};

use super::{
    args::Args,
    case::{Case, ELEMENT, ROOT},
    pattern::Pattern,
    timing::{self, Round, Setting, Timing},
};

pub(super) const METHOD: &str = "Median of rounds, each from a barrier to the slowest rank's end. Ranks that give data \
                                 compute it, and ranks that only get data compute on it, for as long as the operation \
                                 takes alone; computing is paced by the clock.";

/// Stretches work on `len` elements to `time`, not counting the waits for them.
struct Pace {
    time: Duration,
    len: usize,
    /// When the work so far should end, and when it did.
    due: Instant,
    ended: Instant,
}

impl Pace {
    fn new(time: Duration, len: usize) -> Pace {
        let now = Instant::now();
        Pace { time, len, due: now, ended: now }
    }

    fn end_wait(&mut self) {
        self.due += self.ended.elapsed();
    }

    fn work_on(&mut self, count: usize) {
        self.due += self.time.mul_f64(count as f64 / self.len.max(1) as f64);
        thread::sleep(self.due.saturating_duration_since(Instant::now()));
        self.ended = Instant::now();
    }
}

/// One rank's part in an operation in place. A send goes from the first rank to the last.
struct Part<'a> {
    world: &'a Group,
    kind: Kind,
    len: usize,
    gives: bool,
    /// The ranks whose inputs add up to its output, if it has one.
    terms: Option<Range<usize>>,
}

impl Part<'_> {
    fn new(world: &Group, kind: Kind, len: usize) -> Part<'_> {
        let (is_root, is_last) = (world.rank() == ROOT, world.rank() + 1 == world.size());
        let terms = match kind {
            Send => is_last.then_some(ROOT..ROOT + 1),
            Broadcast => (!is_root).then_some(ROOT..ROOT + 1),
            _ => (is_root || kind == Allreduce).then(|| 0..world.size()),
        };
        Part { world, kind, len, gives: is_root || kind.reduces(), terms }
    }

    fn ordinary(&self, data: &mut [f32], pattern: Pattern, compute: Duration) -> Result<()> {
        let (world, mut pace) = (self.world, Pace::new(compute, self.len));
        if self.gives {
            // Without computing, the input is filled before the clock starts.
            if !compute.is_zero() {
                pattern.fill(data, world.rank());
            }
            pace.work_on(self.len);
        }
        match self.kind {
            Broadcast => world.broadcast(data, ROOT)?,
            Reduce => world.reduce(data, Sum, ROOT)?,
            Allreduce => world.allreduce(data, Sum)?,
            _ if self.gives => world.send(data, world.size() - 1, 0)?,
            _ if self.terms.is_some() => _ = world.recv(data, Some(ROOT), None)?,
            _ => return Ok(()),
        }
        if !self.gives {
            pace.end_wait();
            pace.work_on(self.len);
        }
        Ok(())
    }

    /// Also returns the increment, which without one is the cost model's, or 0 at a rank that has no part.
    fn delta<B>(&self, data: B, pattern: Pattern, compute: Duration, increment: Option<usize>) -> Result<(B, usize)>
    where
        B: Buffer<Item = f32>,
    {
        let (world, mut pace) = (self.world, Pace::new(compute, self.len));
        let posted = match self.kind {
            Broadcast => world.delta_broadcast(data, ROOT),
            Reduce => world.delta_reduce(data, Sum, ROOT),
            Allreduce => world.delta_allreduce(data, Sum),
            _ if self.gives => world.delta_send(data, world.size() - 1, 0),
            _ if self.terms.is_some() => world.delta_recv(data, Some(ROOT), None),
            _ => return Ok((data, 0)),
        };
        let mut delta = posted.map_err(|failed| failed.error)?;
        increment.map_or(Ok(()), |count| delta.set_increment(count))?;
        if self.gives {
            delta.produce(|start, part| {
                pattern.fill_from(start, part, world.rank());
                pace.work_on(part.len());
            })?;
        } else {
            delta.consume(|_, part| {
                pace.end_wait();
                pace.work_on(part.len());
            })?;
        }
        let increment = delta.increment();
        Ok((delta.wait().map_err(|failed| failed.error)?, increment))
    }

    fn check(&self, pattern: Pattern, data: &[f32]) -> Result<()> {
        if let Some((index, right)) = self.terms.clone().and_then(|terms| pattern.first_wrong(data, terms, 0)) {
            let (kind, rank) = (self.kind, self.world.rank());
            bail!("wrong result: {kind} left {} in element {index} of rank {rank}, not {right}", data[index]);
        }
        Ok(())
    }
}

/// All ranks call this, and get the same answer: the ordinary call, then each increment from the least up.
pub(super) fn measure(world: &Group, case: &Case, args: &Args, stamp: &mut u32) -> Result<Vec<Timing>> {
    let part = Part::new(world, case.kind, case.bytes as usize / ELEMENT);
    if args.arena {
        sweep(&part, world.alloc(part.len)?, args, stamp)
    } else {
        sweep(&part, timing::zeros(part.len)?, args, stamp)
    }
}

fn sweep(part: &Part, data: impl Buffer<Item = f32>, args: &Args, stamp: &mut u32) -> Result<Vec<Timing>> {
    let world = part.world;
    let mut next_pattern = || {
        *stamp = stamp.wrapping_add(1);
        Pattern::new(world.size(), *stamp, 0)
    };
    // This also opens links and touches memory.
    let (data, chosen) = part.delta(data, next_pattern(), Duration::ZERO, None)?;
    let mut chosen = [chosen as u64];
    world.broadcast(&mut chosen, ROOT)?;

    let mut spare = Some(data);
    let mut time = |compute: Duration, increment: Option<u64>| {
        let rounds = timing::repeat(args.rounds, || {
            let (begun, pattern) = (Instant::now(), next_pattern());
            let mut data = spare.take().expect("each round puts it back");
            if compute.is_zero() {
                pattern.fill(data.elements(), world.rank());
            }
            let (data, timed) = Round::time(world, || match increment {
                Some(count) => Ok(part.delta(data, pattern, compute, Some(count as usize))?.0),
                None => part.ordinary(data.elements(), pattern, compute).map(|()| data),
            })?;
            part.check(pattern, spare.insert(data).elements())?;
            Round::slowest(world, timed, begun)
        })?;
        let (chosen, increment) = (increment == Some(chosen[0]), increment.map(|count| count * ELEMENT as u64));
        let setting = Some(Setting { compute_seconds: compute.as_secs_f64(), increment, chosen });
        anyhow::Ok(Timing { rounds, batch: 1, setting })
    };

    let compute = Duration::from_secs_f64(time(Duration::ZERO, None)?.median());
    let asked = args.increments.iter().map(|bytes| bytes.div_ceil(ELEMENT as u64).min(part.len.max(1) as u64));
    let mut increments: Vec<_> = asked.chain(chosen).map(Some).chain([None]).collect();
    increments.sort_unstable();
    increments.dedup();
    increments.into_iter().map(|increment| time(compute, increment)).collect()
}
