//! A rank's rings: the fast way in.
//!
//! The rank fills a slot and puts its number on the ring of the group's lane. The daemon answers in
//! the same slot, so any thread of the rank can wait for any request. No ring can overflow, since
//! each has an entry for every slot.

use std::{
    mem,
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
    time::Duration,
};

use muster_api::{Error, GroupId, Received, Result};

use crate::{
    EventCount, Mapping,
    error_cell::ErrorCell,
    mapping::Shared,
    ring::{Line, Ring},
    slot::Answer,
};
pub use crate::{
    command::{Command, Forecast},
    ring::QUIET,
    slot::Slot,
};

/// Changes with the layout of the rings, the records, the broadcast cache or the board, and with what direct links carry.
pub const VERSION: u32 = 13;

/// The most requests that one rank may have in flight.
pub const SLOTS: usize = 8192;

/// The most progress threads that a job may use.
pub const MAX_LANES: usize = 64;
/// How often a rank [raises its pulse](Rings::raise_pulse).
pub const PULSE: Duration = Duration::from_millis(250);

/// A rank's account of its time. The two counts of microseconds wrap round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// The rank's clock.
    pub clock_us: u32,
    /// How long it has been in calls.
    pub in_calls_us: u32,
    /// The group of the call that last added to that.
    pub group: GroupId,
    /// Whether it is still in that call, which is a blocking collective.
    pub is_in_collective: bool,
}

#[repr(C)]
struct Layout {
    event: Line<EventCount>,
    heartbeats: Line<[AtomicU64; MAX_LANES]>,
    pulse: Line<AtomicU64>,
    activity: Line<[AtomicU64; 3]>,
    /// For each lane, 1 while a warning waits to be taken.
    warned: Line<[AtomicU64; MAX_LANES]>,
    rings: [Ring<SLOTS>; MAX_LANES],
    slots: [Slot; SLOTS],
    errors: [ErrorCell; SLOTS],
    warnings: [ErrorCell; MAX_LANES],
}

// SAFETY: atomics alone.
unsafe impl Shared for Layout {}

/// Either side's view of one rank's rings.
#[derive(Debug)]
pub struct Rings(Mapping);

impl Rings {
    /// Makes a rank's rings.
    pub fn create() -> Result<(Rings, OwnedFd)> {
        Mapping::create("muster-rings", mem::size_of::<Layout>() as u64).map(|(mapping, fd)| (Rings(mapping), fd))
    }

    /// Maps the rings that a rank made.
    pub fn open(fd: &impl AsFd) -> Result<Rings> {
        let mapping = Mapping::open(fd, true)?;
        if mapping.size() != mem::size_of::<Layout>() as u64 {
            return Err(Error::invalid("rings", "their size does not match their version"));
        }
        Ok(Rings(mapping))
    }

    #[inline]
    fn layout(&self) -> &Layout {
        self.0.at(0)
    }

    /// Where the rank's threads sleep.
    #[inline]
    pub fn event(&self) -> &EventCount {
        &self.layout().event.0
    }

    /// Rank: changes about every second while the lane runs.
    pub fn heartbeat(&self, lane: usize) -> u64 {
        self.layout().heartbeats.0[lane].load(Relaxed)
    }

    /// Daemon: changes [`Rings::heartbeat`].
    pub fn beat(&self, lane: usize) {
        self.layout().heartbeats.0[lane].fetch_add(1, Relaxed);
    }

    /// Daemon: changes while the rank's process is not stopped. It stays zero for a rank that does not show that.
    pub fn pulse(&self) -> u64 {
        self.layout().pulse.0.load(Relaxed)
    }

    /// Rank: changes [`Rings::pulse`], and gives its account.
    pub fn raise_pulse(&self, Activity { clock_us, in_calls_us, group, is_in_collective }: Activity) {
        let words = [u64::from(clock_us) << 32 | u64::from(in_calls_us), group.0, is_in_collective.into()];
        self.layout().activity.0.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        self.layout().pulse.0.fetch_add(1, Relaxed);
    }

    /// Daemon: the rank's account at its last pulse, if it has had one.
    pub fn activity(&self) -> Option<Activity> {
        let [times, group, state] = self.layout().activity.0.each_ref().map(|word| word.load(Relaxed));
        let (clock_us, in_calls_us, group) = ((times >> 32) as u32, times as u32, GroupId(group));
        (times != 0).then_some(Activity { clock_us, in_calls_us, group, is_in_collective: state != 0 })
    }

    /// Daemon: says why the lane's operations may be held up.
    pub fn warn(&self, lane: usize, warning: &Error) {
        self.layout().warnings[lane].store(warning);
        self.layout().warned.0[lane].store(1, Release);
    }

    /// Daemon: the lane's warning no longer stands.
    pub fn withdraw_warning(&self, lane: usize) {
        self.layout().warned.0[lane].store(0, Relaxed);
    }

    /// Rank: the warning that stands, if no thread has taken it yet.
    pub fn take_warning(&self, lane: usize) -> Option<Error> {
        let warned = &self.layout().warned.0[lane];
        (warned.load(Relaxed) != 0 && warned.swap(0, Acquire) != 0).then(|| self.layout().warnings[lane].load())
    }

    /// The slot with this number.
    #[inline]
    pub fn slot(&self, slot: u32) -> &Slot {
        &self.layout().slots[slot as usize % SLOTS]
    }

    /// Rank: makes a filled slot the lane's entry number `position`.
    #[inline]
    pub fn submit(&self, lane: usize, position: u32, slot: u32) {
        self.layout().rings[lane].submit(position, slot);
    }

    /// Rank: entry number `position` is no longer [`QUIET`].
    #[inline]
    pub fn reveal(&self, lane: usize, position: u32) {
        self.layout().rings[lane].reveal(position);
    }

    /// Rank: whether the lane sleeps and this caller is the one to ring its doorbell.
    #[inline]
    pub fn claim_wake(&self, lane: usize) -> bool {
        self.layout().rings[lane].claim_wake()
    }

    /// Rank: the daemon's answer, once there is one. After it the daemon leaves the slot and its buffers alone.
    #[inline]
    pub fn outcome(&self, slot: u32) -> Option<Result<Received>> {
        Some(match self.slot(slot).answer()? {
            Answer::Done(received) => Ok(received),
            Answer::Failed => Err(self.layout().errors[slot as usize % SLOTS].load()),
        })
    }

    /// Daemon: the slot that is the lane's entry number `position`, if there is one yet.
    #[inline]
    pub fn submitted(&self, lane: usize, position: u32) -> Option<u32> {
        self.layout().rings[lane].submitted(position)
    }

    /// Daemon: says whether the lane needs its doorbell rung. Before sleeping, poll once more.
    #[inline]
    pub fn set_asleep(&self, lane: usize, asleep: bool) {
        self.layout().rings[lane].set_asleep(asleep);
    }

    /// Daemon: raises its watermarks.
    #[inline]
    pub fn report(&self, slot: u32, input_taken: u64, output_ready: u64) {
        self.slot(slot).report(input_taken, output_ready, self.event());
    }

    /// Daemon: answers a request.
    #[inline]
    pub fn complete(&self, slot: u32, outcome: &Result<Received>) {
        let answer = match outcome {
            Ok(received) => Answer::Done(*received),
            Err(error) => {
                self.layout().errors[slot as usize % SLOTS].store(error);
                Answer::Failed
            }
        };
        self.slot(slot).complete(answer, self.event());
    }
}
