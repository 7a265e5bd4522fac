//! The stages of a job's groups that have direct links. A lane only wakes their members, and counts their calls.

use std::{
    os::{fd::OwnedFd, unix::net::UnixDatagram},
    sync::Arc,
};

use muster_api::{Error, ErrorKind, GroupId, Kind, Result};
use muster_shm::stage::{KINDS, Stage};
use rustc_hash::FxHashMap;
use rustix::net::{SendFlags, send};

use crate::job::limits::{Allowance, Claim, Permit};

/// The most groups of a job that have a stage on one lane. Later ones go through the daemon.
const MOST_STAGES: usize = 64;

struct Entry {
    stage: Stage,
    memory: Arc<OwnedFd>,
    /// The leader's end of its doorbell, and the end that rings it. Unlike an eventfd, a socket can be written
    /// without blocking whatever a rank has done to it.
    doorbell: [Arc<OwnedFd>; 2],
    counted: [u64; KINDS.len()],
    _permits: Vec<Permit>,
    _links: Box<dyn Send>,
}

#[derive(Default)]
pub(super) struct Stages(FxHashMap<GroupId, Entry>);

impl Stages {
    /// The descriptors for the member at `place`, of a group that has so many `members` on this node. `links` is kept
    /// until the group has ended.
    pub(super) fn open(
        &mut self,
        group: GroupId,
        (place, members): (u32, u32),
        allowance: &Allowance,
        links: impl FnOnce() -> Box<dyn Send>,
    ) -> Result<Vec<Arc<OwnedFd>>> {
        if !self.0.contains_key(&group) {
            if self.0.len() >= MOST_STAGES {
                return Err(Error::new(ErrorKind::Limit, format!("{MOST_STAGES} groups have direct links already")));
            }
            // Direct links are only faster, so they leave the whole reserve to what is needed.
            Claim::Newcomer.check()?;
            let (stage, memory) = Stage::create(members)?;
            let mut permits = allowance.shared_memory_of(&memory)?;
            permits.push(allowance.descriptors(2)?);
            let ends = UnixDatagram::pair().map_err(|cause| Error::system("make a doorbell", cause))?;
            let (memory, doorbell) = (Arc::new(memory), [ends.0, ends.1].map(|end| Arc::new(end.into())));
            let counted = Default::default();
            self.0.insert(group, Entry { stage, memory, doorbell, counted, _permits: permits, _links: links() });
        }
        let entry = &self.0[&group];
        Ok(vec![entry.memory.clone(), entry.doorbell[usize::from(place > 0)].clone()])
    }

    /// Wakes the members that wait on a group's stage, and first tells them of any operation that is `redirected`.
    pub(super) fn wake(&self, group: GroupId, redirected: Option<u64>) {
        let Some(Entry { stage, doorbell, .. }) = self.0.get(&group) else { return };
        if let Some(sequence) = redirected {
            stage.signals().redirect(sequence);
        }
        stage.signals().members().notify();
        if stage.signals().wakes_leader() {
            // A full socket has been rung already.
            let _ = send(&*doorbell[1], &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Sends the later calls of the groups that `have_failed` to the engine, and wakes their members.
    pub(super) fn close(&self, have_failed: impl Fn(GroupId) -> bool) {
        for (&group, entry) in self.0.iter().filter(|&(&group, _)| have_failed(group)) {
            entry.stage.signals().close();
            self.wake(group, None);
        }
    }

    /// Gives `count` the calls of each kind that have finished since the last time.
    pub(super) fn count_calls(&mut self, mut count: impl FnMut(Kind, u64)) {
        for Entry { stage, counted, .. } in self.0.values_mut() {
            for (index, (kind, counted)) in KINDS.into_iter().zip(counted).enumerate() {
                let total = (0..stage.members()).fold(0, |sum, member| stage.counts(member)[index].wrapping_add(sum));
                // A rank may have written anything.
                count(kind, total.saturating_sub(std::mem::replace(counted, total)).min(u32::MAX.into()));
            }
        }
    }

    /// The group has ended on all nodes.
    pub(super) fn remove(&mut self, group: GroupId) {
        self.0.remove(&group);
    }
}
