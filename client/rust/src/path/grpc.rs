//! Operations as gRPC calls, with their data in the arena or in the streams.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use muster_api::{
    ANY, Blocks, Call, Error, ErrorKind, GroupId, Kind, Received, Result,
    v1::{self, run_reply::Event},
};
use muster_shm::{EventCount, Lease, Region, WHOLE};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Response, Status, Streaming};

use super::member::Member;
use crate::{
    errors::daemon_lost,
    session::{
        Session,
        connection::{Connection, Inbox, Outbox, milliseconds},
        join::Joined,
        options::Way,
        shm_socket::ShmSocket,
    },
    staging::{Buffers, CallMode},
    wait::{Idle, Poll, Work, answer},
};

/// Well under the 4 MiB that gRPC libraries accept by default.
const MESSAGE: u64 = 1 << 20;

pub(crate) struct Grpc {
    connection: Arc<Connection>,
    session: u64,
    /// Present if data goes through the arena.
    socket: Option<Arc<ShmSocket>>,
    _alive: Mutex<Streaming<v1::JoinReply>>,
}

/// What must outlive the operation, even if its request does not.
type Kept = Arc<Mutex<Vec<Box<dyn Send>>>>;

pub(crate) struct InFlight {
    session: Arc<Session>,
    events: Inbox<Event>,
    kept: Kept,
    output: Region,
    /// Where the output is staged, unless it arrives in the stream or lies in the arena itself.
    staged: Option<Region>,
    /// The block, and the byte in it, at which streamed output goes on.
    cursor: (u32, u64),
    receives: Option<u64>,
}

#[cold]
fn note_loss(session: &Session, error: Error) -> Error {
    if error.kind() == ErrorKind::DaemonLost {
        session.lose_daemon();
    }
    error
}

fn range(region: &Region, element: u64) -> v1::Range {
    let (blocks, hull) = (region.blocks(), region.blocks().hull(WHOLE));
    let displacement =
        |block: muster_api::Extent| if block.len == 0 { 0 } else { (block.offset - hull.offset) / element };
    let displacements =
        if let Blocks::Listed(_) = blocks { blocks.iter().map(displacement).collect() } else { Vec::new() };
    v1::Range { offset: hull.offset, length: hull.len, displacements, segment: region.segment() }
}

async fn forward(
    call: impl Future<Output = Result<Response<Streaming<v1::RunReply>>, Status>>,
    outbox: Outbox<Event>,
    _kept: Kept,
) {
    let relay = async {
        let mut replies = call.await?.into_inner();
        while let Some(reply) = replies.message().await? {
            if let Some(event) = reply.event {
                outbox.put(Ok(event));
            }
        }
        Ok(())
    };
    if let Err(status) = relay.await {
        outbox.put(Err(status));
    }
}

impl Grpc {
    pub(super) fn new(session: &Session, Joined { reply, connection, alive }: Joined) -> Result<Grpc> {
        let Session { options, arena, .. } = session;
        let attach = || ShmSocket::attach(&options.socket, reply.session, arena, None);
        let socket = (options.way == Way::GrpcArena).then(attach).transpose()?.map(|(socket, _)| socket);
        Ok(Grpc { connection, session: reply.session, socket, _alive: Mutex::new(alive) })
    }

