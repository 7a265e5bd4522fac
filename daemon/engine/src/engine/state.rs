//! The engine's parts, and how work and time reach them.

use std::{
    collections::VecDeque,
    mem,
    rc::Rc,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use muster_api::{GroupId, Node, Rank, Signature};
use muster_schedule::Table;
use muster_shm::{Span, Spread};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    action::{Action, Receipt},
    executor::Workspace,
    fault::{Agreement, Pings, Presence, Voters},
    flow::{Credit, EarlyBudget, Flow, Outbox, Pacer},
    frame::FrameKind,
    group::{Arrival, Group},
    operation::Operations,
    piece::Pool,
};

/// How often [`Engine::tick`] must be called.
pub const TICK: Duration = Duration::from_millis(100);

/// After this wait, and again this often, a node shows its signature to the nodes that it waits for.
/// That finds a mismatch in which no data moves, and a dead node to which there was no link yet.
const PROBE: Duration = Duration::from_millis(300);
/// The bytes copied or combined in one poll: some tens of microseconds, after which links are served.
const QUOTA: u64 = 512 << 10;
/// How many groups are known by name after their end, which covers what was still on its way.
const MOST_CLOSED: usize = 256;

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
    pub(super) operations: Operations,
    pub(super) table: Arc<Table>,
    /// Where each of the job's ranks is, and whether it still is.
    pub(super) node_of: Vec<Node>,
    pub(super) presence: Vec<Presence>,
    pub(super) groups: FxHashMap<GroupId, Group>,
    /// What has arrived for groups that no rank here has formed yet.
    pub(super) unformed: FxHashMap<GroupId, Vec<Arrival>>,
    pub(super) closed_groups: VecDeque<GroupId>,
    pub(super) agreements: FxHashMap<GroupId, Agreement>,
    /// For each node, whether it has given up its part in them.
    pub(super) retired: Vec<bool>,
    /// Whether something has happened that an agreement may be waiting for.
    pub(super) agreements_due: bool,
    pub(super) pings: Pings,
    next_probe: Option<Instant>,
}

impl Engine {
    /// An engine with no group. The one that runs the job's world must [form](Engine::form) it.
    pub fn new(setup: Setup) -> Engine {
        let nodes = setup.nodes.iter().map(|node| node.index() + 1).max().unwrap_or(1);
        let flow = Flow {
            outbox: Outbox::new(setup.job, setup.here, nodes),
            credit: Credit::new(setup.early_share, nodes),
            early: EarlyBudget::new(setup.early_budget),
            pacer: Pacer::default(),
        };
        Engine {
            operations: Operations::new(flow, Workspace { pool: setup.pool, spread: setup.spread, quota: 0 }),
            table: Arc::default(),
            presence: vec![Presence::Here; setup.nodes.len()],
            node_of: setup.nodes,
            groups: FxHashMap::default(),
            unformed: FxHashMap::default(),
            closed_groups: VecDeque::new(),
            agreements: FxHashMap::default(),
            retired: vec![false; nodes],
            agreements_due: false,
            pings: Pings::default(),
            next_probe: None,
        }
    }

    /// Makes it choose algorithms by `table`, which all of the job's engines must share, in groups formed from now on.
    pub fn with_table(self, table: Arc<Table>) -> Engine {
        Engine { table, ..self }
    }

    /// The next thing to do.
    #[inline]
    pub fn next_action(&mut self) -> Option<Action> {
        self.operations.next_action()
    }

    /// Whether [`Engine::poll`] or [`Engine::next_action`] has something to do.
    #[inline]
    pub fn has_work(&self) -> bool {
        let Flow { outbox, pacer, .. } = &self.operations.flow;
        self.operations.any_runnable()
            || !outbox.actions.is_empty()
            || self.agreements_due
            || pacer.is_due()
            || self.pings.any_unsent()
    }

    /// Whether nothing is pending, so that time does not matter.
    pub fn is_idle(&self) -> bool {
        !self.has_work()
            && self.pings.is_empty()
            && !self.groups.values().any(Group::is_busy)
            && !self.agreements.values().any(Agreement::is_awaited)
    }

    /// Does a bounded amount of copying and combining.
    pub fn poll(&mut self, now: Instant) {
        if mem::take(&mut self.agreements_due) {
            self.advance_agreements(now);
        }
        self.operations.workspace.quota = QUOTA;
        while let Some(handle) = self.operations.next_to_run() {
            if let Some((id, outcome)) = self.operations.run(handle) {
                self.with_group(id, |group, operations| group.conclude(operations, handle, outcome));
            }
        }
        self.operations.pace(now);
        if self.pings.any_unsent() && !self.operations.any_runnable() {
            self.send_pings(now);
        }
    }

    /// Looks after whatever has waited too long.
    pub fn tick(&mut self, now: Instant) {
        self.operations.tick(now);
        for id in self.groups_that(Group::is_busy) {
            self.with_group(id, |group, operations| group.expire(operations, now));
        }
        if self.next_probe.is_none_or(|at| now >= at) {
            self.next_probe = Some(now + PROBE);
            self.probe(now);
        }
        self.advance_agreements(now);
        self.send_pings(now);
    }

