//! A rank's tie to its daemon, from joining to leaving.

pub(crate) mod call_timer;
pub(crate) mod connection;
pub(crate) mod join;
mod launcher;
pub(crate) mod mismatches;
pub(crate) mod options;
mod origin;
pub(crate) mod pins;
pub(crate) mod shm_socket;

use std::sync::{
    Arc, Once, Weak,
    atomic::{
        AtomicU8, AtomicU32,
        Ordering::{Relaxed, SeqCst},
    },
};

use muster_api::{Error, ErrorKind, GroupId, Rank, Result, v1};
use muster_schedule::{Forced, Table};
use muster_shm::{Arena, board::Board};
use parking_lot::Mutex;

use self::{call_timer::CallTimer, mismatches::Mismatches, options::Options, pins::Pins};
use crate::errors::{daemon_lost, has_left};

/// How many times this process's ancestors have forked since the first join.
static FORKS: AtomicU32 = AtomicU32::new(0);

fn count_forks() -> u32 {
    static WATCHING: Once = Once::new();
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler only touches an atomic, which is allowed after a fork.
    WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    FORKS.load(Relaxed)
}

pub(crate) struct Session {
    pub(crate) options: Options,
    pub(crate) rank: Rank,
    pub(crate) world: GroupId,
    /// Each rank's node.
    pub(crate) nodes: Vec<u32>,
    /// Each node's.
    addresses: Vec<String>,
    lanes: usize,
    /// What direct links choose algorithms by, as the daemon does.
    pub(crate) forced: Forced,
    pub(crate) table: Arc<Table>,
    pub(crate) arena: Arc<Arena>,
    /// How many of its ranks are on this node.
    pub(crate) local_ranks: u32,
    pub(crate) pins: Arc<Pins>,
    pub(crate) mismatches: Mismatches,
    pub(crate) timer: Arc<CallTimer>,
    /// The boards at which this rank has worked, and its number at each.
    boards: Mutex<Vec<(Weak<Board>, Rank)>>,
    forks: u32,
    /// [`LEFT`] and [`LOST`].
    ended: AtomicU8,
}

const LEFT: u8 = 1;
/// The rank has given up on its daemon, or has seen it go.
const LOST: u8 = 2;

impl Session {
    pub(crate) fn new(options: &Options, joined: &v1::JoinReply) -> Result<Arc<Session>> {
        let rank = Rank(joined.rank);
        if rank.index() >= joined.nodes.len() {
            return Err(Error::new(ErrorKind::Refused, "the daemon's answer to the join leaves this rank out"));
        }
        let arena = Arena::new(options.arena_size.unwrap_or_else(Arena::default_size))?;
        let terms = prost::Message::decode(&joined.terms[..]).map_err(|cause| cause.to_string());
        let table = terms.and_then(|terms| Table::from_terms(&terms));
        Ok(Arc::new(Session {
            forced: Forced::parse(&options.algorithm)?,
            table: Arc::new(table.map_err(|why| Error::system("read the job's decision table", why))?),
            options: options.clone(),
            rank,
            world: GroupId(joined.world),
            nodes: joined.nodes.clone(),
            addresses: joined.addresses.clone(),
            lanes: joined.lanes.max(1) as usize,
            local_ranks: joined.nodes.iter().filter(|&&node| node == joined.nodes[rank.index()]).count() as u32,
            pins: Pins::new(arena.clone()),
            arena,
            mismatches: Mismatches::default(),
            timer: Arc::default(),
            boards: Mutex::default(),
            forks: count_forks(),
            ended: AtomicU8::new(0),
        }))
    }

    /// The daemon's lane that serves `group`.
    pub(crate) fn lane(&self, group: GroupId) -> usize {
        group.lane(self.lanes)
    }

    /// Where other daemons reach that of `rank`.
    pub(crate) fn address_of(&self, rank: Rank) -> &str {
        self.addresses.get(self.nodes[rank.index()] as usize).map_or("", String::as_str)
    }

    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        FORKS.load(Relaxed) != self.forks
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        const REASON: &str = "it belongs to the process that joined the job, not to a forked child";
        if self.is_forked() { Err(Error::invalid("group", REASON)) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.check_process()?;
        match self.ended.load(Relaxed) {
            0 => Ok(()),
            LOST => Err(daemon_lost()),
            _ => Err(has_left()),
        }
    }

    #[inline]
    pub(crate) fn check_daemon(&self) -> Result<()> {
        if self.ended.load(SeqCst) & LOST == 0 { Ok(()) } else { Err(daemon_lost()) }
    }

    /// Returns whether the rank was still in the job.
    pub(crate) fn begin_leaving(&self) -> bool {
        self.arena.freeze();
        !self.is_forked() && self.ended.fetch_or(LEFT, SeqCst) & LEFT == 0
    }

    pub(crate) fn note_board(&self, board: &Arc<Board>, member: Rank) {
        let mut boards = self.boards.lock();
        if boards.len() == boards.capacity() {
            boards.retain(|(board, _)| board.strong_count() > 0);
        }
        boards.push((Arc::downgrade(board), member));
    }

    /// Gives up on the daemon. It may only be stopped, in the middle of a copy, so the buffers that it knows are taken
    /// out of its reach before any call fails.
    #[cold]
    pub(crate) fn lose_daemon(&self) {
        self.ended.fetch_or(LOST, SeqCst);
        // An input that another thread stages for a board may share a page with those buffers, and then be stale.
        for (board, member) in self.boards.lock().drain(..) {
            if let Some(board) = board.upgrade() {
                board.fail(member, board.finished(member), &daemon_lost());
            }
        }
        self.pins.revoke();
    }
}
