//! The messages of an exchange, and their steps.

use rustc_hash::FxHashMap;

/// What one port sends to another, or a piece of that. Senders and receivers are numbered apart, so
/// a message with `from == to` is like any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct Message {
    /// The sender.
    pub from: u32,
    /// The receiver.
    pub to: u32,
    /// In any unit.
    pub length: u64,
}

/// The lengths of all the messages of an exchange.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Matrix(pub(super) Vec<Message>);

impl Matrix {
    /// Takes messages in any order. Those of one pair are summed, saturating, and empty ones are dropped.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Matrix {
        let mut messages: Vec<Message> = messages.into_iter().filter(|message| message.length > 0).collect();
        messages.sort_unstable();
        messages.dedup_by(|next, kept| {
            let same = (next.from, next.to) == (kept.from, kept.to);
            if same {
                kept.length = kept.length.saturating_add(next.length);
            }
            same
        });
        Matrix(messages)
    }

    /// The messages, by sender and then by receiver.
    pub fn messages(&self) -> &[Message] {
        &self.0
    }

    /// The most that one port sends or receives. No steps cost less.
    pub fn lower_bound(&self) -> u128 {
        busiest(&self.0, |message| message.length)
    }

    /// The most messages that one port sends or receives.
    pub fn fewest_steps(&self) -> usize {
        busiest(&self.0, |_| 1) as usize
    }
}

/// The largest sum of `amount` at one port, over messages that are sorted by sender.
pub(super) fn busiest(messages: &[Message], amount: impl Fn(&Message) -> u64) -> u128 {
    let mut received = FxHashMap::<u32, u128>::default();
    let mut most = 0;
    for row in messages.chunk_by(|a, b| a.from == b.from) {
        let mut sent = 0;
        for message in row {
            sent += u128::from(amount(message));
            *received.entry(message.to).or_default() += u128::from(amount(message));
        }
        most = most.max(sent);
    }
    received.into_values().fold(most, u128::max)
}

/// Steps, in order. None is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Steps {
    pub(super) pieces: Vec<Message>,
    /// Where each step ends in `pieces`.
    ends: Vec<usize>,
}

impl Steps {
    /// Each step's messages, by sender.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[Message]> + Clone {
        (0..self.len()).map(|step| &self.pieces[step.checked_sub(1).map_or(0, |last| self.ends[last])..self.ends[step]])
    }

    /// How many steps there are.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there is nothing to send.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The sum of each step's longest message.
    pub fn cost(&self) -> u128 {
        self.iter().filter_map(|step| step.iter().map(|piece| u128::from(piece.length)).max()).sum()
    }

    pub(super) fn push(&mut self, step: impl IntoIterator<Item = Message>) {
        let start = self.pieces.len();
        self.pieces.extend(step);
        if self.pieces.len() > start {
            self.ends.push(self.pieces.len());
        }
    }
}
