//! The parts of a group.

use std::{rc::Rc, time::Instant};

use muster_api::{Error, ErrorKind, GroupId, Node, Rank, Result, Signature, link::notice::News};
use rustc_hash::FxHashMap;

use super::redirects::Redirects;
use crate::{
    action::Handle,
    exchange::CountMatrices,
    fault::{Failures, Members, Presence},
    layout::Layout,
    operation::{Identity, Key, Operation, Operations, Plans},
    p2p::Mailbox,
};

/// How many ended operations keep their signatures, for a rank that calls one differently and late.
const HISTORY: usize = 64;

/// One of this node's ranks in the group.
#[derive(Default)]
pub(super) struct Local {
    /// Its number in the group.
    pub(super) rank: Rank,
    /// How many of each it has called.
    pub(super) collectives: u64,
    pub(super) sends: u64,
    pub(super) mailbox: Mailbox,
    /// The collective in which it waits on direct links.
    pub(super) stalled_in: Option<u64>,
    /// The first failure that one of its calls has met.
    pub(super) heard: Option<Error>,
}

impl Local {
    /// One of its calls has failed.
    #[cold]
    pub(super) fn hear(&mut self, error: &Error) {
        if !matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Limit) {
            self.heard.get_or_insert_with(|| error.clone());
        }
    }
}

/// The signatures of the last collectives that have ended, each with a rank that called it.
#[derive(Default)]
pub(super) struct History(Vec<Option<(u64, Signature, Rank)>>);

impl History {
    pub(super) fn add(&mut self, sequence: u64, signature: Signature, origin: Rank) {
        self.0.resize(HISTORY, None);
        self.0[sequence as usize % HISTORY] = Some((sequence, signature, origin));
    }

    pub(super) fn get(&self, sequence: u64) -> Option<(Signature, Rank)> {
        let (then, signature, origin) = (*self.0.get(sequence as usize % HISTORY)?)?;
        (then == sequence).then_some((signature, origin))
    }
}

/// Ranks are numbered in the group, and a `local` is a place among this node's.
pub(crate) struct Group {
    pub(crate) layout: Rc<Layout>,
    pub(crate) members: Members,
    pub(crate) failures: Failures,
    pub(super) id: GroupId,
    pub(super) locals: Vec<Local>,
    /// Its operations that are under way.
    pub(super) open: FxHashMap<Key, Handle>,
    pub(super) history: History,
    /// For each source on another node, the number below which its sends have been heard of.
    pub(super) sends_heard: FxHashMap<Rank, u64>,
    pub(super) counts: CountMatrices,
    /// Present once its ranks may run collectives on direct links.
    pub(super) redirects: Option<Redirects>,
    /// See [`Record::settled`](muster_shm::Record::settled).
    pub(super) settled: u64,
    /// What other nodes have last been told of that.
    pub(super) told_settled: FxHashMap<Node, u64>,
    plans: Plans,
}

impl Group {
    pub(crate) fn new(id: GroupId, layout: Layout) -> Self {
        let locals = layout.local_ranks().iter().map(|&rank| Local { rank, ..Local::default() }).collect();
        let (failures, open, history, sends_heard, counts, redirects, told_settled, plans) = Default::default();
        let (members, layout) = (Members::new(layout.members.len()), Rc::new(layout));
        Group {
            layout,
            members,
            failures,
            id,
            locals,
            open,
            history,
            sends_heard,
            counts,
            redirects,
            settled: 0,
            told_settled,
            plans,
        }
    }

    /// The place of the job's `rank`, unless it is not a local member or has freed the group.
    #[inline]
    pub(crate) fn local(&self, rank: Rank) -> Option<usize> {
        let local = self.layout.local_members.get(&rank).copied();
        local.filter(|&local| self.members.presence(self.locals[local].rank) == Presence::Here)
    }

    /// Whether something of it is pending on this node.
    pub(crate) fn is_busy(&self) -> bool {
        !self.open.is_empty() || self.locals.iter().any(|local| local.mailbox.is_receiving())
    }

    /// Says why an operation is bound to fail, if it is.
    #[inline]
    pub(super) fn check(&self, key: Key) -> Result<()> {
        if key.source.is_some() { self.failures.check_messages() } else { self.failures.check_collective(key.sequence) }
    }

    /// The collectives that all of this node's ranks have called.
    pub(super) fn called_by_all(&self) -> u64 {
        self.locals.iter().map(|local| local.collectives).min().unwrap_or(0)
    }

    /// This node's ranks that have not called collective number `sequence`.
    pub(super) fn absent(&self, sequence: u64) -> impl Iterator<Item = u32> {
        let is_absent = move |local: &&Local| local.collectives <= sequence && local.stalled_in != Some(sequence);
        self.locals.iter().filter(is_absent).map(|local| local.rank.0)
    }

    pub(super) fn operations<'a>(&self, operations: &'a Operations) -> impl Iterator<Item = &'a Operation> {
        self.open.values().filter_map(|&handle| operations.get(handle))
    }

    /// Those of its operations that are `wanted`, collectives first and in order.
    pub(super) fn select(&self, operations: &Operations, wanted: impl Fn(&Operation) -> bool) -> Vec<Handle> {
        let mut found: Vec<_> = self.operations(operations).filter(|operation| wanted(operation)).collect();
        found.sort_unstable_by_key(|operation| operation.identity.key);
        found.into_iter().map(|operation| operation.handle).collect()
    }

    pub(super) fn tell_others(&self, operations: &mut Operations, news: News) {
        operations.flow.outbox.tell(self.layout.others(), self.id, news);
    }

    /// Makes the state of an operation, whose signature has been checked.
    #[inline]
    pub(super) fn begin(&mut self, operations: &mut Operations, now: Instant, identity: Identity) -> Result<Handle> {
        let plan = self.plans.get(&self.layout, &identity.signature, identity.key.source)?;
        let may_be_direct = self.redirects.is_some() && identity.key.source.is_none();
        let handle = operations.begin(now, identity, plan, may_be_direct);
        self.open.insert(identity.key, handle);
        Ok(handle)
    }

    /// Brings a new send to its destination's mailbox, if that is here.
    pub(super) fn deliver(&mut self, operations: &mut Operations, now: Instant, send: Handle, identity: &Identity) {
        if let Some(local) = self.layout.local(identity.signature.root) {
            self.locals[local].mailbox.deliver(operations, now, send, identity);
        }
    }

    /// Shares this node's row of an alltoallv if it is known and wanted, and orders the exchange once all rows are in.
    pub(super) fn order_exchange(&mut self, operations: &mut Operations, sequence: u64) -> Option<()> {
        let handle = *self.open.get(&Key::collective(sequence))?;
        let (operation, flow) = operations.get_mut(handle)?;
        let rules = operation.plan.turns.as_ref()?.by_rows.filter(|_| operation.executor.has_all_callers())?;
        if let Some(row) = operation.unshared_row().map(|blocks| self.counts.add_own(&self.layout, sequence, blocks)) {
            let row = row?;
            operation.follow(&mut flow.pacer, self.counts.last_order(&row));
            self.tell_others(operations, News::Row(row));
        }
        let order = self.counts.order(&self.layout, sequence, rules, &mut operations.exchanges)?;
        operations.get_mut(handle).map(|(operation, flow)| operation.follow(&mut flow.pacer, Some(order)))
    }
}
