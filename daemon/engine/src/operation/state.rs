//! One operation on one node.

use std::{collections::VecDeque, rc::Rc, time::Instant};

use muster_api::{GroupId, Node, Rank, Signature};

use super::plan::Plan;
use crate::{
    action::Handle,
    exchange::SendOrder,
    executor::Executor,
    fault::{Deadline, RollCall},
    flow::Outbox,
    frame::Header,
};

/// Names an operation within its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    /// A send is numbered among those of its source.
    pub(crate) source: Option<Rank>,
    pub(crate) sequence: u64,
}

impl Key {
    #[inline]
    pub(crate) fn collective(sequence: u64) -> Key {
        Key { source: None, sequence }
    }
}

/// What names an operation to other nodes.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) group: GroupId,
    pub(crate) key: Key,
    pub(crate) signature: Signature,
    /// A rank that called with this signature; for a send, its source.
    pub(crate) origin: Rank,
}

/// The flow control of one message, in slabs.
#[derive(Clone, Copy, Default)]
pub(super) struct Window {
    pub(super) offered: u32,
    pub(super) granted: u32,
    /// The slabs below this are paid for, by the operation's window or the early budget.
    pub(super) reserved: u32,
    /// The sender's credit that it holds.
    pub(super) credit: u64,
    /// In a paced operation: the turn of the last offer, and the slab below which a receipt has been given or
    /// is no longer awaited.
    pub(super) turn: u32,
    pub(super) settled: u32,
    /// The receiver has no room for what has been offered, and the sender knows.
    pub(super) deferred: bool,
    /// It waits for the pacer, or for the links' queues to shorten.
    pub(super) queued: bool,
}

/// The flow control of all an operation's messages.
#[derive(Default)]
pub(super) struct Transfers {
    /// One for each of the program's messages.
    pub(super) windows: Vec<Window>,
    /// What it holds of the early budget, and whether it waits for more.
    pub(super) early: u64,
    pub(super) starved: bool,
    /// The payloads that the links have not taken yet, and the sends that wait for fewer.
    pub(super) unsent: u32,
    pub(super) held_back: VecDeque<u32>,
    /// Whether no receiver has answered since the last tick.
    pub(super) unanswered: bool,
    /// The order of its turns, if not a rotation, and whether the other nodes have been told its row.
    pub(super) order: Option<Rc<SendOrder>>,
    pub(super) row_is_shared: bool,
}

/// How long an operation has waited, and may.
pub(crate) struct Timer {
    pub(crate) started: Instant,
    pub(crate) deadline: Option<Deadline>,
    pub(crate) roll_call: Option<Box<RollCall>>,
}

impl Timer {
    /// Of its callers' deadlines, the earliest holds.
    #[inline]
    pub(crate) fn shorten(&mut self, deadline: Option<Deadline>) {
        self.deadline = self.deadline.into_iter().chain(deadline).min();
    }
}

/// The allocations of an ended operation, for the next.
pub(super) type Spare = (Executor, Vec<Window>);

pub(crate) struct Operation {
    pub(crate) handle: Handle,
    pub(crate) identity: Identity,
    pub(crate) plan: Rc<Plan>,
    pub(crate) executor: Executor,
    pub(crate) timer: Timer,
    /// No rank has given it to an engine: they run it on direct links, and it is here to be timed and compared.
    pub(crate) is_direct: bool,
    pub(super) transfers: Transfers,
    /// Whether it is in the queue of those to run.
    pub(super) scheduled: bool,
}

impl Operation {
    #[inline]
    pub(super) fn new(handle: Handle, identity: Identity, plan: Rc<Plan>, now: Instant, spare: Spare) -> Self {
        let (mut executor, mut windows) = spare;
        executor.start(&plan.program);
        windows.resize(plan.program.messages.len(), Window::default());
        let order = plan.turns.as_ref().and_then(|turns| turns.order.clone());
        let transfers = Transfers { windows, order, ..Transfers::default() };
        let timer = Timer { started: now, deadline: None, roll_call: None };
        Operation { handle, identity, plan, executor, timer, is_direct: false, transfers, scheduled: false }
    }

    /// A header that names it, with `message` in that field.
    #[inline]
    pub(crate) fn header(&self, outbox: &Outbox, message: u32) -> Header {
        let (mut header, Identity { group, key, signature, origin }) = (outbox.header(), &self.identity);
        (header.group, header.sequence, header.signature) = (group.0, key.sequence, signature.to_words());
        (header.origin, header.message) = (origin.0, message);
        header
    }

    /// Each local rank that has a part in it, and whether that has called.
    pub(crate) fn ranks(&self) -> impl Iterator<Item = (Rank, bool)> {
        let shares = self.plan.program.shares.iter().zip(self.executor.callers());
        shares.map(|(share, caller)| (share.rank, caller.is_some()))
    }

    /// The nodes with which it still has to exchange something, and whether as the receiver. A node may come often.
    pub(crate) fn partners(&self) -> impl Iterator<Item = (Node, bool)> {
        (0..).zip(&self.plan.program.messages).filter_map(|(index, message)| {
            let (stream, receives) = (self.executor.stream(message.step), message.value.is_none());
            let is_whole = stream.finished || receives && stream.next == stream.slabs;
            (!is_whole).then(|| (self.plan.peer(index), receives))
        })
    }

    /// A deadline counts from the last slab that moved, so that a slow producer is not taken for a missing one.
    pub(super) fn renew_deadline(&mut self, now: Instant) {
        if let Some(deadline) = self.timer.deadline.as_mut().filter(|_| self.timer.roll_call.is_none()) {
            deadline.note_progress(now, self.executor.slabs_moved());
        }
    }
}
