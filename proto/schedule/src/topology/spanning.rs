//! Trees over all nodes of a network that enter each of its domains once.

use super::{
    domain::{Domain, UplinkLoad},
    tree::{Family, Outline},
};

/// A tree's edges from parent to child. The edge to a node comes before those from it, which are in the order of sending.
///
/// One that is made `only` for a node may lack the edges that do not touch it.
pub(crate) struct Spanning(Vec<(u32, u32)>);

impl Spanning {
    /// Passes through all of a domain before it goes on to the next.
    pub(crate) fn chain(network: &Domain, root: u32) -> Spanning {
        fn visit(domain: &Domain, root: u32, order: &mut Vec<u32>) {
            order.extend(domain.is_node().then_some(domain.nodes.start));
            domain.children_from(entry(domain, root)).into_iter().for_each(|child| visit(child, root, order));
        }
        let mut order = Vec::new();
        visit(network, root, &mut order);
        Spanning(order.windows(2).map(|pair| (pair[0], pair[1])).collect())
    }

    /// In each domain a tree joins the nodes at which its children are entered, so the depths of the levels add up.
    /// `family` takes how many levels lie below the domain, a place and the number of places.
    pub(crate) fn by_levels(
        network: &Domain,
        root: u32,
        only: Option<u32>,
        family: &dyn Fn(usize, u32, u32) -> Family,
    ) -> Spanning {
        let mut edges = Vec::new();
        let mut pending = vec![network];
        while let Some(domain) = pending.pop() {
            let (children, level) =
                (domain.children_from(entry(domain, root)), domain.path(domain.nodes.start).count());
            for (place, parent) in (0..).zip(&children) {
                let (_, below) = family(level - 1, place, children.len() as u32);
                edges.extend(
                    below.into_iter().map(|child| (entry(parent, root), entry(children[child as usize], root))),
                );
            }
            pending.extend(
                children
                    .into_iter()
                    .filter(|child| !child.is_node() && only.is_none_or(|node| child.nodes.contains(&node))),
            );
        }
        Spanning(edges)
    }

    /// One of two trees in which no node has more than two children in all.
    ///
    /// A domain's children form a heap, in opposite orders in the two trees, so the inner places of one are leaves of
    /// the other. The domain's own children in the tree take the heap's last places.
    pub(crate) fn double(network: &Domain, root: u32, only: Option<u32>, reversed: bool) -> Spanning {
        let mut tree = Spanning(Vec::new());
        tree.add_heap(network, root, only, reversed, &[]);
        tree
    }

    fn add_heap(&mut self, domain: &Domain, root: u32, only: Option<u32>, reversed: bool, exits: &[u32]) {
        if only.is_some_and(|node| !domain.nodes.contains(&node) && !exits.contains(&node)) {
            return;
        }
        if domain.is_node() {
            return self.0.extend(exits.iter().map(|&exit| (domain.nodes.start, exit)));
        }
        let mut heap = domain.children_from(entry(domain, root));
        // The root feeds both trees, so its part of the domain has one child in each, and stands above the heap.
        let above = domain.nodes.contains(&root).then(|| heap.remove(0));
        if reversed {
            heap.reverse();
        }
        let entries = heap.iter().map(|child| if reversed { child.nodes.end - 1 } else { child.nodes.start });
        let entries: Vec<u32> = entries.chain(exits.iter().copied()).collect();
        if let Some(above) = above {
            self.add_heap(above, root, only, reversed, if heap.is_empty() { exits } else { &entries[..1] });
        }
        for (place, child) in heap.into_iter().enumerate() {
            let [first, end] = [1, 3].map(|offset| entries.len().min(2 * place + offset));
            self.add_heap(child, root, only, reversed, &entries[first..end]);
        }
    }

    /// The parent and the children of a node.
    pub(crate) fn family(&self, node: u32) -> (Option<u32>, Vec<u32>) {
        let parent = self.0.iter().find(|edge| edge.1 == node).map(|edge| edge.0);
        (parent, self.0.iter().filter(|edge| edge.0 == node).map(|edge| edge.1).collect())
    }

    pub(crate) fn outline(&self, network: &Domain) -> Outline {
        let mut children = vec![0_u32; network.size() as usize];
        self.0.iter().for_each(|&(parent, _)| children[parent as usize] += 1);
        // For the path to each node: its edges, those between racks, and the children of the nodes above.
        let mut paths = vec![[0; 3]; children.len()];
        let (mut between_racks, mut neighbours) = (Vec::new(), 0);
        for &(parent, child) in &self.0 {
            let [depth, crossings, above] = paths[parent as usize];
            let (crosses, siblings) = (network.uplinks(parent, child).next().is_some(), children[parent as usize]);
            paths[child as usize] = [depth + 1, crossings + u32::from(crosses), above + siblings];
            between_racks.extend(crosses.then_some((parent, child)));
            neighbours = neighbours.max(siblings + depth.min(1));
        }
        let [depth, crossings, above] =
            [0, 1, 2].map(|figure| f64::from(paths.iter().map(|path| path[figure]).max().unwrap_or(0)));
        let children = f64::from(children.into_iter().max().unwrap_or(0));
        let uplinks = UplinkLoad { crossings, ..network.load(between_racks) };
        Outline { depth, children, neighbours: neighbours.into(), fill: above - children, uplinks: Some(uplinks) }
    }
}

/// The node at which a tree enters a domain.
fn entry(domain: &Domain, root: u32) -> u32 {
    if domain.nodes.contains(&root) { root } else { domain.nodes.start }
}
