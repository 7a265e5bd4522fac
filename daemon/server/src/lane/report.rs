//! What a lane says of a job when it is asked.

use muster_api::{
    GroupId,
    link::{GroupReport, Lead, RankReport, Report},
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

    /// Reports on `groups` or, if there are none, says which are worth asking about. The first lane reports on the ranks.
    pub(crate) fn report(&self, groups: &[u64]) -> Report {
        let (mut pending, histories) = (self.pending(), self.job.activity.lock());
        let ranks = self.present.iter().filter(|_| self.lane == 0);
        let ranks: Vec<_> = ranks.filter_map(|&rank| histories.get(&rank)?.report(rank)).collect();
        drop(histories);
        if groups.is_empty() {
            return Report { leads: leads(&pending, &ranks), ranks, ..Report::default() };
        }
        pending.sort_unstable_by_key(|operation| (operation.rank, operation.sequence));
        let report = |&id: &u64| {
            Some(GroupReport {
                on_board: self.boards.get(GroupId(id)).is_some(),
                pending: pending.iter().filter(|operation| operation.group == id).take(MOST_PENDING).cloned().collect(),
                ..self.engine.report(GroupId(id))?
            })
        };
        Report { groups: groups.iter().take(MOST_GROUPS).filter_map(report).collect(), ranks, ..Report::default() }
    }
}

fn leads(pending: &[OperationStatus], ranks: &[RankReport]) -> Vec<Lead> {
    let stuck = pending.iter().map(|it| Lead { group: it.group, pending: true, waited_ms: it.waited_ms });
    let slow = ranks.iter().flat_map(|rank| &rank.periods).flat_map(|period| {
        let waited_ms = (period.in_calls * period.seconds * 1e3) as u64;
        period.groups.iter().map(move |&group| Lead { group, pending: false, waited_ms })
    });
    stuck.chain(slow).collect()
}
