//! A rank's tie to its daemon, from joining to leaving.

pub(crate) mod connection;
mod launcher;
pub(crate) mod options;
mod origin;
pub(crate) mod shm_socket;

use std::{
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, Once,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use muster_api::{Error, ErrorKind, GroupId, Rank, Result, v1};
use muster_shm::Arena;

use self::connection::Connection;
use crate::{Options, Way, path::Path as DataPath, raw::Idle};

/// The daemon enforces deadlines. A rank gives up by itself only on a daemon that is this much later.
pub(crate) const GRACE: Duration = Duration::from_secs(10);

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

/// The socket that a rank uses unless told otherwise: `MUSTER_SOCKET`, else that of the system's
/// daemon, else that of one which this user started.
pub fn default_socket() -> PathBuf {
    muster_shm::socket::default_path()
}

/// Asks the daemon at `socket` about itself and this user's jobs.
pub fn daemon_status(socket: &Path) -> Result<v1::StatusReply> {
    let connection = Connection::open(socket)?;
    let request =
        v1::StatusRequest { brief: false, job: std::env::var("MUSTER_JOB").unwrap_or_default().trim().into() };
    connection.ask(|mut client| async move { client.status(request).await })
}

/// Where other nodes reach the daemon at `socket`, for use as a rendezvous; none if it has no network port.
pub fn daemon_address(socket: &Path) -> Result<Option<String>> {
    let connection = Connection::open(socket)?;
    let status = connection.ask(|mut client| async move {
        client.status(v1::StatusRequest { brief: true, ..Default::default() }).await
    })?;
    Ok(Some(status.address).filter(|address| !address.is_empty()))
}

pub(crate) fn no_daemon(socket: &Path, cause: &io::Error) -> Error {
    let socket = socket.display();
    match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Error::new(
            ErrorKind::NoDaemon,
            format!("no daemon at {socket}: start one with `muster daemon`, or use `muster run`"),
        ),
        _ => Error::new(ErrorKind::NoDaemon, format!("no daemon at {socket} can be reached: {cause}")),
    }
}

/// Reads more than any profile may hold, so that the daemon can say what is wrong with one that is too long.
fn read_profile(path: &Path) -> Result<String> {
    let text = muster_api::human::read_text(path, 1 << 20);
    text.map_err(|cause| Error::system(&format!("read the profile {}", path.display()), cause))
}

pub(crate) struct Session {
    pub(crate) job: String,
    pub(crate) rank: Rank,
    pub(crate) world: GroupId,
    /// Each rank's node.
    pub(crate) nodes: Vec<u32>,
    pub(crate) reproducible: bool,
    pub(crate) arena: Arc<Arena>,
    pub(crate) path: DataPath,
    forks: u32,
    left: AtomicBool,
}

impl Session {
    pub(crate) fn join(options: &Options, idle: Idle) -> Result<Session> {
        let number = |name, value: usize| {
            u32::try_from(value).map_err(|_| Error::invalid(name, format!("{value} is too large")))
        };
        let profile = options.profile.as_deref().filter(|_| options.rank == 0).map(read_profile).transpose()?;
        let request = v1::JoinRequest {
            job: options.job.clone(),
            rank: number("rank", options.rank)?,
            size: number("size", options.size)?,
            rendezvous: options.rendezvous.clone().unwrap_or_default(),
            token: options.token.clone(),
            timeout_ms: Some(options.timeout.map_or(0, |limit| u64::try_from(limit.as_millis()).unwrap_or(0).max(1))),
            algorithm: options.algorithm.clone(),
            reproducible: options.reproducible,
            protocol_version: Some(muster_api::PROTOCOL_VERSION),
            profile: profile.unwrap_or_default(),
        };
        let rank = Rank(request.rank);
        let connection = Connection::open(&options.socket)?;
        let (joined, alive) = connection.join(request, &options.origin, options.timeout, idle)?;
        if rank.index() >= joined.nodes.len() {
            return Err(Error::new(ErrorKind::Refused, "the daemon's answer to the join leaves this rank out"));
        }
        let arena = Arena::new(options.arena_size.unwrap_or_else(Arena::default_size))?;
        let path = match options.way {
            Way::Rings => DataPath::rings(options, &joined, &arena)?,
            Way::GrpcArena | Way::GrpcInline => DataPath::grpc(options, &joined, &arena, connection, alive)?,
        };
        Ok(Session {
            job: options.job.clone(),
            rank,
            world: GroupId(joined.world),
            nodes: joined.nodes,
            reproducible: options.reproducible,
            arena,
            path,
            forks: count_forks(),
            left: AtomicBool::new(false),
        })
    }

    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        FORKS.load(Relaxed) != self.forks
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.is_forked() {
            return Err(Error::invalid(
                "group",
                "it belongs to the process that joined the job, not to a forked child",
            ));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.check_process()?;
        if self.left.load(Relaxed) { Err(has_left()) } else { Ok(()) }
    }

    pub(crate) fn leave(&self) -> Result<()> {
        self.arena.freeze();
        if self.is_forked() || self.left.swap(true, Relaxed) { Ok(()) } else { self.path.leave() }
    }
}

pub(crate) fn has_left() -> Error {
    Error::invalid("group", "this rank has left the job")
}

impl Drop for Session {
    fn drop(&mut self) {
        self.arena.freeze();
        if self.is_forked() {
            self.path.disown();
        }
        // Only an explicit call reports errors. A panic is no good order: peers should hear of a crash.
        if !std::thread::panicking() {
            let _ = self.leave();
        }
    }
}
