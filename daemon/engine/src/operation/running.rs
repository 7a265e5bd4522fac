//! The operations that a job has under way on one thread, and which of them runs next.

use std::{collections::VecDeque, mem, rc::Rc, time::Instant};

use muster_api::{Error, GroupId, Kind, Result, Signature};
use muster_schedule::exchange;
use muster_shm::{Span, broadcast_cache};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::{
    plan::Plan,
    state::{Identity, Operation, Spare},
};
use crate::{
    action::{Action, Handle, Receipt},
    executor::{Caller, Work, Workspace},
    fault::Deadline,
    flow::{FRAME_COST, Flow},
    request::{Request, Ticket},
};

/// How many ended operations' allocations are kept, and for how many steps each.
const MOST_SPARE: usize = 64;
const MOST_SPARE_STEPS: usize = 4096;

pub(crate) struct Operations {
    pub(crate) flow: Flow,
    pub(crate) workspace: Workspace,
    /// The steps of recent exchanges, which all groups share.
    pub(crate) exchanges: exchange::Cache,
    all: Slab<Operation>,
    runnable: VecDeque<Handle>,
    /// The callers that raise watermarks.
    streaming: FxHashMap<Ticket, (Handle, usize)>,
    /// Broadcasts that may come to wait for a late rank.
    cacheable: Vec<Handle>,
    spare: Vec<Spare>,
    serial: u64,
}

#[inline]
fn find(all: &mut Slab<Operation>, handle: Handle) -> Option<&mut Operation> {
    all.get_mut(handle.index).filter(|operation| operation.handle == handle)
}

impl Operations {
    pub(crate) fn new(flow: Flow, workspace: Workspace) -> Self {
        let (exchanges, all, runnable, streaming, cacheable, spare) = Default::default();
        Operations { flow, workspace, exchanges, all, runnable, streaming, cacheable, spare, serial: 0 }
    }

    #[inline]
    pub(crate) fn get(&self, handle: Handle) -> Option<&Operation> {
        self.all.get(handle.index).filter(|operation| operation.handle == handle)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, handle: Handle) -> Option<(&mut Operation, &mut Flow)> {
        Some((find(&mut self.all, handle)?, &mut self.flow))
    }

    #[inline]
    pub(crate) fn any_runnable(&self) -> bool {
        !self.runnable.is_empty()
    }

    #[inline]
    pub(crate) fn next_action(&mut self) -> Option<Action> {
        let action = self.flow.outbox.actions.pop_front()?;
        if let Action::Done { ticket, .. } = &action
            && !self.streaming.is_empty()
        {
            self.streaming.remove(ticket);
        }
        Some(action)
    }

    pub(crate) fn begin(&mut self, now: Instant, identity: Identity, plan: Rc<Plan>, is_direct: bool) -> Handle {
        self.serial += 1;
        let entry = self.all.vacant_entry();
        let handle = Handle { serial: self.serial, index: entry.key() };
        entry.insert(Operation::new(handle, identity, plan, now, self.spare.pop().unwrap_or_default())).is_direct =
            is_direct;
        if identity.signature.kind == Kind::Broadcast && identity.signature.bytes() <= broadcast_cache::CAPACITY {
            self.cacheable.push(handle);
        }
        handle
    }

    /// Removes an operation that is there, and has finished or has failed with `error`.
    pub(crate) fn end(&mut self, handle: Handle, error: Option<&Error>) {
        let operation = &mut self.all[handle.index];
        let (early, spare) = (operation.transfers.early, operation.end(&mut self.flow, error));
        self.all.remove(handle.index);
        if self.spare.len() < MOST_SPARE && spare.0.capacity() <= MOST_SPARE_STEPS {
            self.spare.push(spare);
        }
        if self.cacheable.last() == Some(&handle) {
            self.cacheable.pop();
        }
        // No more than this many can be served from what has been repaid.
        self.feed_starved((early / FRAME_COST) as usize);
    }

    /// Lets `change` at an operation, which then gets to run.
    #[inline]
    pub(crate) fn update<T>(
        &mut self,
        handle: Handle,
        change: impl FnOnce(&mut Operation, &mut Flow) -> T,
    ) -> Option<T> {
        let operation = find(&mut self.all, handle)?;
        if !mem::replace(&mut operation.scheduled, true) {
            self.runnable.push_back(handle);
        }
        Some(change(operation, &mut self.flow))
    }

