//! The receiving direction of a link.

use std::ops::Range;

use crate::{
    Sealer,
    cipher::Cipher,
    header::{HEADER_LEN, Header, MAX_RECORD, RecordError, TAG_LEN},
};

/// No record begins past this point of the buffer, so each is whole where it was read and none is ever moved.
/// It keeps a read in a core's own cache.
const READ_LIMIT: usize = 448 << 10;
/// The buffer until a record does not fit it.
const SMALL: usize = 4 << 10;
/// Reads begin on a page, as the kernel's data often does. A large allocation begins 16 bytes into one, and AMD's Zen 3
/// copies several times slower to a target that lies a few bytes further into its page than the source.
const PAGE: usize = 4 << 10;

/// Opens records where they were read, or into their place. No byte is shown before its record has proved genuine.
pub struct Opener {
    cipher: Option<Cipher>,
    buffer: Vec<u8>,
    /// The bytes that have been read and not yet opened, and the position of the first.
    pending: Range<usize>,
    position: u64,
    /// An opened payload that has not been consumed.
    payload: Option<Range<usize>>,
    /// How many of the next bytes were opened already, when an earlier connection brought them.
    repeated: u64,
    error: Option<RecordError>,
}

impl Opener {
    pub(crate) fn new(cipher: Option<Cipher>) -> Opener {
        Opener { cipher, buffer: vec![0; SMALL], pending: 0..0, position: 0, payload: None, repeated: 0, error: None }
    }

    #[inline]
    fn header(&self) -> Option<([u8; HEADER_LEN], Result<Header, RecordError>)> {
        let &encoded = self.buffer[self.pending.clone()].first_chunk()?;
        Some((encoded, Header::decode(encoded, self.position)))
    }

    /// Where to read the connection's next bytes to. It is never empty after [`Opener::peek`] has found no record.
    #[inline]
    pub fn space(&mut self) -> &mut [u8] {
        if self.pending.is_empty() && self.payload.is_none() {
            let start = if self.buffer.len() > SMALL { self.buffer.as_ptr().addr().wrapping_neg() % PAGE } else { 0 };
            self.pending = start..start;
        }
        let next = self.header().and_then(|(_, header)| header.ok()).map_or(HEADER_LEN, Header::record_len);
        let end = if self.pending.start < READ_LIMIT { READ_LIMIT.max(self.pending.start + next) } else { 0 };
        if self.buffer.len() < self.pending.start + next {
            // Unlike a resize, this leaves the pages untouched that no read reaches.
            let small = std::mem::replace(&mut self.buffer, vec![0; READ_LIMIT + MAX_RECORD]);
            self.buffer[..small.len()].copy_from_slice(&small);
        }
        let end = end.clamp(self.pending.end, self.buffer.len());
        &mut self.buffer[self.pending.end..end]
    }

    /// Gives back the memory that a burst has left unused.
    pub fn trim(&mut self) {
        if self.pending.is_empty() && self.payload.is_none() && self.buffer.len() > SMALL {
            (self.buffer, self.pending) = (vec![0; SMALL], 0..0);
        }
    }

    /// `count` bytes have been read into the [space](Opener::space).
    #[inline]
    pub fn filled(&mut self, count: usize) {
        self.pending.end = self.buffer.len().min(self.pending.end + count);
        if self.repeated > 0 {
            let skipped = self.repeated.min(self.pending.len() as u64) as usize;
            self.buffer.copy_within(self.pending.start + skipped..self.pending.end, self.pending.start);
            (self.pending.end, self.repeated) = (self.pending.end - skipped, self.repeated - skipped as u64);
        }
    }

    /// How many bytes of the stream have been opened.
    pub fn opened(&self) -> u64 {
        self.position
    }

    /// How many have been read, opened or not.
    #[inline]
    pub fn received(&self) -> u64 {
        self.position + self.pending.len() as u64
    }

    /// The next bytes are from a new connection, which begins at `position` in the stream. What the last one
    /// brought and was not opened is dropped.
    pub fn restart(&mut self, position: u64) -> Result<(), RecordError> {
        self.repeated = self.position.checked_sub(position).ok_or(RecordError::Unresumable(position))?;
        self.pending.end = self.pending.start;
        Ok(())
    }

    /// The payload of the next record that has one, if that is whole. It stays the next until it is
    /// [consumed](Opener::consume). `sealer` is the link's other direction, which learns what to acknowledge
    /// and what has been acknowledged. An error is final.
    #[inline]
    pub fn peek(&mut self, sealer: &mut Sealer) -> Result<Option<&[u8]>, RecordError> {
        while self.payload.is_none() && self.open(sealer, None)? {}
        Ok(self.payload.clone().map(|payload| &self.buffer[payload]))
    }

    /// The channel and the payload's length that the next record claims to have, if it is whole and not yet opened.
    #[inline]
    pub fn waiting(&self) -> Option<(u8, usize)> {
        let header = self.header()?.1.ok().filter(|header| header.record_len() <= self.pending.len());
        header.filter(|_| self.payload.is_none()).map(|header| (header.channel, header.payload_len))
    }

    /// Opens and consumes the [waiting](Opener::waiting) record, whose payload must be as long as `target`.
    /// After an error, which is final, `target` holds nothing of use.
    #[inline]
    pub fn open_into(&mut self, sealer: &mut Sealer, target: &mut [u8]) -> Result<(), RecordError> {
        assert_eq!(self.waiting().map(|(_, len)| len), Some(target.len()), "no such record is waiting");
        self.open(sealer, Some(target)).map(drop)
    }

    /// Goes on to the next record.
    #[inline]
    pub fn consume(&mut self) {
        self.payload = None;
    }

    /// Whether the stream has stopped inside a record, in which case its end is no good order.
    pub fn is_inside_record(&self) -> bool {
        !self.pending.is_empty()
    }

    #[inline]
    fn open(&mut self, sealer: &mut Sealer, target: Option<&mut [u8]>) -> Result<bool, RecordError> {
        let outcome = self.error.map_or_else(|| self.open_next(sealer, target), Err);
        outcome.inspect_err(|&error| self.error = Some(error))
    }

    #[inline]
    fn open_next(&mut self, sealer: &mut Sealer, target: Option<&mut [u8]>) -> Result<bool, RecordError> {
        let Some((encoded, header)) = self.header() else { return Ok(false) };
        let (header, position) = (header?, self.position);
        let (start, end) = (self.pending.start + HEADER_LEN, self.pending.start + header.record_len());
        if end > self.pending.end {
            return Ok(false);
        }
        let in_place = target.is_none();
        let (payload, tag) = self.buffer[start..end].split_last_chunk_mut().expect("a record has a tag");
        let is_genuine = match (&mut self.cipher, target) {
            (Some(cipher), target) => cipher.open(position, encoded, (payload, tag), target),
            (None, None) => true,
            (None, Some(target)) => {
                target.copy_from_slice(payload);
                true
            }
        };
        if !is_genuine {
            return Err(RecordError::Forged(position));
        }
        (self.pending.start, self.position) = (end, position + header.record_len() as u64);
        if !sealer.note_record(self.position, header.acknowledged) {
            return Err(RecordError::Overacknowledged(position));
        }
        self.payload = Some(start..end - TAG_LEN).filter(|payload| in_place && !payload.is_empty());
        Ok(true)
    }
}
