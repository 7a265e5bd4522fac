//! Whole messages in the fewest steps. The least cost is NP-hard to find, so heuristics compete.

use std::cmp::Reverse;

use super::{
    heaviest,
    matching::Matching,
    matrix::{Matrix, Message, Steps, busiest},
};

/// Gives each length steps of its own, if that takes no more than the fewest. One port is then busy
/// throughout, so the cost is the lower bound too. Many block-cyclic patterns are like this.
pub(super) fn by_length(matrix: &Matrix) -> Option<Steps> {
    let mut messages = matrix.messages().to_vec();
    messages.sort_by_key(|message| Reverse(message.length));
    let classes = messages.chunk_by(|a, b| a.length == b.length);
    let fewest = matrix.fewest_steps() as u128;
    classes.clone().try_fold(fewest, |spare, class| spare.checked_sub(busiest(class, |_| 1)))?;
    let mut steps = Steps::default();
    classes.for_each(|class| shortest_first(class, &mut steps));
    Some(steps)
}

pub(super) fn steps(matrix: &Matrix) -> Steps {
    let mut steps = Steps::default();
    shortest_first(matrix.messages(), &mut steps);
    heaviest::steps(matrix).filter(|other| other.cost() < steps.cost()).unwrap_or(steps)
}

/// Pads every port to the same number of messages, and makes each step's longest nearly as short as it can be.
fn shortest_first(messages: &[Message], steps: &mut Steps) {
    let mut matching = Matching::new(messages, |_| 1);
    let mut waiting = Vec::with_capacity(messages.len());
    for number in 0..matching.cells.len() {
        let cell = &matching.cells[number];
        if cell.length > 0 {
            waiting.push((cell.length, number));
        }
        if cell.left > u128::from(cell.length > 0) {
            matching.open(number);
        }
    }
    waiting.sort_unstable();
    // Opening cells one by one would take a fruitless search for each.
    let batch = matching.size() / 8;
    let mut waiting = &waiting[..];
    while let Some(&(limit, _)) = waiting.get(batch).or(waiting.last()) {
        let allowed;
        (allowed, waiting) = waiting.split_at(waiting.partition_point(|&(length, _)| length <= limit));
        allowed.iter().for_each(|&(_, cell)| matching.open(cell));
        while matching.complete() {
            steps.push((0..matching.size()).filter_map(|row| {
                let number = matching.cell_of(row);
                let cell = &mut matching.cells[number];
                cell.left -= 1;
                // A message that is still too long stays, and the cell's padding goes in its place.
                let stays = cell.length > limit;
                if cell.left == u128::from(stays) {
                    matching.close(number);
                }
                matching.take(number, if stays { 0 } else { limit })
            }));
        }
    }
}
