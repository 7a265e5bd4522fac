//! The running results of a scan or an exclusive scan.

use muster_api::{Kind, Node, Rank};

use super::Owners;
use crate::algorithms::Builder;
use crate::model::{Part, Value};

/// A running fold is combined when it has this many inputs. Fewer would add a pass for every rank,
/// and more would have each result read more of its predecessors again.
const LONGEST_FOLD: usize = 3;

/// Whether any result holds the input of `rank`.
fn contributes(b: &Builder, rank: Rank) -> bool {
    b.signature.kind == Kind::Scan || rank.0 + 1 < b.placement.size()
}

fn has_result(b: &Builder, rank: Rank) -> bool {
    b.signature.kind == Kind::Scan || rank.0 > 0
}

/// The nodes with lower ranks than this one's and those with higher ones, each nearest first. A node's ranks must be
/// consecutive.
pub(crate) fn neighbours(b: &Builder) -> (Vec<Node>, Vec<Node>) {
    let mut nodes = b.placement.in_rank_order();
    let mut before: Vec<Node> = nodes.by_ref().take_while(|&node| node != b.node).collect();
    before.reverse();
    (before, nodes.collect())
}

/// Reads the whole input of each local rank that contributes.
pub(crate) fn read_inputs(b: &mut Builder) -> Vec<Value> {
    let ranks = &b.ranks[..b.ranks.partition_point(|&rank| contributes(b, rank))];
    ranks.iter().map(|&rank| b.read(rank, 0, Part::WHOLE)).collect()
}

/// Completes the results of consecutive `ranks` from their `inputs` and from `fold`, which holds all
/// lower ranks.
fn results(b: &mut Builder, ranks: &[Rank], inputs: &[Value], mut fold: Vec<Value>) -> Vec<Option<Value>> {
    let inclusive = b.signature.kind == Kind::Scan;
    let mut results = Vec::new();
    for (index, &rank) in ranks.iter().enumerate() {
        if !inclusive {
            results.push(has_result(b, rank).then(|| b.complete_with(fold.clone(), rank.0)));
        }
        if !inclusive && index + 1 == ranks.len() {
            break;
        }
        if fold.len() >= LONGEST_FOLD && b.arithmetic.cuts_folds() {
            fold = vec![b.combine(fold)];
        }
        fold.push(inputs[index]);
        if inclusive {
            results.push(Some(b.complete_with(fold.clone(), rank.0 + 1)));
        }
    }
    results
}

/// Writes the results of this node's ranks, which are consecutive. `fold` holds all lower ranks.
pub(crate) fn write_local(b: &mut Builder, inputs: &[Value], fold: Vec<Value>) {
    for (&rank, result) in b.ranks.iter().zip(results(b, b.ranks, inputs, fold)) {
        if let Some(result) = result {
            b.write(rank, 0, result);
        }
    }
}

/// Each owner takes its part of every rank's input, and gives back that part of every result.
pub(crate) fn on_owners(b: &mut Builder, owners: Owners) {
    let placement = b.placement;
    let part_of = |node| owners.pieces(placement, node).next().map(|piece| (node, piece.part));
    for (to, part) in b.destinations().filter_map(part_of) {
        for &rank in b.ranks {
            if contributes(b, rank) {
                let input = b.read(rank, 0, part);
                b.send(to, input);
            }
        }
    }
    if let Some((_, part)) = part_of(b.node) {
        serve(b, part);
    }
    for (from, part) in b.sources().filter_map(part_of) {
        for &rank in b.ranks {
            if has_result(b, rank) {
                let result = b.recv(from, part);
                b.write(rank, 0, result);
            }
        }
    }
}

fn serve(b: &mut Builder, part: Part) {
    let ranks: Vec<Rank> = (0..b.placement.size()).map(Rank).collect();
    let mut inputs = vec![None; ranks.len()];
    for from in b.sources().chain([b.node]) {
        for &rank in b.placement.ranks_of(from) {
            inputs[rank.index()] =
                contributes(b, rank).then(|| if from == b.node { b.read(rank, 0, part) } else { b.recv(from, part) });
        }
    }
    let inputs: Vec<Value> = inputs.into_iter().flatten().collect();
    let results = results(b, &ranks, &inputs, Vec::new());
    for to in b.destinations().chain([b.node]) {
        for &rank in b.placement.ranks_of(to) {
            match results[rank.index()] {
                Some(result) if to == b.node => b.write(rank, 0, result),
                Some(result) => b.send(to, result),
                None => {}
            }
        }
    }
}
