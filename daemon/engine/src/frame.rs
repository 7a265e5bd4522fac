//! The fixed header of every frame on a link.

use bytemuck::{Pod, Zeroable};
use muster_api::{Signature, WINDOW};

const _: () = assert!(cfg!(target_endian = "little"), "frames and shared memory are little-endian");

/// The most bytes after one header.
pub const MAX_PAYLOAD: usize = (1 << 23) - 1;

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// The payload is a prost message, and no other field counts.
    Control = 1,
    /// One slab of one message, which the receiver has granted.
    Data,
    /// The same, paid for with the job's credit instead.
    Eager,
    /// The sender has the message's slabs below `upto`.
    Offer,
    /// The receiver has room for the message's slabs below `upto`.
    Grant,
    /// Gives back `length` bytes of credit.
    Credit,
    /// The sender has waited a while for the node `message`, which compares the signature.
    Probe,
    /// The rank that began a send has died.
    Cancel,
    /// Asks for a pong with the same `sequence`.
    Ping,
    /// All that came before the ping has been handled.
    Pong,
}

/// Says what a frame is and which message of which operation it belongs to.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The kind, above 24 bits of payload length.
    kind_and_len: u32,
    /// The sender, numbered in the job.
    pub node: u32,
    /// The job.
    pub job: u64,
    pub(crate) group: u64,
    pub(crate) sequence: u64,
    pub(crate) signature: [u64; 3],
    /// The bytes in the whole block of which the message is a part.
    pub(crate) length: u64,
    /// Which of the operation's messages between these two nodes.
    pub message: u32,
    pub(crate) slab: u32,
    pub(crate) upto: u32,
    /// A rank that called with this signature; for a send, its source.
    pub(crate) origin: u32,
}

impl Header {
    /// The bytes in a header.
    pub const SIZE: usize = size_of::<Header>();

    /// The header of a control message of `len` bytes, at most [`MAX_PAYLOAD`].
    pub fn control(len: usize) -> Header {
        Header::default().with(FrameKind::Control, len)
    }

    #[inline]
    pub(crate) fn with(self, kind: FrameKind, len: usize) -> Header {
        Header { kind_and_len: (kind as u32) << 24 | len as u32, ..self }
    }

    /// What it is for, unless it is garbage.
    #[inline]
    pub fn kind(&self) -> Option<FrameKind> {
        use FrameKind::*;
        let kinds = [Control, Data, Eager, Offer, Grant, Credit, Probe, Cancel, Ping, Pong];
        kinds
            .get(((self.kind_and_len >> 24) as usize).wrapping_sub(1))
            .copied()
            .filter(|_| self.payload_len() <= MAX_PAYLOAD)
    }

    /// The bytes that follow it.
    #[inline]
    pub fn payload_len(&self) -> usize {
        (self.kind_and_len & 0xff_ffff) as usize
    }

    /// Says in a probe whether its operation runs on direct links, and so is no reason to redirect it.
    pub(crate) fn marked_direct(self, is_direct: bool) -> Header {
        Header { upto: is_direct.into(), ..self }
    }

    pub(crate) fn is_marked_direct(&self) -> bool {
        self.upto != 0
    }

    #[inline]
    pub(crate) fn signature(&self) -> Option<Signature> {
        Signature::from_words(self.signature)
    }

    /// Whether this frame should be sent before a `later` one that is already queued: both are data of short collectives
    /// that are alike, and this one's was called first.
    ///
    /// Grants come back in any order. Without this, the end of a loop's first call could wait behind all the others.
    #[inline]
    pub fn overtakes(&self, later: &Header) -> bool {
        let is_data = |header: &Header| matches!(header.kind(), Some(FrameKind::Data | FrameKind::Eager));
        self.sequence < later.sequence
            && (self.job, self.group, self.signature) == (later.job, later.group, later.signature)
            && self.length <= WINDOW
            && is_data(self)
            && is_data(later)
            && self.signature().is_some_and(|signature| signature.kind.is_collective())
    }

    /// Its form on a link.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }

    /// Reads one from a link.
    #[inline]
    pub fn from_bytes(bytes: &[u8; Header::SIZE]) -> Header {
        bytemuck::pod_read_unaligned(bytes)
    }
}

#[cfg(test)]
mod tests {
    use muster_api::{Count, Dtype, Kind};

    use super::*;

    #[test]
    fn only_an_earlier_short_collective_of_the_same_shape_overtakes() {
        let data = |kind, sequence| {
            let signature = Signature::new(kind, Dtype::U8, Count(9)).to_words();
            Header { sequence, signature, length: 9, ..Header::default() }.with(FrameKind::Data, 9)
        };
        let [first, second] = [1, 2].map(|sequence| data(Kind::Broadcast, sequence));
        assert!(first.overtakes(&second) && first.overtakes(&second.with(FrameKind::Eager, 9)));
        assert!(!second.overtakes(&first) && !first.overtakes(&first));
        let (ping, other_kind) = (second.with(FrameKind::Ping, 0), data(Kind::Gather, 2));
        for other in [ping, other_kind, Header { group: 1, ..second }, Header { job: 1, ..second }] {
            assert!(!first.overtakes(&other), "{other:?}");
        }
        assert!(!Header { length: WINDOW + 1, ..first }.overtakes(&second));
        assert!(!data(Kind::Send, 1).overtakes(&data(Kind::Send, 2)));
    }
}
