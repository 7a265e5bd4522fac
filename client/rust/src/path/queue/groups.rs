//! The commands that form, open, shrink and free groups, vote in them, and leave the job.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use muster_api::{Blocks, Decision, Error, Extent, GroupId, Membership, Result, Vote};
use muster_shm::{Descriptor, Record, WHOLE, rings::Command};

use super::commands::CommandQueue;
use crate::{path::member::Member, wait::Idle};

pub(crate) fn form(queue: &CommandQueue, formed: &Membership) -> Result<()> {
    queue.reap();
    let mut list = queue.session.arena.store(formed.members.iter().map(|rank| rank.0))?;
    let (lane, command) = (queue.session.lane(formed.id), Command::Form { group: formed.id, members: list.descriptor });
    if !queue.may_detach(0) {
        return queue.ask_with(lane, &command, &mut list.lease, &mut None).map(drop);
    }
    queue.tell(lane, &command, list.lease, None)
}

/// The group's record. The first time, the daemon is asked where it lies.
#[inline]
pub(crate) fn record<'a>(queue: &CommandQueue, member: &'a Member) -> Result<&'a Record> {
    if let Some(record) = member.record.get() {
        return Ok(record);
    }
    let index = queue.ask(member.lane, &Command::Open { group: member.id })?.count as u32;
    let record = queue.neighbours.record(&queue.socket, member.id, index, queue.session.local_ranks)?;
    Ok(member.record.get_or_init(|| record))
}

/// Fails collective `sequence`, which this rank was running by itself, and has the daemon pass that on.
#[cold]
pub(crate) fn fail(queue: &CommandQueue, member: &Member, sequence: u64, error: &Error) {
    if let Some(record) = member.record.get() {
        record.fail_as(member.place, sequence, error);
    }
    // The daemon also looks by itself, at each tick.
    let _ = queue.tell(member.lane, &Command::Failed { group: member.id, sequence }, None, None);
}

/// Gives a command that is answered with a count, and with `each` bytes for every member in a block that it names.
fn ask_about_members(
    queue: &CommandQueue,
    member: &Member,
    each: u64,
    command: impl FnOnce(Descriptor) -> Command,
    idle: &mut Idle,
) -> Result<(u64, Vec<u8>)> {
    let block = Blocks::single(Extent { offset: 0, len: each * u64::from(member.position.size) });
    let mut staged = queue.session.arena.stage(&block, WHOLE)?;
    let answer = queue.ask_with(member.lane, &command(staged.descriptor), &mut staged.lease, idle)?;
    Ok((answer.count, staged.region.span(0, 0..u64::MAX).to_vec()))
}

pub(crate) fn survivors(queue: &CommandQueue, member: &Member, idle: &mut Idle) -> Result<Vec<u32>> {
    let sequence = member.record.get().map_or(0, |record| record.next(member.place));
    let command = |flags| Command::Shrink { group: member.id, sequence, flags };
    ask_about_members(queue, member, 1, command, idle).map(|(_, flags)| Membership::survivors(&flags))
}

/// Takes part in the group's next agreement. If `idle` ends the wait, the vote stands.
pub(crate) fn vote(
    queue: &CommandQueue,
    member: &Member,
    vote: Vote,
    timeout: Option<Duration>,
    idle: &mut Idle,
) -> Result<Decision> {
    let command = |votes| Command::Vote { group: member.id, vote, timeout, votes };
    let (number, votes) = ask_about_members(queue, member, Vote::SIZE, command, idle)?;
    Ok(Decision::from_bytes(number, &votes))
}

/// If the rank has not waited for some collective, waits until the other nodes have compared it with their own calls.
fn flush(queue: &CommandQueue, lane: usize, group: Option<GroupId>) -> Result<()> {
    if queue.lanes[lane].has_detached_collectives.load(Relaxed) {
        queue.ask(lane, &Command::Flush { group })?;
    }
    Ok(())
}

pub(crate) fn free(queue: &CommandQueue, member: &Member, waits: bool) -> Result<()> {
    let (lane, command) = (member.lane, Command::Free { group: member.id });
    let last = member.record.get().and_then(|record| record.signature(member.place));
    if last.is_some_and(|last| !last.kind.waits_for_all()) {
        flush(queue, lane, Some(member.id))?;
    }
    if !waits {
        return queue.tell(lane, &command, None, Some(member.deferred.clone()));
    }
    let answer = queue.ask(lane, &command);
    queue.reap_all();
    member.deferred.take().and(answer.map(drop))
}

/// The error is any mismatch, but for those of the groups in `known`.
pub(crate) fn leave(queue: &CommandQueue, known: &[GroupId], crashed: bool) -> Result<()> {
    let lanes = 0..queue.lanes.len();
    lanes.clone().try_for_each(|lane| flush(queue, lane, None))?;
    // The answer to a `Leave` covers only the groups that the rank still holds.
    for &group in known {
        queue.tell(queue.session.lane(group), &Command::Free { group }, None, None)?;
    }
    let answers: Vec<_> = lanes.map(|lane| queue.ask(lane, &Command::Leave { crashed }).map(drop)).collect();
    queue.reap_all();
    queue.hang_up_if_idle();
    answers.into_iter().collect()
}
