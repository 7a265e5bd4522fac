//! The daemon's copy of a short call that runs over direct links.
//!
//! A rank may leave such a call before others have come, and those may yet give it to their daemons. So each rank
//! also posts it, quietly and with an output of its own. The daemons run it at once if some rank needs it. They skip it
//! once it is [settled](muster_shm::Record::settled).

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use muster_api::Result;
use muster_shm::{EventCount, Region, Staged, WHOLE, rings::Command};

use super::{
    commands::CommandQueue,
    detached::{Detached, Until},
    heartbeat::HeartbeatMonitor,
};
use crate::{
    path::member::{Deferred, Member},
    staging::Buffers,
};

/// So many bytes of a call weigh as much as the call itself.
const BYTES_PER_WEIGHT: u64 = 4 << 10;

/// A copy that is ready to be posted.
pub(crate) struct Repeat<'a> {
    command: Command,
    sides: [Staged; 2],
    /// The caller's input, until it has been copied. The peers need not wait for that.
    uncopied: Option<&'a Region>,
    /// What it costs to keep, which is the same on all ranks. The shortest call weighs 1.
    pub(crate) weight: u64,
}

/// A copy on the ring. Dropping it detaches it.
pub(crate) struct Posted {
    queue: Arc<CommandQueue>,
    lane: usize,
    slot: u32,
    position: u32,
    sides: [Staged; 2],
    /// Where its failure goes, once it is detached.
    pub(crate) report: Option<Arc<Deferred>>,
}

impl<'a> Repeat<'a> {
    /// Finds room for collective number `sequence`, if there is any.
    #[inline]
    pub(crate) fn stage(
        queue: &CommandQueue,
        member: &Member,
        sequence: u64,
        buffers: &'a Buffers,
        timeout: Option<Duration>,
    ) -> Option<Self> {
        let (arena, Buffers { signature, input, output, .. }) = (&member.session.arena, buffers);
        if !queue.may_submit_quietly(input.blocks().total() + output.blocks().total()) {
            return None;
        }
        let sides = [arena.stage(input.blocks(), WHOLE).ok()?, arena.stage(output.blocks(), WHOLE).ok()?];
        let uncopied = Some(input);
        let [input, output] = sides.each_ref().map(|side| side.descriptor);
        let command = Command::Post { group: member.id, sequence, signature: *signature, timeout, input, output };
        let weight = 1 + signature.bytes() * u64::from(member.position.size - 1) / BYTES_PER_WEIGHT;
        Some(Repeat { command, sides, uncopied, weight })
    }

    /// The input as it is now, whatever then becomes of the caller's.
    #[inline]
    pub(crate) fn copy_input(&mut self) -> &Region {
        if let Some(input) = self.uncopied.take() {
            self.sides[0].region.copy_from(input, 0..u64::MAX);
        }
        &self.sides[0].region
    }

    #[inline]
    pub(crate) fn post(mut self, queue: &Arc<CommandQueue>, member: &Member) -> Result<Posted> {
        self.copy_input();
        let (lane, report) = (member.lane, Some(member.deferred.clone()));
        let (slot, position) = queue.submit_quietly(lane, &self.command, self.weight)?;
        queue.lanes[lane].has_detached_collectives.store(true, Relaxed);
        Ok(Posted { queue: queue.clone(), lane, slot, position, sides: self.sides, report })
    }
}

impl Posted {
    #[inline]
    pub(crate) fn input(&self) -> &Region {
        &self.sides[0].region
    }

    /// Has the daemon run it now.
    pub(crate) fn reveal(&self) {
        self.queue.reveal(self.lane, self.position);
    }

    /// Its output, once the daemon has run it.
    #[inline]
    pub(crate) fn outcome(&self) -> Option<Result<&Region>> {
        let outcome = self.queue.rings.outcome(self.slot).map(|outcome| outcome.map(|_| &self.sides[1].region));
        self.queue.session.check_daemon().err().map(Err).or(outcome)
    }

    /// Notified when there is an outcome.
    pub(crate) fn event(&self) -> &EventCount {
        self.queue.rings.event()
    }

    /// As [`CommandQueue::watch`].
    pub(crate) fn watch(&self, heartbeat: &mut HeartbeatMonitor, waited: Duration) -> Result<()> {
        self.queue.watch(self.lane, heartbeat, waited)
    }
}

impl Drop for Posted {
    #[inline]
    fn drop(&mut self) {
        let (leases, report) = (self.sides.each_mut().map(|side| side.lease.take()), self.report.take());
        self.queue.detach(Detached { leases, report, ..Detached::new(Until::Answered(self.slot)) });
    }
}
