//! Pieces go straight to their owners, or straight from them.

use super::{Held, Owners, relayed};
use crate::algorithms::Builder;
use crate::model::Value;

/// Completes each piece on its owner in one combine, so it keeps every arithmetic rule.
pub(crate) fn reduce(b: &mut Builder, owners: Owners) -> Held {
    if let Some(domains) = relayed::for_owners(b, owners) {
        return relayed::reduce(b, owners, domains);
    }
    let locally = b.arithmetic.combines_locally();
    for to in b.destinations() {
        for piece in owners.pieces(b.placement, to) {
            let mut values = b.read_all(piece.block, piece.part);
            if locally {
                values = vec![b.combine(values)];
            }
            values.into_iter().for_each(|value| b.send(to, value));
        }
    }

    // Each input stands under the lowest rank in it.
    let mut inputs: Vec<_> = owners.pieces(b.placement, b.node).map(|piece| (piece, Vec::new())).collect();
    for from in b.sources() {
        let ranks = b.placement.ranks_of(from);
        for (piece, inputs) in &mut inputs {
            for &rank in if locally { &ranks[..1] } else { ranks } {
                inputs.push((rank, b.recv(from, piece.part)));
            }
        }
    }
    let mut held = Held::new();
    for (piece, mut inputs) in inputs {
        inputs.extend(b.ranks.iter().copied().zip(b.read_all(piece.block, piece.part)));
        inputs.sort_unstable_by_key(|&(rank, _)| rank);
        let inputs: Vec<Value> = inputs.into_iter().map(|(_, value)| value).collect();
        held.push((piece, b.complete(inputs)));
    }
    held
}

/// Sends this node's pieces to every node, and returns all pieces.
pub(crate) fn spread(b: &mut Builder, owners: Owners, own: Held) -> Held {
    if let Some(domains) = relayed::for_owners(b, owners) {
        return relayed::spread(b, owners, own, domains);
    }
    for to in b.destinations() {
        own.iter().for_each(|&(_, value)| b.send(to, value));
    }
    receive_all(b, owners, own)
}

/// Sends this node's pieces to the root's node, and returns all pieces there and none elsewhere.
pub(crate) fn gather(b: &mut Builder, owners: Owners, own: Held) -> Held {
    let root = b.root_node();
    if b.node == root {
        return receive_all(b, owners, own);
    }
    own.into_iter().for_each(|(_, value)| b.send(root, value));
    Held::new()
}

fn receive_all(b: &mut Builder, owners: Owners, mut held: Held) -> Held {
    for from in b.sources() {
        held.extend(owners.pieces(b.placement, from).map(|piece| (piece, b.recv(from, piece.part))));
    }
    held
}
