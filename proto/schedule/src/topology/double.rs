//! Two binary trees under one root, such that no place has children in both.

use super::tree::Family;

/// The places from 1 on, in order from left to right. The odd ones are leaves.
pub(crate) fn in_order(place: u32, places: u32) -> Family {
    if place == 0 {
        return (0, Vec::from_iter((places - 1).checked_ilog2().map(|bit| 1 << bit)));
    }
    let low = place.trailing_zeros();
    // Ancestors and children that would lie past the last place are skipped.
    let mut ancestors = (low + 1..=(places - 1).ilog2()).map(|bit| (place >> bit | 1) << bit);
    let left = low.checked_sub(1).map(|bit| place - (1 << bit));
    let right = (0..low).rev().map(|bit| place + (1 << bit)).find(|&child| child < places);
    (ancestors.find(|&parent| parent < places).unwrap_or(0), left.into_iter().chain(right).collect())
}

/// The same, rotated by one place, so that the even ones are leaves.
pub(crate) fn rotated(place: u32, places: u32) -> Family {
    let rotate = |place: u32, by: u32| if place == 0 { 0 } else { (place - 1 + by) % (places - 1) + 1 };
    let (parent, children) = in_order(rotate(place, 1), places);
    let back = |place| rotate(place, places.saturating_sub(2));
    (back(parent), children.into_iter().map(back).collect())
}
