//! The movements from which algorithms are composed.

pub(crate) mod direct;
pub(crate) mod hierarchy;
pub(crate) mod prefix;
pub(crate) mod relayed;
pub(crate) mod route;
pub(crate) mod tree;

use muster_api::Node;

use crate::algorithms::Builder;
use crate::model::{Part, Placement, Value};

/// A part of a block.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub block: u32,
    pub part: Part,
}

/// Pieces, and the values that stand for them on this node.
pub(crate) type Held = Vec<(Piece, Value)>;

/// Which node owns which piece: completes it in a reduction, or has it first when it is spread.
#[derive(Clone, Copy)]
pub(crate) enum Owners {
    /// Each node owns the blocks that are numbered as its ranks.
    Blocks,
    /// Each node owns a part of the only block.
    Parts,
    /// Each node but this one owns a part of the only block. It takes two nodes.
    PartsWithout(Node),
    /// This node owns all of the only block.
    Only(Node),
}

impl Owners {
    /// A node's number among the owners, where it is one.
    pub(crate) fn place_of(self, node: Node) -> u32 {
        node.0 - u32::from(matches!(self, Owners::PartsWithout(spared) if node > spared))
    }

    /// Undoes [`Owners::place_of`].
    pub(crate) fn node_at(self, place: u32) -> Node {
        Node(place + u32::from(matches!(self, Owners::PartsWithout(spared) if place >= spared.0)))
    }

    pub(crate) fn pieces(self, placement: &Placement, node: Node) -> impl Iterator<Item = Piece> + use<'_> {
        let nodes = placement.nodes();
        let (ranks, part) = match self {
            Owners::Blocks => (placement.ranks_of(node), None),
            Owners::Parts => (&[][..], Some(Part { index: node.0, of: nodes })),
            Owners::PartsWithout(spared) => {
                (&[][..], (node != spared).then(|| Part { index: self.place_of(node), of: nodes - 1 }))
            }
            Owners::Only(owner) => (&[][..], (node == owner).then_some(Part::WHOLE)),
        };
        let blocks = ranks.iter().map(|rank| Piece { block: rank.0, part: Part::WHOLE });
        blocks.chain(part.map(|part| Piece { block: 0, part }))
    }
}

/// Reads each local rank's only block, as the piece that it fills in an allgather.
pub(crate) fn read_own_blocks(b: &mut Builder) -> Held {
    let pieces = Owners::Blocks.pieces(b.placement, b.node);
    pieces.zip(b.read_all(0, Part::WHOLE)).collect()
}

/// Writes each piece to all local ranks that have an output.
pub(crate) fn write_to_all(b: &mut Builder, held: Held) {
    for (piece, value) in held {
        b.write_all(piece.block, value);
    }
}

/// Writes each of this node's [`Owners::Blocks`] to the rank that has its number.
pub(crate) fn write_own_blocks(b: &mut Builder, held: Held) {
    for (&rank, (_, value)) in b.ranks.iter().zip(held) {
        b.write(rank, 0, value);
    }
}
