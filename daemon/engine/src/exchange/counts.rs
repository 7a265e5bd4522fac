//! How the nodes of an alltoallv learn its matrix of counts.
//!
//! A node that has much to send tells the others its row, and they answer with theirs. Nothing waits for that:
//! until all rows are in, a node takes its turns as it did when it last had this row, or else in rotation.
//! Rows only order turns, so one that is lost or wrong costs time and nothing else.

use std::rc::Rc;

use muster_api::{Node, link::Row};
use muster_schedule::exchange::{Cache, Matrix, Message};
use rustc_hash::FxHashMap;

use super::send_order::{MOST_MESSAGES, OrderRules, SendOrder};
use crate::layout::Layout;

/// An exchange in which no node sends this much is over before its rows would be in.
const LARGE: u64 = 256 << 10;
/// The operations of a group for which rows are kept at a time.
const MOST_PENDING: usize = 64;
/// The rows whose orders are remembered.
const MOST_RECENT: usize = 8;
/// Lengths are cut to this, so that no sum overflows.
const MOST_LENGTH: u64 = 1 << 44;

/// What a group knows of its exchanges. Nodes are numbered in the group.
#[derive(Default)]
pub(crate) struct CountMatrices {
    /// By operation, and then by node.
    pending: FxHashMap<u64, FxHashMap<Node, Row>>,
    /// Rows that this node has had, oldest first.
    recent: Vec<(Vec<u64>, Rc<SendOrder>)>,
}

impl CountMatrices {
    #[inline]
    pub(crate) fn forget(&mut self, sequence: u64) {
        if !self.pending.is_empty() {
            self.pending.remove(&sequence);
        }
    }

    /// Returns whether the row is new, and there was room for it.
    pub(crate) fn add(&mut self, from: Node, row: Row) -> bool {
        let has_room = self.pending.len() < MOST_PENDING || self.pending.contains_key(&row.sequence);
        has_room && self.pending.entry(row.sequence).or_default().insert(from, row).is_none()
    }

    /// Adds this node's row, made from the receiver and the length of each block, if the others should be told it.
    pub(crate) fn add_own(
        &mut self,
        layout: &Layout,
        sequence: u64,
        blocks: impl Iterator<Item = (Node, u64)> + Clone,
    ) -> Option<Row> {
        let large = blocks.clone().map(|(_, length)| length).sum::<u64>() >= LARGE;
        if !large && !self.pending.contains_key(&sequence) {
            return None;
        }
        let mut row = Row { sequence, lengths: vec![0; layout.nodes.len()], longest: 0, is_answer: !large };
        for (to, length) in blocks {
            row.lengths[to.index()] += length;
            row.longest = row.longest.max(length);
        }
        self.add(layout.here, row.clone()).then_some(row)
    }

    /// The order that this node took when it last had this row.
    pub(crate) fn last_order(&self, row: &Row) -> Option<Rc<SendOrder>> {
        self.recent.iter().find(|(lengths, _)| *lengths == row.lengths).map(|(_, order)| order.clone())
    }

    /// Plans an exchange, if all its rows are in and that is quick enough.
    pub(crate) fn order(
        &mut self,
        layout: &Layout,
        sequence: u64,
        rules: OrderRules,
        cache: &mut Cache,
    ) -> Option<Rc<SendOrder>> {
        let (here, nodes) = (layout.here, layout.nodes.len());
        let rows = self.pending.get(&sequence).filter(|rows| rows.len() == nodes)?;
        let matrix = Matrix::new(rows.iter().flat_map(|(from, row)| {
            (0..).zip(&row.lengths).map(|(to, &length)| Message { from: from.0, to, length: length.min(MOST_LENGTH) })
        }));
        let own = &rows.get(&here).filter(|_| matrix.messages().len() <= MOST_MESSAGES)?.lengths;
        let longest = rows.values().map(|row| row.longest.min(MOST_LENGTH)).max().unwrap_or(0);
        let order = Rc::new(SendOrder::new(cache, &matrix, longest, rules, (here, nodes)));
        self.recent.retain(|(lengths, _)| lengths != own);
        self.recent.drain(..(self.recent.len() + 1).saturating_sub(MOST_RECENT));
        self.recent.push((own.clone(), order.clone()));
        Some(order)
    }
}