    /// Returns once the daemon has the whole input.
    pub(super) fn start(
        &self,
        member: &Member,
        call: &Call,
        buffers: Buffers,
        timeout: Option<Duration>,
    ) -> Result<InFlight> {
        let (session, signature) = (&member.session, buffers.signature);
        let point_to_point = |value: u32| Some(value).filter(|&value| !call.kind.is_collective() && value != ANY);
        let operation = Some(v1::Operation {
            session: self.session,
            group: member.id.0,
            kind: call.kind as i32,
            dtype: call.dtype as i32,
            reduction: signature.reduction.map_or(0, |reduction| reduction as i32),
            compress: signature.compression.map_or(0, |compression| compression as i32),
            count: call.count,
            input_counts: call.input.counts.to_vec(),
            output_counts: call.output.counts.to_vec(),
            root: call.root,
            peer: point_to_point(call.root),
            tag: point_to_point(call.tag),
            refused: signature.refused.into(),
            timeout_ms: Some(milliseconds(timeout)),
        });
        let arena = &session.arena;
        let staging = buffers.staging(arena, member.position, CallMode::Posted, |_| false);
        let Buffers { input, output, .. } = buffers;
        let (kept, mut staged) = (Kept::default(), None);
        kept.lock().push(Box::new(session.pins.pin([input.blocks(), output.blocks()])?));
        let (events, sender) = if self.socket.is_some() {
            let place = |side: &Region, lies_there: bool| -> Result<(v1::Range, Option<Region>)> {
                let placed = if lies_there { arena.share(side.blocks()) } else { arena.stage(side.blocks(), WHOLE) }?;
                kept.lock().push(Box::<Option<Lease>>::new(placed.lease));
                Ok((range(&placed.region, signature.element_size()), Some(placed.region).filter(|_| !lies_there)))
            };
            let ((input_range, staged_input), (output_range, staged_output)) =
                (place(&input, staging.input_direct)?, place(&output, staging.output_direct)?);
            staged_input.inspect(|staged| staged.copy_from(&input, 0..u64::MAX));
            staged = staged_output;
            let (request, kept) =
                (v1::RunRequest { operation, input: Some(input_range), output: Some(output_range) }, kept.clone());
            let task = |mut client: v1::muster_client::MusterClient<_>, outbox| {
                forward(async move { client.run(request).await }, outbox, kept)
            };
            (self.connection.spawn(timeout, task), None)
        } else {
            let (sender, requests) = mpsc::channel(4);
            let events = self.connection.spawn(timeout, |mut client, outbox| {
                let event = outbox.event();
                let data = ReceiverStream::new(requests).map(move |data| {
                    event.notify();
                    v1::TransferRequest { operation: None, data }
                });
                let stream = tokio_stream::once(v1::TransferRequest { operation, data: Bytes::new() }).chain(data);
                forward(async move { client.transfer(stream).await }, outbox, kept.clone())
            });
            (events, Some(sender))
        };
        let mut posting = Posting { events, sender, input, cursor: (0, 0) };
        answer(&mut posting, &mut None).map_err(|error| note_loss(session, error))?;
        let receives = (call.kind == Kind::Recv).then(|| signature.element_size());
        let (session, events) = (session.clone(), posting.events);
        Ok(InFlight { session, events, kept, output, staged, cursor: (0, 0), receives })
    }

    pub(super) fn form(&self, parent: GroupId, ranks: &[u32], key: Option<u64>) -> Result<()> {
        let request = v1::FormGroupRequest { session: self.session, parent: parent.0, ranks: ranks.to_vec(), key };
        self.connection.ask(|mut client| async move { client.form_group(request).await }).map(drop)
    }

    /// Forms the group of the survivors and returns them.
    pub(super) fn shrink(&self, member: &Member, idle: &mut Idle) -> Result<Vec<u32>> {
        let request = v1::GroupRequest { session: self.session, group: member.id.0 };
        let limit = member.session.options.timeout;
        Ok(self.connection.call(limit, idle, |mut client| async move { client.shrink_group(request).await })?.ranks)
    }

    pub(super) fn agree(&self, group: GroupId, flag: bool, limit: Option<Duration>, idle: &mut Idle) -> Result<bool> {
        let timeout_ms = Some(milliseconds(limit));
        let request = v1::AgreeGroupRequest { session: self.session, group: group.0, flag, timeout_ms };
        Ok(self.connection.call(limit, idle, |mut client| async move { client.agree_group(request).await })?.flag)
    }

    /// Returns the rank's place in the larger world, unless nobody has come.
    pub(crate) fn grow(
        &self,
        group: GroupId,
        at_least: u32,
        limit: Option<Duration>,
        idle: &mut Idle,
    ) -> Result<Option<Joined>> {
        let timeout_ms = Some(milliseconds(limit));
        let request = v1::GrowGroupRequest { session: self.session, group: group.0, at_least, timeout_ms };
        // Dropping the sender cancels the call.
        let (_wanted, unwanted) = oneshot::channel::<()>();
        // The daemon may begin to wait for a slow member just before the deadline.
        let mut inbox = self.connection.spawn(limit.map(|it| it.saturating_mul(2)), |mut client, outbox| async move {
            let grown = async {
                let mut stream = client.grow_group(request).await?.into_inner();
                Ok(stream.message().await?.map(|reply| (reply, stream)))
            };
            tokio::select! {
                grown = grown => outbox.put(grown),
                _ = unwanted => {}
            }
        });
        let grown = answer(&mut inbox, idle)?;
        Ok(grown.map(|(reply, alive)| Joined { reply, connection: self.connection.clone(), alive }))
    }

