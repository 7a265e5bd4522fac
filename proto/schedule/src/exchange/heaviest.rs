//! Whole messages, where each step is the heaviest matching that covers every port with the most messages left.

use super::matrix::{Matrix, Message, Steps};

/// A matching takes the cube of the ports. This much in all is a few milliseconds.
const MOST_WORK: usize = 1 << 22;
/// Covering one more such port outweighs all the lengths of a step.
const COVER: i128 = 1 << 80;

/// Returns `None` if the matrix is too large.
pub(super) fn steps(matrix: &Matrix) -> Option<Steps> {
    let (messages, count) = (matrix.messages(), matrix.fewest_steps());
    let too_large = |size: usize| size.saturating_pow(3).saturating_mul(count) > MOST_WORK;
    if too_large(count) {
        return None;
    }
    let ports = |port: fn(&Message) -> u32| {
        let mut ports: Vec<u32> = messages.iter().map(port).collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    };
    let (senders, receivers) = (ports(|message| message.from), ports(|message| message.to));
    let size = senders.len().max(receivers.len());
    if too_large(size) {
        return None;
    }
    let place = |ports: &[u32], port| ports.partition_point(|&other| other < port);
    let mut left: Vec<_> = messages.iter().map(|&m| (place(&senders, m.from), place(&receivers, m.to), m)).collect();

    let mut steps = Steps::default();
    for most in (1..=count).rev() {
        let (mut sends, mut receives) = (vec![0; size], vec![0; size]);
        for &(row, column, _) in &left {
            sends[row] += 1;
            receives[column] += 1;
        }
        let mut weights = vec![vec![0; size]; size];
        for &(row, column, message) in &left {
            let covered = i128::from(sends[row] == most) + i128::from(receives[column] == most);
            weights[row][column] = i128::from(message.length) + covered * COVER;
        }
        let row_of = assign(&weights);
        steps.push(left.extract_if(.., |&mut (row, column, _)| row_of[column] == row).map(|(.., message)| message));
    }
    Some(steps)
}

/// The row for each column that makes the sum of a square matrix's weights largest, by the Hungarian method.
fn assign(weights: &[Vec<i128>]) -> Vec<usize> {
    let size = weights.len();
    // A last, imaginary column holds the row that is being placed.
    let (free, root) = (usize::MAX, size);
    let (mut row_of, mut before) = (vec![free; size + 1], vec![root; size]);
    let (mut row_price, mut column_price) = (vec![0; size], vec![0; size + 1]);
    for placed in 0..size {
        row_of[root] = placed;
        let (mut slack, mut in_tree) = (vec![i128::MAX; size + 1], vec![false; size + 1]);
        let mut column = root;
        while row_of[column] != free {
            in_tree[column] = true;
            let (row, mut nearest) = (row_of[column], (i128::MAX, root));
            for other in (0..size).filter(|&other| !in_tree[other]) {
                let gap = row_price[row] + column_price[other] - weights[row][other];
                if gap < slack[other] {
                    (slack[other], before[other]) = (gap, column);
                }
                nearest = nearest.min((slack[other], other));
            }
            for other in 0..=size {
                if in_tree[other] {
                    row_price[row_of[other]] -= nearest.0;
                    column_price[other] += nearest.0;
                } else {
                    slack[other] -= nearest.0;
                }
            }
            column = nearest.1;
        }
        while column != root {
            row_of[column] = row_of[before[column]];
            column = before[column];
        }
    }
    row_of
}
