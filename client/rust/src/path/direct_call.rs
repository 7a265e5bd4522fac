//! A blocking call over direct links, as the rest of the client and the daemon see it.

use std::{sync::Arc, time::Duration};

use muster_api::{Error, Result};
use muster_shm::{EventCount, Record, WHOLE, rings::Command, stage::KINDS};

use super::{
    direct::{Call, Operation, Outcome, Supplier},
    direct_entry::{Daemon, Entry, enter},
    member::{Local, Member},
    queue::{commands::CommandQueue, groups, heartbeat::HeartbeatMonitor, repeat::Repeat},
};
use crate::{
    errors::interrupted,
    staging::Buffers,
    wait::{Idle, Poll, Work, finish},
};

/// Returns whether the call has run. If not, its input is as it was, and it goes to the daemon.
#[inline]
pub(super) fn run(
    queue: &Arc<CommandQueue>,
    member: &Member,
    local: &mut Local,
    buffers: &Buffers,
    timeout: Option<Duration>,
    idle: &mut Idle,
) -> Result<bool> {
    let waits_for_all = KINDS.contains(&buffers.signature.kind);
    if !waits_for_all && !member.is_short(&buffers.signature) {
        return Ok(false);
    }
    let Some(Entry { endpoint, plan, route, record, sequence, signature, finished }) =
        enter(queue, member, local, buffers)
    else {
        return Ok(false);
    };
    let needs_copy = buffers.needs_copy_for_direct_links(member.position, plan.stage.is_some());
    let (mut copy, mut repeat) = (None, None);
    if !waits_for_all {
        let Some(staged) = Repeat::stage(queue, member, sequence, buffers, timeout) else { return Ok(false) };
        repeat = Some(staged);
    } else if needs_copy {
        let Ok(staged) = member.session.arena.stage(buffers.input.blocks(), WHOLE) else { return Ok(false) };
        copy.insert(staged).region.copy_from(&buffers.input, 0..u64::MAX);
    }
    // A call that has a copy may be redirected after it has written some of its output.
    let weight = repeat.as_ref().map(|repeat| repeat.weight);
    let copied = match &mut repeat {
        Some(repeat) if buffers.in_place && signature.kind.reduces() || needs_copy => Some(repeat.copy_input()),
        _ => copy.as_ref().map(|copy| &copy.region),
    };
    let (input, output) = (copied.unwrap_or(&buffers.input), &buffers.output);
    let digest = record.digest(member.place);
    let operation = Operation { sequence, digest, signature, input, output, finished, weight };
    let is_crowded_out = endpoint.is_crowded_out();
    let call = Call::enter(endpoint, plan, route, operation, buffers.in_place && copied.is_none());
    let watch = Command::Watch { group: member.id, sequence, signature, timeout };
    let heartbeat = HeartbeatMonitor::new(timeout);
    let mut waiter = Waiter { queue, member, record, call, sequence, is_crowded_out, watch, progress: None, heartbeat };

    let fail = |error: &Error| groups::fail(queue, member, sequence, error);
    let outcome = finish(&mut waiter, idle, |_| fail(&interrupted())).inspect_err(fail)?.ok_or_else(interrupted)?;
    if outcome == Outcome::Redirected {
        if let Some(copied) = copied {
            buffers.input.copy_from(copied, 0..u64::MAX);
        }
        return Ok(false);
    }
    let is_watched = waiter.progress.is_some();
    if let Some(repeat) = repeat {
        let posted = repeat.post(queue, member).inspect_err(fail)?;
        if endpoint.stage.signals().missed_redirect(sequence) {
            posted.reveal();
        }
    }
    record.settle(member.place, endpoint.settled(finished));
    record.advance(member.place, sequence, &buffers.signature);
    if is_watched {
        tell(queue, member, &Command::Unwatch { group: member.id, next: sequence + 1 });
    }
    local.direct.count_call();
    Ok(true)
}

fn tell(queue: &CommandQueue, member: &Member, command: &Command) {
    // If the daemon has gone, the next look shows it.
    let _ = queue.tell(member.lane, command, None, None);
}

struct Waiter<'a> {
    queue: &'a CommandQueue,
    member: &'a Member,
    record: &'a Record,
    call: Call<'a>,
    sequence: u64,
    is_crowded_out: bool,
    /// Has the daemon watch the call: keep its deadline, show it in the status, and look for dead nodes and mismatches.
    watch: Command,
    /// How far the node had come at the last look, once the daemon has been told of the call.
    progress: Option<u64>,
    heartbeat: HeartbeatMonitor,
}

impl Work for Waiter<'_> {
    type Output = Outcome;

    fn is_among_ranks(&self) -> bool {
        !self.is_crowded_out
    }

    #[inline]
    fn poll(&mut self) -> Result<Poll<Outcome>> {
        let mut polled = self.call.poll();
        if self.call.is_interrupted() && !matches!(polled, Ok(Poll::Done(Outcome::Finished)) | Err(_)) {
            let mended =
                self.call.mend(|layout, node, fetch| Daemon(self.queue, self.member).link(layout, node, fetch));
            // A rank that only sends never waits, so its redirected calls are its only chance to get the link back.
            if !matches!(polled, Ok(Poll::Done(_))) {
                polled = mended.and_then(|moved| if moved { Ok(Poll::Moved) } else { polled });
            }
        }
        if matches!(polled, Ok(Poll::Stalled)) && self.progress.is_none() && self.call.has_lost_a_node() {
            // The daemon fails the call if it needs that node.
            self.progress = Some(self.call.progress());
            tell(self.queue, self.member, &self.watch);
        }
        // A failure that is marked already explains a broken link better than the link can.
        if !matches!(polled, Ok(Poll::Done(Outcome::Finished))) {
            self.record.check(self.sequence)?;
        }
        polled
    }

    fn arm(&self) -> u32 {
        self.call.arm()
    }

    fn sleep(&self, armed: u32, limit: Duration) {
        self.call.sleep(armed, limit);
    }

    fn event(&self) -> &EventCount {
        self.record.event()
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        let progress = self.call.progress();
        if self.progress.replace(progress).is_some_and(|last| last != progress) {
            tell(self.queue, self.member, &Command::Unwatch { group: self.member.id, next: self.sequence });
        }
        tell(self.queue, self.member, &self.watch);
        self.queue.reap();
        self.queue.watch(self.member.lane, &mut self.heartbeat, waited)
    }
}
