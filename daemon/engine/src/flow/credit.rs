//! What each pair of a job's nodes may send without a grant.

use muster_api::Node;

use super::outbox::Outbox;
use crate::frame::FrameKind;

/// What a frame costs beyond its payload, for the state that it makes its receiver keep.
pub(crate) const FRAME_COST: u64 = 1024;

/// This share of the early budget is handed out as credit, on top of it.
const CREDIT_SHARE: u64 = 8;
/// With very many nodes few are neighbours, so each still gets enough for small operations.
const LEAST_CREDIT: u64 = 64 << 10;

pub(crate) struct Credit {
    /// What each pair of nodes starts with.
    full: u64,
    peers: Vec<Peer>,
}

#[derive(Clone, Copy, Default)]
struct Peer {
    /// Credit that we have spent there.
    spent: u64,
    /// Credit that it has spent here, and how much of that we could give back.
    held: u64,
    owed: u64,
}

impl Credit {
    /// `early_share` is this engine's share of the early budget.
    pub(crate) fn new(early_share: u64, nodes: usize) -> Self {
        let full = (early_share / CREDIT_SHARE / (nodes as u64 - 1).max(1)).max(LEAST_CREDIT);
        Credit { full, peers: vec![Peer::default(); nodes] }
    }

    /// Spends credit with `to` on a payload of `len`, if there is enough.
    pub(crate) fn spend(&mut self, to: Node, len: u64) -> bool {
        let spent = &mut self.peers[to.index()].spent;
        let affordable = *spent + len + FRAME_COST <= self.full;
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
        *held <= self.full
    }

    /// The credit that other nodes have spent on data which is still here.
    pub(crate) fn in_use(&self) -> u64 {
        self.peers.iter().map(|peer| peer.held.saturating_sub(peer.owed)).sum()
    }

    /// Gives credit back, in portions large enough that small operations seldom cause a frame.
    pub(crate) fn refund(&mut self, outbox: &mut Outbox, to: Node, credit: u64) {
        let peer = &mut self.peers[to.index()];
        peer.owed += credit;
        if peer.owed >= self.full / 4 {
            let length = std::mem::take(&mut peer.owed);
            peer.held -= length;
            let mut header = outbox.header();
            header.length = length;
            outbox.signal(to, FrameKind::Credit, header);
        }
    }
}
