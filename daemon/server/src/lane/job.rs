//! One lane's part of one job: it takes the ranks' commands, lets the engine and the boards work, and feeds the links.

use std::{
    os::fd::OwnedFd,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use muster_api::{
    Error, GroupId, Kind, Node, Rank, Result,
    link::{Silence, control::Message},
};
use muster_engine::{Action, TICK};
use muster_shm::{
    Clock,
    rings::{Command, PULSE, Rings, SLOTS},
};
use tokio::sync::Notify;

use super::{
    commands,
    groups::Groups,
    queue::{CommandQueue, CommandQueues},
    silence::Warnings,
};
use crate::{
    job::{LocalRank, memories::RankArena},
    net::{link::Outbox, transport::PeerId},
    watched::watch,
};

/// The commands taken from one ring before the others are served.
const BATCH: usize = 64;

/// From the tick that sees one pulse to the tick that sees the next.
const NEXT_PULSE: Duration = PULSE.saturating_add(TICK);

pub(crate) struct LaneJob {
    pub(crate) groups: Groups,
    pub(super) queues: CommandQueues,
    /// Whether the job has been told that this lane is done with its local ranks.
    vacated: bool,
    /// The job's own time, which stands still while all its local ranks are stopped.
    clock: Clock,
    /// When a rank's pulse was last seen, and whether all have been still since.
    pulse: (Instant, bool),
    pub(super) warnings: Warnings,
}

impl LaneJob {
    pub(super) fn new(groups: Groups) -> Self {
        let (queues, pulse) = (CommandQueues::new(groups.now), (groups.now, false));
        LaneJob { queues, groups, vacated: false, clock: Clock::default(), pulse, warnings: Warnings::default() }
    }

    /// Sets the job's time from the lane's, and returns it.
    #[inline]
    pub(super) fn set_time(&mut self, now: Instant) -> Instant {
        self.groups.now = self.clock.read(now, if self.pulse.1 { self.pulse.0 + NEXT_PULSE } else { now });
        self.groups.now
    }

    /// Listens to a rank's ring. If that brings garbage, `expelled` is told.
    pub(crate) fn attach(
        &mut self,
        caller: LocalRank,
        expelled: Arc<Notify>,
        rings: Arc<Rings>,
        arena: RankArena,
        doorbell: OwnedFd,
    ) -> Result<()> {
        let doorbell = watch(doorbell).map_err(|cause| Error::system("watch a doorbell", cause))?;
        if self.groups.present.contains(&caller.rank) {
            let ((position, in_flight, pulse, passed_over), lane) = (Default::default(), self.groups.lane);
            let queue = CommandQueue { rings, caller, expelled, arena, lane, position, in_flight, pulse, passed_over };
            self.queues.open.push((Rc::new(queue), doorbell));
        }
        Ok(())
    }

    /// The rank has left the job, or has `crashed`. The error is any mismatch that it has not heard of.
    pub(crate) fn rank_gone(&mut self, rank: Rank, crashed: bool) -> Result<()> {
        // What it submitted before it went still counts.
        if let Some(queue) = self.queues.close(rank) {
            commands::drain(&mut self.groups, &queue, SLOTS);
        }
        self.groups.depart(rank, crashed)
    }

    /// Carries out up to `most` of each rank's commands while they are `wanted`, which is told the next one's slot
    /// and whether it is quiet. Returns whether there were any.
    #[inline]
    fn take_commands(&mut self, most: usize, wanted: impl Fn(&Groups, &CommandQueue, (u32, bool)) -> bool) -> bool {
        let mut busy = false;
        // Backwards, because a queue that closes takes the last one's place.
        for index in (0..self.queues.open.len()).rev() {
            for _ in 0..most {
                let queue = &self.queues.open[index].0;
                if !queue.peek().is_some_and(|next| wanted(&self.groups, queue, next)) {
                    break;
                }
                busy = true;
                if !commands::drain(&mut self.groups, queue, 1) {
                    self.queues.open.swap_remove(index);
                    break;
                }
            }
        }
        busy
    }

    /// Takes the quiet commands that can be skipped. The rest may be settled soon, so they get until the next tick.
    fn take_quiet_commands(&mut self) {
        for (queue, _) in &self.queues.open {
            queue.passed_over.update(|position| position.filter(|&it| it == queue.position.get()));
        }
        self.take_commands(SLOTS, |groups, queue, (slot, is_quiet)| {
            let is_settled = |command| match command {
                Command::Post { group, sequence, signature, .. } => {
                    groups.engine.is_settled(group, sequence, &signature)
                }
                _ => false,
            };
            is_quiet && (queue.passed_over.get().is_some() || queue.rings.slot(slot).command().is_some_and(is_settled))
        });
        for (queue, _) in &self.queues.open {
            queue.passed_over.set(queue.peek().map(|_| queue.position.get()));
        }
    }

    fn nodes_at(&self, address: PeerId) -> Vec<Node> {
        let nodes = (0..).map(Node).zip(&self.groups.job.addresses);
        nodes.filter(|&(_, &other)| other == Some(address)).map(|(node, _)| node).collect()
    }

    pub(super) fn node_lost(&mut self, address: PeerId, error: &Error) {
        let (error, nodes) = (error.to_string(), self.nodes_at(address));
        let Groups { job, engine, present, stages, .. } = &mut self.groups;
        for node in nodes {
            if job.lose(node) && engine.is_inhabited(node) && !present.is_empty() {
                tracing::warn!(job = job.key.name.as_str(), uid = job.key.uid, error, "job lost a node");
            }
            stages.close(|group| engine.spans(group, node));
            engine.node_lost(node, &error);
        }
    }

    /// Has the ranks that wait say once that a node is silent, if it is one that they may be waiting for.
    /// Returns what the job's other nodes should hear of.
    pub(super) fn warn_of_silence(&mut self, now: Instant, silent: &[(PeerId, Error)]) -> Option<Silence> {
        let (job, engine) = (&self.groups.job, &self.groups.engine);
        let seen = silent.iter().find_map(|(peer, error)| {
            let node = self.nodes_at(*peer).into_iter().find(|&node| engine.is_inhabited(node))?;
            Some(Silence { job: job.id.0, node: node.0, text: error.to_string() })
        });
        self.warnings.tick(now, seen, job, &self.queues)
    }

    pub(super) fn note_round_trip(&mut self, address: PeerId, round_trip: Duration) {
        if !self.nodes_at(address).is_empty() {
            self.groups.engine.note_round_trip(round_trip);
        }
    }

    /// Returns whether there was anything to do.
    #[inline]
    pub(super) fn poll(&mut self, now: Instant, links: &mut impl Outbox) -> bool {
        self.set_time(now);
        self.queues.beat(now);
        let submitted = self.take_commands(BATCH, |_, _, (_, is_quiet)| !is_quiet);
        self.groups.poll_marks();
        submitted | self.advance(links) | self.groups.boards.work(&mut self.groups.requests)
    }

    /// Lets the engine work and carries out its actions. Returns whether it had any work.
    #[inline]
    pub(super) fn advance(&mut self, links: &mut impl Outbox) -> bool {
        if !self.groups.engine.has_work() {
            return false;
        }
        self.groups.engine.poll(self.groups.now);
        while let Some(action) = self.groups.engine.next_action() {
            match action {
                Action::Send { to, header, payload, urgent } => match self.groups.job.addresses[to.index()] {
                    Some(address) => links.send(address, header, payload, urgent),
                    None => self.groups.engine.node_lost(to, "its daemon has no network port"),
                },
                Action::Tell { to, notice } => {
                    if let Some(address) = self.groups.job.addresses[to.index()] {
                        links.tell(address, Message::Notice(*notice));
                    }
                }
                Action::Recall => links.recall(self.groups.job.id.0),
                Action::Progress { ticket, input_taken, output_ready } => {
                    self.groups.requests.report(ticket, input_taken, output_ready)
                }
                Action::Done { ticket, outcome } => {
                    let outcome = outcome.inspect_err(|error| self.groups.note_failure(error));
                    self.groups.requests.complete(ticket, outcome)
                }
                Action::Failed { group, from, total, error } => {
                    if let Some(record) = self.groups.record(group) {
                        record.fail(from, total, &error);
                    }
                    self.groups.stages.wake(group, None);
                }
                Action::Redirect { group, sequence } => {
                    self.groups.stages.wake(group, Some(sequence));
                    // Only as far as needed, or two daemons could keep each other awake with their quiet commands.
                    self.take_commands(SLOTS, |groups, queue, _| {
                        groups.engine.awaits(queue.caller.rank, group, sequence)
                    });
                }
                Action::Forgotten { group } => {
                    self.groups.count_direct_calls();
                    self.groups.stages.remove(group);
                }
            }
        }
        true
    }

    /// The daemon stops. Returns the daemons that have been told, and will answer.
    pub(super) fn stop(&mut self, links: &mut impl Outbox) -> Vec<PeerId> {
        let told = self.groups.engine.stop();
        self.advance(links);
        told.into_iter().filter_map(|node| self.groups.job.addresses[node.index()]).collect()
    }

    pub(super) fn tick(&mut self, now: Instant) {
        let now = self.set_time(now);
        let is_still = self.queues.count_still() >= self.groups.present.len().max(1);
        self.pulse = if is_still { (self.pulse.0, true) } else { (now, false) };
        for (&group, held) in &mut self.groups.held {
            if let Some(held) = held {
                held.read_record(group, &mut self.groups.engine);
            }
        }
        self.take_quiet_commands();
        self.groups.engine.tick(now);
        self.groups.boards.tick(now);
        self.groups.count_direct_calls();
        let Groups { engine, boards, present, stats, lane, .. } = &mut self.groups;
        let own = self.queues.open.iter().filter_map(|(queue, _)| Some((queue.caller.rank, queue.rings.activity()?)));
        stats.sample((*lane, now), present, own.collect(), || {
            let messages = engine.pending(now).into_iter().filter(|it| it.kind == Kind::Recv as i32);
            let receivers = messages.filter_map(|it| Some((GroupId(it.group), Rank(it.rank?))));
            engine.waiters().chain(boards.waiters()).chain(receivers).map(|(group, rank)| (rank, group)).collect()
        });
        // The job may go on elsewhere for days, but the memory of this node's ranks is not needed for that.
        if self.is_vacant() && !std::mem::replace(&mut self.vacated, true) {
            self.groups.job.vacate();
        }
    }

    #[inline]
    pub(super) fn cache_broadcasts(&mut self) {
        let cache = &self.groups.job.caches[self.groups.lane].0;
        self.groups
            .engine
            .cache_broadcasts(|group, sequence, signature, data| cache.put(group, sequence, signature, data));
    }

    /// Whether this lane is done with the local ranks.
    #[inline]
    fn is_vacant(&self) -> bool {
        self.groups.present.is_empty() && self.groups.requests.is_empty()
    }

    #[inline]
    pub(super) fn is_over(&self) -> bool {
        self.is_vacant() && self.groups.engine.is_deserted() && self.groups.engine.is_idle()
    }
}
