//! Queues a link's frames and writes them in batches, urgent ones first.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use muster_engine::{Header, Pool, Receipt};
use tokio::io::AsyncWrite;

use super::frame::{Body, Frame};

const SLICES: usize = 64;
/// After this many bytes the lane's other work gets its turn.
const QUOTA: u64 = 256 << 10;

#[derive(Default)]
pub(super) struct Writer {
    /// A frame that is partly written stands first here, whichever queue it came from.
    urgent: VecDeque<Frame>,
    bulk: VecDeque<Frame>,
    /// How much of that frame is written.
    written: usize,
    unflushed: bool,
    pub(super) sent: u64,
}

impl Writer {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.urgent.is_empty() && self.bulk.is_empty()
    }

    #[inline]
    pub(super) fn push(&mut self, frame: Frame, urgent: bool) {
        if urgent { &mut self.urgent } else { &mut self.bulk }.push_back(frame);
    }

    /// Takes over the frames of a writer that has written nothing.
    pub(super) fn append(&mut self, mut other: Writer) {
        self.urgent.append(&mut other.urgent);
        self.bulk.append(&mut other.bulk);
    }

    pub(super) fn recall(&mut self, job: u64, pool: &Rc<Pool>) {
        for frame in self.urgent.iter_mut().chain(&mut self.bulk).filter(|frame| frame.header.job == job) {
            if let Body::Data(piece, _) = &mut frame.body {
                piece.make_private(pool);
            }
        }
    }

    /// Tells `taken` the job and the receipt of each payload that the stream has taken whole.
    /// Returns true if it stopped although the stream may take more.
    pub(super) fn write(
        &mut self,
        stream: &mut (impl AsyncWrite + Unpin),
        context: &mut Context<'_>,
        mut taken: impl FnMut(u64, Receipt),
    ) -> io::Result<bool> {
        let (limit, mut blocked) = (self.sent + QUOTA, false);
        while !self.is_empty() && self.sent < limit {
            let (mut slices, mut count, mut bytes, mut skip) = ([IoSlice::new(&[]); SLICES], 0, 0, self.written);
            for part in self.urgent.iter().chain(&self.bulk).take(SLICES / 2).flat_map(Frame::parts) {
                let unwritten = &part[skip.min(part.len())..];
                skip -= part.len() - unwritten.len();
                if !unwritten.is_empty() && bytes < QUOTA as usize {
                    slices[count] = IoSlice::new(unwritten);
                    (count, bytes) = (count + 1, bytes + unwritten.len());
                }
            }
            match Pin::new(&mut *stream).poll_write_vectored(context, &slices[..count])? {
                Poll::Ready(0) => return Err(io::ErrorKind::WriteZero.into()),
                Poll::Ready(count) => self.advance(count, &mut taken),
                Poll::Pending => {
                    blocked = true;
                    break;
                }
            }
        }
        if self.unflushed && Pin::new(stream).poll_flush(context)?.is_ready() {
            self.unflushed = false;
        }
        Ok(!blocked && !self.is_empty())
    }

    fn advance(&mut self, count: usize, taken: &mut impl FnMut(u64, Receipt)) {
        (self.sent, self.unflushed) = (self.sent + count as u64, true);
        self.written += count;
        while self.written > 0
            && let Some(frame) = self.urgent.pop_front().or_else(|| self.bulk.pop_front())
        {
            let len = Header::SIZE + frame.header.payload_len();
            if self.written < len {
                return self.urgent.push_front(frame);
            }
            self.written -= len;
            if let Body::Data(_, receipt) = frame.body {
                taken(frame.header.job, receipt);
            }
        }
    }
}
