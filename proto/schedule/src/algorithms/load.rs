//! What an algorithm asks of the nodes and the links.

use super::shape::Shape;
use crate::topology::domain::UplinkLoad;

/// What a frame costs in a batch of them, as a share of the gap.
pub(crate) const FRAME_SHARE: f64 = 1.0 / 8.0;

/// What an algorithm asks of its busiest node and link. Amounts of data are in blocks.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    /// The messages on the longest path.
    pub rounds: f64,
    /// The batches of frames that a node sends and receives for each slab.
    pub writes: f64,
    /// The frames in those batches, where that is more than one each.
    pub frames: f64,
    /// How many frames a block's slab is cut into.
    pub parts: f64,
    /// What a link carries in its busier direction.
    pub wire: f64,
    /// For how many frames' time the last link idles while the pipeline fills.
    pub fill: f64,
    /// What a node's combines read.
    pub combined: f64,
    /// What reaches one node from several at once.
    pub incast: f64,
    /// Whether a few flows share a link, though too few to need pacing.
    pub contended: bool,
    /// The frames that all nodes together send for each slab, unless all are as busy as the busiest.
    pub messages: Option<f64>,
    /// What it asks of the uplinks, unless every node sends as much to each of the others.
    pub uplinks: Option<UplinkLoad>,
}

impl Load {
    pub(crate) const NONE: Load = Load {
        rounds: 0.0,
        writes: 0.0,
        frames: 0.0,
        parts: 1.0,
        wire: 0.0,
        fill: 0.0,
        combined: 0.0,
        incast: 0.0,
        contended: false,
        messages: None,
        uplinks: None,
    };

    /// This phase and then another, which cuts blocks alike and has the same busiest node.
    pub(crate) fn then(self, next: Load) -> Load {
        Load {
            rounds: self.rounds + next.rounds,
            writes: self.writes + next.writes,
            frames: self.frames + next.frames,
            parts: self.parts,
            wire: self.wire + next.wire,
            fill: self.fill + next.fill,
            combined: self.combined + next.combined,
            incast: self.incast + next.incast,
            contended: self.contended || next.contended,
            messages: self.messages.zip(next.messages).map(|(first, second)| first + second),
            uplinks: self.uplinks.zip(next.uplinks).map(|(first, second)| first.then(second)),
        }
    }

    /// What it asks of the uplinks, if there are any.
    pub(crate) fn on_uplinks(&self, shape: &Shape) -> UplinkLoad {
        let Some(network) = shape.network() else { return UplinkLoad::default() };
        self.uplinks.unwrap_or_else(|| {
            let sizes = network.parts().into_iter().map(|part| f64::from(part.size()));
            let pairs = sizes.map(|size| size * (shape.peers + 1.0 - size)).fold(0.0, f64::max);
            UplinkLoad { wire: self.wire * pairs / shape.peers, crossings: self.rounds }
        })
    }

    /// The same, where all its messages go to the root's node or come from it. Without a root, that is the first.
    pub(crate) fn star(self, shape: &Shape) -> Load {
        let rack = shape.network().and_then(|network| network.path(shape.root.0).last());
        let away = rack.map(|rack| f64::from(shape.nodes - rack.size()) / shape.peers);
        Load { uplinks: away.map(|away| UplinkLoad { wire: self.wire * away, crossings: self.rounds }), ..self }
    }

    /// The busiest node's messages for each slab, in gaps.
    pub(crate) fn gaps(&self) -> f64 {
        self.writes + (self.frames - self.writes).max(0.0) * FRAME_SHARE
    }

    /// The `writes` of an average node.
    pub(crate) fn mean_writes(&self, shape: &Shape) -> f64 {
        self.messages.map_or(self.writes, |messages| 2.0 * messages / f64::from(shape.nodes))
    }

    /// The `wire` of an average node.
    pub(crate) fn mean_wire(&self, shape: &Shape) -> f64 {
        self.messages.map_or(self.wire, |messages| messages / self.parts / f64::from(shape.nodes))
    }
}
