//! The connection that carries a direct link for now, and what a leader does between two.
//!
//! The daemon gets the next one, and sends again what the last has lost. The leader only has to take it over.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    time::{Duration, Instant},
};

use muster_api::{Error, Result, v1::LinkState};
use muster_shm::replay;
use muster_wire::{Keys, MAX_RECORD, Opener, Sealer, SharedRing};
use rustix::process::{Resource, getrlimit};

/// A leader asks for the next connection after an eighth of the time that it has been without, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// What a leader says of the connection that it holds: its number, and why it has ended, unless that is empty.
pub(super) type Held<'a> = (u64, &'a str);

/// What a leader asks for: a subflow of a link or, after the connection that is `held`, its next.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fetch<'a> {
    pub(crate) subflow: u32,
    pub(crate) held: Option<Held<'a>>,
}

/// What the daemon has for a link.
pub(crate) struct Delivery {
    pub(crate) state: LinkState,
    /// The socket, unless the leader holds it already. With the first comes the replay ring.
    pub(crate) fds: Vec<OwnedFd>,
    pub(crate) keys: Option<Keys>,
}

struct Ring(replay::Writer);

impl SharedRing for Ring {
    fn slots(&self) -> usize {
        const { assert!(replay::SLOT_LEN >= MAX_RECORD) };
        replay::SLOTS
    }

    fn slot(&self, index: usize) -> &[u8] {
        self.0.slot(index)
    }

    fn slot_mut(&mut self, index: usize) -> &mut [u8] {
        self.0.slot_mut(index)
    }

    fn publish(&self, index: usize, position: u64, len: usize) {
        self.0.publish(index, position, len);
    }

    fn acknowledge(&self, position: u64) {
        self.0.acknowledge(position);
    }
}

struct Interruption {
    /// Why the socket has ended. It is empty while there is a new one, which may be read but is the daemon's to write.
    cause: String,
    since: Instant,
    next_question: Instant,
}

pub(super) struct Connection {
    pub(super) socket: OwnedFd,
    generation: u64,
    interruption: Option<Box<Interruption>>,
}

fn out_of_descriptors() -> Error {
    Error::system("receive a direct link", "too many files are open")
}

/// Whether one more connection, after so many `held`, would leave the program at least half of its descriptors and most
/// of any limit on its address space. `any` is any descriptor: the kernel hands out the lowest free number.
pub(super) fn has_room_for_another(any: &OwnedFd, held: usize) -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    any.try_clone().is_ok_and(|next| (next.as_raw_fd() as u64) < limit / 2)
        && getrlimit(Resource::As).current.is_none_or(|limit| (held as u64 + 1) * replay::SIZE <= limit / 8)
}

impl Connection {
    /// A link's first, with the link's two directions.
    pub(super) fn first(Delivery { state, fds, keys }: Delivery) -> Result<(Connection, Sealer, Opener)> {
        let [socket, ring] = <[OwnedFd; 2]>::try_from(fds).map_err(|_| out_of_descriptors())?;
        let (mut sealer, opener) = muster_wire::records(keys);
        sealer.share_ring(Box::new(Ring(replay::Writer::open(&ring)?)));
        Ok((Connection { socket, generation: state.generation, interruption: None }, sealer, opener))
    }

    #[inline]
    pub(super) fn may_write(&self) -> bool {
        self.interruption.is_none()
    }

    #[inline]
    pub(super) fn may_read(&self) -> bool {
        self.interruption.as_ref().is_none_or(|interruption| interruption.cause.is_empty())
    }

    #[cold]
    pub(super) fn break_off(&mut self, cause: impl ToString) {
        let now = Instant::now();
        self.interruption = Some(Box::new(Interruption { cause: cause.to_string(), since: now, next_question: now }));
    }

    /// How long the leader may sleep before it must [mend](Connection::mend) it.
    pub(super) fn longest_sleep(&self) -> Duration {
        self.interruption
            .as_ref()
            .map_or(Duration::MAX, |it| it.next_question.saturating_duration_since(Instant::now()))
    }

    /// Asks the daemon for news, if it is time to. Returns whether there was any.
    #[cold]
    pub(super) fn mend(
        &mut self,
        (sealer, opener): (&mut Sealer, &mut Opener),
        ask: impl FnOnce(Held<'_>) -> Result<Option<Delivery>>,
    ) -> Result<bool> {
        let now = Instant::now();
        let Some(interruption) = self.interruption.as_mut().filter(|it| now >= it.next_question) else {
            return Ok(false);
        };
        interruption.next_question = now + ((now - interruption.since) / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        let Some(Delivery { state, mut fds, .. }) = ask((self.generation, &interruption.cause))? else {
            return Ok(false);
        };
        let (is_new, refused) =
            (state.generation != self.generation, |cause| Error::system("resume a direct link", cause));
        if is_new {
            let socket = fds.pop().ok_or_else(out_of_descriptors)?;
            opener.restart(state.received).map_err(refused)?;
            (self.socket, self.generation, interruption.cause) = (socket, state.generation, String::new());
        }
        if let Some(written) = state.written {
            sealer.rewind(written).map_err(refused)?;
            self.interruption = None;
        }
        Ok(is_new || state.written.is_some())
    }
}
