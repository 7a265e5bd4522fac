//! A rank on this node, as its lanes know it.

use std::time::Duration;

use muster_api::{Rank, Signature};
use muster_schedule::Forced;

use crate::net::transport::PeerId;

/// What a rank chose when it joined.
#[derive(Clone, Copy, Default)]
pub(crate) struct Preferences {
    pub(crate) timeout: Option<Duration>,
    pub(crate) forced: Forced,
    pub(crate) reproducible: bool,
    /// Absent if it is this daemon. Jobs that meet at different daemons may have the same name.
    pub(crate) rendezvous: Option<PeerId>,
}

impl Preferences {
    /// The signature as the other ranks will see it.
    pub(crate) fn sign(&self, signature: Signature) -> Signature {
        let reproducible = self.reproducible && signature.kind.reduces();
        Signature { reproducible, ..self.forced.apply(signature) }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct LocalRank {
    pub(crate) rank: Rank,
    pub(crate) preferences: Preferences,
}
