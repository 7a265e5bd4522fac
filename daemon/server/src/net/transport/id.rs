//! How daemons name each other. After a take-over, the old daemon and the new one are both at one address.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;

pub use crate::handover::Instance;

/// A daemon, as links and jobs address it. It is shown as its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerId {
    pub address: SocketAddr,
    pub instance: Instance,
}

impl PeerId {
    /// Whichever daemon holds the port at `address`, as when a user has named it.
    pub fn any(address: SocketAddr) -> PeerId {
        PeerId { address, instance: Instance::ANY }
    }

    pub fn is_any(self) -> bool {
        self.instance == Instance::ANY
    }

    /// Reads one as messages carry it.
    pub fn parse(address: &str, instance: u64) -> Option<PeerId> {
        Some(PeerId { address: address.parse().ok()?, instance: Instance(instance) })
    }
}

/// Each frame that is sent looks its link up, so this leaves the address out where it can.
impl Hash for PeerId {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        if self.is_any() { self.address.hash(state) } else { state.write_u64(self.instance.0) }
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
