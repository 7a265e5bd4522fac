//! The engine's state, and the life of an operation in it.

use std::{
    collections::VecDeque,
    mem,
    rc::Rc,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use muster_api::{Error, GroupId, Kind, Node, Rank, Result, Signature};
use muster_schedule::{Table, exchange};
use muster_shm::{Span, Spread, shelf};
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::{
    Action, Pool, Receipt, Ticket,
    fault::shrink::{Agreement, Agreements},
    flow::credit::{FRAME_COST, Flow},
    group::{
        arrivals::Arrival,
        state::{Group, Presence},
    },
    operation::{
        plan::Work,
        state::{Handle, Identity, Operation, Spare},
    },
};

/// The bytes copied or combined in one poll: some tens of microseconds, after which links are served.
const QUOTA: u64 = 512 << 10;
/// How many ended operations' allocations are kept.
const MOST_SPARE: usize = 64;
/// How many groups are known by name after their end, which covers what was still on its way.
const MOST_BURIED: usize = 256;

/// What an engine is made from.
pub struct Setup {
    /// The job, which is also the id of its world.
    pub job: GroupId,
    /// This node.
    pub here: Node,
    /// The node of each rank. Nodes are numbered from 0 without gaps, and some rank is here.
    pub nodes: Vec<Node>,
    /// The bytes that may still wait for this node's late ranks, shared by the job's engines here.
    pub early_budget: Arc<AtomicU64>,
    /// This engine's share of the whole budget, which sets its credit. The same on every node.
    pub early_share: u64,
    /// Where scratch memory comes from.
    pub pool: Rc<Pool>,
    /// Threads for large combines.
    pub spread: Option<Rc<Spread>>,
}

/// One job on one progress thread of one node. Ranks in its methods are numbered in the job.
pub struct Engine {
    pub(crate) flow: Flow,
    pub(crate) table: Arc<Table>,
    pub(crate) exchanges: exchange::Cache,
    pub(crate) node_of: Vec<Node>,
    pub(crate) presence: Vec<Presence>,
    /// Why each node was lost, if it was.
    pub(crate) lost: Vec<Option<String>>,
    pub(crate) any_lost: bool,
    pub(crate) groups: FxHashMap<GroupId, Group>,
    /// What has arrived for groups that no rank here has formed yet.
    pub(crate) unformed: FxHashMap<GroupId, Vec<Arrival>>,
    /// Groups that have ended.
    pub(crate) closed_groups: VecDeque<GroupId>,
    pub(crate) operations: Slab<Operation>,
    /// The callers that raise watermarks.
    pub(crate) streaming: FxHashMap<Ticket, (Handle, usize)>,
    pub(crate) next_probe: Option<Instant>,
    pub(crate) agreements: Agreements,
    /// Whether something has happened that an agreement may be waiting for.
    pub(crate) agreements_due: bool,
    runnable: VecDeque<Handle>,
    /// Broadcasts that may come to wait for a late rank.
    shelvable: Vec<Handle>,
    spare: Vec<Spare>,
    serial: u64,
}

impl Engine {
    /// An engine with no group. The one that runs the job's world must [form](Engine::form) it.
    pub fn new(setup: Setup) -> Engine {
        let nodes = setup.nodes.iter().map(|node| node.index() + 1).max().unwrap_or(1);
        Engine {
            flow: Flow::new(&setup, nodes),
            table: Arc::default(),
            exchanges: exchange::Cache::default(),
            presence: vec![Presence::Here; setup.nodes.len()],
            node_of: setup.nodes,
            lost: vec![None; nodes],
            any_lost: false,
            groups: FxHashMap::default(),
            unformed: FxHashMap::default(),
            closed_groups: VecDeque::new(),
            operations: Slab::new(),
            streaming: FxHashMap::default(),
            next_probe: None,
            agreements: Agreements::default(),
            agreements_due: false,
            runnable: VecDeque::new(),
            shelvable: Vec::new(),
            spare: Vec::new(),
            serial: 0,
        }
    }

    /// Makes it choose algorithms by `table`, which all of the job's engines must share, in groups formed from now on.
    pub fn with_table(self, table: Arc<Table>) -> Engine {
        Engine { table, ..self }
    }

    /// The next thing to do.
    #[inline]
    pub fn next_action(&mut self) -> Option<Action> {
        let action = self.flow.actions.pop_front()?;
        if let Action::Done { ticket, .. } = &action
            && !self.streaming.is_empty()
        {
            self.streaming.remove(ticket);
        }
        Some(action)
    }

    /// Whether [`Engine::poll`] or [`Engine::next_action`] has something to do.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.runnable.is_empty() || !self.flow.actions.is_empty() || self.agreements_due || self.flow.pacer.is_due()
    }

    /// Whether nothing is pending, so that time does not matter.
    pub fn is_idle(&self) -> bool {
        let receiving = |group: &Group| group.locals.iter().any(|local| local.receiving > 0);
        !self.has_work()
            && self.operations.is_empty()
            && !self.groups.values().any(receiving)
            && !self.agreements.values().any(Agreement::is_awaited)
    }

    /// Whether every rank of the job has gone or is out of reach. Until then this node may be
    /// needed, even with no rank of its own: it has a vote in a `shrink`.
    pub fn is_deserted(&self) -> bool {
        self.inhabited_nodes().next().is_none()
    }

    /// The node of each rank that is still there.
    pub(crate) fn inhabited_nodes(&self) -> impl Iterator<Item = Node> {
        let present = self.node_of.iter().zip(&self.presence).filter(|&(_, &presence)| presence == Presence::Here);
        present.map(|(&node, _)| node).filter(|node| self.lost[node.index()].is_none())
    }

    /// How many groups it keeps state for.
    pub fn group_count(&self) -> usize {
        self.groups.len() + self.unformed.len()
    }

    /// Tells the pacer how long a round trip to one of the job's nodes takes on an idle link.
    pub fn note_round_trip(&mut self, round_trip: Duration) {
        self.flow.pacer.note_round_trip(round_trip);
    }

    /// Does a bounded amount of copying and combining.
    pub fn poll(&mut self, now: Instant) {
        if mem::take(&mut self.agreements_due) {
            self.advance_agreements(now);
        }
        self.flow.quota = QUOTA;
        while self.flow.quota > 0
            && let Some(handle) = self.runnable.pop_front()
        {
            if let Some(operation) = find(&mut self.operations, handle) {
                operation.scheduled = false;
                self.run(handle);
            }
        }
        self.pace(now);
    }

    pub(crate) fn run(&mut self, handle: Handle) {
        let Some(operation) = find(&mut self.operations, handle) else { return };
        match operation.run(&mut self.flow) {
            Err(error) => self.fail_operation(handle, error),
            Ok(()) if operation.is_over() => self.end(handle, None),
            Ok(()) if !operation.ready.is_empty() => self.schedule(handle),
            Ok(()) => {}
        }
    }

    #[inline]
    pub(crate) fn schedule(&mut self, handle: Handle) {
        if find(&mut self.operations, handle).is_some_and(|operation| !mem::replace(&mut operation.scheduled, true)) {
            self.runnable.push_back(handle);
        }
    }

    /// A link no longer needs a payload.
    #[inline]
    pub fn handle_sent(&mut self, receipt: Receipt) {
        if let Some(operation) = find(&mut self.operations, receipt.operation) {
            operation.handle_sent(&mut self.flow, receipt.step);
            self.schedule(receipt.operation);
        }
    }

    /// Makes the state of an operation of a formed group, whose signature has been checked.
    pub(crate) fn begin(&mut self, now: Instant, identity: Identity) -> Result<Handle> {
        let group = self.groups.get_mut(&identity.group).ok_or_else(unknown_group)?;
        let plan = group.plan(&identity.signature, identity.key.source)?;
        self.serial += 1;
        let entry = self.operations.vacant_entry();
        let handle = Handle { serial: self.serial, index: entry.key() };
        entry.insert(Operation::new(handle, identity, plan, now, self.spare.pop().unwrap_or_default()));
        group.operations.insert(identity.key, handle);
        if identity.signature.kind == Kind::Broadcast && identity.signature.bytes() <= shelf::CAPACITY {
            self.shelvable.push(handle);
        }
        self.schedule(handle);
        Ok(handle)
    }

    /// Removes an operation, which has finished or has failed with `error`.
    pub(crate) fn end(&mut self, handle: Handle, error: Option<&Error>) {
        if find(&mut self.operations, handle).is_none() {
            return;
        }
        let operation = self.operations.remove(handle.index);
        let Operation { group: id, key, signature, origin, early, .. } = operation;
        let matched = key.source.is_some() && operation.callers.last().is_some_and(Option::is_some);
        if let Some(error) = error
            && let Some(group) = self.groups.get_mut(&id)
        {
            for (share, _) in
                operation.plan.shares.iter().zip(&operation.callers).filter(|(_, caller)| caller.is_some())
            {
                group.map.local(share.rank).into_iter().for_each(|local| group.note_heard(local, error));
            }
        }
        let spare = operation.end(&mut self.flow, error);
        if self.spare.len() < MOST_SPARE {
            self.spare.push(spare);
        }
        if self.shelvable.last() == Some(&handle) {
            self.shelvable.pop();
        }
        if early > 0 {
            // No more than this many can be served from what has been repaid.
            self.feed_starved((early / FRAME_COST) as usize);
        }
        let Some(group) = self.groups.get_mut(&id) else { return };
        group.operations.remove(&key);
        match key.source {
            None => {
                group.remember(key.sequence, signature, origin);
                group.rows.forget(key.sequence);
            }
            Some(_) => self.send_ended(id, signature.root, handle, matched),
        }
        self.forget_if_unused(id);
    }

    /// Lets the `most` operations that have waited longest for the early budget try again.
    pub(crate) fn feed_starved(&mut self, mut most: usize) {
        while most > 0
            && let Some(handle) = self.flow.starved.pop_front()
        {
            if let Some(operation) = find(&mut self.operations, handle) {
                most -= 1;
                operation.starved = false;
                operation.wake_receives();
                self.schedule(handle);
            }
        }
    }

    pub(crate) fn forget_if_unused(&mut self, id: GroupId) {
        if self.groups.get(&id).is_some_and(|group| group.present == 0 && group.operations.is_empty()) {
            self.closed_groups.truncate(MOST_BURIED - 1);
            self.closed_groups.push_front(id);
            self.groups.remove(&id);
            self.agreements.remove(&id);
        }
    }

    /// Shows each small broadcast, once, that is whole here while a local rank has not called.
    pub fn shelve(&mut self, mut put: impl FnMut(GroupId, u64, &Signature, &mut dyn Iterator<Item = Span<'_>>)) {
        self.shelvable.retain(|&handle| {
            let Some(operation) = find(&mut self.operations, handle) else { return false };
            let plan = &*operation.plan;
            let mut late = plan.shares.iter().zip(&operation.callers).filter(|(_, caller)| caller.is_none());
            let Some(&[write]) = late.find(|(share, _)| !share.writes.is_empty()).map(|(share, _)| &share.writes[..])
            else {
                return false;
            };
            let Work::Write { value, .. } = plan.steps[write as usize].work else { return false };
            let stream = &operation.streams[value as usize];
            let whole = stream.next == stream.slabs;
            if whole && stream.length == operation.signature.bytes() {
                let mut pieces = (0..stream.slabs).map(|slab| operation.span(plan, value, slab));
                put(operation.group, operation.key.sequence, &operation.signature, &mut pieces);
            }
            !whole
        });
    }

    /// The group, and the place among its local ranks of the job's `rank`, which has not freed it.
    pub(crate) fn local(&mut self, rank: Rank, id: GroupId) -> Result<(&mut Group, usize)> {
        let group = self.groups.get_mut(&id).ok_or_else(unknown_group)?;
        let local = group.local_members.get(&rank).copied().filter(|&local| !group.locals[local].freed);
        local.map(|local| (group, local)).ok_or_else(unknown_group)
    }
}

fn unknown_group() -> Error {
    Error::invalid("group", "this rank has not formed it, or has freed it")
}

#[inline]
pub(crate) fn find(operations: &mut Slab<Operation>, handle: Handle) -> Option<&mut Operation> {
    operations.get_mut(handle.index).filter(|operation| operation.handle == handle)
}
