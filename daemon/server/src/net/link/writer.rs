//! Queues a link's frames, and seals them into records as the connection takes them, urgent ones first.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    rc::Rc,
    task::Poll,
};

use muster_engine::{Header, Piece, Pool, Receipt};
use muster_wire::Sealer;
use smallvec::SmallVec;

use super::frame::{Body, Frame, POSITION, Position, Priority};

/// After this many bytes the lane's other work gets its turn.
const QUOTA: u64 = 256 << 10;
/// The size of a bulk write, and so about the most that an urgent frame finds sealed before it.
const AHEAD: u64 = 128 << 10;
/// A frame with a payload of up to this size is copied into a record, which it shares with the next up to [`BATCH`].
/// A longer payload has records of its own, so it is sealed from where it lies and opened into its place.
const SHORT: usize = 8 << 10;
const BATCH: usize = 16 << 10;
const RECORD: usize = 64 << 10;
/// The most that waits for acknowledgement. It is above what a transport keeps under way, so only a
/// peer that reads and never acknowledges meets it.
pub(super) const MOST_UNACKNOWLEDGED: u64 = 32 << 20;

#[derive(Default)]
struct Queue {
    frames: VecDeque<Frame>,
    /// How much of the first's payload is sealed, once its header is.
    sealed: Option<usize>,
}

impl Queue {
    /// Makes one record: of short frames and perhaps a long one's header, or of up to `most` bytes of a long payload.
    #[inline]
    fn seal_record(
        &mut self,
        priority: Priority,
        most: usize,
        sealer: &mut Sealer,
        taken: &mut impl FnMut(u64, Receipt),
    ) {
        if let (Some(sealed), Some(frame)) = (self.sealed, self.frames.front()) {
            let rest = &frame.payload()[sealed..];
            let part = &rest[..rest.len().min(most).min(RECORD)];
            sealer.begin_on(priority as u8, part.len());
            // A rank that changed its input under the cipher would fail a link that other jobs use, so that is copied first.
            if matches!(frame.body, Body::Data(Piece::Input(_), _)) {
                sealer.push(part)
            } else {
                sealer.push_last(part)
            }
            self.sealed = Some(sealed + part.len());
            if part.len() == rest.len() {
                self.pop(taken);
            }
            return;
        }
        let mut gathered = 0;
        while let Some(frame) = self.frames.front() {
            let short = Some(frame.payload()).filter(|payload| payload.len() <= SHORT);
            let len = Header::SIZE + short.map_or(0, <[u8]>::len);
            if gathered == 0 {
                sealer.begin_on(priority as u8, len);
            } else if len > sealer.room() || gathered + len > BATCH {
                return;
            }
            sealer.push(frame.header.as_bytes());
            let Some(payload) = short else { return self.sealed = Some(0) };
            sealer.push(payload);
            gathered += len;
            self.pop(taken);
        }
    }

    #[inline]
    fn pop(&mut self, taken: &mut impl FnMut(u64, Receipt)) {
        self.sealed = None;
        if let Some(Frame { header, body: Body::Data(_, receipt) }) = self.frames.pop_front() {
            taken(header.job, receipt);
        }
    }
}

#[derive(Default)]
pub(super) struct Writer {
    urgent: Queue,
    bulk: Queue,
    /// Takes the place of [`AHEAD`] while the connection is throttled.
    pub(super) burst: Option<u32>,
    pub(super) sent: u64,
    /// Whether bulk frames wait to be [dealt](Writer::deal).
    pub(super) is_striped: bool,
    /// The records that have been made of its frames, on any subflow.
    made: Position,
    /// Where the other end takes this subflow's next bulk record to stand.
    assumed: Position,
}

