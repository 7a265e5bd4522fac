//! How the nodes of an alltoallv learn its matrix.
//!
//! A node that has much to send tells the others its row, and they answer with theirs. Nothing waits for that:
//! until all rows are in, a node takes its turns as it did when it last had this row, or else in rotation.
//! CountMatrices only order turns, so one that is lost or wrong costs time and nothing else.

use std::rc::Rc;

use muster_api::{
    GroupId, Node,
    link::{Row, notice::News},
};
use muster_schedule::exchange::{Matrix, Message};
use rustc_hash::FxHashMap;

use crate::{
    Engine,
    engine::state::find,
    exchange::send_order::{MOST_MESSAGES, SendOrder},
    operation::{
        plan::Work,
        state::{Key, Operation},
    },
};

/// An exchange in which no node sends this much is over before its rows would be in.
const LARGE: u64 = 256 << 10;
/// The operations of a group for which rows are kept at a time.
const MOST_PENDING: usize = 64;
/// The rows whose itineraries are remembered.
const MOST_HABITS: usize = 8;
/// Lengths are cut to this, so that no sum overflows.
const MOST_LENGTH: u64 = 1 << 44;

/// What a group knows of its exchanges.
#[derive(Default)]
pub(crate) struct CountMatrices {
    /// By operation, and then by node.
    pending: FxHashMap<u64, FxHashMap<Node, Row>>,
    /// CountMatrices that this node has had, oldest first.
    recent: Vec<(Vec<u64>, Rc<SendOrder>)>,
}

impl CountMatrices {
    #[inline]
    pub(crate) fn forget(&mut self, sequence: u64) {
        if !self.pending.is_empty() {
            self.pending.remove(&sequence);
        }
    }

    fn of(&mut self, sequence: u64) -> Option<&mut FxHashMap<Node, Row>> {
        let has_room = self.pending.len() < MOST_PENDING || self.pending.contains_key(&sequence);
        has_room.then(|| self.pending.entry(sequence).or_default())
    }
}

impl Operation {
    /// The receiver and the length of each block that takes turns. All local ranks have called.
    fn blocks_to_pace(&self) -> impl Iterator<Item = (Node, u64)> {
        self.plan.steps.iter().filter_map(|step| {
            let Work::Send { value, .. } = step.work else { return None };
            let Work::Read { caller, block } = self.plan.steps[value as usize].work else { return None };
            let length = self.callers[caller].as_ref()?.input.blocks().get(block).len;
            (length > self.plan.turns.as_ref()?.one_shot).then_some((step.peer, length))
        })
    }
}

impl Engine {
    pub(crate) fn hear_row(&mut self, id: GroupId, from: Node, row: Row) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let Some(place) = group.map.place_of(from) else { return };
        let key = Key { sequence: row.sequence, source: None };
        let is_over = group.all_called(key.sequence) && !group.operations.contains_key(&key);
        if !is_over
            && row.lengths.len() == group.map.nodes.len()
            && let Some(rows) = group.rows.of(key.sequence)
            && rows.insert(place, row).is_none()
        {
            self.gather_rows(id, key);
        }
    }

    /// Shares this node's row if it is known and wanted, and plans the exchange once all are in.
    pub(crate) fn gather_rows(&mut self, id: GroupId, key: Key) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let operation = group.operations.get(&key).and_then(|&handle| find(&mut self.operations, handle));
        let Some(operation) = operation.filter(|operation| operation.absent == 0) else { return };
        let Some(rules) = operation.plan.turns.as_ref().and_then(|turns| turns.by_rows) else { return };
        let (here, nodes, sequence) = (group.map.here, group.map.nodes.len(), key.sequence);

        if !std::mem::replace(&mut operation.row_is_shared, true) {
            let large = operation.blocks_to_pace().map(|(_, length)| length).sum::<u64>() >= LARGE;
            let wanted = large || group.rows.pending.contains_key(&sequence);
            let Some(rows) = wanted.then(|| group.rows.of(sequence)).flatten() else {
                operation.row_is_shared = false;
                return;
            };
            let mut row = Row { sequence, lengths: vec![0; nodes], longest: 0, is_answer: !large };
            for (to, length) in operation.blocks_to_pace() {
                row.lengths[to.index()] += length;
                row.longest = row.longest.max(length);
            }
            rows.insert(here, row.clone());
            let habit = group.rows.recent.iter().find(|(lengths, _)| *lengths == row.lengths);
            operation.follow(&mut self.flow, habit.map(|(_, order)| order.clone()));
            group.map.others().for_each(|node| self.flow.tell(node, id, News::Row(row.clone())));
        }

        let Some(rows) = group.rows.pending.get(&sequence).filter(|rows| rows.len() == nodes) else { return };
        let matrix = Matrix::new(rows.iter().flat_map(|(from, row)| {
            (0..).zip(&row.lengths).map(|(to, &length)| Message { from: from.0, to, length: length.min(MOST_LENGTH) })
        }));
        if matrix.messages().len() <= MOST_MESSAGES {
            let longest = rows.values().map(|row| row.longest.min(MOST_LENGTH)).max().unwrap_or(0);
            let order = Rc::new(SendOrder::new(&mut self.exchanges, &matrix, longest, rules, (here, nodes)));
            let (own, recent) = (&rows[&here].lengths, &mut group.rows.recent);
            recent.retain(|(lengths, _)| lengths != own);
            recent.drain(..(recent.len() + 1).saturating_sub(MOST_HABITS));
            recent.push((own.clone(), order.clone()));
            operation.follow(&mut self.flow, Some(order));
        }
    }
}