    /// A link no longer needs a payload.
    #[inline]
    pub fn handle_sent(&mut self, receipt: Receipt) {
        self.operations.handle_sent(receipt);
    }

    /// Tells the pacer how long a round trip to one of the job's nodes takes on an idle link.
    pub fn note_round_trip(&mut self, round_trip: Duration) {
        self.operations.flow.pacer.note_round_trip(round_trip);
    }

    /// Shows each small broadcast, once, that is whole here while a local rank has not called.
    #[inline]
    pub fn cache_broadcasts(&mut self, put: impl FnMut(GroupId, u64, &Signature, &mut dyn Iterator<Item = Span<'_>>)) {
        self.operations.cache_broadcasts(put);
    }

    /// Lets `act` at a group, if there is one, and forgets the group if that was its end.
    #[inline]
    pub(super) fn with_group<T>(
        &mut self,
        id: GroupId,
        act: impl FnOnce(&mut Group, &mut Operations) -> T,
    ) -> Option<T> {
        let group = self.groups.get_mut(&id)?;
        let before = group.members.counts();
        let result = act(group, &mut self.operations);
        let is_over = group.settle(&mut self.operations);
        self.agreements_due |= group.members.counts() != before && !self.agreements.is_empty();
        if is_over {
            self.forget(id);
        }
        Some(result)
    }

    fn forget(&mut self, group: GroupId) {
        if self.groups.remove(&group).is_some_and(|group| group.has_direct_links()) {
            self.operations.flow.outbox.actions.push_back(Action::Forgotten { group });
        }
        self.closed_groups.truncate(MOST_CLOSED - 1);
        self.closed_groups.push_front(group);
        self.agreements.remove(&group);
    }

    pub(super) fn groups_that(&self, are: impl Fn(&Group) -> bool) -> Vec<GroupId> {
        self.groups.iter().filter(|(_, group)| are(group)).map(|(&id, _)| id).collect()
    }

    /// The node of each rank that is still there.
    pub(super) fn inhabited_nodes(&self) -> impl Iterator<Item = Node> {
        let present = self.node_of.iter().zip(&self.presence).filter(|&(_, &presence)| presence == Presence::Here);
        present.map(|(&node, _)| node).filter(|&node| self.operations.flow.outbox.why_lost(node).is_none())
    }

    pub(super) fn note_gone(&mut self, rank: Rank, presence: Presence) {
        self.presence[rank.index()] = presence;
        for agreement in self.agreements.values_mut() {
            agreement.remove(&mut self.operations.flow.outbox, rank);
        }
        self.apply_absences(self.groups_that(|_| true));
    }

    /// Brings groups up to date with the job's ranks that have gone and nodes that were lost.
    pub(super) fn apply_absences(&mut self, groups: impl IntoIterator<Item = GroupId>) {
        let presence = mem::take(&mut self.presence);
        for id in groups {
            self.with_group(id, |group, operations| group.apply_absences(operations, &presence));
        }
        (self.presence, self.agreements_due) = (presence, !self.agreements.is_empty());
    }

    /// A group's agreement, which begins if there is none.
    pub(super) fn agreement(&mut self, id: GroupId) -> (&mut Agreement, Voters<'_>) {
        let group = self.groups.get(&id).map(|group| (&*group.layout, &group.members));
        let (presence, retired) = (&self.presence[..], &self.retired[..]);
        let voters = Voters { id, group, presence, retired, outbox: &mut self.operations.flow.outbox };
        (self.agreements.entry(id).or_default(), voters)
    }

    fn advance_agreements(&mut self, now: Instant) {
        for id in self.agreements.keys().copied().collect::<Vec<_>>() {
            let (agreement, mut voters) = self.agreement(id);
            agreement.advance(&mut voters, now);
        }
    }

    fn send_pings(&mut self, now: Instant) {
        self.pings.send(&mut self.operations.flow.outbox);
        self.pings.finish(&mut self.operations.flow.outbox, Some(now));
    }

    fn probe(&mut self, now: Instant) {
        let mut awaited = FxHashSet::default();
        for (id, group) in &self.groups {
            group.probe(&mut self.operations, now, PROBE, &mut awaited);
            if self.agreements.get(id).is_some_and(Agreement::is_awaited) {
                awaited.extend(group.layout.others());
            }
        }
        // A node whose own ranks have all gone only waits for the job to end, and one other node can tell it that.
        if self.inhabited_nodes().all(|node| node != self.operations.flow.outbox.here) {
            awaited.extend(self.inhabited_nodes().next());
        }
        let outbox = &mut self.operations.flow.outbox;
        for node in awaited {
            if outbox.is_peer(node) {
                let mut header = outbox.header();
                header.message = node.0;
                outbox.signal(node, FrameKind::Probe, header);
            }
        }
    }
}
