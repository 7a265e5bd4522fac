//! Where each request came from, so that watermarks and answers find their way back.

use std::{
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Acquire},
    },
};

use muster_api::{Received, Result};
use muster_engine::Ticket;
use muster_shm::Lease;
use slab::Slab;
use tokio::sync::watch;

use super::queue::CommandQueue;

/// The lane's side of a gRPC request's watermarks, and its answer.
#[derive(Default)]
pub(crate) struct Marks {
    pub(crate) input_taken: u64,
    pub(crate) output_ready: u64,
    pub(crate) outcome: Option<Result<Received>>,
}

/// What a gRPC call shares with the lane, in place of a slot.
pub(crate) struct GrpcRequest {
    pub(crate) input_ready: AtomicU64,
    pub(crate) output_taken: AtomicU64,
    pub(crate) marks: watch::Sender<Marks>,
    /// Kept until both sides are done with them.
    _leases: [Option<Lease>; 2],
}

impl GrpcRequest {
    pub(crate) fn new(input_ready: u64, leases: [Option<Lease>; 2]) -> Arc<Self> {
        let (output_taken, marks) = Default::default();
        Arc::new(GrpcRequest { input_ready: AtomicU64::new(input_ready), output_taken, marks, _leases: leases })
    }
}

pub(super) enum Origin {
    Ring(Rc<CommandQueue>, u32),
    Grpc(Arc<GrpcRequest>),
}

struct Entry {
    origin: Origin,
    /// Its place among the streaming requests, if it is one.
    streaming: Option<usize>,
}

#[derive(Default)]
pub(super) struct Requests {
    entries: Slab<Entry>,
    /// The engine's requests whose ranks raise watermarks, with the marks that it was last told.
    streaming: Slab<(Ticket, (u64, u64))>,
}

impl Origin {
    #[inline]
    fn rank_marks(&self) -> (u64, u64) {
        match self {
            Origin::Ring(queue, slot) => queue.rings.slot(*slot).rank_marks(),
            Origin::Grpc(shared) => (shared.input_ready.load(Acquire), shared.output_taken.load(Acquire)),
        }
    }
}

impl Requests {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub(super) fn open(&mut self, origin: Origin) -> Ticket {
        if let Origin::Ring(queue, _) = &origin {
            queue.in_flight.set(queue.in_flight.get() + 1);
        }
        Ticket(self.entries.insert(Entry { origin, streaming: None }))
    }

    pub(super) fn find(&self, shared: &Arc<GrpcRequest>) -> Option<Ticket> {
        let is_it = |entry: &Entry| matches!(&entry.origin, Origin::Grpc(other) if Arc::ptr_eq(other, shared));
        self.entries.iter().find(|(_, entry)| is_it(entry)).map(|(place, _)| Ticket(place))
    }

    /// How much input the rank has written, and how much output it has taken.
    #[inline]
    pub(super) fn rank_marks(&self, ticket: Ticket) -> (u64, u64) {
        self.entries.get(ticket.0).map_or((0, 0), |entry| entry.origin.rank_marks())
    }

    pub(super) fn follow(&mut self, ticket: Ticket, input_ready: u64) {
        if let Some(entry) = self.entries.get_mut(ticket.0) {
            entry.streaming = Some(self.streaming.insert((ticket, (input_ready, 0))));
        }
    }

    /// Passes on the marks of followed requests that have changed.
    #[inline]
    pub(super) fn poll_marks(&mut self, mut changed: impl FnMut(Ticket, u64, u64)) {
        if self.streaming.is_empty() {
            return;
        }
        for (_, (ticket, told)) in &mut self.streaming {
            let marks = self.entries[ticket.0].origin.rank_marks();
            if std::mem::replace(told, marks) != marks {
                changed(*ticket, marks.0, marks.1);
            }
        }
    }

    #[inline]
    pub(super) fn report(&self, ticket: Ticket, input_taken: u64, output_ready: u64) {
        match self.entries.get(ticket.0).map(|entry| &entry.origin) {
            Some(Origin::Ring(queue, slot)) => queue.rings.report(*slot, input_taken, output_ready),
            Some(Origin::Grpc(shared)) => {
                shared.marks.send_modify(|marks| *marks = Marks { input_taken, output_ready, outcome: None })
            }
            None => {}
        }
    }

    #[inline]
    pub(super) fn complete(&mut self, ticket: Ticket, outcome: Result<Received>) {
        let Some(Entry { origin, streaming }) = self.entries.try_remove(ticket.0) else { return };
        if let Some(place) = streaming {
            self.streaming.remove(place);
        }
        match origin {
            Origin::Ring(queue, slot) => {
                queue.in_flight.set(queue.in_flight.get() - 1);
                queue.rings.complete(slot, &outcome);
            }
            Origin::Grpc(shared) => shared.marks.send_modify(|marks| marks.outcome = Some(outcome)),
        }
    }
}
