//! A blocking call over direct links, as the rest of the client and the daemon see it.

use std::{mem, os::fd::OwnedFd, sync::Arc, time::Duration};

use muster_api::{
    Error, Node, Result,
    v1::{self, shm_request::Request},
};
use muster_shm::{EventCount, Record, WHOLE, rings::Command, stage::Stage};
use muster_wire::Keys;

use super::{
    direct::{Call, Delivery, Endpoint, Fetch, Layout, Operation, Outcome, Supplier},
    member::{Local, Member},
    queue::{commands::CommandQueue, groups, heartbeat::HeartbeatMonitor, repeat::Repeat},
};
use crate::{
    errors::interrupted,
    staging::Buffers,
    wait::{Idle, Poll, Work, finish},
};

struct Daemon<'a>(&'a CommandQueue, &'a Member);

impl Supplier for Daemon<'_> {
    fn endpoint(&self) -> Result<Endpoint> {
        let Daemon(queue, member) = *self;
        let (session, members) = (&member.session, member.membership.lock().members.clone());
        let placement = session.table.place(members.iter().map(|rank| Node(session.nodes[rank.index()])));
        let here = placement.node_of(member.position.rank);
        let (fds, _) = queue.socket.exchange(Request::Stage(v1::FetchStage { group: member.id.0 }), &[])?;
        let [stage, doorbell] =
            <[OwnedFd; 2]>::try_from(fds).map_err(|_| Error::system("receive a stage", "too many files are open"))?;
        let stage = Stage::open(&stage, placement.ranks_of(here).len() as u32)?;
        Ok(Endpoint::new(Layout { placement, here, table: session.table.clone() }, stage, member.place, doorbell))
    }

    fn is_alive(&self) -> bool {
        !self.0.socket.is_closed()
    }

    fn link(&self, layout: &Layout, node: Node, Fetch { subflow, held }: Fetch<'_>) -> Result<Option<Delivery>> {
        let Daemon(queue, member) = *self;
        let first = member.membership.lock().members[layout.placement.ranks_of(node)[0].index()];
        let (node, (holds, broke_off)) = (member.session.nodes[first.index()], held.unzip());
        let request =
            v1::FetchLink { group: member.id.0, node, holds, broke_off: broke_off.unwrap_or_default().into(), subflow };
        let (fds, v1::ShmReply { secrets, link, .. }) = queue.socket.exchange(Request::Link(request), &[])?;
        let keys = (!secrets.is_empty()).then(|| bytemuck::try_pod_read_unaligned(&secrets)).transpose();
        let keys = keys.map_err(|cause| Error::system("read a link's keys", cause))?;
        Ok(link.map(|state| Delivery { state, fds, keys: keys.map(|[send, receive]: [_; 2]| Keys { send, receive }) }))
    }
}

/// Returns whether the call has run. If not, its input is as it was, and it goes to the daemon.
#[inline]
pub(super) fn run(
    queue: &CommandQueue,
    member: &Member,
    Local { direct, has_taken_from_cache, rooted_requests, posted_ahead, .. }: &mut Local,
    buffers: &Buffers,
    timeout: Option<Duration>,
    idle: &mut Idle,
) -> Result<bool> {
    let signature = member.session.forced.apply(buffers.signature);
    let bytes = || buffers.input.blocks().total().max(buffers.output.blocks().total());
    let Some((endpoint, plan, route)) =
        direct.prepare(&signature, (member.position.size, bytes), &Daemon(queue, member))
    else {
        return Ok(false);
    };
    let Ok(record) = groups::record(queue, member) else { return Ok(false) };
    let sequence = record.next(member.place);
    let signals = endpoint.stage.signals();
    if record.fails(sequence) || signals.is_redirected(sequence) || signals.is_closed() {
        return Ok(false);
    }
    // A rank that is still to call an earlier operation would lay its input out differently, over this one's.
    if posted_ahead.is_some_and(|posted| (0..endpoint.stage.members()).any(|place| record.next(place) <= posted)) {
        return Ok(false);
    }
    *posted_ahead = None;
    if mem::take(has_taken_from_cache) {
        queue.wake(member.lane);
    }
    let (mut copy, mut repeat) = (None, None);
    if signature.kind.has_root() {
        let Some(staged) = Repeat::stage(queue, member, sequence, buffers, timeout) else { return Ok(false) };
        repeat = Some(staged);
    } else if Arc::strong_count(rooted_requests) > 1 {
        // To finish here would tell the other ranks that this one has the results of all its short rooted calls.
        return Ok(false);
    }
    if buffers.needs_copy_for_direct_links(member.position, plan.stage.is_some()) {
        let Ok(staged) = member.session.arena.stage(buffers.input.blocks(), WHOLE) else { return Ok(false) };
        copy.insert(staged).region.copy_from(&buffers.input, 0..u64::MAX);
    }
    let input = copy.as_ref().map_or(&buffers.input, |copy| &copy.region);
    let operation =
        Operation { sequence, digest: record.digest(member.place), signature, input, output: &buffers.output };
    let call = Call::enter(endpoint, plan, route, operation, buffers.in_place && copy.is_none());
    let watch = Command::Watch { group: member.id, sequence, signature, timeout };
    let heartbeat = HeartbeatMonitor::new(timeout);
    let mut waiter = Waiter { queue, member, record, call, sequence, watch, progress: None, heartbeat };

    let fail = |error: &Error| groups::fail(queue, member, sequence, error);
    let outcome = finish(&mut waiter, idle, |_| fail(&interrupted())).inspect_err(fail)?.ok_or_else(interrupted)?;
    if outcome == Outcome::Redirected {
        if let Some(copy) = &copy {
            buffers.input.copy_from(&copy.region, 0..u64::MAX);
        }
        return Ok(false);
    }
    if let Some(repeat) = repeat {
        repeat.post(queue, member).inspect_err(fail)?;
        if waiter.call.missed_redirect() {
            queue.reveal(member.lane);
        }
    } else {
        record.settle(member.place, sequence);
    }
    record.advance(member.place, sequence, &buffers.signature);
    if waiter.progress.is_some() {
        waiter.tell(&Command::Unwatch { group: member.id, next: sequence + 1 });
    }
    direct.count_call();
    Ok(true)
}

struct Waiter<'a> {
    queue: &'a CommandQueue,
    member: &'a Member,
    record: &'a Record,
    call: Call<'a>,
    sequence: u64,
    /// Has the daemon watch the call: keep its deadline, show it in the status, and look for dead nodes and mismatches.
    watch: Command,
    /// How far the node had come at the last look, once the daemon has been told of the call.
    progress: Option<u64>,
    heartbeat: HeartbeatMonitor,
}

impl Waiter<'_> {
    fn tell(&self, command: &Command) {
        // If the daemon has gone, the next look shows it.
        let _ = self.queue.tell(self.member.lane, command, None, None);
    }
}

impl Work for Waiter<'_> {
    type Output = Outcome;

    fn is_among_ranks(&self) -> bool {
        !self.call.is_crowded_out()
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
            self.tell(&self.watch);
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
            self.tell(&Command::Unwatch { group: self.member.id, next: self.sequence });
        }
        self.tell(&self.watch);
        self.queue.reap();
        self.queue.watch(self.member.lane, &mut self.heartbeat, waited)
    }
}
