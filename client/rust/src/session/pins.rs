//! Which bytes of the program's arena buffers the daemon may be using.

use std::sync::Arc;

use muster_api::{Blocks, Extent, Result};
use muster_shm::{Arena, Lease, WHOLE};
use parking_lot::Mutex;
use slab::Slab;

use crate::errors::daemon_lost;

/// The ranges that unfinished operations name, by address.
pub(crate) struct Pins {
    arena: Arc<Arena>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pinned: Slab<[Extent; 2]>,
    /// Buffers that the program has freed while they were pinned.
    freed: Vec<Lease>,
    revoked: bool,
}

/// Keeps an operation's buffers from being reused, until dropped.
pub(crate) struct Pin(Arc<Pins>, usize);

fn covers(ranges: &[Extent; 2], lease: &Lease) -> bool {
    ranges.iter().any(|range| range.overlaps(Extent { offset: lease.address(), len: lease.extent().len }))
}

fn is_pinned(pinned: &Slab<[Extent; 2]>, lease: &Lease) -> bool {
    pinned.iter().any(|(_, ranges)| covers(ranges, lease))
}

impl Pins {
    pub(super) fn new(arena: Arc<Arena>) -> Arc<Pins> {
        Arc::new(Pins { arena, state: Mutex::default() })
    }

    /// Pins those of an operation's two sides that lie in the arena.
    #[inline]
    pub(crate) fn pin(self: &Arc<Self>, sides: [&Blocks; 2]) -> Result<Option<Pin>> {
        let ranges = sides.map(|side| if self.arena.holds(side) { side.hull(WHOLE) } else { Extent::default() });
        if ranges == [Extent::default(); 2] {
            return Ok(None);
        }
        let mut state = self.state.lock();
        if state.revoked { Err(daemon_lost()) } else { Ok(Some(Pin(self.clone(), state.pinned.insert(ranges)))) }
    }

    /// Frees a buffer, or puts that off until it is no longer pinned.
    pub(crate) fn free(&self, lease: Lease) {
        let mut state = self.state.lock();
        if is_pinned(&state.pinned, &lease) {
            state.freed.push(lease);
        }
    }

    /// Takes the pinned ranges out of the daemon's reach, for good.
    pub(super) fn revoke(&self) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.revoked, true) {
            self.arena.unshare(state.pinned.iter().flat_map(|(_, &ranges)| ranges).collect());
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let State { pinned, freed, .. } = &mut *self.0.state.lock();
        let ranges = pinned.remove(self.1);
        freed.retain(|lease| !covers(&ranges, lease) || is_pinned(pinned, lease));
    }
}
