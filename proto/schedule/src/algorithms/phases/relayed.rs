//! What the [direct](super::direct) phases become for compressed data that leaves its rack or zone. Each of the
//! network's top domains has one relay for each owner, so a piece crosses its uplink once each way. A term is then
//! compressed three times and not twice, however many nodes there are.

use std::ops::Range;

use muster_api::Node;

use super::{Held, Owners};
use crate::algorithms::{Builder, Load, Shape};
use crate::model::{Arithmetic, Placement};
use crate::topology::domain::{Domain, UplinkLoad};

/// The top domains, if an operation goes by their relays.
fn domains(arithmetic: Arithmetic, placement: &Placement) -> Option<&[Domain]> {
    placement.network().filter(|_| arithmetic == Arithmetic::Compressed).map(|network| &network.children[..])
}

/// The same for one phase. A flat algorithm is chosen for its few rounds, and keeps them.
pub(super) fn for_owners<'a>(b: &Builder<'a>, owners: Owners) -> Option<&'a [Domain]> {
    domains(b.arithmetic, b.placement).filter(|_| !matches!(owners, Owners::Only(_)))
}

/// What becomes of a direct algorithm's load.
pub(crate) fn load(shape: &Shape, direct: Load) -> Load {
    let Some(domains) = domains(shape.arithmetic, shape.placement) else { return direct };
    let crossing = |domain: &Domain| (shape.nodes - domain.size()).max((domains.len() as u32 - 1) * domain.size());
    let wire = direct.wire * f64::from(domains.iter().map(crossing).max().unwrap_or(0)) / shape.peers;
    Load { rounds: 2.0 * direct.rounds, uplinks: Some(UplinkLoad { wire, crossings: direct.rounds }), ..direct }
}

/// The node of a domain that handles the pieces of `owner`.
fn relay(domain: &Range<u32>, owner: u32) -> u32 {
    if domain.contains(&owner) { owner } else { domain.start + owner % (domain.end - domain.start) }
}

/// This node's domain, and its own relays in the others.
fn surroundings(b: &Builder, domains: &[Domain]) -> (Range<u32>, Vec<Node>) {
    let (home, away): (Vec<_>, _) = domains.iter().partition(|domain| domain.nodes.contains(&b.node.0));
    (home[0].nodes.clone(), away.iter().map(|domain| Node(relay(&domain.nodes, b.node.0))).collect())
}

pub(super) fn reduce(b: &mut Builder, owners: Owners, domains: &[Domain]) -> Held {
    let ((home, relays), here, placement) = (surroundings(b, domains), b.node, b.placement);
    let mut gathered = Vec::new();
    for (owner, piece) in
        (0..b.nodes).flat_map(|owner| owners.pieces(placement, Node(owner)).map(move |it| (owner, it)))
    {
        let (relay, own) = (Node(relay(&home, owner)), b.read_all(piece.block, piece.part));
        let own = b.combine(own);
        if relay == here {
            let term = |from| if from == here.0 { own } else { b.recv(Node(from), piece.part) };
            gathered.push((Node(owner), piece, home.clone().map(term).collect::<Vec<_>>()));
        } else {
            b.send(relay, own);
        }
    }
    let mut held = Held::new();
    for (owner, piece, mut inputs) in gathered {
        if owner == here {
            inputs.extend(relays.iter().map(|&from| b.recv(from, piece.part)));
            held.push((piece, b.complete(inputs)));
        } else {
            let partial = b.combine(inputs);
            b.send(owner, partial);
        }
    }
    held
}

pub(super) fn spread(b: &mut Builder, owners: Owners, own: Held, domains: &[Domain]) -> Held {
    let ((home, relays), here, placement) = (surroundings(b, domains), b.node, b.placement);
    for to in relays {
        own.iter().for_each(|&(_, value)| b.send(to, value));
    }
    let (mut held, neighbours) = (Held::new(), home.clone().map(Node).filter(|&node| node != here));
    // What this node passes on comes first, so that it waits for no neighbour.
    let (relayed, others): (Vec<_>, _) = (0..b.nodes).partition(|&owner| relay(&home, owner) == here.0);
    for owner in relayed.into_iter().map(Node) {
        let received = |piece: super::Piece| (piece, b.recv(owner, piece.part));
        let pieces = if owner == here { own.clone() } else { owners.pieces(placement, owner).map(received).collect() };
        for (piece, value) in pieces {
            neighbours.clone().for_each(|to| b.send(to, value));
            held.push((piece, value));
        }
    }
    for owner in others {
        let from = Node(relay(&home, owner));
        held.extend(owners.pieces(placement, Node(owner)).map(|piece| (piece, b.recv(from, piece.part))));
    }
    held
}
