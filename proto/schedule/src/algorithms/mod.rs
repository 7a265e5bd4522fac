//! One file for each algorithm, or for a family whose phases the registry names. In their costs, p is
//! the number of nodes and n the bytes in a rank's larger buffer.

pub(crate) mod builder;
pub(crate) mod phases;
pub(crate) mod registry;
pub(crate) mod shape;

pub(crate) mod barrier {
    pub(crate) mod dissemination;
    pub(crate) mod flat;
}
pub(crate) mod broadcast {
    pub(crate) mod alpha;
    pub(crate) mod binary;
    pub(crate) mod binomial;
    pub(crate) mod chain;
    pub(crate) mod double_tree;
    pub(crate) mod flat;
    pub(crate) mod mesh;
    pub(crate) mod scattered;
}
pub(crate) mod reduce {
    pub(crate) mod alpha;
    pub(crate) mod binary;
    pub(crate) mod binomial;
    pub(crate) mod chain;
    pub(crate) mod direct;
    pub(crate) mod double_tree;
    pub(crate) mod flat;
    pub(crate) mod gathered;
    pub(crate) mod mesh;
}
pub(crate) mod allreduce {
    pub(crate) mod binomial;
    pub(crate) mod direct;
    pub(crate) mod direct_ring;
    pub(crate) mod double_tree;
    pub(crate) mod exchange;
    pub(crate) mod flat;
    pub(crate) mod recursive_doubling;
    pub(crate) mod routed;
}
pub(crate) mod gather {
    pub(crate) mod direct;
}
pub(crate) mod scatter {
    pub(crate) mod direct;
}
pub(crate) mod allgather {
    pub(crate) mod direct;
    pub(crate) mod ring;
    pub(crate) mod routed;
}
pub(crate) mod reduce_scatter {
    pub(crate) mod direct;
    pub(crate) mod ring;
    pub(crate) mod routed;
}
pub(crate) mod alltoall {
    pub(crate) mod bruck;
    pub(crate) mod pairwise;
}
pub(crate) mod scan {
    pub(crate) mod chain;
    pub(crate) mod direct;
    pub(crate) mod flat;
    pub(crate) mod recursive_doubling;
}

use std::fmt;

use muster_api::Kind;

use crate::{
    algorithms::{
        builder::Builder,
        phases::route::Pattern,
        shape::{Applies, Shape},
    },
    select::{choice::Order, cost::Load},
    topology::tree::Tree,
};

/// What an algorithm's file provides.
pub(crate) struct Method {
    pub applies: fn(&Shape) -> Applies,
    pub load: fn(&Shape) -> Load,
    /// Adds one node's steps.
    pub build: fn(&mut Builder),
}

/// What one of a family of algorithms runs along each axis, in the order of running.
#[derive(Clone, Copy, Default)]
pub(crate) struct Phases {
    pub trees: &'static [Tree],
    pub patterns: &'static [Pattern],
}

/// When an algorithm is paced.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pacing {
    /// Where its load needs that, by rotation.
    AsNeeded,
    /// The same, but there it runs only if it is forced: it has a twin with a better order.
    OneShot,
    /// On more than two nodes, unless the order is none.
    Always(Order),
}

/// A way to carry out some kinds of operation.
pub struct Algorithm {
    /// Its number in signatures and frames: never zero, and never given to another.
    pub id: u8,
    /// Its name among the algorithms of one kind. Profiles store it, so it never changes.
    pub name: &'static str,
    pub(crate) kinds: &'static [Kind],
    pub(crate) method: Method,
    pub(crate) phases: Phases,
    pub(crate) pacing: Pacing,
}

impl Algorithm {
    pub(crate) const fn new(id: u8, name: &'static str, kinds: &'static [Kind], method: Method) -> Self {
        Algorithm { id, name, kinds, method, phases: Phases { trees: &[], patterns: &[] }, pacing: Pacing::AsNeeded }
    }

    pub(crate) const fn trees(self, trees: &'static [Tree]) -> Self {
        Algorithm { phases: Phases { trees, ..self.phases }, ..self }
    }

    pub(crate) const fn patterns(self, patterns: &'static [Pattern]) -> Self {
        Algorithm { phases: Phases { patterns, ..self.phases }, ..self }
    }

    pub(crate) const fn pacing(self, pacing: Pacing) -> Self {
        Algorithm { pacing, ..self }
    }
}

impl PartialEq for Algorithm {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl fmt::Debug for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.id)
    }
}
