//! The daemon's end of the ranks' rings. Everything read from them is checked before use.

use std::{
    cell::Cell,
    os::fd::OwnedFd,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use muster_api::{Error, ErrorKind, GroupId, Rank, Received, Result, Signature};
use muster_shm::{
    Descriptor, Memory, Region,
    board::CHUNK,
    rings::{Command, Forecast, Rings, SLOTS},
};
use tokio::sync::Notify;

use super::{LaneJob, Submission, requests::Origin};
use crate::{
    job::memories::RankArena,
    job::{Job, LocalRank},
    watched::{Watched, watch},
};

/// The entries taken from one ring before the others are served.
const BATCH: usize = 64;
/// How often ranks are shown that the lane runs, which lets them wait past their deadline for it.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// One rank's ring on this lane.
pub(super) struct CommandQueue {
    pub(super) rings: Arc<Rings>,
    caller: LocalRank,
    expelled: Arc<Notify>,
    arena: RankArena,
    position: Cell<u32>,
    pub(super) in_flight: Cell<usize>,
}

/// The queues of a job's living ranks.
pub(super) struct CommandQueues {
    lane: usize,
    /// Each with its doorbell. That is never read, since the rank could make a read block; every
    /// write is an edge for epoll all the same.
    open: Vec<(Rc<CommandQueue>, Watched)>,
    next_beat: Instant,
}

impl CommandQueues {
    pub(super) fn new(lane: usize) -> Self {
        CommandQueues { lane, open: Vec::new(), next_beat: Instant::now() }
    }

    pub(super) fn prepare_sleep(&self, context: &mut Context<'_>) {
        for (queue, doorbell) in &self.open {
            while let Poll::Ready(Ok(mut rung)) = doorbell.poll_read_ready(context) {
                rung.clear_ready();
            }
            queue.rings.set_asleep(self.lane, true);
        }
    }

    pub(super) fn end_sleep(&self) {
        self.open.iter().for_each(|(queue, _)| queue.rings.set_asleep(self.lane, false));
    }

    #[inline]
    fn beat(&mut self, now: Instant) {
        if now >= self.next_beat {
            self.next_beat = now + HEARTBEAT;
            self.open.iter().for_each(|(queue, _)| queue.rings.beat(self.lane));
        }
    }

    fn close(&mut self, rank: Rank) -> Option<Rc<CommandQueue>> {
        let place = self.open.iter().position(|(queue, _)| queue.caller.rank == rank)?;
        Some(self.open.swap_remove(place).0)
    }
}

impl LaneJob {
    pub(crate) fn attach(
        &mut self,
        caller: LocalRank,
        expelled: Arc<Notify>,
        rings: Arc<Rings>,
        arena: RankArena,
        doorbell: OwnedFd,
    ) -> Result<()> {
        let doorbell = watch(doorbell).map_err(|cause| Error::system("watch a doorbell", cause))?;
        if self.present.contains(&caller.rank) {
            self.queues.open.push((
                Rc::new(CommandQueue {
                    rings,
                    caller,
                    expelled,
                    arena,
                    position: Cell::new(0),
                    in_flight: Cell::new(0),
                }),
                doorbell,
            ));
        }
        Ok(())
    }

    /// Carries out what the ranks have submitted, and returns whether there was anything.
    #[inline]
    pub(super) fn poll_rings(&mut self, now: Instant) -> bool {
        self.queues.beat(now);
        let mut busy = false;
        // Backwards, because a queue that closes takes the last one's place.
        for index in (0..self.queues.open.len()).rev() {
            let queue = &self.queues.open[index].0;
            if queue.rings.submitted(self.queues.lane, queue.position.get()).is_some() {
                busy = true;
                let queue = queue.clone();
                if !self.drain(now, &queue, BATCH) {
                    self.queues.close(queue.caller.rank);
                }
            }
        }
        busy
    }

    /// Takes what a rank submitted before it went, and listens to it no more.
    pub(super) fn close_queue(&mut self, rank: Rank) {
        if let Some(queue) = self.queues.close(rank) {
            self.drain(Instant::now(), &queue, SLOTS);
        }
    }

    /// Returns whether the queue stays open.
    fn drain(&mut self, now: Instant, queue: &Rc<CommandQueue>, most: usize) -> bool {
        for _ in 0..most {
            let Some(slot) = queue.rings.submitted(self.queues.lane, queue.position.get()) else { break };
            queue.position.set(queue.position.get().wrapping_add(1));
            let rank = queue.caller.rank;
            let answer = match queue.rings.slot(slot).command().filter(|_| queue.in_flight.get() < SLOTS) {
                Some(Command::Post { group, sequence, .. }) if queue.in_flight.get() >= self.job.max_in_flight => {
                    self.refuse_past_in_flight(rank, group, sequence)
                }
                Some(Command::Post { group, sequence, signature, timeout, input, output }) => {
                    let posted =
                        self.open_buffers(queue, group, &signature, [input, output]).and_then(|(input, output)| {
                            if signature.kind.is_collective() {
                                self.engine.advance_to(rank, group, sequence)?;
                            }
                            let submission =
                                Submission { group, signature, timeout, input, output, memory: Memory::Arena };
                            self.post(now, &queue.caller, submission, Origin::Ring(queue.clone(), slot))
                        });
                    match posted {
                        Ok(()) => continue,
                        // A client checks its calls, so this one is broken.
                        Err(error) if error.argument() != Some("group") => return expel(&self.job, queue, slot, error),
                        Err(error) => Err(error),
                    }
                }
                Some(Command::Took { group, sequence, signature }) => {
                    self.stats.count(signature.kind);
                    let signature = queue.caller.preferences.sign(signature);
                    self.engine
                        .advance_to(rank, group, sequence)
                        .and_then(|()| self.engine.took(now, rank, group, &signature))
                }
                Some(Command::Forecast { group, signature }) => {
                    let forecast = self.forecast(rank, group, &queue.caller.preferences.sign(signature));
                    queue.rings.complete(slot, &forecast.map(Received::from));
                    continue;
                }
                Some(Command::Form { group, members }) => {
                    match read_members(&queue.arena, members, self.job.nodes.len()) {
                        Some(members) => match self.form(rank, group, members) {
                            // Not even the refusal can be kept, so its peers must hear of a death instead.
                            Err(error) if error.kind() == ErrorKind::Limit => {
                                return expel(&self.job, queue, slot, error);
                            }
                            outcome => outcome,
                        },
                        None => {
                            return expel(
                                &self.job,
                                queue,
                                slot,
                                Error::invalid("ranks", "their list lies outside the arena"),
                            );
                        }
                    }
                }
                Some(Command::Shrink { group, sequence, flags }) => {
                    match flags.open("flags", &queue.arena, 1) {
                        Ok(flags) => {
                            self.shrink(&queue.caller, group, sequence, flags, Origin::Ring(queue.clone(), slot))
                        }
                        Err(error) => return expel(&self.job, queue, slot, error),
                    }
                    continue;
                }
                Some(Command::Open { group }) => match self.open(rank, group) {
                    Ok(index) => {
                        queue.rings.complete(slot, &Ok(Received { count: index.into(), ..Received::default() }));
                        continue;
                    }
                    Err(error) => Err(error),
                },
                Some(Command::Failed { group }) => {
                    self.pass_on_failure(group);
                    Ok(())
                }
                Some(Command::Flush { group }) => {
                    self.flush(group, Origin::Ring(queue.clone(), slot));
                    continue;
                }
                Some(Command::Free { group }) => self.free(rank, group),
                Some(Command::Abort { group }) => self.abort(rank, group),
                Some(Command::Leave { crashed }) => {
                    queue.rings.complete(slot, &self.depart(rank, crashed).map(|()| Received::default()));
                    return false;
                }
                None => {
                    return expel(
                        &self.job,
                        queue,
                        slot,
                        Error::new(ErrorKind::Refused, "the daemon found garbage in this rank's ring"),
                    );
                }
            };
            let answer = answer.inspect_err(|error| self.note_failure(error));
            queue.rings.complete(slot, &answer.map(|()| Received::default()));
        }
        true
    }

    fn forecast(&mut self, rank: Rank, group: GroupId, signature: &Signature) -> Result<Forecast> {
        let forecast = self.engine.forecast(rank, group, signature)?;
        let on_board = signature.kind.is_collective() && self.boards.has(group);
        Ok(if on_board { Forecast { slab: CHUNK, ..forecast } } else { forecast })
    }

    #[inline]
    fn open_buffers(
        &mut self,
        queue: &CommandQueue,
        group: GroupId,
        signature: &Signature,
        sides: [Descriptor; 2],
    ) -> Result<(Region, Region)> {
        let ((member, size, _), Signature { kind, root, .. }) =
            (self.engine.membership(queue.caller.rank, group)?, *signature);
        signature.check(size)?;
        let input = sides[0].open("input", &queue.arena, kind.input_blocks(member, root, size))?;
        Ok((input, sides[1].open("output", &queue.arena, kind.output_blocks(member, root, size))?))
    }
}

fn expel(job: &Job, queue: &CommandQueue, slot: u32, error: Error) -> bool {
    let (job, rank) = (job.key.name.as_str(), queue.caller.rank.0);
    tracing::warn!(job, rank, error = error.to_string(), "dropped a rank");
    queue.rings.complete(slot, &Err(error));
    queue.expelled.notify_one();
    false
}

fn read_members(arena: &RankArena, list: Descriptor, most: usize) -> Option<Vec<Rank>> {
    let list = list.open("ranks", arena, 1).ok().filter(|list| list.blocks().total() <= 4 * most as u64)?;
    let bytes = list.span(0, 0..u64::MAX).to_vec();
    Some(bytes.as_chunks().0.iter().map(|&word| Rank(u32::from_le_bytes(word))).collect())
}
