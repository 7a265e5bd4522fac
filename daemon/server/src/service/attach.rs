//! A rank's connection to the shared-memory socket: takes its arena and rings, hands out boards and direct links, and
//! sees it die.

use std::{io, os::fd::OwnedFd, sync::Arc};

use muster_api::{
    Error, ErrorKind, GroupId, Result,
    v1::{self, shm_request::Request},
};
use muster_shm::{
    Memory,
    rings::{self, Rings},
};
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::Notify;

use super::{
    direct::DirectLinkService,
    packet::{self, Packet, receive, refuse, reply},
    session::{Session, Sessions},
    trace,
};
use crate::{
    job::{
        limits::{Claim, Permit},
        memories::RankArena,
    },
    net::direct::Delivery,
    observe::Tracer,
    watched::{Watched, death, watch},
};

pub(super) struct Service {
    pub(super) sessions: Arc<Sessions>,
    pub(super) direct: DirectLinkService,
    pub(super) tracer: Arc<Tracer>,
}

impl Service {
    /// Serves a connection of the user `uid`, from its first request on. A reply that fails finds the rank gone.
    pub(super) async fn serve(&self, socket: Watched, uid: u32, (first, fds): Packet) {
        if let Some(Request::Trace(request)) = first.request {
            let traced = trace::serve(&self.sessions, &self.tracer, &socket, uid, request, fds).await;
            return drop(traced.map_or_else(|error| refuse(&socket, error), |()| packet::accept(&socket)));
        }
        let attachment = match Attachment::new(&self.sessions, uid, first.request, fds) {
            Ok(attachment) => attachment,
            Err(error) => return drop(refuse(&socket, error)),
        };
        tokio::select! {
            _ = self.answer_all(&socket, &attachment) => {}
            () = death(attachment.pidfd.as_ref()) => {}
            () = attachment.session.ended() => {}
            () = attachment.expelled.notified() => {}
        }
        attachment.session.end();
    }

    async fn answer_all(&self, socket: &Watched, attachment: &Attachment) -> io::Result<()> {
        match attachment.open_rings().await {
            Err(error) => return refuse(socket, error),
            opened => reply(socket, opened)?,
        }
        let session = &attachment.session;
        loop {
            let (v1::ShmRequest { request }, fds) = receive(socket).await?;
            match request {
                Some(Request::RemoveSegment(0)) => {}
                Some(Request::RemoveSegment(number)) => {
                    session.job.memories.remove(Memory::Arena.id(session.rank), number)
                }
                Some(Request::Stage(v1::FetchStage { group })) => {
                    reply(socket, self.direct.stage(session, socket, GroupId(group)).await)?
                }
                Some(Request::Link(request)) => match self.direct.link(session, socket, request) {
                    Ok(Delivery { fds, keys, state }) => {
                        let secrets = keys.map(|keys| [keys.send, keys.receive].concat()).unwrap_or_default().into();
                        packet::send(socket, &v1::ShmReply { error: None, secrets, link: state }, &fds)?
                    }
                    Err(error) => refuse(socket, error)?,
                },
                request => reply(socket, answer(session, request, fds).map(Vec::from_iter))?,
            }
        }
    }
}

struct Attachment {
    session: Arc<Session>,
    arena: RankArena,
    rings: Option<Arc<Rings>>,
    pidfd: Option<Watched>,
    /// Told by a lane that has found garbage in the rings.
    expelled: Arc<Notify>,
    _permits: Vec<Permit>,
}

impl Attachment {
    fn new(sessions: &Sessions, caller: u32, request: Option<Request>, fds: Vec<OwnedFd>) -> Result<Self> {
        let Some(Request::Attach(v1::Attach { session, rings_version })) = request else {
            return Err(Error::invalid("request", "the first must be `attach`"));
        };
        let session = sessions.find(session, caller)?;
        if rings_version != 0 && rings_version != rings::VERSION {
            let message = format!(
                "this client has rings of version {rings_version} and the daemon of {}: use one release for both",
                rings::VERSION
            );
            return Err(Error::new(ErrorKind::Refused, message));
        }
        Claim::Newcomer.check()?;
        let mut fds = fds.into_iter();
        let arena = next(&mut fds, "arena")?;
        let (mut rings, mut _permits) = (None, Vec::new());
        if rings_version != 0 {
            let fd = next(&mut fds, "rings")?;
            _permits = session.job.allowance.shared_memory_of(&fd)?;
            rings = Some(Arc::new(Rings::open(&fd)?));
        }
        let pidfd = fds.next().map(watch).transpose().map_err(|cause| Error::invalid("pidfd", cause))?;
        let arena = session.job.memories.add(session.rank, 0, arena)?;
        session.arena.get_or_init(|| arena.clone());
        Ok(Attachment { session, arena, rings, pidfd, expelled: Arc::default(), _permits })
    }

    /// Gives each lane its ring, and returns the doorbells and then the broadcast caches.
    async fn open_rings(&self) -> Result<Vec<OwnedFd>> {
        let Some(rings) = &self.rings else { return Ok(Vec::new()) };
        let failed = |cause: io::Error| Error::system("make a doorbell", cause);
        let mut fds = Vec::new();
        for lane in 0..self.session.job.lanes() {
            Claim::Newcomer.check()?;
            let doorbell =
                eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(|cause| failed(cause.into()))?;
            fds.push(doorbell.try_clone().map_err(failed)?);
            let (rank, expelled) = (self.session.local_rank(), self.expelled.clone());
            let (rings, arena) = (rings.clone(), self.arena.clone());
            self.session.on_lane(lane, move |job| job.attach(rank, expelled, rings, arena, doorbell)).await?;
        }
        for (_, cache) in &self.session.job.caches {
            fds.push(cache.try_clone().map_err(failed)?);
        }
        Ok(fds)
    }
}

fn next(fds: &mut impl Iterator<Item = OwnedFd>, name: &str) -> Result<OwnedFd> {
    fds.next().ok_or_else(|| Error::invalid(name, "no descriptor came, or the daemon has too many files open"))
}

fn answer(session: &Session, request: Option<Request>, fds: Vec<OwnedFd>) -> Result<Option<Arc<OwnedFd>>> {
    let (job, missing) = (&session.job, Error::invalid);
    match request {
        Some(Request::Records(table)) => {
            job.records.lock().descriptor(table).map(Some).ok_or_else(|| missing("records", "there is no such table"))
        }
        Some(Request::Board(v1::FetchBoard { group })) => {
            let board = job.boards.get(&GroupId(group)).filter(|board| board.1.contains(&session.rank));
            board.map(|board| Some(board.0.clone())).ok_or_else(|| missing("group", "it has no board for this rank"))
        }
        Some(Request::Segment(v1::FetchSegment { memory, segment })) => {
            let fd = job.memories.descriptor(memory, segment);
            fd.map(Some).ok_or_else(|| missing("memory", "no rank of the job has it on this node"))
        }
        Some(Request::AddSegment(number)) => {
            Claim::Running.check()?;
            job.memories.add(session.rank, number, next(&mut fds.into_iter(), "segment")?).map(|_| None)
        }
        _ => Err(Error::invalid("request", "this rank has attached already")),
    }
}
