//! The parts of a network, such as zones and racks, and the uplinks that join them.

use std::{iter, ops::Range};

use rustc_hash::FxHashMap;

/// The whole network, a part of it that has one uplink, or a node. Its nodes have consecutive numbers.
///
/// A rack is a domain whose children are nodes. No domain has both nodes and other domains as children.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Domain {
    pub nodes: Range<u32>,
    /// In order. A node has none.
    pub children: Vec<Domain>,
}

/// One direction of the uplink of the domain that has these nodes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Uplink {
    Out(Range<u32>),
    In(Range<u32>),
}

/// What some messages ask of the uplinks.
#[derive(Clone, Copy, Default)]
pub(crate) struct UplinkLoad {
    /// The blocks that the busiest uplink carries in its busier direction.
    pub wire: f64,
    /// The most messages on one path that leave their rack.
    pub crossings: f64,
}

impl UplinkLoad {
    pub(crate) fn then(self, next: UplinkLoad) -> UplinkLoad {
        UplinkLoad { wire: self.wire + next.wire, crossings: self.crossings + next.crossings }
    }
}

impl Domain {
    pub(crate) fn size(&self) -> u32 {
        self.nodes.end - self.nodes.start
    }

    pub(crate) fn is_node(&self) -> bool {
        self.children.is_empty()
    }

    pub(crate) fn is_rack(&self) -> bool {
        self.children.first().is_some_and(Domain::is_node)
    }

    /// Which of the children has `node`, which must be in this domain.
    pub(crate) fn child_with(&self, node: u32) -> usize {
        self.children.partition_point(|child| child.nodes.end <= node)
    }

    /// The children round the ring, from the one that has `node`.
    pub(crate) fn children_from(&self, node: u32) -> Vec<&Domain> {
        let (before, after) = self.children.split_at(self.child_with(node));
        after.iter().chain(before).collect()
    }

    /// This domain and those below it that have `node`, down to its rack.
    pub(crate) fn path(&self, node: u32) -> impl Iterator<Item = &Domain> {
        let below = iter::successors(Some(self), move |domain| domain.children.get(domain.child_with(node)));
        below.filter(|domain| !domain.is_node())
    }

    /// The domains below this one, other than nodes.
    pub(crate) fn parts(&self) -> Vec<&Domain> {
        let children = self.children.iter().take_while(|child| !child.is_node());
        children.flat_map(|child| iter::once(child).chain(child.parts())).collect()
    }

    /// The most nodes that can send through one uplink, each to another receiver.
    pub(crate) fn most_senders(&self) -> u32 {
        self.parts().iter().map(|part| part.size().min(self.size() - part.size())).max().unwrap_or(0)
    }

    /// The uplinks that a message passes: those out of its sender's domains, and then those into its receiver's.
    pub(crate) fn uplinks(&self, from: u32, to: u32) -> impl Iterator<Item = Uplink> {
        let without = |node, other| {
            self.path(node).map(|domain| domain.nodes.clone()).filter(move |nodes| !nodes.contains(&other))
        };
        without(from, to).map(Uplink::Out).chain(without(to, from).map(Uplink::In))
    }

    /// The load of a block from each sender to its receiver, if all are on one path.
    pub(crate) fn load(&self, messages: impl IntoIterator<Item = (u32, u32)>) -> UplinkLoad {
        let (mut blocks, mut crossings) = (FxHashMap::<Uplink, u32>::default(), 0);
        for (from, to) in messages {
            let passed = self.uplinks(from, to).map(|uplink| *blocks.entry(uplink).or_default() += 1);
            crossings += passed.count().min(1);
        }
        UplinkLoad { wire: blocks.into_values().max().unwrap_or(0).into(), crossings: crossings as f64 }
    }

    /// How many children the domains of each level have, racks first, if all of a level are alike.
    pub(crate) fn sides(&self) -> Option<Vec<u32>> {
        let Some((first, rest)) = self.children.split_first() else { return Some(Vec::new()) };
        let below = first.sides()?;
        let alike = rest.iter().all(|child| child.sides().as_ref() == Some(&below));
        alike.then(|| [below, vec![self.children.len() as u32]].concat())
    }
}
