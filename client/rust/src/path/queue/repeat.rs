//! The daemon's copy of a rooted call that runs over direct links.
//!
//! A rank may leave such a call before others have come, and those may yet give it to their daemons. So each rank
//! also posts it, quietly and with an output that is thrown away. The daemons run it at once if some rank needs it. They
//! skip it once it is [settled](muster_shm::Record::settled) by a later call that all ranks have entered.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use muster_api::Result;
use muster_shm::{Staged, WHOLE, rings::Command};

use super::{
    commands::CommandQueue,
    detached::{Detached, Until},
};
use crate::{path::member::Member, staging::Buffers};

pub(crate) struct Repeat {
    command: Command,
    sides: [Staged; 2],
}

impl Repeat {
    /// Copies the input of collective number `sequence`, if there is room.
    #[inline]
    pub(crate) fn stage(
        queue: &CommandQueue,
        member: &Member,
        sequence: u64,
        buffers: &Buffers,
        timeout: Option<Duration>,
    ) -> Option<Repeat> {
        let (arena, Buffers { signature, input, output, .. }) = (&member.session.arena, buffers);
        if !queue.may_submit_quietly(input.blocks().total() + output.blocks().total()) {
            return None;
        }
        let sides = [arena.stage(input.blocks(), WHOLE).ok()?, arena.stage(output.blocks(), WHOLE).ok()?];
        sides[0].region.copy_from(input, 0..u64::MAX);
        let [input, output] = sides.each_ref().map(|side| side.descriptor);
        let command = Command::Post { group: member.id, sequence, signature: *signature, timeout, input, output };
        Some(Repeat { command, sides })
    }

    #[inline]
    pub(crate) fn post(self, queue: &CommandQueue, member: &Member) -> Result<()> {
        let until = Until::Answered(queue.submit_quietly(member.lane, &self.command)?);
        let (leases, report) = (self.sides.map(|side| side.lease), Some(member.deferred.clone()));
        queue.lanes[member.lane].has_detached_collectives.store(true, Relaxed);
        queue.detach(Detached { leases, report, ..Detached::new(until) });
        Ok(())
    }
}
