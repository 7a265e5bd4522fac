//! The commands that form, open, shrink and free groups, vote in them, and leave the job.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use muster_api::{Blocks, Decision, Extent, GroupId, Membership, Result, Vote};
use muster_shm::{Record, WHOLE, rings::Command};

use super::commands::CommandQueue;
use crate::{path::member::Member, wait::Idle};

pub(crate) fn form(queue: &CommandQueue, formed: &Membership) -> Result<()> {
    queue.reap();
    let mut list = queue.session.arena.store(formed.members.iter().map(|rank| rank.0))?;
    let (lane, command) = (queue.lane(formed.id), Command::Form { group: formed.id, members: list.descriptor });
    if !queue.may_detach(0) {
        return queue.ask_lane(lane, &command, &mut list.lease, &mut None).map(drop);
    }
    queue.tell(lane, &command, list.lease, None).map(|()| queue.wake(lane))
}

/// The group's record. The first time, the daemon is asked where it lies.
#[inline]
pub(crate) fn record<'a>(queue: &CommandQueue, member: &'a Member) -> Result<&'a Record> {
    if let Some(record) = member.record.get() {
        return Ok(record);
    }
    let index = queue.ask(member.id, &Command::Open { group: member.id })?.count as u32;
    let record = queue.neighbours.record(&queue.socket, member.id, index, queue.session.local_ranks)?;
    Ok(member.record.get_or_init(|| record))
}

/// Has the daemon pass on a failure that this rank has marked in the record.
#[cold]
pub(crate) fn report_failure(queue: &CommandQueue, member: &Member) {
    let lane = queue.lane(member.id);
    // The daemon also looks by itself, at each tick.
    let _ = queue.tell(lane, &Command::Failed { group: member.id }, None, None);
    queue.wake(lane);
}

/// Returns `None` if `idle` ended the wait.
pub(crate) fn survivors(queue: &CommandQueue, member: &Member, mut idle: Idle) -> Result<Option<Vec<u32>>> {
    let flags = Blocks::single(Extent { offset: 0, len: member.position.size.into() });
    let mut flags = queue.session.arena.stage(&flags, WHOLE)?;
    let sequence = member.record.get().map_or(0, |record| record.next(member.place));
    let command = Command::Shrink { group: member.id, sequence, flags: flags.descriptor };
    let answer = queue.ask_lane(queue.lane(member.id), &command, &mut flags.lease, &mut idle)?;
    Ok(answer.map(|_| Membership::survivors(&flags.region.span(0, 0..u64::MAX).to_vec())))
}

/// Takes part in the group's next agreement. Returns `None` if `idle` ended the wait, and the vote then stands.
pub(crate) fn vote(
    queue: &CommandQueue,
    member: &Member,
    vote: Vote,
    timeout: Option<Duration>,
    mut idle: Idle,
) -> Result<Option<Decision>> {
    let votes = Blocks::single(Extent { offset: 0, len: Vote::SIZE * u64::from(member.position.size) });
    let mut votes = queue.session.arena.stage(&votes, WHOLE)?;
    let command = Command::Vote { group: member.id, vote, timeout, votes: votes.descriptor };
    let answer = queue.ask_lane(queue.lane(member.id), &command, &mut votes.lease, &mut idle)?;
    Ok(answer.map(|answer| Decision::from_bytes(answer.count, &votes.region.span(0, 0..u64::MAX).to_vec())))
}

/// If the rank has not waited for some collective, waits until the other nodes have compared it with their own calls.
fn flush(queue: &CommandQueue, lane: usize, group: Option<GroupId>) -> Result<()> {
    if queue.lanes[lane].has_detached_collectives.load(Relaxed) {
        queue.ask_lane(lane, &Command::Flush { group }, &mut None, &mut None)?;
    }
    Ok(())
}

pub(crate) fn free(queue: &CommandQueue, member: &Member, waits: bool) -> Result<()> {
    let (lane, command) = (queue.lane(member.id), Command::Free { group: member.id });
    let last = member.record.get().and_then(|record| record.signature(member.place));
    if last.is_some_and(|last| !last.kind.waits_for_all()) {
        flush(queue, lane, Some(member.id))?;
    }
    if !waits {
        return queue.tell(lane, &command, None, Some(member.deferred.clone())).map(|()| queue.wake(lane));
    }
    let answer = queue.ask(member.id, &command);
    queue.reap_all();
    member.deferred.take().and(answer.map(drop))
}

/// The error is any mismatch, but for those of the groups in `known`.
pub(crate) fn leave(queue: &CommandQueue, known: &[GroupId], crashed: bool) -> Result<()> {
    let lanes = 0..queue.lanes.len();
    lanes.clone().try_for_each(|lane| flush(queue, lane, None))?;
    // The answer to a `Leave` covers only the groups that the rank still holds.
    known.iter().try_for_each(|&group| queue.tell(queue.lane(group), &Command::Free { group }, None, None))?;
    let leave = |lane| queue.ask_lane(lane, &Command::Leave { crashed }, &mut None, &mut None).map(drop);
    let answers: Vec<_> = lanes.map(leave).collect();
    queue.reap_all();
    queue.hang_up_if_idle();
    answers.into_iter().collect()
}
