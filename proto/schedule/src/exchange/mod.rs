//! Contention-free steps for an exchange in which any port may send to any other.
//!
//! In a step no port sends twice or receives twice, and a step costs its longest message. The idea of
//! ordering an exchange so is from Wang, Hu and Li (2007). The steps depend on the [`Matrix`] alone, and
//! only on integer arithmetic, so all nodes that know it find the same ones.
//!
//! ```
//! use muster_schedule::exchange::{Matrix, Message, Method};
//!
//! let matrix = Matrix::new([(0, 1, 5), (0, 2, 1), (1, 2, 4)].map(|(from, to, length)| Message { from, to, length }));
//! assert_eq!(matrix.steps(Method::Split { quantum: 1 }).cost(), matrix.lower_bound());
//! ```

mod cache;
mod heaviest;
mod matching;
mod plain;
mod split;
#[cfg(test)]
mod tests;
mod whole;

pub use cache::Cache;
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

/// How to find the steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    /// Messages stay whole. The steps are the fewest possible, and a heuristic keeps their cost low.
    Whole,
    /// Messages may be cut. Counted in whole quanta, the cost is the busiest port's load.
    Split {
        /// Each piece but a message's last is a multiple of this. A larger one gives fewer steps.
        quantum: u64,
    },
    /// In step k each port sends to the one k ahead.
    Rotation,
    /// Each message, from the longest down, takes the first step in which both its ports are free.
    Greedy,
}

/// The lengths of all the messages of an exchange.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Matrix(Vec<Message>);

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

    /// Orders the messages. It takes time in proportion to about the steps times the ports in use.
    pub fn steps(&self, method: Method) -> Steps {
        match method {
            Method::Whole => whole::by_length(self).unwrap_or_else(|| whole::steps(self)),
            Method::Split { quantum } => whole::by_length(self).unwrap_or_else(|| split::steps(self, quantum.max(1))),
            Method::Rotation => plain::rotation(self),
            Method::Greedy => plain::greedy(self),
        }
    }
}

/// The largest sum of `amount` at one port, over messages that are sorted by sender.
fn busiest(messages: &[Message], amount: impl Fn(&Message) -> u64) -> u128 {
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
    pieces: Vec<Message>,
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

    fn push(&mut self, step: impl IntoIterator<Item = Message>) {
        let start = self.pieces.len();
        self.pieces.extend(step);
        if self.pieces.len() > start {
            self.ends.push(self.pieces.len());
        }
    }
}
