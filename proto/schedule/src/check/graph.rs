//! Joins all nodes' schedules into one graph, and finds an order in which it can run.

use muster_api::Node;
use rustc_hash::FxHashMap;

use super::flaw::{Fault, Flaw};
use crate::model::{Schedule, Step, Value};

/// A step of some node.
pub(super) struct Vertex<'a> {
    pub node: Node,
    pub index: usize,
    pub step: &'a Step,
    /// The vertex of the node's first step.
    base: usize,
    /// For a receive, the vertex that sends to it.
    pub sender: Option<usize>,
    /// For a receive, the node's previous one, which a paced receiver grants first.
    after: Option<usize>,
}

impl Vertex<'_> {
    pub(super) fn flaw(&self, fault: Fault) -> Flaw {
        Flaw { node: self.node, step: Some(self.index), fault }
    }

    /// The vertex that yields one of this node's values.
    pub(super) fn source(&self, value: Value) -> usize {
        self.base + value.0 as usize
    }

    fn values(&self) -> &[Value] {
        match self.step {
            Step::Read { .. } | Step::Recv { .. } => &[],
            Step::Combine { inputs, .. } => inputs,
            Step::Send { value, .. } | Step::Write { value, .. } => std::slice::from_ref(value),
        }
    }

    fn yields(&self) -> bool {
        !matches!(self.step, Step::Send { .. } | Step::Write { .. })
    }

    /// The `nth` vertex for which this one waits.
    fn awaited(&self, nth: usize) -> Option<usize> {
        match self.step {
            Step::Recv { .. } => self.sender.into_iter().chain(self.after).nth(nth),
            _ => self.values().get(nth).map(|&value| self.source(value)),
        }
    }
}

/// Lists all steps, once every value is yielded before it is used and every message has two ends.
pub(super) fn join(schedules: &[Schedule]) -> Result<Vec<Vertex<'_>>, Flaw> {
    let mut graph: Vec<Vertex> = Vec::with_capacity(schedules.iter().map(|schedule| schedule.steps.len()).sum());
    for (node, schedule) in (0..).map(Node).zip(schedules) {
        let (base, mut last_recv) = (graph.len(), None);
        for (index, step) in schedule.steps.iter().enumerate() {
            let mut vertex = Vertex { node, index, step, base, sender: None, after: None };
            if !vertex.values().iter().all(|&value| graph.get(vertex.source(value)).is_some_and(Vertex::yields)) {
                return Err(vertex.flaw(Fault::NoSuchValue));
            }
            if let Step::Send { to: peer, .. } | Step::Recv { from: peer, .. } = *step
                && (peer == node || peer.index() >= schedules.len())
            {
                return Err(vertex.flaw(Fault::NoSuchPeer));
            }
            if let Step::Recv { .. } = step {
                vertex.after = last_recv.replace(graph.len());
            }
            graph.push(vertex);
        }
    }
    match_messages(&mut graph)?;
    Ok(graph)
}

fn match_messages(graph: &mut [Vertex]) -> Result<(), Flaw> {
    let mut sends = FxHashMap::with_capacity_and_hasher(graph.len() / 4, Default::default());
    for (id, vertex) in graph.iter().enumerate() {
        if let Step::Send { to, message, .. } = *vertex.step
            && sends.insert((vertex.node, to, message), id).is_some()
        {
            return Err(vertex.flaw(Fault::MessageNumber));
        }
    }
    let mut received = vec![false; graph.len()];
    for vertex in graph.iter_mut() {
        if let Step::Recv { from, message, .. } = *vertex.step {
            let &sender = sends.get(&(from, vertex.node, message)).ok_or(vertex.flaw(Fault::NeverSent))?;
            let skips = message > 0 && !sends.contains_key(&(from, vertex.node, message - 1));
            if std::mem::replace(&mut received[sender], true) || skips {
                return Err(vertex.flaw(Fault::MessageNumber));
            }
            vertex.sender = Some(sender);
        }
    }
    let lost =
        graph.iter().zip(received).find(|(vertex, received)| matches!(vertex.step, Step::Send { .. }) && !received);
    lost.map_or(Ok(()), |(vertex, _)| Err(vertex.flaw(Fault::NeverReceived)))
}

/// Orders the vertices so that each comes after all for which it waits.
pub(super) fn order(graph: &[Vertex]) -> Result<Vec<usize>, Flaw> {
    #[derive(Clone, Copy, PartialEq)]
    enum Visit {
        Due,
        Waiting,
        Done,
    }
    let mut visits = vec![Visit::Due; graph.len()];
    let (mut order, mut path) = (Vec::with_capacity(graph.len()), Vec::new());
    for start in 0..graph.len() {
        if visits[start] == Visit::Due {
            path.push((start, 0));
        }
        while let Some((id, nth)) = path.pop() {
            let Some(awaited) = graph[id].awaited(nth) else {
                visits[id] = Visit::Done;
                order.push(id);
                continue;
            };
            visits[id] = Visit::Waiting;
            path.push((id, nth + 1));
            match visits[awaited] {
                Visit::Due => path.push((awaited, 0)),
                Visit::Waiting => return Err(graph[awaited].flaw(Fault::Deadlock)),
                Visit::Done => {}
            }
        }
    }
    Ok(order)
}

pub(super) fn check_all_used(graph: &[Vertex]) -> Result<(), Flaw> {
    let mut used = vec![false; graph.len()];
    for vertex in graph {
        vertex.values().iter().for_each(|&value| used[vertex.source(value)] = true);
    }
    let unused = graph.iter().zip(used).find(|(vertex, used)| vertex.yields() && !used);
    unused.map_or(Ok(()), |(vertex, _)| Err(vertex.flaw(Fault::Unused)))
}
