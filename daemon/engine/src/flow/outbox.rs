//! The queue of actions for the engine's owner, and the nodes that nothing can be sent to any more.

use std::collections::VecDeque;

use muster_api::{
    GroupId, Node, Received, Result,
    link::{Notice, Unknown, notice::News},
};

use crate::{
    action::Action,
    frame::{FrameKind, Header},
    request::Ticket,
};

pub(crate) struct Outbox {
    pub(crate) here: Node,
    pub(crate) actions: VecDeque<Action>,
    job: GroupId,
    /// Why each node was lost, if it was.
    lost: Vec<Option<String>>,
    any_lost: bool,
}

impl Outbox {
    pub(crate) fn new(job: GroupId, here: Node, nodes: usize) -> Self {
        Outbox { here, actions: VecDeque::new(), job, lost: vec![None; nodes], any_lost: false }
    }

    #[inline]
    pub(crate) fn header(&self) -> Header {
        let mut header = Header::default();
        (header.node, header.job) = (self.here.0, self.job.0);
        header
    }

    /// Sends a frame that has no payload.
    pub(crate) fn signal(&mut self, to: Node, kind: FrameKind, header: Header) {
        self.actions.push_back(Action::Send { to, header: header.with(kind, 0), payload: None, urgent: true });
    }

    /// Sends a notice to those of `nodes` that are peers.
    pub(crate) fn tell(&mut self, nodes: impl IntoIterator<Item = Node>, group: GroupId, news: News) {
        for to in nodes {
            if self.is_peer(to) {
                let notice = Notice { job: self.job.0, node: self.here.0, group: group.0, news: Some(news.clone()) };
                self.actions.push_back(Action::Tell { to, notice: Box::new(notice) });
            }
        }
    }

    /// Tells a node that it has been lost, if it has. It would otherwise wait for answers that never come.
    #[cold]
    pub(crate) fn tell_lost(&mut self, to: Node) {
        if self.lost.get(to.index()).is_some_and(Option::is_some) {
            let news = Some(News::Unknown(Unknown { is_lost: true }));
            let notice = Box::new(Notice { job: self.job.0, node: self.here.0, group: 0, news });
            self.actions.push_back(Action::Tell { to, notice });
        }
    }

    #[inline]
    pub(crate) fn answer(&mut self, ticket: Ticket, outcome: Result<Received>) {
        self.actions.push_back(Action::Done { ticket, outcome });
    }

    /// All the job's nodes.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = Node> + use<> {
        (0..self.lost.len() as u32).map(Node)
    }

    /// Whether it is another of the job's nodes, and has not been lost.
    #[inline]
    pub(crate) fn is_peer(&self, node: Node) -> bool {
        node != self.here && self.lost.get(node.index()).is_some_and(Option::is_none)
    }

    pub(crate) fn lose(&mut self, peer: Node, why: &str) {
        (self.lost[peer.index()], self.any_lost) = (Some(why.to_owned()), true);
    }

    #[inline]
    pub(crate) fn has_lost_any(&self) -> bool {
        self.any_lost
    }

    pub(crate) fn why_lost(&self, node: Node) -> Option<&str> {
        self.lost[node.index()].as_deref()
    }
}
