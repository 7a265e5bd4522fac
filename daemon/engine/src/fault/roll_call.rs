//! Who is blamed when a deadline has passed.

use std::time::{Duration, Instant};

use muster_api::Node;
use rustc_hash::FxHashMap;

use crate::layout::Layout;

/// How long a node whose deadline has passed waits to hear who is missing.
const ROLL_CALL: Duration = Duration::from_secs(1);

/// Asks a group's other nodes which of their ranks have not called a collective.
pub(crate) struct RollCall {
    until: Instant,
    /// The absent ranks of each node that has answered.
    pub(crate) answers: FxHashMap<Node, Vec<u32>>,
}

impl RollCall {
    pub(crate) fn new(now: Instant) -> Self {
        RollCall { until: now + ROLL_CALL, answers: FxHashMap::default() }
    }

    /// The absent ranks of the other nodes, once all have answered or by `now` should have.
    pub(crate) fn result(&self, layout: &Layout, now: Option<Instant>) -> Option<Vec<u32>> {
        let is_over = self.answers.len() + 1 >= layout.nodes.len() || now.is_some_and(|now| now >= self.until);
        // A node that is silent has not formed the group, or is stuck: none of its ranks count as there.
        let all_on = |node| layout.ranks_on(node).iter().map(|rank| rank.0).collect();
        let absent_on = |node| self.answers.get(&node).cloned().unwrap_or_else(|| all_on(node));
        is_over.then(|| layout.others().flat_map(absent_on).collect())
    }
}
