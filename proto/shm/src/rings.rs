//! A rank's rings: the fast way in.
//!
//! The rank fills a slot and puts its number on the ring of the group's lane. The daemon answers in
//! the same slot, so any thread of the rank can wait for any request. No ring can overflow, since
//! each has an entry for every slot.

use std::{
    mem,
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use muster_api::{Error, GroupId, Received, Result, Signature};

pub(crate) use crate::ring::Line;
use crate::{
    Descriptor, EventCount, Mapping,
    error_cell::ErrorCell,
    mapping::Shared,
    marks::{Answer, Marks},
    ring::Ring,
};

/// Changes with the layout of the rings, the shelf or the board.
pub const VERSION: u32 = 3;

/// The most requests that one rank may have in flight.
pub const SLOTS: usize = 8192;

/// The most progress threads that a job may use.
pub const MAX_LANES: usize = 64;

/// What a rank asks of its daemon.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Command {
    /// The group's next operation.
    Post { group: GroupId, signature: Signature, input: Descriptor, output: Descriptor },
    /// The group's next operation is a broadcast that the rank has taken from the shelf.
    Took { group: GroupId, signature: Signature },
    /// Asks how an operation would run. The answer is a [`Forecast`].
    Forecast { group: GroupId, signature: Signature },
    /// Forms a group. Its members, numbered in the job, are one block of 32-bit words.
    Form { group: GroupId, members: Descriptor },
    /// Gives up the rank's place. The answer is any mismatch that the group has met.
    Free { group: GroupId },
    /// Asks whether the group's next collective is bound to fail.
    Check { group: GroupId },
    /// Asks who is left of the group. The answer is a byte for each member, in the one block of `flags`.
    Shrink { group: GroupId, flags: Descriptor },
    /// Fails the group.
    Abort { group: GroupId },
    /// The rank is leaving the job in good order. The answer is as for `Free`, over the lane's groups.
    Leave,
}

/// How an operation would run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forecast {
    /// Input moves on in multiples of this many bytes, a power of two.
    pub slab: u64,
    /// What the cost model expects the whole to take.
    pub time: Duration,
}

/// A forecast comes back in the words of a slot that otherwise describe a message.
impl From<Forecast> for Received {
    fn from(Forecast { slab, time }: Forecast) -> Self {
        Received { source: slab.trailing_zeros(), tag: 0, count: time.as_nanos().try_into().unwrap_or(u64::MAX) }
    }
}

impl From<Received> for Forecast {
    fn from(Received { source, count, .. }: Received) -> Self {
        Forecast { slab: 1 << source.min(32), time: Duration::from_nanos(count) }
    }
}

/// One request and its watermarks. Watermarks count the bytes of each block.
#[repr(C)]
pub struct Slot {
    words: Line<[AtomicU64; 13]>,
    marks: Marks,
}

#[repr(C)]
struct Layout {
    event: Line<EventCount>,
    troubles: Line<AtomicU64>,
    heartbeats: Line<[AtomicU64; MAX_LANES]>,
    rings: [Ring<SLOTS>; MAX_LANES],
    slots: [Slot; SLOTS],
    errors: [ErrorCell; SLOTS],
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

    /// Rank: changes when one of its groups meets a failure, which a call that does not wait would miss.
    #[inline]
    pub fn troubles(&self) -> u64 {
        self.layout().troubles.0.load(Relaxed)
    }

    /// Daemon: changes [`Rings::troubles`].
    pub fn add_trouble(&self) {
        self.layout().troubles.0.fetch_add(1, Relaxed);
    }

    /// Rank: changes about every second while the lane runs.
    pub fn heartbeat(&self, lane: usize) -> u64 {
        self.layout().heartbeats.0[lane].load(Relaxed)
    }