    pub(super) fn free(&self, group: GroupId) -> Result<()> {
        let request = v1::GroupRequest { session: self.session, group: group.0 };
        self.connection.ask(|mut client| async move { client.free_group(request).await }).map(drop)
    }

    pub(super) fn abort(&self, group: GroupId) -> Result<()> {
        let request = v1::GroupRequest { session: self.session, group: group.0 };
        self.connection.ask(|mut client| async move { client.abort_group(request).await }).map(drop)
    }

    pub(super) fn leave(&self, known: &[GroupId]) -> Result<()> {
        for &group in known {
            let _known_already = self.free(group);
        }
        let request = v1::LeaveRequest { session: self.session };
        self.connection.ask(|mut client| async move { client.leave(request).await }).map(drop)
    }
}

/// The time until the daemon says `posted`.
struct Posting {
    events: Inbox<Event>,
    /// Present while input is still to be streamed.
    sender: Option<mpsc::Sender<Bytes>>,
    input: Region,
    /// The block, and the byte in it, at which that goes on.
    cursor: (u32, u64),
}

impl Work for Posting {
    type Output = ();

    fn poll(&mut self) -> Result<Poll<()>> {
        if let Poll::Done(_posted) = self.events.poll()? {
            return Ok(Poll::Done(()));
        }
        let (Some(sender), (block, offset)) = (&self.sender, self.cursor) else { return Ok(Poll::Stalled) };
        if block == self.input.blocks().count() {
            self.sender = None;
            return Ok(Poll::Moved);
        }
        // If the call has ended, its reason is on the way.
        let Ok(permit) = sender.try_reserve() else { return Ok(Poll::Stalled) };
        let data = self.input.span(block, offset..offset + MESSAGE).to_vec();
        self.cursor = if data.len() as u64 == MESSAGE { (block, offset + MESSAGE) } else { (block + 1, 0) };
        permit.send(data.into());
        Ok(Poll::Moved)
    }

    fn event(&self) -> &EventCount {
        self.events.event()
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        self.events.watch(waited)
    }
}

impl InFlight {
    pub(super) fn keep(&mut self, keep: Box<dyn Send>) {
        self.kept.lock().push(keep);
    }

    fn store(&mut self, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            let (block, offset) = self.cursor;
            if block == self.output.blocks().count() {
                return Err(Error::system("store the output", "the daemon sent more than the buffer holds"));
            }
            let room = self.output.blocks().get(block).len - offset;
            let (now, later) = data.split_at(data.len().min(room as usize));
            self.output.span_mut(block, offset..u64::MAX).copy_from(now.into());
            self.cursor = if now.len() as u64 == room { (block + 1, 0) } else { (block, offset + now.len() as u64) };
            data = later;
        }
        Ok(())
    }
}

impl Work for InFlight {
    type Output = Received;

    fn poll(&mut self) -> Result<Poll<Received>> {
        let event = self.events.poll().map_err(|error| note_loss(&self.session, error))?;
        self.session.check_daemon()?;
        match event {
            Poll::Done(Event::Data(data)) => self.store(&data).map(|()| Poll::Moved),
            Poll::Done(Event::Done(v1::Done { source, tag, count })) => {
                if let Some(staged) = &self.staged {
                    self.output.copy_from(staged, 0..self.receives.map_or(u64::MAX, |element| count * element));
                }
                Ok(Poll::Done(Received { source, tag, count }))
            }
            Poll::Done(Event::Posted(_)) => Err(daemon_lost()),
            Poll::Moved | Poll::Stalled => Ok(Poll::Stalled),
        }
    }

    fn event(&self) -> &EventCount {
        self.events.event()
    }

    fn watch(&mut self, waited: Duration) -> Result<()> {
        self.events.watch(waited).map_err(|error| note_loss(&self.session, error))
    }
}
