//! Which of the nodes that answer go on together, when some of them have lost each other.

use muster_api::Node;

/// Two living nodes without a link, the lower first. A group with both would only fail again.
pub(super) type Cut = (Node, Node);

/// The nodes to leave out, so that no cut remains. It takes the node with the most cuts first, and of equals the one
/// with the fewest `ranks`, and then the last.
pub(super) fn excluded(mut cuts: Vec<Cut>, ranks: impl Fn(Node) -> usize) -> Vec<Node> {
    let mut excluded = Vec::new();
    loop {
        let mut ends: Vec<Node> = cuts.iter().flat_map(|&(a, b)| [a, b]).collect();
        ends.sort_unstable();
        let worst = ends.chunk_by(Node::eq).max_by_key(|same| (same.len(), usize::MAX - ranks(same[0])));
        let Some(&[worst, ..]) = worst else { return excluded };
        cuts.retain(|&(a, b)| a != worst && b != worst);
        excluded.push(worst);
    }
}
