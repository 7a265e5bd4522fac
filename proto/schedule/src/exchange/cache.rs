//! The steps of recent matrices, so that a repeated pattern is planned once.

use std::{collections::VecDeque, sync::Arc};

use super::{
    matrix::{Matrix, Steps},
    method::Method,
};

const MOST_ENTRIES: usize = 16;
/// The messages and pieces that entries other than the latest may hold: 16 MiB.
const MOST_MESSAGES: usize = 1 << 20;

/// Remembers the steps of the last few matrices.
#[derive(Debug, Default)]
pub struct Cache {
    /// The latest first.
    entries: VecDeque<(Method, Matrix, Arc<Steps>)>,
}

impl Cache {
    /// As [`Matrix::steps`].
    pub fn steps(&mut self, matrix: &Matrix, method: Method) -> Arc<Steps> {
        let known = self.entries.iter().position(|entry| entry.0 == method && entry.1 == *matrix);
        let known = known.and_then(|place| self.entries.remove(place));
        let entry = known.unwrap_or_else(|| (method, matrix.clone(), Arc::new(matrix.steps(method))));
        let mut held = 0;
        self.entries.truncate(MOST_ENTRIES - 1);
        self.entries.retain(|(_, matrix, steps)| {
            held += matrix.messages().len() + steps.pieces.len();
            held <= MOST_MESSAGES
        });
        let steps = entry.2.clone();
        self.entries.push_front(entry);
        steps
    }
}
