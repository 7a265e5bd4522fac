//! Tells a lane which of its links tokio woke it for, so that it reads no other.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    task::{Context, Wake, Waker},
};

struct Flag {
    raised: AtomicBool,
    lane: Waker,
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.raised.store(true, Release);
        self.lane.wake_by_ref();
    }
}

/// A waker that remembers having been woken. It begins raised.
pub(super) struct Signal {
    flag: Arc<Flag>,
    waker: Waker,
}

impl Signal {
    pub(super) fn new(lane: &Waker) -> Signal {
        let flag = Arc::new(Flag { raised: AtomicBool::new(true), lane: lane.clone() });
        Signal { waker: flag.clone().into(), flag }
    }

    #[inline]
    pub(super) fn context(&self) -> Context<'_> {
        Context::from_waker(&self.waker)
    }

    /// Lowers it, and returns whether it was raised.
    #[inline]
    pub(super) fn take(&self) -> bool {
        self.is_raised() && self.flag.raised.swap(false, Acquire)
    }

    #[inline]
    pub(super) fn is_raised(&self) -> bool {
        self.flag.raised.load(Relaxed)
    }

    /// For the lane itself, which is awake.
    #[inline]
    pub(super) fn raise(&self) {
        self.flag.raised.store(true, Relaxed);
    }
}
