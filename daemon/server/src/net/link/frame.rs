//! A frame on its way out: a header, and the bytes that follow it.

use bytemuck::{Pod, Zeroable};
use muster_api::link::{Control, Heartbeat, control::Message};
use muster_engine::{Header, MAX_PAYLOAD, Piece, Receipt};
use prost::Message as _;

/// The channel of each record. The frames of one priority follow each other, and a long one takes several
/// records, between which the other priority's may come.
#[derive(Clone, Copy)]
pub(super) enum Priority {
    Urgent = 0,
    Bulk = 1,
}

/// The channel of a record that holds a [`Position`]: that of the next bulk record on its subflow.
pub(super) const POSITION: u8 = 2;

/// Where a bulk record stands among all of a link's: how many records of each priority come before it. A subflow's
/// bulk records follow each other unless it says otherwise, so a link with only one never does.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Position {
    pub(super) bulk: u64,
    pub(super) urgent: u64,
}

pub(super) enum Body {
    None,
    Control(Vec<u8>),
    Data(Piece, Receipt),
}

pub(crate) struct Frame {
    pub(super) header: Header,
    pub(super) body: Body,
}

impl Frame {
    #[inline]
    pub(crate) fn new(header: Header, payload: Option<(Piece, Receipt)>) -> Frame {
        Frame { header, body: payload.map_or(Body::None, |(piece, receipt)| Body::Data(piece, receipt)) }
    }

    /// Returns nothing if the message is too large for a frame.
    pub(crate) fn control(message: Message) -> Option<Frame> {
        Some(Frame::encoded(message)).filter(|frame| frame.payload().len() <= MAX_PAYLOAD)
    }

    pub(super) fn heartbeat(ask: bool) -> Frame {
        Frame::encoded(Message::Heartbeat(Heartbeat { ask }))
    }

    fn encoded(message: Message) -> Frame {
        let bytes = Control { message: Some(message) }.encode_to_vec();
        Frame { header: Header::control(bytes.len().min(MAX_PAYLOAD)), body: Body::Control(bytes) }
    }

    #[inline]
    pub(super) fn payload(&self) -> &[u8] {
        match &self.body {
            Body::None => &[],
            Body::Control(bytes) => bytes,
            Body::Data(piece, _) => piece.span().as_payload(),
        }
    }
}
