//! One direction of a link: two queues, of which the urgent one goes first, and then a wire that keeps order.

use std::{collections::VecDeque, rc::Rc, time::Duration};

use muster_api::link::Notice;
use muster_engine::{Header, Piece, Pool, Receipt, Scratch};
use muster_shm::SpanMut;

pub enum Queued {
    Frame(Header, Option<(Piece, Receipt)>),
    Notice(Notice),
}

#[derive(Debug)]
pub enum Carried {
    Frame(Header, Option<Scratch>),
    Notice(Notice),
}

#[derive(Default)]
pub struct Link {
    urgent: VecDeque<Queued>,
    bulk: VecDeque<Queued>,
    /// Whether anything was ever sent. Only then do its ends notice each other's loss.
    pub dialled: bool,
    /// Whether the next frame's turn is on the calendar.
    pub writing: bool,
    /// The longest that it dawdles over a frame, in microseconds.
    pub slowness: u64,
    pub last_arrival: Duration,
}

impl Link {
    pub fn push(&mut self, item: Queued, urgent: bool) {
        self.dialled = true;
        if urgent { &mut self.urgent } else { &mut self.bulk }.push_back(item);
    }

    pub fn recall(&mut self, pool: &Rc<Pool>) {
        for item in self.urgent.iter_mut().chain(&mut self.bulk) {
            if let Queued::Frame(_, Some((piece, _))) = item {
                piece.make_private(pool);
            }
        }
    }

    /// Puts the next frame on the wire. Only now is its payload read.
    pub fn take(&mut self, pool: &Rc<Pool>) -> Option<(Carried, Option<Receipt>)> {
        Some(match self.urgent.pop_front().or_else(|| self.bulk.pop_front())? {
            Queued::Notice(notice) => (Carried::Notice(notice), None),
            Queued::Frame(header, None) => (Carried::Frame(header, None), None),
            Queued::Frame(header, Some((piece, receipt))) => {
                assert_eq!(piece.span().size(), header.payload_len(), "a payload is not as long as its header says");
                let mut copy = pool.take(header.payload_len());
                SpanMut::from(copy.bytes_mut()).copy_from(piece.span());
                (Carried::Frame(header, Some(copy)), Some(receipt))
            }
        })
    }
}
