//! The shapes of trees, over places that are numbered from the root's.

use super::domain::UplinkLoad;

/// The parent and children of a place. Place 0 has no parent to speak of. The child with the deepest
/// subtree comes first.
pub(crate) type Family = (u32, Vec<u32>);

/// A tree whose shape follows from its number of places.
#[derive(Clone, Copy)]
pub(crate) enum Tree {
    Flat,
    Chain,
    Binary,
    Binomial,
}

/// What the cost of a tree depends on.
#[derive(Clone, Copy)]
pub(crate) struct Outline {
    /// The edges on the longest path.
    pub depth: f64,
    /// The most children of any place, and the most neighbours.
    pub children: f64,
    pub neighbours: f64,
    /// For how many frames' time the last link idles, if a parent's children share its link evenly.
    pub fill: f64,
    /// Present if it was laid over racks.
    pub uplinks: Option<UplinkLoad>,
}

impl Tree {
    pub(crate) fn family(self, place: u32, places: u32) -> Family {
        match self {
            Tree::Flat => (0, if place == 0 { (1..places).collect() } else { Vec::new() }),
            Tree::Chain => (place.saturating_sub(1), (place + 1..places).take(1).collect()),
            Tree::Binary => (place.saturating_sub(1) / 2, (2 * place + 1..places).take(2).collect()),
            Tree::Binomial => {
                let bits = place.trailing_zeros().min(places.ilog2() + 1);
                let children = (0..bits).rev().map(|bit| place + (1 << bit));
                (place & place.wrapping_sub(1), children.filter(|&child| child < places).collect())
            }
        }
    }

    pub(crate) fn outline(self, places: u32) -> Outline {
        let (peers, log) = (f64::from(places - 1), f64::from(places.ilog2()));
        let one = peers.min(1.0);
        let (depth, children, neighbours, fill) = match self {
            Tree::Flat => (one, peers, peers, 0.0),
            Tree::Chain => (peers, one, peers.min(2.0), peers - one),
            Tree::Binary => (log, peers.min(2.0), peers.min(3.0), 2.0 * (log - one)),
            Tree::Binomial => {
                let children = places.next_power_of_two().ilog2().into();
                (log, children, children, log * (log - 1.0) / 2.0)
            }
        };
        Outline { depth, children, neighbours, fill, uplinks: None }
    }
}
