//! What a group tells a person who asks. No operation passes through here. Ranks are numbered in the job.

use std::time::Instant;

use muster_api::{Kind, Rank, Signature, link::GroupReport, v1::OperationStatus};

use super::state::Group;
use crate::operation::{Identity, Operations};

impl Group {
    fn in_job(&self, member: Rank) -> Rank {
        self.layout.members[member.index()]
    }

    /// Its local ranks that have called a collective and have no answer yet, once for each such call.
    pub(crate) fn waiters(&self, operations: &Operations) -> impl Iterator<Item = Rank> {
        let collectives = self.operations(operations).filter(|operation| operation.identity.key.source.is_none());
        let posted = collectives.flat_map(|operation| {
            let callers = self.locals.iter().zip(operation.executor.callers());
            callers.filter_map(|(local, caller)| caller.as_ref()?.ticket.and(Some(local)))
        });
        posted.chain(self.locals.iter().filter(|local| local.stalled_in.is_some())).map(|local| self.in_job(local.rank))
    }

    /// What has not finished on this node. Of a collective's absent ranks it knows only this node's.
    pub(crate) fn pending(&self, operations: &Operations, now: Instant) -> Vec<OperationStatus> {
        let describe = |sequence, kind: Kind, since, rank: Option<Rank>, absent: Vec<Rank>| OperationStatus {
            group: self.id.0,
            sequence,
            kind: kind as i32,
            waited_ms: now.saturating_duration_since(since).as_millis() as u64,
            absent: absent.into_iter().map(|rank| self.in_job(rank).0).collect(),
            rank: rank.map(|rank| self.in_job(rank).0),
        };
        let mut list = Vec::new();
        for operation in self.operations(operations) {
            let Identity { key, signature, .. } = operation.identity;
            let absent = match key.source {
                Some(_) => operation.ranks().filter_map(|(rank, has_called)| (!has_called).then_some(rank)).collect(),
                None => self.absent(key.sequence).map(Rank).collect(),
            };
            list.push(describe(key.sequence, signature.kind, operation.timer.started, key.source, absent));
        }
        for local in &self.locals {
            for (place, receive) in (0..).zip(&local.mailbox.receives) {
                let absent = Vec::from_iter(receive.request.signature.source());
                list.push(describe(place, Kind::Recv, receive.since, Some(local.rank), absent));
            }
        }
        list
    }

    /// Its members, and how many collectives each of this node's has called.
    pub(crate) fn report(&self) -> GroupReport {
        let calls = self
            .locals
            .iter()
            .map(|local| (self.in_job(local.rank).0, local.collectives + u64::from(local.stalled_in.is_some())));
        let members = self.layout.members.iter().map(|rank| rank.0).collect();
        GroupReport { group: self.id.0, members, calls: calls.collect(), ..GroupReport::default() }
    }

    /// The collectives that some local rank has called.
    pub(crate) fn called_by_any(&self) -> u64 {
        self.locals.iter().map(|local| local.collectives).max().unwrap_or(0)
    }

    /// Which of its `most` last collectives have ended, oldest first.
    pub(crate) fn trace(&self, most: u64) -> Vec<(u64, Signature)> {
        let recent = self.called_by_any().saturating_sub(most)..=self.called_by_any();
        recent.filter_map(|sequence| Some((sequence, self.history.get(sequence)?.0))).collect()
    }
}
