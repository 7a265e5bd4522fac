//! The switch from direct links to the daemon, and what wakes those who wait on a stage.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::{
    event_count::EventCount,
    sync::{AtomicU32, AtomicU64, fence},
};

/// Members sleep on a futex. The leader must hear its sockets too, so it sleeps in `poll`, and is woken through
/// a socket of its own: the doorbell.
///
/// Pair "doorbell": the leader says that it sleeps, fences, then checks its condition; a waker changes the
/// condition, fences, then checks whether it sleeps.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Signals {
    members: EventCount,
    leader_sleeps: AtomicU32,
    /// Unless the leader has links or expects them, the other members go straight to the daemon.
    open: AtomicU32,
    /// One more than the lowest operation that some rank of the group gave to its daemon, and some member has not.
    redirected: AtomicU64,
    /// Set when one of the group's nodes has been lost, so that the daemon gives later calls their error.
    closed: AtomicU32,
}

impl Signals {
    /// Where all members but the leader sleep.
    #[inline]
    pub fn members(&self) -> &EventCount {
        &self.members
    }

    /// The leader announces a sleep. It checks its condition once more before it does sleep.
    pub fn arm_leader(&self) {
        self.leader_sleeps.store(1, Relaxed);
        fence(SeqCst); // doorbell
    }

    /// Whether the caller, having changed something, must ring the leader's doorbell.
    #[inline]
    #[must_use]
    pub fn wakes_leader(&self) -> bool {
        fence(SeqCst); // doorbell
        self.leader_sleeps.load(Relaxed) != 0 && self.leader_sleeps.swap(0, Relaxed) != 0
    }

    /// The leader says whether it has links, or expects them.
    #[inline]
    pub fn set_open(&self, open: bool) {
        if self.is_open() != open {
            self.open.store(open.into(), Relaxed);
        }
    }

    /// What it said last.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.open.load(Relaxed) != 0
    }

    /// Daemon: calls that begin from now on must be given to it.
    pub fn close(&self) {
        self.closed.store(1, Relaxed);
    }

    /// Whether they must.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed) != 0
    }

    /// Daemon: operation `sequence` must be given to it. The daemon then wakes all members.
    pub fn redirect(&self, sequence: u64) {
        self.redirected.store(sequence.wrapping_add(1), Relaxed);
    }

    /// Whether the daemon may have looked in vain for operation `sequence`, which the caller has just posted quietly.
    ///
    /// Pair "quiet": the daemon redirects, fences to wake the leader, then looks at the ring.
    #[inline]
    pub fn missed_redirect(&self, sequence: u64) -> bool {
        fence(SeqCst); // quiet
        self.is_redirected(sequence)
    }

    /// Whether operation `sequence` must be given to the daemon.
    #[inline]
    pub fn is_redirected(&self, sequence: u64) -> bool {
        self.redirected.load(Relaxed) == sequence + 1
    }
}
