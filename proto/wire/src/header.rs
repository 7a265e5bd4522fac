//! The part of a record that is not encrypted.

/// The most bytes in a record: 64 KiB of data, and room for the headers that go with them.
pub const MAX_PAYLOAD: usize = (64 << 10) + 992;

pub(crate) const HEADER_LEN: usize = 16;
pub(crate) const TAG_LEN: usize = 16;
/// The most bytes that a record takes in the stream.
pub const MAX_RECORD: usize = HEADER_LEN + MAX_PAYLOAD + TAG_LEN;

/// Why a link can be trusted no further. Positions count the bytes of the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    /// The header is not that of a record at this position.
    #[error("the record at byte {0} is damaged or out of order")]
    Misplaced(u64),
    /// The tag is wrong.
    #[error("the record at byte {0} was changed on its way, or sealed with another key")]
    Forged(u64),
    /// The peer claims to have opened more than it was sent.
    #[error("the record at byte {0} acknowledges bytes that were never sent")]
    Overacknowledged(u64),
    /// A new connection would leave a gap in the stream.
    #[error("the stream cannot go on from byte {0}, which it has not reached")]
    Unresumable(u64),
}

#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub(crate) payload_len: usize,
    pub(crate) channel: u8,
    pub(crate) acknowledged: u64,
}

fn check(len_and_channel: u32, position: u64) -> u32 {
    !len_and_channel ^ position as u32
}

impl Header {
    #[inline]
    pub(crate) fn record_len(self) -> usize {
        HEADER_LEN + self.payload_len + TAG_LEN
    }

    #[inline]
    pub(crate) fn encode(self, position: u64) -> [u8; HEADER_LEN] {
        let len = self.payload_len as u32 | u32::from(self.channel) << 24;
        (u128::from(len) | u128::from(check(len, position)) << 32 | u128::from(self.acknowledged) << 64).to_le_bytes()
    }

    #[inline]
    pub(crate) fn decode(bytes: [u8; HEADER_LEN], position: u64) -> Result<Header, RecordError> {
        let word = u128::from_le_bytes(bytes);
        let payload_len = word as usize & 0xff_ffff;
        if (word >> 32) as u32 != check(word as u32, position) || payload_len > MAX_PAYLOAD {
            return Err(RecordError::Misplaced(position));
        }
        Ok(Header { payload_len, channel: bytes[3], acknowledged: (word >> 64) as u64 })
    }
}
