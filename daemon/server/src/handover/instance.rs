//! The number that tells one run of a daemon from every other.

/// One run of a daemon. The high half is its lineage, which a take-over passes on. The low half is its own tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instance(pub u64);

impl Instance {
    /// Whichever daemon holds the port.
    pub const ANY: Instance = Instance(0);

    /// The first of a new lineage.
    pub fn fresh() -> Instance {
        Instance::after(&[Instance(rand::random())])
    }

    /// The next of a lineage, whose sessions can be told from those of all the `living`.
    pub fn after(living: &[Instance]) -> Instance {
        let lineage = living.last().map_or(0, |newest| newest.0 >> 32 << 32);
        loop {
            let next = Instance(lineage | u64::from(rand::random::<u32>().max(1)));
            if !living.iter().any(|other| other.has_issued(next.new_session())) {
                return next;
            }
        }
    }

    /// Whether the two are of one lineage, and so may both be alive at one address.
    pub fn is_related(self, other: Instance) -> bool {
        self.0 >> 32 == other.0 >> 32
    }

    /// How its QUIC connection IDs begin.
    pub fn tag(self) -> [u8; 4] {
        (self.0 as u32).to_le_bytes()
    }

    /// 48 random bits, and 16 that say whose session it is.
    pub fn new_session(self) -> u64 {
        rand::random::<u64>() << 16 | u64::from(self.0 as u16)
    }

    pub fn has_issued(self, session: u64) -> bool {
        session as u16 == self.0 as u16
    }
}
