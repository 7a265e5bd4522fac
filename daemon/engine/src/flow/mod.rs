//! Flow control, which a job's operations share.
//!
//! A daemon always reads its links, so memory is bounded before data is sent. The start of a message
//! may spend the job's credit with its receiver. The rest needs the receiver's grant, which comes
//! from the operation's own window once a local rank has called, and from the job's early budget
//! while some rank has not. Where many nodes send to one, the pacer meters the grants.

mod credit;
mod early;
mod outbox;
mod pacer;

use muster_api::Node;

use crate::frame::{FrameKind, Header};

pub(crate) use credit::{Credit, FRAME_COST};
pub(crate) use early::EarlyBudget;
pub(crate) use outbox::Outbox;
pub(crate) use pacer::Pacer;

pub(crate) struct Flow {
    pub(crate) outbox: Outbox,
    pub(crate) credit: Credit,
    pub(crate) early: EarlyBudget,
    pub(crate) pacer: Pacer,
}

impl Flow {
    /// Gives back the credit of a frame that is for no operation.
    pub(crate) fn drop_frame(&mut self, kind: FrameKind, header: &Header) {
        if kind == FrameKind::Eager {
            self.credit.refund(&mut self.outbox, Node(header.node), header.payload_len() as u64 + FRAME_COST);
        }
    }
}
