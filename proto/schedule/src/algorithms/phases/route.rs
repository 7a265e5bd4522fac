//! Pieces reach all nodes, or are combined from all, in a pattern along each axis of a mesh.
//!
//! A node numbers the owners by their offset from itself, so all nodes make the same moves. A reduction
//! makes the moves of a spread backwards.

use muster_api::Node;

use super::{Held, Owners, Piece};
use crate::algorithms::{Applies, Builder, Load, Shape};
use crate::model::Value;
use crate::topology::{
    domain::UplinkLoad,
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
        shape.allows_partial_results(self.rounds())
    }

    pub(crate) fn rounds(&self) -> f64 {
        self.mesh.axes.iter().zip(&self.patterns).map(|(axis, it)| f64::from(it.rounds_and_moves(axis.side).0)).sum()
    }

    /// What one pass asks of the uplinks, if a move with the pieces of so many owners has `blocks` blocks.
    pub(crate) fn uplinks(&self, shape: &Shape, blocks: impl Fn(u32) -> f64) -> Option<UplinkLoad> {
        let (parts, most_senders) = shape.network().map(|network| (network.parts(), network.most_senders()))?;
        let racks = parts.iter().filter(|part| part.is_rack()).count() as u32;
        let mut load = UplinkLoad::default();
        for (axis, &pattern) in self.mesh.axes.iter().zip(&self.patterns) {
            let span = axis.stride * axis.side;
            if span + 1 < shape.nodes && parts.iter().all(|part| part.nodes.start.is_multiple_of(span)) {
                continue;
            }
            // A move takes the nodes that are that near the end of a rack out of it.
            for Move { distance, sent } in pattern.moves(axis.side) {
                let senders = (distance.min(axis.side - distance) * axis.stride).min(most_senders);
                load.wire += f64::from(senders) * blocks(sent.len() as u32 * axis.stride);
            }
            let rounds = pattern.rounds_and_moves(axis.side).0;
            load.crossings += f64::from(if pattern == Pattern::Ring { rounds.min(racks) } else { rounds });
        }
        Some(load)
    }

    /// The load of one pass in which a link carries `wire` blocks, in `frames` frames each way.
    pub(crate) fn load(&self, shape: &Shape, wire: f64, frames: f64) -> Load {
        let lines = || self.mesh.axes.iter().zip(&self.patterns).map(|(axis, &pattern)| (axis.side, pattern));
        let counts = || lines().map(|(side, pattern)| pattern.rounds_and_moves(side));
        let crowded = lines().any(|(side, pattern)| side > 2 && pattern != Pattern::Ring);
        Load {
            rounds: self.rounds(),
            writes: counts().map(|(_, moves)| 2.0 * f64::from(moves)).sum(),
            frames: 2.0 * frames,
            wire,
            incast: if crowded { wire } else { 0.0 },
            contended: self.mesh.axes.len() > 1,
            uplinks: self.uplinks(shape, |owners| wire * f64::from(owners) / shape.peers),
            ..Load::NONE
        }
    }

    /// The load of a pass among all nodes but the root's, which trades one part with each of them.
    pub(crate) fn load_with_root(&self, shape: &Shape) -> Load {
        let pass = self.load(shape, shape.crosses(), shape.peers);
        let star = Load { rounds: 1.0, wire: 1.0, ..Load::NONE }.star(shape);
        Load {
            rounds: pass.rounds + shape.crosses(),
            writes: (pass.writes + shape.crosses()).max(shape.peers),
            parts: shape.peers.max(1.0),
            fill: shape.peers,
            contended: true,
            uplinks: pass.then(star).uplinks,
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
