//! The sending direction of a link.

use crate::{
    cipher::Cipher,
    header::{HEADER_LEN, Header, MAX_PAYLOAD, RecordError, TAG_LEN},
    replay::{ReplayRing, SharedRing},
    striper::Load,
};

/// With nothing else to send, this many opened bytes are worth a record that only acknowledges them.
const ACKNOWLEDGE_AFTER: u64 = 256 << 10;

/// To copy fewer bytes than this is quicker than to seal a record in two parts.
const WORTH_NO_COPY: usize = 4 << 10;

/// Stands in for bytes that are written again although they have been acknowledged. The peer skips them.
static FILLER: [u8; 16 << 10] = [0; _];

/// Gathers bytes into records, and seals each where it then waits for its acknowledgement.
///
/// It refuses nothing: its user bounds it, by [`Sealer::backlog`] and [`Sealer::unacknowledged`].
pub struct Sealer {
    cipher: Option<Cipher>,
    ring: ReplayRing,
    /// The payload so far of the record that is being gathered.
    gathered: Option<usize>,
    channel: u8,
    /// Positions in this direction. They are in rising order, except that a replay may begin among the acknowledged.
    acknowledged: u64,
    written: u64,
    sealed: u64,
    /// Positions in the other: what the peer has been told is opened, and what is.
    reported: u64,
    opened: u64,
    acknowledge_after: u64,
}

impl Sealer {
    pub(crate) fn new(cipher: Option<Cipher>) -> Sealer {
        let ring = ReplayRing::default();
        Sealer {
            cipher,
            ring,
            gathered: None,
            channel: 0,
            acknowledged: 0,
            written: 0,
            sealed: 0,
            reported: 0,
            opened: 0,
            acknowledge_after: ACKNOWLEDGE_AFTER,
        }
    }

    /// Keeps the replay ring in `memory`. Nothing may have been pushed yet.
    pub fn share_ring(&mut self, memory: Box<dyn SharedRing>) {
        assert!(self.sealed == 0 && self.gathered.is_none(), "the stream has begun");
        self.ring = ReplayRing::in_shared(memory);
    }

    /// The bytes that still fit the record that is being gathered; 0 if there is none.
    #[inline]
    pub fn room(&self) -> usize {
        self.gathered.map_or(0, |_| self.ring.room() - TAG_LEN)
    }

    /// Seals any record that is being gathered, and begins one with room for at least `len` bytes,
    /// or for [`MAX_PAYLOAD`] if that is less.
    #[inline]
    pub fn begin(&mut self, len: usize) {
        self.finish();
        self.ring.reserve(HEADER_LEN + len.min(MAX_PAYLOAD) + TAG_LEN);
        self.ring.extend(HEADER_LEN);
        self.gathered = Some(0);
    }

    /// As [`Sealer::begin`]. This record and those that follow are on `channel`, which is 0 at first.
    #[inline]
    pub fn begin_on(&mut self, channel: u8, len: usize) {
        self.begin(len);
        self.channel = channel;
    }

