//! The shared-memory socket: takes a rank's arena and rings, hands out boards and direct links, and sees the rank die.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use muster_api::{
    Error, ErrorKind, GroupId, Result,
    link::to_predecessor::Message,
    v1::{self, shm_request::Request},
};
use muster_shm::{
    Memory,
    rings::{self, Rings},
    socket::{self, peer_user},
};
use rustix::{
    event::{EventfdFlags, eventfd},
    net::{SocketFlags, accept_with},
};
use tokio::{
    io::Interest,
    sync::{Notify, Semaphore, mpsc},
};

use super::{
    direct::DirectLinkService,
    listeners::pause_accepting,
    session::{Session, Sessions},
    trace,
};
use crate::{
    clock::timeout,
    handover::Lineage,
    job::{
        limits::{Claim, Limits, Permit, out_of_descriptors},
        memories::RankArena,
    },
    net::direct::Delivery,
    watched::{Watched, death, watch},
};

/// How long a newcomer that will be refused may keep a descriptor, and how many may at a time.
const HEARING: Duration = Duration::from_secs(1);
const HEARINGS: usize = 4;

/// The arena, the rings and a pidfd.
const ATTACHED_FDS: usize = 3;

type Packet = (Option<Request>, Vec<OwnedFd>);

/// A caller has `patience` to attach. One that asks to take over goes to `successors`.
pub(super) async fn serve(
    listener: Watched,
    sessions: Arc<Sessions>,
    limits: Arc<Limits>,
    direct: DirectLinkService,
    successors: mpsc::UnboundedSender<Watched>,
    patience: Duration,
) {
    let hearings = Arc::new(Semaphore::new(HEARINGS));
    loop {
        let accept = |listener: &OwnedFd| Ok(accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?);
        let accepted =
            sessions.lineage.while_holding(|| listener.async_io(Interest::READABLE, accept)).await.and_then(watch);
        let (uid, socket) = match accepted.and_then(|socket| Ok((peer_user(&socket)?.as_raw(), socket))) {
            Ok(accepted) => accepted,
            Err(cause) => {
                pause_accepting(&cause).await;
                continue;
            }
        };
        match limits.of(uid).descriptors(1) {
            Ok(permit) if Claim::Newcomer.allows(&socket) => {
                let (sessions, direct, successors) = (sessions.clone(), direct.clone(), successors.clone());
                tokio::spawn(async move {
                    let greeted = timeout(patience, greet(socket, &sessions.lineage, successors)).await;
                    // From here on the socket is among those that a rank was allowed when it joined.
                    drop(permit);
                    if let Ok(Some((socket, first))) = greeted {
                        converse(sessions, direct, socket, uid, first).await;
                    }
                });
            }
            Ok(_) => refuse(socket, out_of_descriptors()).await,
            // A user who is past their share must not hold up the others.
            Err(error) => {
                if let Ok(hearing) = hearings.clone().try_acquire_owned() {
                    tokio::spawn(async move { (refuse(socket, error).await, hearing) });
                }
            }
        }
    }
}

/// Closing before the request has been read would lose the reply.
async fn refuse(socket: Watched, error: Error) {
    if timeout(HEARING, receive(&socket)).await.is_ok() {
        drop(reply(&socket, Err::<&[OwnedFd], _>(error)));
    }
}

async fn receive(socket: &Watched) -> io::Result<Packet> {
    let packet = socket.async_io(Interest::READABLE, |socket| socket::receive::<v1::ShmRequest>(socket)).await;
    packet.map(|(message, fds)| (message.request, fds))
}

/// A rank has one request out at a time, so a full socket means that it is broken.
fn reply(socket: &Watched, outcome: Result<&[impl AsFd], Error>) -> io::Result<()> {
    let fds: Vec<_> = outcome.as_deref().unwrap_or_default().iter().map(AsFd::as_fd).collect();
    socket::send(
        socket,
        &v1::ShmReply { error: outcome.as_ref().err().cloned().map(Into::into), ..Default::default() },
        &fds,
    )
}

