//! What the records on a direct link hold. Their lengths tell the kinds apart.

use bytemuck::{Pod, Zeroable, pod_read_unaligned, try_pod_read_unaligned};
use muster_api::Signature;

use super::{link::Counts, settling::Report};

/// Before each message's data: its number and its piece. Both ends know the data's length.
pub(super) type Label = [u32; 2];

/// Names the operation whose messages follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Head {
    /// The operation's number, under the flags.
    number: u64,
    signature: [u64; 3],
    /// Of the calls before it.
    pub(super) digest: u64,
}

pub(super) enum Record<'a> {
    Counts(Counts),
    Report(Report),
    Messages(Head, &'a [u8]),
}

impl Head {
    /// In a call that waits for all ranks: the sender does not block, and may take its result from its daemon.
    pub(super) const POSTED: u64 = 1 << 63;
    /// In such a call: the sender, or a rank that it has heard from, lacks the result of an earlier short call.
    pub(super) const UNFINISHED: u64 = 1 << 62;

    #[inline]
    pub(super) fn new(sequence: u64, signature: &Signature, digest: u64) -> Head {
        Head { number: sequence, signature: signature.to_words(), digest }
    }

    /// For an exchange that only reads, as far as this operation.
    #[inline]
    pub(super) fn of_number(sequence: u64) -> Head {
        Head { number: sequence, ..Head::zeroed() }
    }

    #[inline]
    pub(super) fn with(self, flag: u64) -> Head {
        Head { number: self.number | flag, ..self }
    }

    #[inline]
    pub(super) fn has(&self, flag: u64) -> bool {
        self.number & flag != 0
    }

    #[inline]
    pub(super) fn sequence(&self) -> u64 {
        self.number & !(Head::POSTED | Head::UNFINISHED)
    }

    pub(super) fn signature(&self) -> Option<Signature> {
        Signature::from_words(self.signature)
    }

    /// Whether two ranks have made the same call after the same calls.
    #[inline]
    pub(super) fn agrees_with(&self, other: &Head) -> bool {
        (self.sequence(), self.signature, self.digest) == (other.sequence(), other.signature, other.digest)
    }
}

impl Record<'_> {
    #[inline]
    pub(super) fn parse(payload: &[u8]) -> Option<Record<'_>> {
        match payload.split_at_checked(size_of::<Head>()) {
            Some((head, messages)) => Some(Record::Messages(pod_read_unaligned(head), messages)),
            None => {
                let report = || try_pod_read_unaligned(payload).ok().map(Record::Report);
                payload.try_into().ok().map(Record::Counts).or_else(report)
            }
        }
    }
}
