//! A rank's tie to its daemon, from joining to leaving.

pub(crate) mod call_timer;
pub(crate) mod connection;
mod launcher;
pub(crate) mod mismatches;
pub(crate) mod options;
mod origin;
pub(crate) mod pins;
pub(crate) mod shm_socket;

use std::{
    path::Path,
    sync::{
        Arc, Once, Weak,
        atomic::{
            AtomicU8, AtomicU32,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

use muster_api::{Error, ErrorKind, GroupId, Rank, Result, v1};
use muster_schedule::{Forced, Table};
use muster_shm::{Arena, board::Board};
use parking_lot::Mutex;

use self::{call_timer::CallTimer, connection::Connection, mismatches::Mismatches, options::Options, pins::Pins};
use crate::{
    errors::{daemon_lost, has_left},
    wait::Idle,
};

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

fn status(socket: &Path, request: v1::StatusRequest) -> Result<v1::StatusReply> {
    Connection::open(socket)?.ask(|mut client| async move { client.status(request).await })
}

/// Asks the daemon at `socket` about itself and this user's jobs.
pub fn daemon_status(socket: &Path) -> Result<v1::StatusReply> {
    let job = std::env::var("MUSTER_JOB").unwrap_or_default().trim().into();
    status(socket, v1::StatusRequest { brief: false, job })
}

/// Where other nodes reach the daemon at `socket`, for use as a rendezvous; none if it has no network port.
pub fn daemon_address(socket: &Path) -> Result<Option<String>> {
    let status = status(socket, v1::StatusRequest { brief: true, ..Default::default() })?;
    Ok(Some(status.address).filter(|address| !address.is_empty()))
}

/// Reads more than any profile may hold, so that the daemon can say what is wrong with one that is too long.
fn read_profile(path: &Path) -> Result<String> {
    let text = muster_api::human::read_text(path, 1 << 20);
    text.map_err(|cause| Error::system(&format!("read the profile {}", path.display()), cause))
}

/// A deadline as requests carry it.
pub(crate) fn milliseconds(limit: Option<Duration>) -> u64 {
    limit.map_or(0, |limit| u64::try_from(limit.as_millis()).unwrap_or(0).max(1))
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

/// What a path is opened from.
pub(crate) struct Joined {
    pub(crate) reply: v1::JoinReply,
    pub(crate) connection: Arc<Connection>,
    /// The stream that keeps the rank alive, unless it attaches.
    pub(crate) alive: tonic::Streaming<v1::JoinReply>,
}

/// How many daemons in a row may be replaced under one join.
const MOST_REJOINS: u32 = 64;

impl Joined {
    pub(crate) fn ask(options: &Options, generation: Option<v1::Generation>, idle: &mut Idle) -> Result<Joined> {
        let number = |name, value: usize| {
            u32::try_from(value).map_err(|_| Error::invalid(name, format!("{value} is too large")))
        };
        let profile = options.profile.as_deref().filter(|_| options.rank == 0 && !options.newcomer);
        let profile = profile.map(read_profile).transpose()?;
        let request = v1::JoinRequest {
            job: options.job.clone(),
            rank: number("rank", options.rank)?,
            size: number("size", options.size)?,
            rendezvous: options.rendezvous.clone().unwrap_or_default(),
            token: options.token.clone(),
            timeout_ms: Some(milliseconds(options.timeout)),
            algorithm: options.algorithm.clone(),
            reproducible: options.reproducible,
            protocol_version: Some(muster_api::PROTOCOL_VERSION),
            profile: profile.unwrap_or_default(),
            location: options.location.clone(),
            newcomer: options.newcomer,
            generation,
            can_rejoin: true,
        };
        let (mut connection, mut rejoins, start) = (Connection::open(&options.socket)?, 0, Instant::now());
        // If the daemon goes before it has answered, a new one may have taken its socket over.
        let (mut reply, alive) = loop {
            let error = match connection.join(request.clone(), &options.origin, options.timeout, idle) {
                Ok(answer) => break answer,
                Err(error) => error,
            };
            let is_late = options.timeout.is_some_and(|limit| start.elapsed() > limit);
            if error.kind() != ErrorKind::DaemonLost || is_late || rejoins == MOST_REJOINS {
                return Err(error);
            }
            (connection, rejoins) = (Connection::open(&options.socket).map_err(|_| error)?, rejoins + 1);
        };
        if !options.newcomer {
            // A daemon of an earlier release does not say it.
            reply.rank = request.rank;
        }
        Ok(Joined { reply, connection: Arc::new(connection), alive })
    }
}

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
