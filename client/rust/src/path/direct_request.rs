//! A short non-blocking call over direct links, as the rest of the client and the daemon see it.
//!
//! Its result comes from the links or from [the daemon's copy](super::queue::repeat), whichever has it first. So the
//! daemon is left all that is not quick: long waits, deadlines, mismatches and failures.

use std::{sync::Arc, time::Duration};

use muster_api::{Received, Result, Signature};
use muster_shm::{EventCount, Record, Region};
use parking_lot::Mutex;

use super::{
    direct::{Operation, Supplier},
    direct_entry::{Daemon, Entry, enter},
    member::{Local, Member},
    queue::{
        commands::CommandQueue,
        groups,
        heartbeat::HeartbeatMonitor,
        repeat::{Posted, Repeat},
    },
    unfinished,
};
use crate::{
    staging::Buffers,
    wait::{Poll, Work},
};

pub(crate) struct Request {
    copy: Posted,
    output: Region,
    /// Absent once only the daemon can finish it.
    local: Option<Arc<Mutex<Local>>>,
    record: Record,
    sequence: u64,
    signature: Signature,
    is_crowded_out: bool,
    heartbeat: HeartbeatMonitor,
    _unfinished: unfinished::Mark,
}

#[allow(clippy::large_enum_variant)] // Boxing would allocate for each operation.
pub(super) enum Started {
    /// The call goes to the daemon.
    No,
    /// The rank needs no result.
    Finished,
    InFlight(Request),
}

#[inline]
pub(super) fn start(
    queue: &Arc<CommandQueue>,
    member: &Member,
    buffers: &Buffers,
    timeout: Option<Duration>,
) -> Result<Started> {
    // An output in the arena gets its result even if the request is dropped, which takes the daemon.
    if !member.is_short(&buffers.signature) || member.session.arena.holds(buffers.output.blocks()) {
        return Ok(Started::No);
    }
    let mut local = member.order.lock();
    let Some(Entry { endpoint, plan, route, record, sequence, signature, finished }) =
        enter(queue, member, &mut local, buffers)
    else {
        return Ok(Started::No);
    };
    let may_post = plan.may_be_posted() && endpoint.may_post(finished);
    let Some(mut repeat) = may_post.then(|| Repeat::stage(queue, member, sequence, buffers, timeout)).flatten() else {
        return Ok(Started::No);
    };
    let (digest, weight, output) = (record.digest(member.place), Some(repeat.weight), &buffers.output);
    let input = if buffers.in_place { repeat.copy_input() } else { &buffers.input };
    let operation = Operation { sequence, digest, signature, input, output, finished, weight };
    let daemon = Daemon(queue, member);
    let is_sent = endpoint.post((plan, route), &operation, |layout, node, fetch| daemon.link(layout, node, fetch));
    let copy = repeat.post(queue, member).inspect_err(|error| groups::fail(queue, member, sequence, error))?;
    if !is_sent || endpoint.stage.signals().missed_redirect(sequence) {
        copy.reveal();
    }
    record.settle(member.place, endpoint.settled(finished));
    record.advance(member.place, sequence, &buffers.signature);
    if output.blocks().count() == 0 {
        if is_sent {
            local.direct.count_call();
        }
        return Ok(Started::Finished);
    }
    Ok(Started::InFlight(Request {
        copy,
        output: output.clone(),
        local: Some(member.order.clone()),
        record: record.clone(),
        sequence,
        signature,
        is_crowded_out: endpoint.is_crowded_out(),
        heartbeat: HeartbeatMonitor::new(timeout),
        _unfinished: local.unfinished.mark(sequence),
    }))
}

impl Request {
    /// Gives nothing if the links may never bring the result.
    #[inline]
    fn poll_links(&self) -> Option<Poll<()>> {
        // Another thread may hold them for as long as its blocking call takes.
        let mut local = self.local.as_ref()?.try_lock()?;
        let (endpoint, plan, route) = local.direct.find(&self.signature)?;
        if self.record.fails(self.sequence) || endpoint.stage.signals().is_closed() {
            return None;
        }
        let polled = endpoint.collect((plan, route), self.sequence, [self.copy.input(), &self.output])?;
        if matches!(polled, Poll::Done(())) {
            local.direct.count_call();
        }
        Some(polled)
    }
}

impl Work for Request {
    type Output = Received;

    fn is_among_ranks(&self) -> bool {
        self.local.is_some() && !self.is_crowded_out
    }

    #[inline]
    fn poll(&mut self) -> Result<Poll<Received>> {
        // Once the caller has an outcome, the copy's is no news.
        let report = self.copy.report.take();
        match self.copy.outcome() {
            Some(output) => self.output.copy_from(output?, 0..u64::MAX),
            None => match self.poll_links() {
                Some(Poll::Done(())) => {}
                polled => {
                    self.copy.report = report;
                    if polled.is_none() && self.local.take().is_some() {
                        self.copy.reveal();
                    }
                    return Ok(if matches!(polled, Some(Poll::Moved)) { Poll::Moved } else { Poll::Stalled });
                }
            },
        }
        Ok(Poll::Done(Received::default()))
    }

    fn event(&self) -> &EventCount {
        self.copy.event()
    }

    /// The links would not wake it.
    fn arm(&self) -> u32 {
        self.copy.reveal();
        self.event().arm()
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        self.copy.watch(&mut self.heartbeat, waited)
    }
}
