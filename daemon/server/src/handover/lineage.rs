//! A daemon's place among those that have followed each other on its node.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{instance::Instance, predecessor::Predecessor};

/// What a daemon has to do with its node's sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It is about to take them over.
    Starting,
    /// It accepts on them.
    Holding,
    /// It has given them to a successor, which has yet to tell its service manager.
    Yielding,
    /// A successor holds them, so it should stop once it has no job.
    Replaced,
    /// A successor has been told to stop, so it should too.
    Dismissed,
}

pub(crate) struct Lineage {
    pub(crate) instance: Instance,
    pub(crate) role: watch::Sender<Role>,
    /// Oldest first.
    predecessors: Mutex<Vec<Arc<Predecessor>>>,
    has_predecessors: AtomicBool,
}

impl Lineage {
    /// That of a daemon which has opened its own sockets.
    pub(crate) fn fresh() -> Arc<Lineage> {
        Lineage::new(Instance::fresh(), Role::Holding, Vec::new())
    }

    pub(super) fn after(predecessors: Vec<Arc<Predecessor>>) -> Arc<Lineage> {
        let living: Vec<_> = predecessors.iter().map(|predecessor| predecessor.instance).collect();
        Lineage::new(Instance::after(&living), Role::Starting, predecessors)
    }

    fn new(instance: Instance, role: Role, predecessors: Vec<Arc<Predecessor>>) -> Arc<Lineage> {
        let (role, has_predecessors) = (watch::Sender::new(role), AtomicBool::new(!predecessors.is_empty()));
        Arc::new(Lineage { instance, role, predecessors: Mutex::new(predecessors), has_predecessors })
    }

    pub(crate) fn is_holding(&self) -> bool {
        *self.role.borrow() == Role::Holding
    }

    /// Returns whether it had one of the roles `from`.
    pub(crate) fn change_role(&self, from: &[Role], to: Role) -> bool {
        self.role.send_if_modified(|role| from.contains(role).then(|| *role = to).is_some())
    }

    /// Runs `accept`, which may be cancelled, only while this daemon holds the sockets.
    pub(crate) async fn while_holding<F: Future>(&self, mut accept: impl FnMut() -> F) -> F::Output {
        let mut role = self.role.subscribe();
        loop {
            let is_holding = *role.borrow_and_update() == Role::Holding;
            tokio::select! {
                biased;
                _ = role.changed() => {}
                accepted = accept(), if is_holding => return accepted,
            }
        }
    }

    /// Cheap, and true for a while after the last one has gone.
    #[inline]
    pub(crate) fn may_have_predecessors(&self) -> bool {
        self.has_predecessors.load(Relaxed)
    }

    /// Those that still run. It forgets the others.
    pub(crate) fn predecessors(&self) -> Vec<Arc<Predecessor>> {
        let mut predecessors = self.predecessors.lock();
        predecessors.retain(|predecessor| predecessor.is_alive());
        self.has_predecessors.store(!predecessors.is_empty(), Relaxed);
        predecessors.clone()
    }

    /// It may have gone.
    pub(crate) fn predecessor(&self, is_meant: impl Fn(Instance) -> bool) -> Option<Arc<Predecessor>> {
        self.predecessors.lock().iter().find(|predecessor| is_meant(predecessor.instance)).cloned()
    }
}