    /// Adds to the record that is being gathered. What does not fit goes on in further records.
    #[inline]
    pub fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.room() == 0 {
                self.begin(bytes.len());
            }
            let (here, rest) = bytes.split_at(self.room().min(bytes.len()));
            let chunk = self.ring.extend(here.len());
            let start = chunk.len() - here.len();
            chunk[start..].copy_from_slice(here);
            (self.gathered, bytes) = (self.gathered.map(|len| len + here.len()), rest);
        }
    }

    /// Makes all that was pushed ready to write, and any acknowledgement that is due.
    #[inline]
    pub fn seal(&mut self) {
        if self.gathered.is_none() && self.owes_acknowledgement() {
            self.begin(0);
        }
        self.finish();
    }

    /// Pushes `bytes` and seals the record. If they are many and fit it, they are not copied first.
    ///
    /// The cipher may then read them twice. So if they change meanwhile, the peer may take the record for a forgery.
    #[inline]
    pub fn push_last(&mut self, bytes: &[u8]) {
        match self.gathered {
            Some(_) if (WORTH_NO_COPY..=self.room()).contains(&bytes.len()) => self.finish_with(bytes),
            _ => {
                self.push(bytes);
                self.finish();
            }
        }
    }

    #[inline]
    fn finish(&mut self) {
        self.finish_with(&[]);
    }

    #[inline]
    fn finish_with(&mut self, rest: &[u8]) {
        let Some(gathered) = self.gathered.take() else { return };
        let header = Header { payload_len: gathered + rest.len(), channel: self.channel, acknowledged: self.opened };
        let (encoded, chunk) = (header.encode(self.sealed), self.ring.extend(rest.len() + TAG_LEN));
        let start = chunk.len() - header.record_len();
        let (head, body) = chunk[start..].split_at_mut(HEADER_LEN);
        head.copy_from_slice(&encoded);
        let (payload, tag) = body.split_at_mut(header.payload_len);
        match &mut self.cipher {
            Some(cipher) => tag.copy_from_slice(&cipher.seal(self.sealed, encoded, payload, rest)),
            None => {
                payload[gathered..].copy_from_slice(rest);
                tag.fill(0);
            }
        }
        self.ring.publish();
        (self.sealed, self.reported) = (self.sealed + header.record_len() as u64, self.opened);
    }

    /// Whether [`Sealer::seal`] would make a record even if nothing was pushed.
    #[inline]
    pub fn owes_acknowledgement(&self) -> bool {
        self.opened - self.reported >= self.acknowledge_after
    }

    /// Makes an acknowledgement due after `bytes`, for a peer that has no other way to see its data arrive.
    pub fn acknowledge_after(&mut self, bytes: u64) {
        self.acknowledge_after = bytes;
    }

    /// How the stream stands, if `undelivered` of the bytes that the connection has taken are still on their way.
    pub fn load(&self, undelivered: u64) -> Load {
        Load { sealed: self.written + self.backlog(), queued: self.backlog() + undelivered }
    }

    /// The sealed bytes that the connection has not taken yet, in order.
    #[inline]
    pub fn unwritten(&self) -> impl Iterator<Item = &[u8]> {
        let filler = self.acknowledged.saturating_sub(self.written).min(FILLER.len() as u64) as usize;
        let (filler, end) = if filler > 0 { (Some(&FILLER[..filler]), 0) } else { (None, self.sealed) };
        filler.into_iter().chain(self.ring.between(self.written, end))
    }

    /// The connection has taken `count` of them.
    #[inline]
    pub fn wrote(&mut self, count: usize) {
        self.written = self.sealed.min(self.written + count as u64);
    }

    /// The position up to which connections have taken the stream.
    #[inline]
    pub fn written(&self) -> u64 {
        self.written
    }

    /// A new connection carries the stream on from `position`.
    pub fn rewind(&mut self, position: u64) -> Result<(), RecordError> {
        if position > self.sealed {
            return Err(RecordError::Unresumable(position));
        }
        self.written = position;
        Ok(())
    }

    /// The bytes that have been pushed, with their records' overhead, and not yet written.
    #[inline]
    pub fn backlog(&self) -> u64 {
        self.sealed - self.written + self.gathered.map_or(0, |len| (HEADER_LEN + len + TAG_LEN) as u64)
    }

    /// The sealed bytes that the replay ring holds. Up to 256 KiB of them may stay so while the peer has nothing to say.
    #[inline]
    pub fn unacknowledged(&self) -> u64 {
        self.sealed - self.acknowledged
    }

    /// Gives back the memory that a burst has left unused.
    pub fn trim(&mut self) {
        self.ring.trim();
    }

    /// The other direction has been opened as far as `opened`, by a record that acknowledged `position`.
    /// Returns false if that much was never sealed.
    #[inline]
    pub(crate) fn note_record(&mut self, opened: u64, position: u64) -> bool {
        if position > self.sealed {
            return false;
        }
        (self.opened, self.acknowledged) = (opened, self.acknowledged.max(position));
        self.ring.release(self.acknowledged);
        true
    }
}
