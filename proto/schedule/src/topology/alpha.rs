//! The α-tree, after Bernaschi, Iannello and Crea: a node keeps the share α of its places, hands the rest
//! to one child, and both go on alike.
//!
//! If a sender is free again after s and its child can forward after t, then N(T) = N(T-s) + N(T-t)
//! places are reached by the time T. Taking α = N(T-s) / N(T), for the least T that reaches all, is optimal.

use super::tree::{Family, Outline};

/// The ticks in s.
const SEND: usize = 4;

/// t, in ticks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lag(u32);

impl Lag {
    /// Rounds `forward` / `send`. Past the number of places, any ratio gives the flat tree.
    pub(crate) fn new(send: f64, forward: f64, places: u32) -> Lag {
        let ticks = (forward / send * SEND as f64 + 0.5) as u32;
        Lag(ticks.clamp(SEND as u32, SEND as u32 * places))
    }
}

pub(crate) struct Alpha {
    lag: usize,
    places: u32,
    /// N, up to the first time at which it holds all places.
    reached: Vec<u32>,
}

impl Alpha {
    pub(crate) fn new(lag: Lag, places: u32) -> Alpha {
        let (lag, mut reached) = (lag.0 as usize, vec![1; lag.0 as usize]);
        while reached[reached.len() - 1] < places {
            reached.push(reached[reached.len() - SEND] + reached[reached.len() - lag]);
        }
        Alpha { lag, places, reached }
    }

    /// The sizes of the subtrees under a node that is responsible for `places`, in the order of sending.
    pub(crate) fn subtrees(&self, mut places: u32) -> impl Iterator<Item = u32> {
        std::iter::from_fn(move || {
            let time = (places > 1).then(|| self.reached.partition_point(|&reached| reached < places))?;
            let share = u64::from(places) * u64::from(self.reached[time - self.lag]) / u64::from(self.reached[time]);
            let handed = share.max(1) as u32;
            places -= handed;
            Some(handed)
        })
    }

    /// The children of `place`, with their subtrees' sizes. Each takes the last of the places that are left.
    fn children(&self, place: u32, places: u32) -> impl Iterator<Item = (u32, u32)> {
        self.subtrees(places).scan(place + places, |end, size| {
            *end -= size;
            Some((*end, size))
        })
    }

    pub(crate) fn family(&self, place: u32) -> Family {
        let (mut parent, mut here, mut size) = (0, 0, self.places);
        while let Some(child) = self.children(here, size).find(|&(child, _)| child <= place) {
            (parent, (here, size)) = (here, child);
        }
        (parent, self.children(here, size).map(|(child, _)| child).collect())
    }

    pub(crate) fn outline(&self) -> Outline {
        let (depth, most, path) = self.measure(self.places);
        let children = f64::from(most);
        Outline { depth: depth.into(), children, neighbours: children, fill: f64::from(path) - children, uplinks: None }
    }

    /// A subtree's depth, the most children of any of its places, and the most of all places on one path.
    fn measure(&self, places: u32) -> (u32, u32, u32) {
        let (mut children, mut last, mut below) = (0, 0, (0, 0, 0));
        for size in self.subtrees(places) {
            children += 1;
            if std::mem::replace(&mut last, size) != size {
                let (depth, most, path) = self.measure(size);
                below = (below.0.max(depth + 1), below.1.max(most), below.2.max(path));
            }
        }
        (below.0, below.1.max(children), below.2 + children)
    }
}
