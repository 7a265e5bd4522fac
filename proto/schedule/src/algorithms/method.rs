//! What an algorithm is.

use std::fmt;

use muster_api::Kind;

use super::{
    builder::Builder,
    load::Load,
    shape::{Applies, Phases, Shape},
};
use crate::topology::{pattern::Pattern, tree::Tree};

/// What an algorithm's file provides.
pub(crate) struct Method {
    pub applies: fn(&Shape) -> Applies,
    pub load: fn(&Shape) -> Load,
    /// Adds one node's steps.
    pub build: fn(&mut Builder),
}

/// The order in which the pairs of nodes of a paced operation send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// None: all send at once.
    Unscheduled,
    /// In step k each node sends to the one k ahead.
    Rotation,
    /// Each step takes the longest messages that do not collide.
    Greedy,
    /// The contention-free schedule for the lengths of all messages.
    Scheduled,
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

    pub(crate) fn applies(&self, shape: &Shape) -> Applies {
        (self.method.applies)(&shape.with_phases(self.phases))
    }

    /// It must apply.
    pub(crate) fn load(&self, shape: &Shape) -> Load {
        (self.method.load)(&shape.with_phases(self.phases))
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
