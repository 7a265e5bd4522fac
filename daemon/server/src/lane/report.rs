//! What a lane says of a job when it is asked.

use muster_api::{
    GroupId,
    link::{GroupReport, Lead, Report},
    v1::OperationStatus,
};

use super::groups::Groups;

/// The most groups of a job that are looked at, and the most pending operations shown for each.
pub(crate) const MOST_GROUPS: usize = 64;
pub(crate) const MOST_PENDING: usize = 16;

impl Groups {
    pub(super) fn pending(&self) -> Vec<OperationStatus> {
        self.engine.pending(self.now).into_iter().chain(self.boards.pending(self.now)).collect()
    }

    /// Reports on `groups` or, if there are none, says which are worth asking about.
    pub(crate) fn report(&self, groups: &[u64]) -> Report {
        let mut pending = self.pending();
        if groups.is_empty() {
            return Report { leads: self.leads(&pending), ..Report::default() };
        }
        pending.sort_unstable_by_key(|operation| (operation.rank, operation.sequence));
        let report = |&id: &u64| {
            let waited = self.stats.waited.get(&GroupId(id)).into_iter().flatten();
            Some(GroupReport {
                on_board: self.boards.has(GroupId(id)),
                waited_ms: waited.map(|(rank, waited)| (rank.0, waited.as_millis() as u64)).collect(),
                pending: pending.iter().filter(|operation| operation.group == id).take(MOST_PENDING).cloned().collect(),
                ..self.engine.report(GroupId(id))?
            })
        };
        Report { groups: groups.iter().take(MOST_GROUPS).filter_map(report).collect(), ..Report::default() }
    }

    fn leads(&self, pending: &[OperationStatus]) -> Vec<Lead> {
        let stuck = pending.iter().map(|operation| Lead {
            group: operation.group,
            pending: true,
            waited_ms: operation.waited_ms,
        });
        let slow = self.stats.waited.iter().map(|(group, ranks)| Lead {
            group: group.0,
            pending: false,
            waited_ms: ranks.values().max().map_or(0, |waited| waited.as_millis() as u64),
        });
        stuck.chain(slow).collect()
    }
}
