//! How daemons name each other. After a take-over, the old daemon and the new one are both at one address.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;

/// One run of a daemon. The high half is its lineage, which a take-over passes on. The low half is its own tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instance(pub u64);

impl Instance {
    /// Whichever daemon holds the port.
    pub const ANY: Instance = Instance(0);

    /// The first of a new lineage.
    pub fn fresh() -> Instance {
        Instance(rand::random()).successor()
    }

    pub fn successor(self) -> Instance {
        Instance(self.0 >> 32 << 32 | u64::from(rand::random::<u32>().max(1)))
    }

    /// Whether the two are of one lineage, and so may both be alive at one address.
    pub fn is_related(self, other: Instance) -> bool {
        self.0 >> 32 == other.0 >> 32
    }
}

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
