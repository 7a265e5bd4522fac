//! What is counted over the daemon's life.

use muster_api::{ErrorKind, Kind};
use prometheus_client::metrics::{counter::Counter, family::Family};

pub(crate) type Labelled<const N: usize> = Family<[(&'static str, String); N], Counter>;

/// Lanes add to them at their tick.
pub(crate) struct Counters {
    pub(crate) operations: Labelled<1>,
    pub(crate) board_operations: Counter,
    pub(crate) failures: Labelled<1>,
}

impl Default for Counters {
    /// Every series starts at zero, or a rate would miss its first event.
    fn default() -> Self {
        let (operations, board_operations, failures) = Default::default();
        let counters = Counters { operations, board_operations, failures };
        (1..).map_while(Kind::from_repr).for_each(|kind| counters.count_operations(kind, 0));
        for kind in (1..).map_while(ErrorKind::from_repr) {
            counters.failures.get_or_create(&[("kind", kind.to_string())]).inc_by(0);
        }
        counters
    }
}

impl Counters {
    pub(crate) fn count_operations(&self, kind: Kind, count: u64) {
        self.operations.get_or_create(&[("kind", kind.to_string())]).inc_by(count);
    }

    pub(super) fn count_failure(&self, kind: ErrorKind) {
        self.failures.get_or_create(&[("kind", kind.to_string())]).inc();
    }
}