    /// Daemon: changes [`Rings::heartbeat`].
    pub fn beat(&self, lane: usize) {
        self.layout().heartbeats.0[lane].fetch_add(1, Relaxed);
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

    /// Rank: whether the lane sleeps and this caller is the one to ring its doorbell.
    #[inline]
    pub fn claim_wake(&self, lane: usize) -> bool {
        self.layout().rings[lane].claim_wake()
    }

    /// Rank: the daemon's answer, once there is one. After it the daemon leaves the slot and its buffers alone.
    #[inline]
    pub fn outcome(&self, slot: u32) -> Option<Result<Received>> {
        Some(match self.slot(slot).marks.answer()? {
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
        self.slot(slot).marks.report(input_taken, output_ready, self.event());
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
        self.slot(slot).marks.complete(answer, self.event());
    }
}

impl Slot {
    /// Rank: writes a request, of whose input `input_ready` bytes are there already.
    #[inline]
    pub fn fill(&self, command: &Command, input_ready: u64) {
        let (code, group, [a, b, c], input, output) = match *command {
            Command::Post { group, signature, input, output } => (1, group, signature.to_words(), input.0, output.0),
            Command::Took { group, signature } => (2, group, signature.to_words(), [0; 4], [0; 4]),
            Command::Forecast { group, signature } => (9, group, signature.to_words(), [0; 4], [0; 4]),
            Command::Form { group, members } => (3, group, [0; 3], members.0, [0; 4]),
            Command::Free { group } => (4, group, [0; 3], [0; 4], [0; 4]),
            Command::Abort { group } => (5, group, [0; 3], [0; 4], [0; 4]),
            Command::Shrink { group, flags } => (8, group, [0; 3], [0; 4], flags.0),
            Command::Check { group } => (7, group, [0; 3], [0; 4], [0; 4]),
            Command::Leave => (6, GroupId(0), [0; 3], [0; 4], [0; 4]),
        };
        for (word, value) in self.words.0.iter().zip([code, group.0, a, b, c].into_iter().chain(input).chain(output)) {
            word.store(value, Relaxed);
        }
        self.marks.reset(input_ready);
    }

    /// Rank: raises its watermarks.
    #[inline]
    pub fn mark(&self, input_ready: u64, output_taken: u64) {
        self.marks.mark(input_ready, output_taken);
    }

    /// Rank: says, before it arms its event, which progress is worth waking it for.
    #[inline]
    pub fn wake_at(&self, input_taken: u64, output_ready: u64) {
        self.marks.wake_at(input_taken, output_ready);
    }

    /// Rank: how much input the daemon has taken, and how much output it has written.
    #[inline]
    pub fn daemon_marks(&self) -> (u64, u64) {
        self.marks.of_daemon()
    }

    /// Rank: whether the request has succeeded, once it is answered. A signal handler may ask.
    #[inline]
    pub fn has_succeeded(&self) -> Option<bool> {
        self.marks.answer().map(|answer| answer != Answer::Failed)
    }

    /// Daemon: how much input the rank has written, and how much output it has taken.
    #[inline]
    pub fn rank_marks(&self) -> (u64, u64) {
        self.marks.of_rank()
    }

    /// Daemon: a private copy of the request, unless it is garbage.
    #[inline]
    pub fn command(&self) -> Option<Command> {
        let [code, group, a, b, c, i0, i1, i2, i3, o0, o1, o2, o3] = self.words.0.each_ref().map(|w| w.load(Relaxed));
        let (group, input, output) = (GroupId(group), Descriptor([i0, i1, i2, i3]), Descriptor([o0, o1, o2, o3]));
        Some(match code {
            1 => Command::Post { group, signature: Signature::from_words([a, b, c])?, input, output },
            2 => Command::Took { group, signature: Signature::from_words([a, b, c])? },
            3 => Command::Form { group, members: input },
            4 => Command::Free { group },
            5 => Command::Abort { group },
            6 => Command::Leave,
            7 => Command::Check { group },
            8 => Command::Shrink { group, flags: output },
            9 => Command::Forecast { group, signature: Signature::from_words([a, b, c])? },
            _ => return None,
        })
    }
}
