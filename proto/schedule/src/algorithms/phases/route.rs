//! Pieces reach all nodes, or are combined from all, in a pattern along each axis of a mesh.
//!
//! A node numbers the owners by their offset from itself, so all nodes make the same moves. A reduction
//! makes the moves of a spread backwards.

use muster_api::Node;

use super::{Held, Owners, Piece};
use crate::algorithms::{Applies, Builder, Load, Shape};
use crate::model::Value;
use crate::topology::{
    mesh::Mesh,
    pattern::{Move, Pattern},
};

/// The way of all pieces among their owners.
pub(crate) struct Route {
    pub mesh: Mesh,
    /// One for each axis, in the order of a spread.
    patterns: Vec<Pattern>,
}

impl Route {
    pub(crate) fn line(owners: u32, pattern: Pattern) -> Route {
        Route::spreading(owners, &[pattern])
    }

    /// The route on which a spread runs `patterns` in turn. Where they [do not fit](Route::fits) it is empty.
    pub(crate) fn spreading(owners: u32, patterns: &[Pattern]) -> Route {
        let mesh = Mesh::exact(owners, patterns.len()).unwrap_or(Mesh { axes: Vec::new() });
        Route { mesh, patterns: patterns.to_vec() }
    }

    /// The route on which a reduction runs `patterns` in turn.
    pub(crate) fn reducing(owners: u32, patterns: &[Pattern]) -> Route {
        let mut route = Route::spreading(owners, patterns);
        route.patterns.reverse();
        route
    }

    pub(crate) fn fits(&self) -> Applies {
        match (self.mesh.axes.len(), self.patterns.len()) {
            (0, 2) => Err("it needs the number of nodes to be a product of two factors"),
            (0, _) => Err("it needs the number of nodes to be a product of three factors"),
            _ => Ok(()),
        }
    }

    pub(crate) fn can_reduce(&self, shape: &Shape) -> Applies {
        self.fits()?;
        shape.allows_partial_results(self.load(0.0, 0.0).rounds)
    }

    /// The load of one pass in which a link carries `wire` blocks, in `frames` frames each way.
    pub(crate) fn load(&self, wire: f64, frames: f64) -> Load {
        let lines = || self.mesh.axes.iter().zip(&self.patterns).map(|(axis, &pattern)| (axis.side, pattern));
        let counts = || lines().map(|(side, pattern)| pattern.rounds_and_moves(side));
        let crowded = lines().any(|(side, pattern)| side > 2 && pattern != Pattern::Ring);
        Load {
            rounds: counts().map(|(rounds, _)| f64::from(rounds)).sum(),
            writes: counts().map(|(_, moves)| 2.0 * f64::from(moves)).sum(),
            frames: 2.0 * frames,
            wire,
            incast: if crowded { wire } else { 0.0 },
            contended: self.mesh.axes.len() > 1,
            ..Load::NONE
        }
    }

    /// The load of a pass among all nodes but the root's, which trades one part with each of them.
    pub(crate) fn load_with_root(&self, shape: &Shape) -> Load {
        let pass = self.load(shape.crosses(), shape.peers);
        Load {
            rounds: pass.rounds + shape.crosses(),
            writes: (pass.writes + shape.crosses()).max(shape.peers),
            parts: shape.peers.max(1.0),
            fill: shape.peers,
            contended: true,
            ..pass
        }
    }

    fn moves(&self) -> Vec<Move> {
        let along = self.mesh.axes.iter().zip(&self.patterns).flat_map(|(axis, pattern)| {
            pattern.moves(axis.side).into_iter().map(|Move { distance, sent }| Move {
                distance: distance * axis.stride,
                sent: sent.start * axis.stride..sent.end * axis.stride,
            })
        });
        along.collect()
    }

    /// The nodes that are `offset` ahead of this one and behind it.
    fn around(&self, b: &Builder, owners: Owners, offset: u32) -> (Node, Node) {
        let place = owners.place_of(b.node);
        (owners.node_at(self.mesh.ahead(place, offset)), owners.node_at(self.mesh.behind(place, offset)))
    }

    /// Each piece starts on its owner and reaches every other. Returns all pieces.
    pub(crate) fn spread(&self, b: &mut Builder, owners: Owners, own: Held) -> Held {
        let mut held = vec![own];
        for Move { distance, sent } in self.moves() {
            let (to, from) = self.around(b, owners, distance);
            sent.clone().flat_map(|offset| &held[offset as usize]).for_each(|&(_, value)| b.send(to, value));
            for offset in sent {
                let pieces = owners.pieces(b.placement, self.around(b, owners, distance + offset).1);
                held.push(pieces.map(|piece| (piece, b.recv(from, piece.part))).collect());
            }
        }
        held.concat()
    }

    /// Each piece takes up the inputs of every owner's node. Returns, for this node's pieces, what is left
    /// to combine.
    pub(crate) fn collect(&self, b: &mut Builder, owners: Owners) -> Vec<(Piece, Vec<Value>)> {
        let pieces_at = |offset| owners.pieces(b.placement, self.around(b, owners, offset).0);
        let count = self.mesh.axes.iter().map(|axis| axis.side).product();
        let mut partials: Vec<Vec<(Piece, Vec<Value>)>> =
            (0..count).map(|offset| pieces_at(offset).map(|piece| (piece, Vec::new())).collect()).collect();
        for Move { distance, sent } in self.moves().into_iter().rev() {
            let (to, from) = self.around(b, owners, distance);
            for (piece, mut inputs) in partials.split_off((distance + sent.start) as usize).into_iter().flatten() {
                inputs.extend(b.read_all(piece.block, piece.part));
                let partial = b.combine(inputs);
                b.send(to, partial);
            }
            for (piece, inputs) in partials[sent.start as usize..sent.end as usize].iter_mut().flatten() {
                inputs.push(b.recv(from, piece.part));
            }
        }
        let mut own = partials.concat();
        own.iter_mut().for_each(|(piece, inputs)| inputs.extend(b.read_all(piece.block, piece.part)));
        own
    }

    /// Completes each piece on its owner. All nodes must be owners.
    pub(crate) fn reduce(&self, b: &mut Builder, owners: Owners) -> Held {
        self.collect(b, owners).into_iter().map(|(piece, inputs)| (piece, b.complete(inputs))).collect()
    }
}
