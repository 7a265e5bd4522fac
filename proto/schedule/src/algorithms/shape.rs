//! What an algorithm needs to know to say whether it applies and what it costs.

use muster_api::{Node, Signature};

use crate::model::{Arithmetic, Placement};
use crate::topology::{alpha::Lag, domain::Domain, pattern::Pattern, tree::Tree};

/// Nothing if an algorithm applies, or else why it does not.
pub(crate) type Applies = Result<(), &'static str>;

/// What one of a family of algorithms runs along each axis, in the order of running.
#[derive(Clone, Copy, Default)]
pub(crate) struct Phases {
    pub trees: &'static [Tree],
    pub patterns: &'static [Pattern],
}

/// A summary of an operation and its placement. Counts are floats, for the cost model.
#[derive(Clone, Copy)]
pub(crate) struct Shape<'a> {
    pub placement: &'a Placement,
    /// The root's node.
    pub root: Node,
    /// Those of the algorithm that is being asked.
    pub phases: Phases,
    /// What shapes an α-tree.
    pub lag: Lag,
    pub arithmetic: Arithmetic,
    pub nodes: u32,
    /// The nodes other than any one.
    pub peers: f64,
    pub ranks: f64,
    /// The ranks on the fullest node.
    pub most: f64,
    /// The ranks that are not on the emptiest node.
    pub remote: f64,
    /// The ranks that are not on the root's node.
    pub away_from_root: f64,
    /// The most pairs of ranks that have exactly one rank on some one node.
    pub crossing: f64,
}

impl<'a> Shape<'a> {
    /// The root must be in the placement.
    pub(crate) fn new(signature: &Signature, placement: &'a Placement, lag: Lag) -> Self {
        let (size, nodes) = (placement.size(), placement.nodes());
        let ranks = f64::from(size);
        let on = |node: Node| placement.ranks_of(node).len() as f64;
        let largest = |measure: &dyn Fn(f64) -> f64| (0..nodes).map(|node| measure(on(Node(node)))).fold(0.0, f64::max);
        Shape {
            placement,
            root: placement.node_of(signature.root),
            phases: Phases::default(),
            lag,
            arithmetic: Arithmetic::of(signature),
            nodes,
            peers: f64::from(nodes - 1),
            ranks,
            most: largest(&|here| here),
            remote: largest(&|here| ranks - here),
            away_from_root: ranks - on(placement.node_of(signature.root)),
            crossing: largest(&|here| here * (ranks - here)),
        }
    }

    pub(crate) fn with_phases(&self, phases: Phases) -> Self {
        Shape { phases, ..*self }
    }

    /// The zones and racks, unless all nodes are in one.
    pub(crate) fn network(&self) -> Option<&'a Domain> {
        self.placement.network()
    }

    pub(crate) fn log_floor(&self) -> f64 {
        self.nodes.ilog2().into()
    }

    pub(crate) fn log_ceil(&self) -> f64 {
        self.nodes.next_power_of_two().ilog2().into()
    }

    /// 1 if anything crosses the network, else 0.
    pub(crate) fn crosses(&self) -> f64 {
        self.peers.min(1.0)
    }

    /// The most values that one node gives to a direct reduction.
    pub(crate) fn given(&self) -> f64 {
        if self.arithmetic.combines_locally() { 1.0 } else { self.most }
    }

    /// The values that reach the owner in a direct reduction, if `ranks` are on other nodes.
    pub(crate) fn taken(&self, ranks: f64) -> f64 {
        if self.arithmetic.combines_locally() { self.peers } else { ranks }
    }

    /// For an algorithm that combines on each node, and then on up to `depth` other nodes in turn.
    pub(crate) fn allows_partial_results(&self, depth: f64) -> Applies {
        match self.arithmetic {
            _ if self.nodes == 1 => Ok(()),
            Arithmetic::Free => Ok(()),
            Arithmetic::TwoRoundings | Arithmetic::Compressed if depth <= 1.0 => Ok(()),
            Arithmetic::TwoRoundings => Err("it would round f16 or bf16 more than once across nodes"),
            Arithmetic::Compressed => Err("it would compress the sum again at each hop"),
            Arithmetic::RankOrder => Err("it does not combine in rank order"),
            Arithmetic::OneCombine => {
                Err("it would round f16 or bf16, or wrap an integer average, before the last term")
            }
        }
    }

    /// The same for a tree, which is so deep unless it has racks to follow.
    pub(crate) fn allows_tree(&self, depth: f64) -> Applies {
        self.allows_partial_results(if self.network().is_some() { self.peers } else { depth })
    }

    pub(crate) fn has_consecutive_ranks(&self) -> Applies {
        let consecutive = self.placement.in_rank_order().count() == self.nodes as usize;
        if consecutive { Ok(()) } else { Err("it needs each node's ranks to be consecutive") }
    }
}