fn deliver(socket: &Watched, Delivery { fds, keys, state }: Delivery) -> io::Result<()> {
    let secrets = keys.map(|keys| [keys.send, keys.receive].concat()).unwrap_or_default().into();
    socket::send(
        socket,
        &v1::ShmReply { error: None, secrets, link: state },
        &Vec::from_iter(fds.iter().map(AsFd::as_fd)),
    )
}

/// Waits for the first request, and returns it with the socket unless it is another daemon's business.
async fn greet(
    socket: Watched,
    lineage: &Lineage,
    successors: mpsc::UnboundedSender<Watched>,
) -> Option<(Watched, Packet)> {
    let (request, fds) = receive(&socket).await.ok()?;
    if let Some(Request::TakeOver(_)) = request {
        return successors.send(socket).ok().and(None);
    }
    if let Some(Request::Attach(attach)) = request
        && let Some(predecessor) = lineage.predecessor(|instance| instance.has_issued(attach.session))
    {
        let passed: Vec<_> =
            [socket.as_fd()].into_iter().chain(fds.iter().take(ATTACHED_FDS).map(AsFd::as_fd)).collect();
        if predecessor.send(Message::Attach(attach), &passed).await.is_ok() {
            return None;
        }
    }
    Some((socket, (request, fds)))
}

/// Serves a connection of the user `uid`, from its first request on.
pub(super) async fn converse(
    sessions: Arc<Sessions>,
    direct: DirectLinkService,
    socket: Watched,
    uid: u32,
    (request, fds): Packet,
) {
    if let Some(Request::Trace(request)) = request {
        let accepted = |stream: Option<OwnedFd>| {
            // If the rank has gone, the next read shows it.
            drop(reply(&socket, Ok(stream.as_slice())));
            async { drop(receive(&socket).await) }
        };
        let outcome = trace::serve(&sessions, uid, (request, fds), accepted).await;
        return drop(reply(&socket, outcome.map(|()| &[] as &[OwnedFd])));
    }
    let attachment = match Attachment::new(&sessions, uid, request, fds) {
        Ok(attachment) => attachment,
        Err(error) => return drop(reply(&socket, Err::<&[OwnedFd], _>(error))),
    };
    let (session, pidfd) = (&attachment.session, attachment.pidfd.as_ref());
    let serve = async {
        let opened = attachment.open_rings().await;
        reply(&socket, opened.as_deref().map_err(Clone::clone))?;
        drop(opened.map_err(io::Error::other)?);
        loop {
            match receive(&socket).await? {
                (Some(Request::RemoveSegment(0)), _) => {}
                (Some(Request::RemoveSegment(number)), _) => {
                    session.job.memories.remove(Memory::Arena.id(session.rank), number)
                }
                (Some(Request::Stage(v1::FetchStage { group })), _) => {
                    let fds = direct.stage(session, &socket, GroupId(group)).await;
                    reply(&socket, fds.as_deref().map_err(Clone::clone))?;
                }
                (Some(Request::Link(request)), _) => match direct.link(session, &socket, request) {
                    Ok(delivery) => deliver(&socket, delivery)?,
                    Err(error) => reply(&socket, Err::<&[OwnedFd], _>(error))?,
                },
                (request, fds) => {
                    let answer = answer(session, request, fds);
                    reply(&socket, answer.as_ref().map(Option::as_slice).map_err(Clone::clone))?;
                }
            }
        }
    };
    tokio::select! {
        io::Result::<()>::Err(_) = serve => {}
        () = death(pidfd) => {}
        () = session.ended() => {}
        () = attachment.expelled.notified() => {}
    }
    session.end();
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

    /// Gives each lane its ring, and returns the doorbells and then the shelves.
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
        for (_, shelf) in &self.session.job.shelves {
            fds.push(shelf.try_clone().map_err(failed)?);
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
        Some(Request::Records(table)) => session
            .job
            .records
            .lock()
            .descriptor(table)
            .map(Some)
            .ok_or_else(|| Error::invalid("records", "there is no such table")),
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
