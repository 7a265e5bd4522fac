//! Whether a call may begin on direct links, and what the daemon supplies for them.

use std::{mem, os::fd::OwnedFd};

use muster_api::{
    Count, Dtype, Error, Kind, Node, Reduction, Result, Signature,
    v1::{self, shm_request::Request},
};
use muster_shm::{Record, stage::Stage};
use muster_wire::Keys;

use super::{
    direct::{Delivery, Endpoint, Fetch, Layout, Plan, Supplier},
    member::{Local, Member},
    queue::{commands::CommandQueue, groups},
};
use crate::staging::Buffers;

pub(super) struct Daemon<'a>(pub(super) &'a CommandQueue, pub(super) &'a Member);

impl Supplier for Daemon<'_> {
    fn endpoint(&self) -> Result<Endpoint> {
        let Daemon(queue, member) = *self;
        let (session, members) = (&member.session, member.membership.lock().members.clone());
        let placement = session.table.place(members.iter().map(|rank| Node(session.nodes[rank.index()])));
        let here = placement.node_of(member.position.rank);
        let (fds, _) = queue.socket.exchange(Request::Stage(v1::FetchStage { group: member.id.0 }), &[])?;
        let [stage, doorbell] =
            <[OwnedFd; 2]>::try_from(fds).map_err(|_| Error::system("receive a stage", "too many files are open"))?;
        let stage = Stage::open(&stage, placement.ranks_of(here).len() as u32)?;
        Ok(Endpoint::new(Layout { placement, here, table: session.table.clone() }, stage, member.place, doorbell))
    }

    fn is_alive(&self) -> bool {
        !self.0.socket.is_closed()
    }

    fn link(&self, layout: &Layout, node: Node, Fetch { subflow, held }: Fetch<'_>) -> Result<Option<Delivery>> {
        let Daemon(queue, member) = *self;
        let first = member.membership.lock().members[layout.placement.ranks_of(node)[0].index()];
        let (node, (holds, broke_off)) = (member.session.nodes[first.index()], held.unzip());
        let request =
            v1::FetchLink { group: member.id.0, node, holds, broke_off: broke_off.unwrap_or_default().into(), subflow };
        let (fds, v1::ShmReply { secrets, link, .. }) = queue.socket.exchange(Request::Link(request), &[])?;
        let keys = (!secrets.is_empty()).then(|| bytemuck::try_pod_read_unaligned(&secrets)).transpose();
        let keys = keys.map_err(|cause| Error::system("read a link's keys", cause))?;
        Ok(link.map(|state| Delivery { state, fds, keys: keys.map(|[send, receive]: [_; 2]| Keys { send, receive }) }))
    }
}

/// Has the daemons open the links for a sum of one number, without waiting for them.
pub(super) fn connect(queue: &CommandQueue, member: &Member) {
    let sum = Signature { reduction: Some(Reduction::Sum), ..Signature::new(Kind::Allreduce, Dtype::F64, Count(1)) };
    member.order.lock().direct.connect(&member.session.forced.apply(sum), &Daemon(queue, member));
}

/// What a call needs to begin.
pub(super) struct Entry<'a> {
    pub(super) endpoint: &'a mut Endpoint,
    pub(super) plan: &'a Plan,
    pub(super) route: &'a [usize],
    pub(super) record: &'a Record,
    pub(super) sequence: u64,
    /// With any algorithm that the job forces.
    pub(super) signature: Signature,
    /// The rank has the results of all its short calls below this number.
    pub(super) finished: u64,
}

/// Gives nothing if the call goes to the daemon.
#[inline]
pub(super) fn enter<'a>(
    queue: &CommandQueue,
    member: &'a Member,
    Local { direct, has_taken_from_cache, unfinished, posted_ahead, .. }: &'a mut Local,
    buffers: &Buffers,
) -> Option<Entry<'a>> {
    let signature = member.session.forced.apply(buffers.signature);
    let bytes = || buffers.input.blocks().total().max(buffers.output.blocks().total());
    let (endpoint, plan, route) = direct.prepare(&signature, bytes, &Daemon(queue, member))?;
    let record = groups::record(queue, member).ok()?;
    let (sequence, signals) = (record.next(member.place), endpoint.stage.signals());
    if record.fails(sequence) || signals.is_redirected(sequence) || signals.is_closed() {
        return None;
    }
    // A rank that is still to call an earlier operation would lay its input out differently, over this one's.
    if posted_ahead.is_some_and(|posted| (0..endpoint.stage.members()).any(|place| record.next(place) <= posted)) {
        return None;
    }
    *posted_ahead = None;
    if mem::take(has_taken_from_cache) {
        queue.wake(member.lane);
    }
    Some(Entry { endpoint, plan, route, record, sequence, signature, finished: unfinished.finished_below(sequence) })
}
