//! Split messages: peels perfect matchings off the padded matrix, so the cost is the busiest port's load.
//!
//! Each matching's least cell is nearly as large as any could be, which keeps the steps few. That
//! bottleneck never rises, so cells wait in levels by size and are opened from the top as they are needed.

use super::{
    matching::Matching,
    matrix::{Matrix, Steps},
};

/// Amounts that agree in this many bits after their first share a level.
const PRECISION: u32 = 3;

fn level(amount: u128) -> usize {
    let dropped = (u128::BITS - amount.leading_zeros()).saturating_sub(PRECISION + 1);
    ((dropped as usize) << PRECISION) + (amount >> dropped) as usize
}

pub(super) fn steps(matrix: &Matrix, quantum: u64) -> Steps {
    let mut matching = Matching::new(matrix.messages(), |length| length.div_ceil(quantum));
    // The closed cells. Level 0 has the spent ones, and the levels that have been popped are open.
    let mut levels = vec![Vec::new(); level(matching.load) + 1];
    for (number, cell) in matching.cells.iter().enumerate() {
        levels[level(cell.left)].push(number);
    }
    let mut steps = Steps::default();
    while levels.len() > 1 {
        levels.pop().into_iter().flatten().for_each(|cell| matching.open(cell));
        while matching.complete() {
            let rows = 0..matching.size();
            let Some(amount) = rows.clone().map(|row| matching.cells[matching.cell_of(row)].left).min() else { break };
            let most = u64::try_from(amount).unwrap_or(u64::MAX).saturating_mul(quantum);
            steps.push(rows.filter_map(|row| {
                let cell = matching.cell_of(row);
                matching.cells[cell].left -= amount;
                if let Some(closed) = levels.get_mut(level(matching.cells[cell].left)) {
                    closed.push(cell);
                    matching.close(cell);
                }
                matching.take(cell, most)
            }));
        }
    }
    steps
}
