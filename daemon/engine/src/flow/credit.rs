//! What a job's operations share on their way out: the queue of actions, credit and the early budget.
//!
//! A daemon always reads its links, so memory is bounded before data is sent. The start of a message
//! may spend the job's credit with its receiver. The rest needs the receiver's grant, which comes
//! from the operation's own window once a local rank has called, and from the job's early budget
//! while some rank has not.

use std::{
    collections::VecDeque,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use muster_api::{
    GroupId, Node,
    link::{Notice, notice::News},
};
use muster_shm::Spread;

use crate::{Action, FrameKind, Header, Pool, Setup, flow::pacer::Pacer, operation::state::Handle};

/// What a frame costs beyond its payload, for the state that it makes its receiver keep.
pub(crate) const FRAME_COST: u64 = 1024;

/// This share of the early budget is handed out as credit, on top of it.
const CREDIT_SHARE: u64 = 8;
/// With very many nodes few are neighbours, so each still gets enough for small operations.
const LEAST_CREDIT: u64 = 64 << 10;

pub(crate) struct Flow {
    pub(crate) job: GroupId,
    pub(crate) here: Node,
    pub(crate) actions: VecDeque<Action>,
    pub(crate) pool: Rc<Pool>,
    pub(crate) spread: Option<Rc<Spread>>,
    pub(crate) pacer: Pacer,
    /// The bytes that may still be copied or combined before links get their turn.
    pub(crate) quota: u64,
    /// What each pair of nodes starts with.
    full_credit: u64,
    peers: Vec<Peer>,
    /// What is left of the early budget, and the operations that wait for more.
    early: Arc<AtomicU64>,
    pub(crate) starved: VecDeque<Handle>,
}

#[derive(Clone, Copy, Default)]
struct Peer {
    /// Credit that we have spent there.
    spent: u64,
    /// Credit that it has spent here, and how much of that we could give back.
    held: u64,
    owed: u64,
}

impl Flow {
    pub(crate) fn new(setup: &Setup, nodes: usize) -> Self {
        Flow {
            job: setup.job,
            here: setup.here,
            actions: VecDeque::new(),
            pool: setup.pool.clone(),
            spread: setup.spread.clone(),
            pacer: Pacer::default(),
            quota: 0,
            full_credit: (setup.early_share / CREDIT_SHARE / (nodes as u64 - 1).max(1)).max(LEAST_CREDIT),
            peers: vec![Peer::default(); nodes],
            early: setup.early_budget.clone(),
            starved: VecDeque::new(),
        }
    }

    pub(crate) fn header(&self) -> Header {
        let mut header = Header::default();
        (header.node, header.job) = (self.here.0, self.job.0);
        header
    }

    /// Sends a frame that has no payload.
    pub(crate) fn signal(&mut self, to: Node, kind: FrameKind, header: Header) {
        self.actions.push_back(Action::Send { to, header: header.with(kind, 0), payload: None, urgent: true });
    }

    pub(crate) fn tell(&mut self, to: Node, group: GroupId, news: News) {
        let notice = Notice { job: self.job.0, node: self.here.0, group: group.0, news: Some(news) };
        self.actions.push_back(Action::Tell { to, notice: Box::new(notice) });
    }

    /// Spends credit with `to` on a payload of `len`, if there is enough.
    pub(crate) fn spend(&mut self, to: Node, len: u64) -> bool {
        let spent = &mut self.peers[to.index()].spent;
        let affordable = *spent + len + FRAME_COST <= self.full_credit;
        if affordable {
            *spent += len + FRAME_COST;
        }
        affordable
    }

    pub(crate) fn refunded(&mut self, from: Node, credit: u64) {
        let spent = &mut self.peers[from.index()].spent;
        *spent = spent.saturating_sub(credit);
    }

    /// Notes that `from` has spent `credit` here, and returns whether it had that much.
    pub(crate) fn hold(&mut self, from: Node, credit: u64) -> bool {
        let held = &mut self.peers[from.index()].held;
        *held += credit;
        *held <= self.full_credit
    }

    /// The credit that other nodes have spent on data which is still here.
    pub(crate) fn credit_in_use(&self) -> u64 {
        self.peers.iter().map(|peer| peer.held.saturating_sub(peer.owed)).sum()
    }

    /// Gives credit back, in portions large enough that small operations seldom cause a frame.
    pub(crate) fn refund(&mut self, to: Node, credit: u64) {
        let peer = &mut self.peers[to.index()];
        peer.owed += credit;
        if peer.owed >= self.full_credit / 4 {
            let length = std::mem::take(&mut peer.owed);
            peer.held -= length;
            let mut header = self.header();
            header.length = length;
            self.signal(to, FrameKind::Credit, header);
        }
    }

    /// Takes `bytes` of the early budget, if there are that many.
    pub(crate) fn borrow_early(&mut self, bytes: u64) -> bool {
        self.early.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    pub(crate) fn repay_early(&mut self, bytes: u64) {
        if bytes > 0 {
            self.early.fetch_add(bytes, Relaxed);
        }
    }
}
