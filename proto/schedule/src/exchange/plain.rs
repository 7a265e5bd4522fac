//! The two usual orders, to compare with.

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::FxHashMap;

use super::matrix::{Matrix, Message, Steps};

pub(super) fn rotation(matrix: &Matrix) -> Steps {
    let messages = matrix.messages();
    let ports = messages.iter().map(|message| u64::from(message.from.max(message.to)) + 1).max().unwrap_or(1);
    gather(messages.iter().map(|&m| ((ports + u64::from(m.to) - u64::from(m.from)) % ports, m)))
}

pub(super) fn greedy(matrix: &Matrix) -> Steps {
    let messages = matrix.messages();
    let mut order: Vec<usize> = (0..messages.len()).collect();
    order.sort_by_key(|&number| Reverse(messages[number].length));
    // A bit for each step in which a port is busy.
    let (mut sending, mut receiving) = (FxHashMap::<u32, Vec<u64>>::default(), FxHashMap::<u32, Vec<u64>>::default());
    let mut step_of = vec![0; messages.len()];
    for number in order {
        let Message { from, to, .. } = messages[number];
        let ports = [sending.entry(from).or_default(), receiving.entry(to).or_default()];
        let busy = |word: usize| ports[0].get(word).unwrap_or(&0) | ports[1].get(word).unwrap_or(&0);
        let word = (0..).take_while(|&word| busy(word) == u64::MAX).count();
        let bit = busy(word).trailing_ones();
        for port in ports {
            port.resize(port.len().max(word + 1), 0);
            port[word] |= 1 << bit;
        }
        step_of[number] = word as u64 * 64 + u64::from(bit);
    }
    gather(step_of.into_iter().zip(messages.iter().copied()))
}

/// Makes a step of the messages that have the same number.
fn gather(numbered: impl Iterator<Item = (u64, Message)>) -> Steps {
    let mut by_step = BTreeMap::<u64, Vec<Message>>::new();
    numbered.for_each(|(step, message)| by_step.entry(step).or_default().push(message));
    let mut steps = Steps::default();
    by_step.into_values().for_each(|step| steps.push(step));
    steps
}