impl Writer {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.urgent.frames.is_empty() && self.bulk.frames.is_empty()
    }

    #[inline]
    pub(super) fn has_bulk(&self) -> bool {
        !self.bulk.frames.is_empty()
    }

    #[inline]
    pub(super) fn push(&mut self, frame: Frame, urgent: bool) {
        if urgent {
            return self.urgent.frames.push_back(frame);
        }
        // A frame that is partly sealed stays first.
        let waiting = self.bulk.frames.iter().skip(self.bulk.sealed.is_some().into());
        let passed = waiting.rev().take_while(|queued| frame.header.overtakes(&queued.header)).count();
        self.bulk.frames.insert(self.bulk.frames.len() - passed, frame);
    }

    /// Takes over the frames of a writer that has written nothing.
    pub(super) fn append(&mut self, mut other: Writer) {
        self.urgent.frames.append(&mut other.urgent.frames);
        self.bulk.frames.append(&mut other.bulk.frames);
    }

    pub(super) fn recall(&mut self, job: u64, pool: &Rc<Pool>) {
        let frames = self.urgent.frames.iter_mut().chain(&mut self.bulk.frames);
        for frame in frames.filter(|frame| frame.header.job == job) {
            if let Body::Data(piece, _) = &mut frame.body {
                piece.make_private(pool);
            }
        }
    }

    /// Tells `taken` the job and the receipt of each payload that is sealed whole.
    /// Returns true if it stopped although `output` may take more.
    #[inline]
    pub(super) fn write(
        &mut self,
        sealer: &mut Sealer,
        mut output: impl FnMut(&[IoSlice<'_>]) -> Poll<io::Result<usize>>,
        mut taken: impl FnMut(u64, Receipt),
    ) -> io::Result<bool> {
        let limit = self.sent + QUOTA;
        while self.sent < limit {
            // What is sealed cannot be overtaken, so nothing is until the connection has taken the rest.
            if sealer.backlog() == 0 {
                self.seal(sealer, &mut taken);
            }
            let slices: SmallVec<[IoSlice<'_>; 8]> = sealer.unwritten().map(IoSlice::new).collect();
            if slices.is_empty() {
                return Ok(false);
            }
            let Poll::Ready(count) = output(&slices)? else { return Ok(false) };
            if count == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            drop(slices);
            sealer.wrote(count);
            self.sent += count as u64;
        }
        Ok(true)
    }

    #[inline]
    fn seal(&mut self, sealer: &mut Sealer, taken: &mut impl FnMut(u64, Receipt)) {
        let ahead = self.burst.map_or(AHEAD, u64::from);
        let has_room = |sealer: &Sealer| sealer.backlog() < ahead && sealer.unacknowledged() < MOST_UNACKNOWLEDGED;
        while !self.urgent.frames.is_empty() && has_room(sealer) {
            self.seal_urgent(ahead, sealer, taken);
        }
        while self.has_bulk() && !self.is_striped && has_room(sealer) {
            self.seal_bulk(None, ahead, sealer, taken);
        }
        sealer.seal();
    }

    #[inline]
    fn seal_urgent(&mut self, most: u64, sealer: &mut Sealer, taken: &mut impl FnMut(u64, Receipt)) {
        self.urgent.seal_record(Priority::Urgent, most as usize, sealer, taken);
        self.made.urgent += 1;
    }

    /// Makes one record, for this subflow or for the `other` whose sealer this is.
    #[inline]
    fn seal_bulk(
        &mut self,
        other: Option<&mut Writer>,
        most: u64,
        sealer: &mut Sealer,
        taken: &mut impl FnMut(u64, Receipt),
    ) {
        // On this subflow the urgent records come first anyway.
        self.assumed.urgent = self.made.urgent;
        let assumed = other.map_or(&mut self.assumed, |other| &mut other.assumed);
        if *assumed != self.made {
            sealer.begin_on(POSITION, size_of::<Position>());
            sealer.push(bytemuck::bytes_of(&self.made));
        }
        self.bulk.seal_record(Priority::Bulk, most as usize, sealer, taken);
        self.made.bulk += 1;
        *assumed = self.made;
    }

    /// Seals about `piece` bytes of bulk frames, for this subflow or an `other`, and returns how many. Urgent frames are
    /// never passed, so they are sealed first, however full this subflow is.
    pub(super) fn deal(
        &mut self,
        own: &mut Sealer,
        other: Option<(&mut Writer, &mut Sealer)>,
        piece: u64,
        mut taken: impl FnMut(u64, Receipt),
    ) -> u64 {
        while !self.urgent.frames.is_empty() && own.unacknowledged() < MOST_UNACKNOWLEDGED {
            self.seal_urgent(AHEAD, own, &mut taken);
        }
        own.seal();
        let (mut other, sealer) = other.map_or((None, own), |(writer, sealer)| (Some(writer), sealer));
        let (before, burst) = (sealer.backlog(), other.as_ref().map_or(self.burst, |other| other.burst));
        // A power of two cuts a slab with nothing left over.
        let most = 1 << piece.min(burst.map_or(AHEAD, u64::from)).max(SHORT as u64).ilog2();
        while self.has_bulk() && self.urgent.frames.is_empty() && sealer.backlog() < before + most {
            self.seal_bulk(other.as_deref_mut(), most, sealer, &mut taken);
        }
        sealer.seal();
        sealer.backlog() - before
    }
}