    /// Gives an operation the request of its `caller`th local rank.
    #[inline]
    pub(crate) fn attach(&mut self, now: Instant, handle: Handle, caller: usize, request: Request) {
        if request.is_streaming() {
            self.streaming.insert(request.ticket, (handle, caller));
        }
        self.update(handle, |operation, _| {
            operation.timer.shorten(Deadline::new(now, request.timeout));
            operation.executor.add_caller(&operation.plan.program, caller, Caller::new(request));
        });
    }

    /// Has an operation throw away the output of its `caller`th local rank.
    pub(crate) fn discard(&mut self, handle: Handle, caller: usize) {
        self.update(handle, |operation, _| {
            operation.executor.add_caller(&operation.plan.program, caller, Caller::discarding());
        });
    }

    pub(crate) fn mark(&mut self, ticket: Ticket, input_ready: u64, output_taken: u64) {
        let Some(&(handle, caller)) = self.streaming.get(&ticket) else { return };
        self.update(handle, |operation, _| {
            operation.executor.mark(&operation.plan.program, caller, input_ready, output_taken);
        });
    }

    #[inline]
    pub(crate) fn handle_sent(&mut self, receipt: Receipt) {
        self.update(receipt.operation, |operation, _| operation.handle_sent(receipt.message));
    }

    /// Runs an operation within the quota. If that leaves it finished or failed, its group must end it.
    #[inline]
    pub(crate) fn run(&mut self, handle: Handle) -> Option<(GroupId, Result<()>)> {
        let operation = find(&mut self.all, handle)?;
        let outcome = operation.run(&mut self.flow, &mut self.workspace);
        if outcome.is_err() || operation.executor.is_over() {
            return Some((operation.identity.group, outcome));
        }
        if operation.executor.has_work() {
            self.update(handle, |_, _| ());
        }
        None
    }

    /// The operation whose turn it is to run, while some of the quota is left.
    #[inline]
    pub(crate) fn next_to_run(&mut self) -> Option<Handle> {
        let handle = (self.workspace.quota > 0).then(|| self.runnable.pop_front())??;
        if let Some(operation) = find(&mut self.all, handle) {
            operation.scheduled = false;
        }
        Some(handle)
    }

    /// Makes the offers and the grants that the pacer lets through.
    #[inline]
    pub(crate) fn pace(&mut self, now: Instant) {
        while let Some((handle, message)) = self.flow.pacer.next_offer() {
            if let Some((operation, flow)) = self.get_mut(handle) {
                operation.offer_turn(flow, now, message);
            }
        }
        while let Some((handle, message, room)) = self.flow.pacer.next_grant() {
            if let Some((operation, flow)) = self.get_mut(handle) {
                operation.grant_turn(flow, now, message, room);
            }
        }
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        for (_, operation) in &mut self.all {
            operation.renew_deadline(now);
            operation.skip_silent_receivers(&mut self.flow.pacer);
        }
        // Another of the job's engines may have repaid some of the early budget.
        self.feed_starved(usize::MAX);
    }

    /// Lets the `most` operations that have waited longest for the early budget try again.
    #[inline]
    fn feed_starved(&mut self, mut most: usize) {
        while most > 0
            && let Some(handle) = self.flow.early.starved.pop_front()
        {
            let fed = self.update(handle, |operation, _| {
                operation.transfers.starved = false;
                operation.executor.wake_receives(&operation.plan.program);
            });
            most -= usize::from(fed.is_some());
        }
    }

    pub(crate) fn cache_broadcasts(
        &mut self,
        mut put: impl FnMut(GroupId, u64, &Signature, &mut dyn Iterator<Item = Span<'_>>),
    ) {
        self.cacheable.retain(|&handle| {
            let Some(Operation { identity, plan, executor, .. }) = find(&mut self.all, handle) else { return false };
            let mut late = plan.program.shares.iter().zip(executor.callers()).filter(|(_, caller)| caller.is_none());
            let Some(&[write]) = late.find(|(share, _)| !share.writes.is_empty()).map(|(share, _)| &share.writes[..])
            else {
                return false;
            };
            let Work::Write { value, .. } = plan.program.steps[write as usize].work else { return false };
            let stream = executor.stream(value);
            let whole = stream.next == stream.slabs;
            if whole && stream.length == identity.signature.bytes() {
                let mut pieces = (0..stream.slabs).map(|slab| executor.span(&plan.program, value, slab));
                put(identity.group, identity.key.sequence, &identity.signature, &mut pieces);
            }
            !whole
        });
    }
}
